"""A fetch on its way: which patch frames are new, and when all have come."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ...protocol.messages import NO_VERSION, Begin, Fetch, Patch


class Download(ABC):
    """Remembers how far each shard's stream got, so that asking again repeats no patch."""

    rows: dict[int, bytes] | None = None
    kept: int | None = None  # the version that is wanted, if not the newest
    lacks: dict[int, list[int]] | None = None  # by shard, if it holds all other parts of version 0
    is_joining = False

    def __init__(self, shards: Iterable[int], version: int = NO_VERSION) -> None:
        self._held = dict.fromkeys(shards, version)
        self._part = dict.fromkeys(self._held, 0)  # of the version after the one held
        self._begun: dict[int, int] = {}  # with the size of each shard's answer
        self.arrived_bytes = 0  # of those answers
        self.request: int | None = None  # None until it has been asked for on the present links
        self.answer: Begin | None = None  # the newest of the shards'
        self.completed_at = 0.0  # when it last was

    @abstractmethod
    def _take(self, shard: int, patch: Patch) -> None: ...

    @property
    def version(self) -> int:
        return min(self._held.values())

    @property
    def complete(self) -> bool:
        if self.answer is None or len(self._begun) < len(self._held):
            return False
        # A shard that has missed an entry answers with an older version, until a ping gives it away.
        return set(self._held.values()) == {self.answer.version}

    @property
    def size(self) -> int:
        """0 until every shard has begun to answer."""
        return sum(self._begun.values()) if len(self._begun) == len(self._held) else 0

    def restart(self) -> None:
        self.arrived_bytes = 0
        self.request = self.answer = None
        self._begun.clear()

    def forget(self) -> None:
        """Make the next fetch a lossless one."""
        self._held = dict.fromkeys(self._held, NO_VERSION)

    def fetch(self, request: int, sender: int) -> Fetch:
        self.request = request
        have = self.version if self.kept is None else NO_VERSION
        return Fetch(request, sender, have, self.rows, self.kept, self.lacks, self.is_joining)

    def begin(self, shard: int, begin: Begin) -> None:
        self.answer = max(begin, self.answer or begin, key=lambda each: each.version)
        self._begun[shard] = begin.size
        if begin.whole:
            self._held[shard] = NO_VERSION
            self._part[shard] = 0

    def accept(self, shard: int, patch: Patch) -> bool:
        """False if a frame went missing before this one."""
        assert self.answer
        self.arrived_bytes += len(patch.data)
        held = self._held[shard]
        expected = (self.answer.version if held == NO_VERSION else held + 1, self._part[shard])
        if (patch.version, patch.part) == expected:
            self._held[shard], self._part[shard] = (
                (patch.version, 0) if patch.last else (held, patch.part + 1)
            )
            self._take(shard, patch)
        return (patch.version, patch.part) <= expected
