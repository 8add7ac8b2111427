"""Files that survive a power cut: the few system calls that storage is built on."""

import _thread
import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...protocol.errors import StorageError

if sys.platform != "win32":
    import fcntl
UNFINISHED = ".unfinished"
RESTORE = "Restore the directory from a copy, or move it aside to start afresh."
_SLOW_CLOSE_BYTES = 4 << 20
_RESERVE_BYTES = 2 << 30  # or a tenth of a smaller disk


class File:
    """A descriptor that stays open while anything refers to it, so a reader outlives a trim."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self.descriptor = descriptor
        self.path = path

    def __del__(self) -> None:
        # The last close of a deleted file frees its blocks, which is too slow for an event loop.
        # threading.Thread takes locks that a finalizer may already hold.
        status = os.fstat(self.descriptor)
        if status.st_nlink == 0 and status.st_size > _SLOW_CLOSE_BYTES:
            with suppress(RuntimeError):  # no new threads at exit
                _thread.start_new_thread(os.close, (self.descriptor,))
                return
        os.close(self.descriptor)

    def read(self, offset: int, size: int) -> bytes:
        """Shorter than asked only at the end of the file."""
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (more := os.pread(self.descriptor, size - len(data), offset + len(data))):
            data += more
        return data

    def write(self, offset: int, *parts: bytes | memoryview) -> int:
        """Returns the offset after the last part."""
        views = [memoryview(part) for part in parts]
        while views:
            written = os.pwritev(self.descriptor, views, offset)
            offset += written
            while views and written >= len(views[0]):
                written -= len(views.pop(0))
            if views:
                views[0] = views[0][written:]
        return offset


def flush(descriptor: int) -> None:
    """Make a file's bytes and length durable."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # its fsync stops at the drive's cache
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
            os.fsync(descriptor)  # all that this file system offers
    elif sys.platform == "win32":
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)


def flush_directory(directory: Path) -> None:
    if sys.platform == "win32":
        return  # it cannot open one
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def spare_bytes(directory: Path | str) -> int:
    """What is free beyond a reserve, since a journal that finds no room ends the broker."""
    disk = shutil.disk_usage(directory)
    return disk.free - min(_RESERVE_BYTES, disk.total // 10)


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as file:
        offset = 0
        for part in parts:
            offset = file.write(offset, part)


@contextmanager
def replacing(path: Path) -> Iterator[File]:
    """After a crash, `path` has its old content or all of the new."""
    unfinished = path.with_name(path.name + UNFINISHED)
    try:
        file = File(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), unfinished)
        yield file
        flush(file.descriptor)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    flush_directory(path.parent)


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn the operating system's error into one with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space and start the broker again."
        else:
            cause = f"{error.strerror or error}. Check the path, its permissions and the disk."
        raise StorageError(f"Cannot {action} {path}: {cause}") from error


def damaged(path: Path, how: str) -> StorageError:
    return StorageError(f"{path} is damaged: {how}. Nothing was changed. {RESTORE}")
