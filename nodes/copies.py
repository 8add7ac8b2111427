"""A copy: one whole version of a state in one file, which a worker leaves on its host. See docs/storage.md.

Workers write these, so nothing here may need POSIX.
"""

import os
import re
import secrets
import shutil
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from ..protocol.copy_label import CopyLabel
from ..protocol.errors import StorageError, UsageError
from ..protocol.layout import Array, Layout
from ..protocol.messages import Definition
from ..runtime.system import at_fork, replace_file, try_lock
from .snapshot import Snapshot, snapshot_of

FORMAT = 1
_MAGIC = b"synccopy"
_PREFIX = struct.Struct("<8sII")  # magic, format, size of the label
_CHECKSUM_BYTES = 8
_ALIGNMENT = 8
_NAME = re.compile(r"([0-9a-f]{16})-([0-9]+)\.copy")
BLOCK_BYTES = 8 << 20  # synced one by one, so that a journal on the same disk never waits behind more
_RESERVE_BYTES = 2 << 30  # or a tenth of a smaller disk: a journal that finds no room ends its broker
_LOCK_SECONDS = 30.0

_writing = threading.Lock()  # a file's lock does not keep the threads of one process apart


def _reset_lock() -> None:
    global _writing
    _writing = threading.Lock()


at_fork(after_in_child=_reset_lock)


class _Head(msgspec.Struct):
    label: CopyLabel
    definition: Definition


class StateCopy(NamedTuple):
    label: CopyLabel
    definition: Definition
    masters: list[Array]

    def snapshot(self) -> Snapshot:
        layout = self.definition.layout(1)
        return snapshot_of(layout, self.definition, self.masters, self.label.version, self.label.weight)


# Reading


def copies_in(folder: Path) -> list[Path]:
    """The newest of each state last."""
    try:
        found = [match for name in os.listdir(folder) if (match := _NAME.fullmatch(name))]
    except OSError:
        return []
    return [folder / match[0] for match in sorted(found, key=lambda match: (match[1], int(match[2])))]


def read_label(path: Path) -> CopyLabel:
    """Checks only the head of the file. A missing file raises FileNotFoundError."""
    with path.open("rb") as file:
        prefix = file.read(_PREFIX.size)
        size = min(_head_size(prefix, path), os.fstat(file.fileno()).st_size)
        return _parse_head(memoryview(prefix + file.read(max(0, size - len(prefix)))), path).label


def parse_copy(data: bytes | bytearray, path: Path) -> StateCopy:
    """The arrays are views of `data`, which is all of the file."""
    view = memoryview(data)
    head = _parse_head(view, path)
    if xxh3_64_digest(view[:-_CHECKSUM_BYTES]) != view[-_CHECKSUM_BYTES:]:
        raise _damaged(path, "it fails its checksum")
    offset = _head_size(view, path)
    masters = []
    try:
        for tensor in head.definition.layout(1).tensors:
            masters.append(np.frombuffer(view[:-_CHECKSUM_BYTES], tensor.master, tensor.size, offset))
            offset += _padded(tensor.nbytes)
    except (ValueError, UsageError):
        raise _damaged(path, "its tensors are not those that it lists") from None
    return StateCopy(head.label, head.definition, masters)


def _head_size(start: bytes | memoryview, path: Path) -> int:
    if len(start) < _PREFIX.size or start[: len(_MAGIC)] != _MAGIC:
        raise _damaged(path, "it does not begin like a copy")
    _, found, size = _PREFIX.unpack_from(start)
    if found != FORMAT:
        raise StorageError(f"{path} has format {found}, but this syncline reads {FORMAT}. Upgrade syncline.")
    return _PREFIX.size + _padded(size) + _CHECKSUM_BYTES


def _parse_head(view: memoryview, path: Path) -> _Head:
    end = _head_size(view, path) - _CHECKSUM_BYTES
    if xxh3_64_digest(view[:end]) != view[end : end + _CHECKSUM_BYTES]:
        raise _damaged(path, "its head fails its checksum")
    try:
        return msgspec.msgpack.decode(view[_PREFIX.size :][: _PREFIX.unpack_from(view)[2]], type=_Head)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged(path, "its head cannot be parsed") from None


def _damaged(path: Path, how: str) -> StorageError:
    return StorageError(f"{path} is damaged: {how}.")


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


# Writing


def write_copy(
    folder: Path, label: CopyLabel, definition: Definition, masters: Iterable[Array], min_age: float = 0.0
) -> bool:
    """Returns False if it is left to another process: the folder has as new a version, or a younger file.

    A master may come in blocks, of a multiple of 8 bytes but for its last. A file is named by its version,
    and only lower ones are deleted. So even writers that the lock does not keep apart never put an older
    version in the place of a newer.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with _turn(folder, 0 if min_age else _LOCK_SECONDS) as is_alone:
        own = [path for path in copies_in(folder) if path.name.startswith(f"{label.state:016x}-")]
        if (min_age and not is_alone) or (own and _will_do(own[-1], label.version, min_age)):
            return False
        for leftover in folder.glob("*.unfinished") if is_alone else []:
            leftover.unlink(missing_ok=True)
        require_room(folder, Layout.bytes_of(definition.tensors))
        path = folder / f"{label.state:016x}-{label.version}.copy"
        write_whole(path, _parts(_Head(label, definition), masters))
        for older in own:
            if _version_of(older) < label.version:
                with suppress(
                    PermissionError
                ):  # on Windows, while it is being read. The next copy tries again
                    older.unlink(missing_ok=True)
    return True


def require_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(_RESERVE_BYTES, disk.total // 10):
        raise StorageError("the disk is nearly full")


def _version_of(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def _will_do(path: Path, version: int, min_age: float) -> bool:
    try:
        return read_label(path).version >= version or 0 <= time.time() - path.stat().st_mtime < min_age
    except (OSError, StorageError):
        return False


@contextmanager
def _turn(folder: Path, seconds: float) -> Iterator[bool]:
    """False if another process still has its turn after that long. Without locks, all have theirs at once."""
    deadline = time.monotonic() + seconds
    with _writing, (folder / "lock").open("ab") as lock:
        while not (is_ours := try_lock(lock.fileno())) and time.monotonic() < deadline:
            time.sleep(0.02)
        yield is_ours


def _parts(head: _Head, masters: Iterable[Array]) -> Iterator[bytes | memoryview]:
    text = msgspec.msgpack.encode(head)
    start = _PREFIX.pack(_MAGIC, FORMAT, len(text)) + text.ljust(_padded(len(text)), b"\0")
    yield start + xxh3_64_digest(start)
    for master in masters:
        data = master.view(np.uint8).data
        for offset in range(0, len(data), BLOCK_BYTES):
            yield data[offset : offset + BLOCK_BYTES]
        yield bytes(-len(data) % _ALIGNMENT)


def write_whole(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """With a checksum after the parts. The file is all there, or as it was."""
    unfinished = path.with_suffix(f".{secrets.token_hex(8)}.unfinished")
    checksum = xxh3_64()
    try:
        unfinished.touch(0o600)
        with unfinished.open("wb") as file:
            unsynced = 0
            for part in parts:
                checksum.update(part)
                unsynced += file.write(part)
                if unsynced >= BLOCK_BYTES:
                    os.fsync(file.fileno())
                    unsynced = 0
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        replace_file(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    for folder in path.parents[:3]:  # with those that were made for it
        with suppress(OSError):  # not every system can open or sync a directory
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
