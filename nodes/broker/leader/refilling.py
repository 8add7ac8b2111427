"""Filling a state's span on an heir, from the worker that holds the newest copy of it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ....protocol import messages as m
from ....protocol.errors import ProtocolError
from ....protocol.layout import Layout
from ....runtime.host import Host
from .log import Log
from .roster import Roster

logger = logging.getLogger("syncline")


@dataclass
class _Search:
    """One try at one span. The donor uploads under `gift`, as if that were a sender."""

    shard: int
    gift: int
    held: dict[int, int] = field(default_factory=dict)  # by sender: the version of its copy
    donor: int | None = None
    sent: m.CopyHeld | None = None
    is_staged: bool = False

    def version_of(self, sender: int) -> int:
        return self.held.get(sender, m.NO_VERSION)


class Refilling:
    """Owns the search for a donor, and writes the state's Refill entries.

    Every worker that is there is heard before a copy that lacks a version is taken. So whoever has a delta in
    a version that the copy lacks is still waiting for that version, has the delta, and sends it again.
    """

    def __init__(
        self, key: int, log: Log, host: Host, layout: Layout, roster: Roster, refilled: Callable[[], None]
    ) -> None:
        self._key = key
        self._log = log
        self._host = host
        self._layout = layout
        self._roster = roster
        self._refilled = refilled
        self._record = log.ledger.states[key]
        self._search: _Search | None = None

    @property
    def has_donor(self) -> bool:
        return self._search is not None and self._search.donor is not None

    def forget(self, sender: int) -> None:
        """Its connection has ended, and what it was asked may be lost."""
        if self._search and self._search.donor == sender:
            self.start_again()

    def start_again(self) -> None:
        search, self._search = self._search, None
        if search and search.donor is not None:
            self._log.append(m.Drop(self._key, m.Receipt(search.gift, 1, error=m.EXPIRED)))

    def advance(self, ask: bool) -> None:
        """With `ask`, whoever has not offered a copy is asked once more."""
        search = self._search
        senders = self._roster.senders
        if search and search.shard not in self._record.hollow:
            self.start_again()
        if not self._record.hollow:
            return
        if self._search is None:
            self._search = _Search(min(self._record.hollow), self._host.random_id())
            ask = True
        search = self._search
        able = [each.id for each in senders.values() if each.knows_heirs]
        best = max(able, key=search.version_of, default=0)
        is_complete = search.version_of(best) >= self._record.hollow[search.shard]
        all_heard = search.held.keys() >= set(able) and not self._roster.expects_a_return
        if not is_complete and (not all_heard or search.version_of(best) == m.NO_VERSION):
            for sender in able if ask else []:
                if search.version_of(sender) == m.NO_VERSION:
                    self._roster.tell(sender, m.Recall(sender, search.gift, search.shard))
        elif search.donor is None:
            search.donor = best
            self._roster.tell(best, m.Recall(best, search.gift, search.shard, send=True))
        elif search.version_of(search.donor) < min(
            search.version_of(best), self._record.hollow[search.shard]
        ):
            self.start_again()
        elif search.sent and search.is_staged:
            self._commit(search, search.sent)

    def hear(self, held: m.CopyHeld) -> None:
        search = self._search
        if search is None or held.gift != search.gift:
            return
        if max([held.version, *(held.chunks or [])]) > self._record.version:
            raise ProtocolError("A worker offered a version that does not exist.")
        if held.chunks is None:
            search.held[held.sender] = max(search.held.get(held.sender, m.NO_VERSION), held.version)
        elif held.sender == search.donor:
            is_sound = len(held.chunks) == len(self._chunks(search.shard))
            if is_sound and min(held.version, *held.chunks) >= search.held[held.sender]:
                search.sent = held
            else:
                self.start_again()

    def takes(self, shard: int, staged: m.Staged) -> bool:
        """Whether this is about the donor's upload."""
        search = self._search
        if search is None or staged.sender != search.gift:
            return False
        if staged.error or (shard, staged.seq, staged.replace) != (search.shard, 1, True):
            logger.warning("A worker's copy of state %r was refused. %s", self._record.name, staged.text)
            self.start_again()
        else:
            search.is_staged = True
        return True

    def _chunks(self, shard: int) -> list[tuple[int, int]]:
        spans = self._layout.spans[shard].items()
        return [
            (index, start) for index, span in spans for start, _ in self._layout.tensors[index].chunks(*span)
        ]

    def _commit(self, search: _Search, sent: m.CopyHeld) -> None:
        record = self._record
        lost = record.hollow[search.shard]
        version = record.version + 1
        chunks = zip(self._chunks(search.shard), sent.chunks or [], strict=True)
        gaps = [m.Gap(*chunk, since, version) for chunk, since in chunks if since < lost]
        self._search = None
        self._log.append(
            m.Refill(self._key, version, search.shard, search.gift, gaps, self._host.unix_time())
        )
        text = (
            f"Version {version} of state {record.name!r} has shard {search.shard}'s part from a worker's copy"
        )
        if sent.version < lost:
            text += (
                f" of version {sent.version}. There it lacks what came up to version {lost}, "
                "but for the syncs that are still under way"
            )
            for sender in self._roster.senders:
                self._roster.tell(sender, m.Notice(f"{text}."))
        logger.warning("%s.", text)
        self._refilled()
