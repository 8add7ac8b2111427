"""Temporary files for the frames that a broker's slow readers are still owed."""

import tempfile
import threading
from pathlib import Path

from ...protocol.errors import StorageError
from ...protocol.frames import Frame
from .disk import Extent
from .files import explained, spare_bytes
from .journal import Spill


class ReaderFiles:
    """Any thread may use it. It leaves a reserve free, since a journal that finds none ends the broker."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._spill = Spill(directory)
        self._lock = threading.Lock()

    def park(self, frame: Frame) -> Extent:
        with self._lock, explained("write a temporary file in", self._directory or Path("TMPDIR")):
            directory = self._directory or tempfile.gettempdir()
            if spare_bytes(directory) < 0:
                raise StorageError(f"The disk of {directory} is nearly full. Free some space there.")
            return self._spill.append(frame)
