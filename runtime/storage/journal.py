"""One segment of the journal: checksummed records, and seals that say how much has been synced.

A crash can leave anything after the last sync, holes included, so a good record that follows a bad
one proves nothing. A seal does: it is written only after the sync that it reports.
"""

import os
import struct
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_intdigest

from ...protocol.errors import StorageError
from .appending import Appender
from .disk import Extent
from .files import File, damaged, explained, flush, write_atomically

_MAGIC = b"syncline"
_HEADER = struct.Struct("<8s16sQQ8s")  # magic, store id, segment, size of the previous segment, salt
_CHECKSUM = struct.Struct("<Q")
_RECORD = struct.Struct("<IIQ")  # size, its complement, checksum
_SEAL = struct.Struct("<8sQQ")  # salt, bytes synced, checksum
_START = _HEADER.size + _CHECKSUM.size
_MAX_RECORD_BYTES = 0xFFFF_FFFF
_BLOCK_BYTES = 1 << 20
_SPILL_FILE_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class _FileExtent:
    """It keeps its file open."""

    segment: int
    size: int
    _file: File
    _offset: int

    def read(self, start: int, size: int) -> bytes:
        if not 0 <= start <= start + size <= self.size:
            raise StorageError(f"Bytes {start} to {start + size} are outside a record of {self.size} bytes.")
        with explained("read", self._file.path):
            data = self._file.read(self._offset + start, size)
        if len(data) < size:
            raise damaged(self._file.path, "it was cut short while in use")
        return data


class Segment:
    """One thread at a time writes to it."""

    def __init__(self, path: Path, store_id: str, number: int, *, read_only: bool = False) -> None:
        self.number = number
        self.size = _START
        self._synced = _START
        self._sealed = _START  # the size at which there is nothing new to sync
        self._file = File(os.open(path, os.O_RDONLY if read_only else os.O_RDWR), path)
        self._appender = Appender(self._file)
        header = self._file.read(0, _START)
        if header[_HEADER.size :] != _CHECKSUM.pack(xxh3_64_intdigest(header[: _HEADER.size])):
            raise damaged(path, "its header fails its checksum")
        magic, owner, found, previous_size, salt = _HEADER.unpack_from(header)
        if (magic, owner.hex(), found) != (_MAGIC, store_id, number):
            raise damaged(path, f"it is segment {found} of store {owner.hex()}, not {number} of {store_id}")
        self.previous_size: int = previous_size
        self._salt: bytes = salt

    @classmethod
    def create(cls, path: Path, store_id: str, number: int, previous_size: int) -> "Segment":
        header = _HEADER.pack(_MAGIC, bytes.fromhex(store_id), number, previous_size, os.urandom(8))
        write_atomically(path, [header, _CHECKSUM.pack(xxh3_64_intdigest(header))])
        return cls(path, store_id, number)

    @staticmethod
    def is_empty(path: Path) -> bool:
        return path.stat().st_size <= _START

    def append(self, record: bytes | memoryview, cached: bool) -> Extent:
        view = memoryview(record).cast("B") if len(record) else b""
        size = len(view)
        if size > _MAX_RECORD_BYTES:
            raise StorageError(
                f"A record of {size} bytes is over the journal's limit of {_MAX_RECORD_BYTES}."
            )
        start = self.size
        header = _RECORD.pack(size, size ^ _MAX_RECORD_BYTES, self._checksum(view, start))
        self.size = self._appender.write(start, header, view, cached)
        return _FileExtent(self.number, size, self._file, start + _RECORD.size)

    def sync(self) -> None:
        if self.size != self._sealed:
            flush(self._file.descriptor)
            self._synced = self.size
            self.size = self._sealed = self._file.write(self.size, self._seal(self.size, self.size))

    def uncache(self) -> None:
        """Free the page cache of what is synced. It is seldom read, and would push out the user's data."""
        if sys.platform == "linux":
            os.posix_fadvise(self._file.descriptor, 0, self._synced, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        """Sync the last seal too."""
        self.sync()
        if self._synced < self.size:
            flush(self._file.descriptor)
            self._synced = self.size

    def read(self, final_size: int | None) -> Iterator[tuple[Extent, bytes]]:
        """Yield the good records. Only the newest segment, which has no final size, may be torn."""
        length = os.fstat(self._file.descriptor).st_size
        while self.size < length:
            start = self.size
            head = self._file.read(start, _SEAL.size)
            if (synced := self._synced_by(head, start)) is not None:
                self.size = start + _SEAL.size
                self._synced = synced
                if synced == start:
                    self._sealed = self.size
            elif (record := self._record_at(head, start, length)) is not None:
                self.size = start + _RECORD.size + len(record)
                yield _FileExtent(self.number, len(record), self._file, start + _RECORD.size), record
            else:
                break
        if self.size < length and (final_size is not None or self._is_sealed_past(self.size, length)):
            raise damaged(
                self._file.path, f"the record at byte {self.size} was synced, but fails its checksum"
            )
        if final_size not in (None, length):
            raise damaged(self._file.path, f"it has {length} bytes, but {final_size} were written")

    def mend(self) -> None:
        """After read(): cut off a torn tail, and make the rest durable."""
        if os.fstat(self._file.descriptor).st_size > self.size:
            os.ftruncate(self._file.descriptor, self.size)
        # After a failed fsync, Linux keeps the lost pages in its cache and calls them clean.
        if self._sealed < self.size:
            for offset in range(self._synced, self.size, _BLOCK_BYTES):
                self._file.write(offset, self._file.read(offset, _BLOCK_BYTES))
        flush(self._file.descriptor)
        self.sync()

    def _checksum(self, data: bytes | memoryview, offset: int) -> int:
        # Seeded by place, so bytes that are right in another segment or at another offset are wrong here.
        return xxh3_64_intdigest(data, int.from_bytes(self._salt, "little") ^ offset)

    def _seal(self, synced: int, offset: int) -> bytes:
        return _SEAL.pack(self._salt, synced, self._checksum(_CHECKSUM.pack(synced), offset))

    def _synced_by(self, head: bytes, offset: int) -> int | None:
        if len(head) < _SEAL.size or not head.startswith(self._salt):
            return None
        synced: int = _SEAL.unpack(head)[1]
        return synced if head == self._seal(synced, offset) else None

    def _record_at(self, head: bytes, offset: int, length: int) -> bytes | None:
        if len(head) < _RECORD.size:
            return None
        size, complement, checksum = _RECORD.unpack_from(head)
        if size ^ complement != _MAX_RECORD_BYTES or offset + _RECORD.size + size > length:
            return None
        record = self._file.read(offset + _RECORD.size, size)
        return record if self._checksum(record, offset) == checksum else None

    def _is_sealed_past(self, damage: int, length: int) -> bool:
        for offset in range(damage, length, _BLOCK_BYTES):
            block = self._file.read(offset, _BLOCK_BYTES + _SEAL.size)
            at = -1
            while (at := block.find(self._salt, at + 1)) >= 0:
                if (self._synced_by(block[at : at + _SEAL.size], offset + at) or 0) > damage:
                    return True
        return False


class Spill:
    """Nameless temporary files, by default where TMPDIR says. A file goes with its last extent."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        self._current: weakref.ref[File] | None = None
        self._size = 0

    def append(self, record: bytes | memoryview) -> Extent:
        view = memoryview(record).cast("B") if len(record) else b""
        directory = self._directory or Path(tempfile.gettempdir())
        hint = "" if self._directory else " (TMPDIR says where)"
        with explained(f"write a temporary file{hint} in", directory):
            file = self._current() if self._current else None
            if file is None or self._size >= _SPILL_FILE_BYTES:
                with tempfile.TemporaryFile(buffering=0, dir=directory) as nameless:
                    file = File(os.dup(nameless.fileno()), directory)
                self._current = weakref.ref(file)
                self._size = 0
            start = self._size
            self._size = file.write(start, view)
        return _FileExtent(0, len(view), file, start)
