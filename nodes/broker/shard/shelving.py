"""A shard's part in keeping versions: writing, checking, reading and deleting its files."""

from collections.abc import Callable
from functools import partial

from ....protocol.errors import StorageError
from ....protocol.messages import Checked, Shelved
from ....runtime.lane import NEVER_INLINE, Lane
from ....runtime.stopwatch import Stopwatch
from ....runtime.storage.disk import KeptArrays, KeptKey, Shelf
from .state import ServedState


class Shelving:
    """Owns the shelf. Each use of it is a job in the state's lane.

    So a version is written straight from the arrays, and is on the disk before a later merge or checkpoint.
    A replay writes what a crash cut short. A file that a rollback read is *pinned* until a checkpoint is past
    that entry, since a replay reads it again.
    """

    def __init__(self, shelf: Shelf | None, stopwatch: Stopwatch) -> None:
        self._shelf = shelf
        self._stopwatch = stopwatch
        self._held = shelf.listed() if shelf else set()
        self._pinned: dict[KeptKey, int] = {}  # with the index of the last entry that read it
        self._unwanted: dict[KeptKey, Lane] = {}  # though pinned
        self._report: Callable[[Shelved | Checked], None] | None = None  # None in a replay
        self._failure = ""  # of the last write

    def start(self, states: dict[int, ServedState], report: Callable[[Shelved | Checked], None]) -> None:
        self._report = report
        wanted = {(key, kept.version) for key, state in states.items() for kept in state.record.kept.versions}
        for key in self._held - wanted:  # a crash has left them
            self._remove(key, Lane(None))

    def keep(self, state: ServedState) -> None:
        """Its newest version. What the codec holds back is left out, as the workers' part of that is."""
        key = state.key, state.record.version
        # Files are written in order, so one that is missing below a later one is no longer wanted.
        is_done = self._report is None and any(held[0] == key[0] and held >= key for held in self._held)
        # A slice of a later entry was copied only after this write had been tried.
        if not state.can_serve or is_done or state.span.awaited:
            return

        def write() -> str:
            assert self._shelf
            arrays = {
                tensor: {name: array for name, array in own.items() if name != "remainder"}
                for tensor, own in state.span.arrays.items()
            }
            try:
                self._shelf.put(key, arrays)
            except StorageError as error:
                return str(error)
            return ""

        def written(result: tuple[str, float]) -> None:
            self._failure, seconds = result
            (self._held.discard if self._failure else self._held.add)(key)
            self._tell(state.key, wanted, seconds)

        wanted = [kept.version for kept in state.record.kept.versions]
        state.lane.add(None, partial(self._stopwatch.timed, write), NEVER_INLINE, written)

    def announce(self, state: ServedState) -> None:
        """For a leader that may have restarted."""
        if state.can_serve and (wanted := [kept.version for kept in state.record.kept.versions]):
            state.lane.then(partial(self._tell, state.key, wanted, 0.0))

    def _tell(self, state: int, wanted: list[int], seconds: float) -> None:
        if self._report:
            missing = [version for version in wanted if (state, version) not in self._held]
            self._report(Shelved(state, wanted[-1], missing, self._failure, seconds))

    def forget(self, state: ServedState, versions: list[int]) -> None:
        for version in versions:
            self._remove((state.key, version), state.lane)

    def forget_all(self, state: ServedState) -> None:
        self.forget(state, [kept.version for kept in state.record.kept.versions])

    def _remove(self, key: KeptKey, lane: Lane) -> None:
        if key in self._pinned:
            self._unwanted[key] = lane
        elif self._shelf:
            lane.add(None, partial(self._shelf.remove, key), NEVER_INLINE, lambda _: self._held.discard(key))

    # Reading

    def read(self, state: int, version: int, into: KeptArrays | None = None) -> KeptArrays:
        assert self._shelf
        return self._shelf.get((state, version), into)

    def check(self, state: ServedState, version: int, rollback: int) -> None:
        """Read all of it, since a shard that cannot execute a rollback cannot go on."""

        def problem() -> str:
            try:
                self.read(state.key, version, into={})
            except StorageError as error:
                return str(error)
            return ""

        if report := self._report:
            state.lane.add(
                None, problem, NEVER_INLINE, lambda text: report(Checked(state.key, rollback, text))
            )

    def roll_back(self, state: ServedState, version: int, index: int) -> None:
        def read(into: KeptArrays) -> KeptArrays:
            try:
                return self.read(state.key, version, into)
            except StorageError as error:
                raise StorageError(
                    f"{error} The rollback to version {version} needs it. Restore it from a copy."
                ) from None

        self._pinned[state.key, version] = index
        state.roll_back(read, state.record.kept.get(version).rule)

    @property
    def has_pins(self) -> bool:
        return bool(self._pinned)

    def unpin(self, checkpointed_index: int) -> None:
        for key, index in list(self._pinned.items()):
            if index <= checkpointed_index:
                del self._pinned[key]
                if lane := self._unwanted.pop(key, None):
                    self._remove(key, lane)
