"""One writer for each place. Workers cannot know which of them share a disk, so they meet on it."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

from ...runtime.ranks import rank
from ..training.crew import Crew

_FOLDER = ".syncline-writes"  # beside what is written: a lock, and a mark for each name


class Stamp(NamedTuple):
    state: int
    version: int


class _Mark(NamedTuple):
    state: int
    version: int
    serial: int  # a script may write one version twice, with a change in between
    time: float


class Writers:
    """The first to come writes under the folder's lock, and leaves a mark. If it dies, the next writes."""

    def __init__(self) -> None:
        self.crew = Crew()
        self._began = time.time()  # an earlier start of the script may have written something else
        self._counts = Counter[tuple[Path, Stamp]]()
        self._lock: FileLock | None = None
        self._due: tuple[Path, _Mark] | None = None

    @contextmanager
    def turn(self, path: str | os.PathLike[str], stamp: Stamp) -> Iterator[bool]:
        """Whether this worker is to write. Inside another turn, it is."""
        if self.is_writing:
            yield True
            return
        try:
            yield self.claim(path, stamp)
            self.note_written()
        finally:
            self.release()

    def claim(self, path: str | os.PathLike[str], stamp: Stamp) -> bool:
        if "://" in str(path):  # an object store has no locks, and is the same for all
            return bool(self.crew.together("save", lambda: rank() == 0))
        place = Path(path).absolute()
        self._counts[place, stamp] += 1
        mine = _Mark(*stamp, self._counts[place, stamp], time.time())

        def is_unwritten() -> bool:
            self._lock_folder(place.parent)
            found = _read(place)
            return not (found and found.time >= self._began and found[0] == mine[0] and found[:3] >= mine[:3])

        if is_mine := self.crew.together("save", is_unwritten):
            self._due = place, mine
        else:
            self.release()
        return is_mine

    @property
    def is_writing(self) -> bool:
        return self._due is not None

    def hold(self, folder: str | os.PathLike[str]) -> None:
        self.crew.together("save", lambda: self._lock_folder(Path(folder)))

    def _lock_folder(self, folder: Path) -> None:
        self.release()
        (folder / _FOLDER).mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / _FOLDER / "lock")
        self._lock.acquire()

    def note_written(self) -> None:
        if self._due and self._lock:
            place, mark = self._due
            _mark_of(place).write_bytes(msgspec.json.encode(mark._replace(time=time.time())))

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = self._due = None

    def is_of(self, path: str | os.PathLike[str], state: int) -> bool:
        """Whether a worker of this state has written the path in full, and it is still there."""
        found = _read(Path(path))
        return bool(found and found.state == state and os.path.exists(path))


def _mark_of(place: Path) -> Path:
    return place.parent / _FOLDER / f"{place.name}.mark"


def _read(place: Path) -> _Mark | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_mark_of(place).read_bytes(), type=_Mark)
    return None
