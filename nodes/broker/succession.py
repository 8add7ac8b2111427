"""How the heir of a lost leader comes by the log."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import structs

from ...protocol.errors import StorageError, UsageError
from ...protocol.messages import Evict, Legacy, Logged, Message, Welcome
from .checkpoints import CheckpointMeta
from .leader.log import check_fit, replaced_error
from .legacy import LegacyParts, read_legacy
from .peer import Peer

logger = logging.getLogger("syncline")

_EXPLAIN_BEATS = 10


@dataclass
class _Survivor:
    peer: Peer
    parts: LegacyParts = field(default_factory=LegacyParts)
    is_sealed: bool = False
    legacy: CheckpointMeta | None = None


class Succession:
    """Waits for every further shard or its heir, seals the survivors, and takes the longest of their logs.

    A sealed shard acknowledges nothing to a leader of an earlier term, and a leader shows nothing that no
    shard has acknowledged. So that log holds all that was shown, or ever will be.
    """

    def __init__(
        self,
        store: str,
        shards: int,
        term: int,
        epoch: int,
        greeting: Welcome,
        inherit: Callable[[CheckpointMeta], None],
    ) -> None:
        """It takes `term`, or a higher one if a shard has seen that."""
        self._store = store
        self._shards = shards
        self._term = max(term, 1) - 1  # in which the survivors were last sealed
        self._epoch = epoch
        self._greeting = greeting
        self._inherit: Callable[[CheckpointMeta], None] | None = inherit  # None once it has been called
        self._survivors: dict[int, _Survivor] = {}  # by index
        self._heirs: dict[int, Peer] = {}
        self._beats = 0

    def add(self, peer: Peer) -> None:
        hello = peer.hello
        check_fit(hello, durable=True)
        if hello.seat is None or not 0 < hello.seat < self._shards:
            raise UsageError(f"The new leader has --shards {self._shards}, and this is none of them.")
        if not hello.index:
            self._heirs[hello.seat] = peer
        elif (rival := self._survivors.get(hello.seat)) and rival.peer.hello.seat_term >= hello.seat_term:
            raise replaced_error(hello.seat)
        else:
            self._survivors[hello.seat] = _Survivor(peer)
        self._advance()

    def remove(self, peer: Peer) -> None:
        self._heirs = {seat: each for seat, each in self._heirs.items() if each is not peer}
        self._survivors = {seat: each for seat, each in self._survivors.items() if each.peer is not peer}

    def hear(self, peer: Peer, message: Message) -> None:
        survivor = self._survivors.get(peer.hello.seat or 0)
        if survivor and survivor.peer is peer and isinstance(message, Legacy):
            if whole := survivor.parts.add(message):
                survivor.legacy = read_legacy(whole)
            self._advance()

    def beat(self) -> None:
        self._beats += 1
        if self._beats % _EXPLAIN_BEATS == 0 and (missing := self._missing()):
            logger.warning(
                "Waiting for shard %s before leading. Start each with this broker as its --leader.",
                ", ".join(map(str, missing)),
            )

    def _missing(self) -> list[int]:
        present = self._survivors.keys() | self._heirs.keys() if self._survivors else set()
        return [seat for seat in range(1, self._shards) if seat not in present]

    def _advance(self) -> None:
        if self._missing() or self._inherit is None:
            return
        survivors = self._survivors.values()
        if not all(each.is_sealed for each in survivors):
            # While one was away another heir may have sealed it, and no two leaders may share a term.
            self._term = 1 + max(self._term, *(each.peer.hello.term for each in survivors))
            for each in survivors:
                each.is_sealed = True
                each.peer.channel.send(structs.replace(self._greeting, term=self._term, sealing=True))
        legacies = [
            each.legacy for each in survivors if each.legacy and each.legacy.ledger.sealed == self._term
        ]
        if len(legacies) == len(survivors):
            self._take(max(legacies, key=lambda each: (each.ledger.term, each.ledger.index)))

    def _take(self, longest: CheckpointMeta) -> None:
        ledger = longest.ledger
        if ledger.shards != self._shards:
            raise UsageError(f"The new leader has --shards {self._shards}, but this run has {ledger.shards}.")
        for seat, survivor in self._survivors.items():
            hello = survivor.peer.hello
            if hello.cluster != ledger.cluster:
                raise StorageError("The new leader's shards belong to different runs. Check --dir on each.")
            if seat not in self._heirs and hello.store not in ledger.stores[seat : seat + 1]:
                return  # it was replaced, and its heir may have the longer log
        first = Logged(ledger.index + 1, self._epoch, Evict(0, self._store, self._term))
        ledger.apply(first)
        longest.tail.append(first)
        inherit, self._inherit = self._inherit, None
        assert inherit
        inherit(longest)
