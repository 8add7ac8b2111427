"""Output for a console that may block, as a pager does, or fail."""

import os
import select
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MEMORY_BYTES = 1 << 20


class Spool:
    """Writes to a descriptor on a thread of its own, so that `put` never waits for the reader.

    What the reader has yet to take is, in this order: the block being written, `_held`, and `_file` from
    `_taken` to `_stored`. That file has no name, and lies in `directory`.
    """

    def __init__(self, descriptor: int, directory: Path, failed: Callable[[OSError], None]) -> None:
        self._descriptor = descriptor
        self._directory = directory
        self._failed = failed
        self._held = bytearray()
        self._file: BinaryIO | None = None
        self._taken = 0
        self._stored = 0
        self._unwritten = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, daemon=True).start()

    def put(self, text: bytes) -> None:
        with self._changed:
            if not self._file and len(self._held) < MEMORY_BYTES:
                self._held += text
            elif not self._store(text):
                return
            self._unwritten += len(text)
            self._changed.notify_all()

    def wait(self, seconds: float | None) -> None:
        """Until the reader has everything."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, seconds)

    def _store(self, text: bytes) -> bool:
        """With the disk full too, the text is dropped. The logs are on that disk, and report it."""
        with suppress(OSError):
            file = self._file or tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
            if os.pwrite(file.fileno(), text, self._stored) == len(text):
                self._file = file
                self._stored += len(text)
                return True
        return False

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._unwritten)
            if self._held:
                block = bytes(self._held)
                self._held.clear()
                return block
            assert self._file
            block = os.pread(self._file.fileno(), min(MEMORY_BYTES, self._stored - self._taken), self._taken)
            self._taken += len(block)
            if self._taken == self._stored:
                self._file.close()
                self._file = None
                self._taken = self._stored = 0
            return block

    def _write_forever(self) -> None:
        while True:
            block = self._take()
            try:
                self._write(memoryview(block))
            except OSError as error:
                self._failed(error)
            with self._changed:
                self._unwritten -= len(block)
                self._changed.notify_all()

    def _write(self, block: memoryview) -> None:
        while block:
            try:
                block = block[os.write(self._descriptor, block) :]
            except BlockingIOError:  # another program that shares the descriptor has set O_NONBLOCK
                select.select([], [self._descriptor], [])
