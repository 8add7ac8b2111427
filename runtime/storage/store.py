"""A broker's directory: a lock, a manifest, journal segments and a checkpoint. See docs/storage.md."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from ...protocol.errors import StorageError
from ..system import ASK_INSTEAD, at_fork, require_posix
from .checkpoint import read_checkpoint, write_checkpoint
from .disk import Checkpoint, Extent, KeptArrays, Slice
from .files import RESTORE, UNFINISHED, File, damaged, explained, flush_directory, write_atomically
from .journal import Segment
from .shelf import FileShelf
from .slices import SliceFiles

if sys.platform != "win32":
    import fcntl
FORMAT = 7  # each only adds to the one before
_MANIFEST = "store.json"
_CHECKPOINT = "checkpoint.safetensors"
_LOCK = "lock"
_SEGMENT = re.compile(r"journal-([0-9]{10})")
_MAX_MANIFEST_BYTES = 1 << 16


class _Format(msgspec.Struct):
    format: int


class _Manifest(_Format):
    """Says which files must exist. It is written after them, so it may lag behind but never runs ahead."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    segment: Annotated[int, msgspec.Meta(ge=1, lt=10**10)]
    checkpoint: bool


_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    # A lock lives while any copy of its descriptor does, and a data loader's child may outlive the broker.
    for store in _stores:
        store._lock = None


at_fork(after_in_child=_drop_inherited_locks)


def _in_use(directory: Path) -> StorageError:
    return StorageError(
        f"{directory} is in use by another broker. Stop that first, or reach it with --broker, "
        "which takes the file `invite` in a run's directory."
    )


@contextmanager
def watching(directories: Iterable[str | os.PathLike[str]], *, must_rest: bool) -> Iterator[None]:
    """Notice a broker whose lock does not reach this node, by its writes.

    What is read beside it either passes every check, and is a true version, or looks damaged though it is
    not. A copy that is to replace the directories `must_rest`: a true version is not enough for that.
    """
    before = {Path(directory): _listing(directory) for directory in directories}

    def check() -> None:
        for directory, listing in before.items():
            if _listing(directory) != listing:
                raise _in_use(directory) from None

    try:
        yield
    except (StorageError, OSError):
        check()
        raise
    if must_rest:
        check()


def _listing(directory: str | os.PathLike[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for path in Path(directory).glob("journal-*"):
        with suppress(OSError), path.open("rb") as file:  # NFS renews what it has cached only at an open
            status = os.fstat(file.fileno())
            found[path.name] = (status.st_size, status.st_mtime_ns)
    return found


class Store:
    """Use in this order: load(), records() to its end, then the writing methods.

    One that is `read_only` changes nothing, not even a torn tail: where `flock` is local to a node, a broker
    that it cannot see may be writing there.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, read_only: bool = False, must_exist: bool = False
    ) -> None:
        require_posix("Reading a broker's directory", ASK_INSTEAD)
        self.directory = Path(directory).absolute()
        self.segment = 0
        self._read_only = read_only
        self._lock: File | None = None
        self._open: Segment | None = None
        self._first: int | None = None  # the oldest kept segment; the checkpoint knows it
        self._failure: str | None = None
        self._amending = threading.Lock()
        with explained("open", self.directory):
            if not self._is_made():
                self._claim(may_make=not (read_only or must_exist))
            if read_only:
                self._share_lock()
            else:
                self._take_lock()
            try:
                self._manifest = self._read_manifest() if self._is_made() else self._make()
            except BaseException:
                self.close()
                raise
        self.id: str = self._manifest.id
        self.shelf = FileShelf(self.directory, self.id, read_only)
        self.slices = SliceFiles(self.directory, self.id)

    def load(self, with_arrays: bool = True) -> Checkpoint | None:
        path = self.directory / _CHECKPOINT
        with explained("read", path):
            if not path.exists():
                if self._manifest.checkpoint:
                    raise self._missing(path)
                self._first = 1
                return None
            checkpoint, labels = read_checkpoint(path, None if with_arrays else {})
        if labels.get("store") != self.id:
            raise damaged(path, "it belongs to another store")
        if not re.fullmatch("[1-9][0-9]{0,9}", labels.get("keep_from", "")):
            raise damaged(path, "it does not say where the journal starts")
        self._first = int(labels["keep_from"])
        return checkpoint

    def records(self) -> Iterator[tuple[Extent, bytes]]:
        """Every kept record, oldest first. Nothing on disk changes until all of them have been checked."""
        if self._first is None:
            self.load()
        first = self._first or 1
        with explained("read", self.directory):
            last = max(first, self._manifest.segment, *self._segment_numbers())
            segment = self._open_segment(first)
            for number in range(first + 1, last + 1):
                following = self._open_segment(number)
                yield from segment.read(following.previous_size)
                segment = following
            yield from segment.read(None)
        if self._read_only:
            return
        with self._writing("recover"):
            segment.mend()
            flush_directory(self.directory)  # the last process may have died between a rename and its sync
            self._amend(format=FORMAT, segment=last, checkpoint=(self.directory / _CHECKPOINT).exists())
            for path in self.directory.glob("*" + UNFINISHED):
                path.unlink()
            self._trim(first)
        self._open = segment
        self.segment = last

    def append(self, record: bytes | memoryview, cached: bool = False) -> Extent:
        """Ask for `cached` if the record will be read back soon."""
        with self._writing("append to the journal in"):
            return self._newest().append(record, cached)

    def sync(self) -> None:
        with self._writing("sync the journal in"):
            self._newest().sync()

    def uncache(self) -> None:
        with self._writing("sync the journal in"):
            self._newest().uncache()

    def rotate(self) -> None:
        with self._writing("start a journal segment in"):
            old = self._newest()
            number = self.segment + 1
            old.finish()
            self._open = Segment.create(self._segment_path(number), self.id, number, old.size)
            self._amend(segment=number)
            self.segment = number

    def save(self, checkpoint: Checkpoint, keep_from: int) -> None:
        """Replace the checkpoint, then delete the segments below `keep_from`. May run beside the others."""
        with self._writing("write a checkpoint in"):
            first = min(max(keep_from, self._first or 1), self._newest().number)
            labels = {"store": self.id, "keep_from": str(first)}
            write_checkpoint(self.directory / _CHECKPOINT, checkpoint, labels)
            self._first = first
            self._amend(checkpoint=True)
            self._trim(first)
            self.slices.remove_all_but(checkpoint.sliced)

    def save_slice(self, part: Slice, arrays: KeptArrays) -> None:
        with self._writing("write a checkpoint in"):
            self.slices.write(part, arrays)

    def close(self) -> None:
        try:
            if self._open and self._lock and not self._failure:
                with self._writing("sync the journal in"):
                    self._open.finish()
        finally:
            if self._lock:
                # Closing is not enough while a child is between fork and exec.
                fcntl.flock(self._lock.descriptor, fcntl.LOCK_UN)
            self._lock = self._open = None

    @contextmanager
    def _writing(self, action: str) -> Iterator[None]:
        # A second fsync can succeed although the first one's pages are gone, so one failure is final.
        if self._failure:
            raise StorageError(self._failure)
        if self._read_only or not self._lock:
            why = "open for reading" if self._read_only else "closed"
            raise StorageError(f"Cannot {action} {self.directory}: the store is {why}.")
        try:
            with explained(action, self.directory):
                yield
        except StorageError as error:
            self._failure = str(error)
            raise

    def _newest(self) -> Segment:
        if self._open is None:
            raise StorageError(f"The journal in {self.directory} must be read to its end before any write.")
        return self._open

    def _is_made(self) -> bool:
        return (self.directory / _MANIFEST).exists()

    def _claim(self, may_make: bool) -> None:
        """Make the directory, or check that it holds no more than an interrupted first start leaves."""
        first = self._segment_path(1)
        harmless = {_LOCK, "lost+found", _MANIFEST + UNFINISHED, first.name + UNFINISHED}
        if first.exists() and Segment.is_empty(first):
            harmless.add(first.name)
        names = sorted(set(os.listdir(self.directory)) - harmless) if self.directory.exists() else []
        if _MANIFEST in names:
            return  # another broker has just made it; the lock decides
        if any(name == _CHECKPOINT or _SEGMENT.fullmatch(name) for name in names):
            raise self._missing(self.directory / _MANIFEST)
        if not may_make:
            raise StorageError(f"{self.directory} is not a broker's directory: it has no {_MANIFEST}.")
        if names:
            raise StorageError(
                f"{self.directory} is not a broker's directory, and is not empty (it has {names[0]!r}). "
                "Name a new or empty directory."
            )
        made = [path for path in (self.directory, *self.directory.parents) if not path.exists()]
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        for path in made:
            flush_directory(path.parent)

    def _take_lock(self) -> None:
        path = self.directory / _LOCK
        _stores.add(self)
        self._lock = File(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), path)
        try:
            fcntl.flock(self._lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock = None
            raise StorageError(
                f"{self.directory} is in use by another broker. Stop that one, or name another directory."
            ) from None

    def _share_lock(self) -> None:
        """Keep brokers out, if there is a lock file and the file system has locks."""
        path = self.directory / _LOCK
        _stores.add(self)
        try:
            lock = File(os.open(path, os.O_RDONLY), path)
            fcntl.flock(lock.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(self.directory) from None
        except OSError:
            return
        self._lock = lock

    def _make(self) -> _Manifest:
        manifest = _Manifest(FORMAT, os.urandom(16).hex(), segment=1, checkpoint=False)
        Segment.create(self._segment_path(1), manifest.id, 1, previous_size=0)
        self._write_manifest(manifest)
        return manifest

    def _read_manifest(self) -> _Manifest:
        path = self.directory / _MANIFEST
        with path.open("rb") as file:
            text = file.read(_MAX_MANIFEST_BYTES).removeprefix(b"\xef\xbb\xbf")
        try:
            found = msgspec.json.decode(text, type=_Format).format
            if 1 <= found <= FORMAT:
                return msgspec.json.decode(text, type=_Manifest)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise damaged(path, "it cannot be parsed") from None
        raise StorageError(
            f"{self.directory} has storage format {found}, but this syncline reads formats 1 to {FORMAT}. "
            "Upgrade syncline, or name another directory."
        )

    def _write_manifest(self, manifest: _Manifest) -> None:
        write_atomically(self.directory / _MANIFEST, [msgspec.json.encode(manifest) + b"\n"])

    def _amend(self, **fields: int) -> None:
        with self._amending:
            manifest = msgspec.structs.replace(self._manifest, **fields)
            if manifest != self._manifest:
                self._write_manifest(manifest)
                self._manifest = manifest

    def _segment_path(self, number: int) -> Path:
        return self.directory / f"journal-{number:010}"

    def _segment_numbers(self) -> list[int]:
        return [int(match[1]) for name in os.listdir(self.directory) if (match := _SEGMENT.fullmatch(name))]

    def _open_segment(self, number: int) -> Segment:
        path = self._segment_path(number)
        if not path.exists():
            raise self._missing(path)
        return Segment(path, self.id, number, read_only=self._read_only)

    def _trim(self, first: int) -> None:
        for number in self._segment_numbers():
            if number < first:
                self._segment_path(number).unlink()

    @staticmethod
    def _missing(path: Path) -> StorageError:
        return StorageError(f"{path} is missing. Nothing was changed. {RESTORE}")
