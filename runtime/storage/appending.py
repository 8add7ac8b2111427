"""Gets a journal's large records to the disk as they arrive, so that the sync a commit waits for is short."""

import ctypes
import errno
import mmap
import os
import sys
from contextlib import suppress

from .files import File

_LARGE_BYTES = 256 << 10 if sys.platform == "linux" else 1 << 62
_PAGE = mmap.PAGESIZE
_BUFFER_BYTES = 2 << 20  # one huge page
_SYNC_FILE_RANGE_WRITE = 2


class Appender:
    """Neither way of writing makes anything durable. Only a sync does, and it reports what they lost."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._direct: tuple[File, memoryview] | None = None
        self._refused = False

    def write(self, offset: int, header: bytes, record: bytes | memoryview, cached: bool) -> int:
        """Returns the offset after the record. One that will be read back should stay `cached`."""
        if len(record) < _LARGE_BYTES:
            return self._file.write(offset, header, record)
        if not (cached or self._refused):
            try:
                return self._write_direct(offset, header, record)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOENT):
                    raise
                self._refused = True  # by this file system, or for want of /proc
        end = self._file.write(offset, header, record)
        span = ctypes.c_int64(offset), ctypes.c_int64(end - end % _PAGE - offset)
        ctypes.CDLL(None).sync_file_range(self._file.descriptor, *span, _SYNC_FILE_RANGE_WRITE)
        return end

    def _write_direct(self, offset: int, header: bytes, record: bytes | memoryview) -> int:
        """Whole pages bypass the cache, at half the CPU. The two ends share pages with other records."""
        direct, buffer = self._direct = self._direct or self._open_direct()
        first = -(offset + len(header)) % _PAGE
        last = len(record) - (len(record) - first) % _PAGE
        offset = self._file.write(offset, header, record[:first])
        for start in range(first, last, len(buffer)):
            size = min(len(buffer), last - start)
            buffer[:size] = record[start : start + size]
            offset = direct.write(offset, buffer[:size])
        return self._file.write(offset, record[last:])

    def _open_direct(self) -> tuple[File, memoryview]:
        # Not by its path, which may lead to another file by now.
        same = f"/proc/self/fd/{self._file.descriptor}"
        direct = File(os.open(same, os.O_WRONLY | os.O_DIRECT), self._file.path)
        aligned = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError):
            aligned.madvise(mmap.MADV_HUGEPAGE)
        return direct, memoryview(aligned)
