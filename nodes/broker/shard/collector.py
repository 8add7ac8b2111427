"""Collecting a shard's span of a large state's first values, from the nearest worker that has each part."""

import logging
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field

from ....protocol.errors import UsageError
from ....protocol.frames import digest
from ....protocol.messages import Stocked, Upload, Wanted
from ....protocol.parts import Parts, bytes_in, digest_at
from ..peer import Peer

logger = logging.getLogger("syncline")

# What is asked for ahead begins low, since a neighbour usually turns up a moment after the creator.
LEAST_AHEAD_BYTES = 256 << 10
MOST_AHEAD_BYTES = 12 << 20
_STALLED_BEATS = 3


@dataclass(eq=False)
class _SupplierLink:
    peer: Peer
    stocked: Stocked
    due: deque[int] = field(default_factory=deque)  # parts that it is to be asked for
    asked: dict[int, int] = field(default_factory=dict)  # parts on their way, with their sizes
    delivered_bytes: int = 0
    idle_beats: int = 0  # for which it has owed a part and sent none


class Collector:
    """Asks for each part that the shard lacks, and lets in only those with the creator's digest.

    A *neighbour* is a worker on this machine that waits for the state. The creator is asked for whatever no
    neighbour is sending, so nobody is ever waited for. Every part goes into the creator's delta, and the
    journal cannot tell who sent it.
    """

    def __init__(self, name: str, parts: Parts) -> None:
        self._name = name
        self._parts = parts
        self._standard: Stocked | None = None  # the creator's. It outlasts the creator's link
        self._creator: _SupplierLink | None = None
        self._neighbours: dict[Peer, _SupplierLink] = {}
        self._lacking: set[int] = set()
        self._held_bytes = 0

    def add_creator(self, peer: Peer, stocked: Stocked, staged: Container[int]) -> None:
        self._standard = stocked
        self._creator = _SupplierLink(peer, stocked)
        self._lacking = {number for number in range(len(self._parts)) if number not in staged}
        self._held_bytes = sum(bytes_in(part) for number, part in enumerate(self._parts) if number in staged)
        self._want(self._creator, [])
        self._deal()

    def add_neighbour(self, peer: Peer, stocked: Stocked) -> None:
        neighbour = _SupplierLink(peer, stocked)
        self._want(neighbour, [])
        if stocked.near:
            self._neighbours[peer] = neighbour
            self._deal()

    def forget(self, peer: Peer) -> None:
        if self._creator and self._creator.peer is peer:
            self._creator = None
        if self._neighbours.pop(peer, None):
            self._deal()

    def is_for(self, upload: Upload) -> bool:
        """The first round's deltas may reach a shard before it has executed version 0."""
        standard = self._standard
        return standard is not None and upload.sender == standard.sender and upload.seq <= standard.seq

    def accept(self, peer: Peer, upload: Upload) -> bool:
        """Whether this part is to be staged. Raises if the creator contradicts its own digests."""
        standard = self._standard
        is_creator = self._creator is not None and self._creator.peer is peer
        supplier = self._creator if is_creator else self._neighbours.get(peer)
        if standard is None or supplier is None or upload.part not in supplier.asked:
            return False
        supplier.delivered_bytes += supplier.asked.pop(upload.part)
        if upload.seq != standard.seq:
            self._deal()  # it was asked for a delta that has expired since
            return False
        if not self._is_right(upload, standard):
            if is_creator:
                raise UsageError(
                    f"The first values of state {self._name!r} changed while they were being sent. "
                    "Leave the arrays alone until the state is open."
                )
            text = "%r sent other first values of state %r than it had offered, so the creator sends them."
            logger.warning(text, peer.hello.name, self._name)
            self.forget(peer)
            return False
        if upload.part in self._lacking:
            self._lacking.remove(upload.part)
            self._held_bytes += len(upload.data)
        was_stalled = supplier.idle_beats >= _STALLED_BEATS
        supplier.idle_beats = 0
        if was_stalled:
            self._deal()
        else:
            self._ask(supplier)
        return True

    def beat(self) -> None:
        for neighbour in self._neighbours.values():
            neighbour.idle_beats += bool(neighbour.asked)
        if any(neighbour.idle_beats == _STALLED_BEATS for neighbour in self._neighbours.values()):
            self._deal()
        if self._creator:
            self._want(self._creator, [])  # for its progress

    def _is_right(self, upload: Upload, standard: Stocked) -> bool:
        is_that_part = (upload.pieces, upload.parts) == (self._parts[upload.part], len(self._parts))
        return (
            upload.replace
            and is_that_part
            and digest(upload.data) == digest_at(standard.digests, upload.part)
        )

    def _deal(self) -> None:
        """Give each part that is lacking to one supplier."""
        if self._standard is None:
            return
        right = self._standard.digests
        creator = self._creator
        left = set(self._lacking)
        for neighbour in self._neighbours.values():
            is_needless = creator is not None and (creator.stocked.near or creator.peer is neighbour.peer)
            is_used = not is_needless and neighbour.idle_beats < _STALLED_BEATS
            own = neighbour.stocked.digests
            same = {part for part in left if is_used and digest_at(own, part) == digest_at(right, part)}
            left -= same
            neighbour.due = deque(sorted(same))
            self._ask(neighbour)
        if creator:
            creator.due = deque(sorted(left))
            self._ask(creator)

    def _ask(self, supplier: _SupplierLink) -> None:
        allowed = min(MOST_AHEAD_BYTES, LEAST_AHEAD_BYTES + supplier.delivered_bytes)
        ahead = sum(supplier.asked.values())
        parts = []
        while supplier.due and ahead < allowed:
            part = supplier.due.popleft()
            if part in self._lacking and part not in supplier.asked:
                supplier.asked[part] = bytes_in(self._parts[part])
                ahead += supplier.asked[part]
                parts.append(part)
        if parts:
            self._want(supplier, parts)

    def _want(self, supplier: _SupplierLink, parts: list[int]) -> None:
        own = supplier.stocked
        delta = self._standard or own
        supplier.peer.channel.send(
            Wanted(own.request, own.state, delta.sender, delta.seq, parts, self._held_bytes)
        )
