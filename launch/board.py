"""A history as a file of TensorBoard's scalars, whose step is the version."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..protocol.errors import Error, StorageError
from ..protocol.history import HistoryRow, HistoryRows
from ..protocol.text import printable_apart


class Board:
    """Adds one file to a directory. It begins with a restart, so TensorBoard drops what earlier ones hold."""

    def __init__(self, directory: Path) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise Error(
                f"--tensorboard needs TensorBoard ({error}). Install it: pip install 'syncline[tensorboard]'"
            ) from None
        self._event = Event
        self._writer = RecordWriter
        self._newest: dict[str, tuple[int, str]] = {}  # by tag: the last step and value written
        # TensorBoard reads a directory's files in the order of their names.
        self._path = directory / f"events.out.tfevents.{time.time():.6f}.syncline.{os.getpid()}"
        self._is_begun = False
        self.versions = 0

    def write(self, history: HistoryRows) -> None:
        """It may be given rows again, as they change."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                writer = self._writer(file)
                for fields in self._events(history):
                    writer.write(self._event(**fields).SerializeToString())
        except OSError as error:
            cause = error.strerror or error
            raise StorageError(f"Cannot write {self._path}: {cause}. Give another directory.") from None

    def _events(self, history: HistoryRows) -> Iterator[dict[str, Any]]:
        if not self._is_begun:
            self._is_begun = True
            yield {"wall_time": time.time(), "file_version": "brain.Event:2"}
            yield {"wall_time": time.time(), "step": 0, "session_log": {"status": "START"}}
        tags = list(map(printable_apart, history.names))
        for row in history.rows:
            if values := list(self._news(row, tags)):
                yield {
                    "wall_time": row.time or time.time(),
                    "step": row.version,
                    "summary": {"value": values},
                }

    def _news(self, row: HistoryRow, tags: list[str]) -> Iterator[dict[str, Any]]:
        """A step below a tag's last would make TensorBoard drop the later ones."""
        values = {"samples": row.samples, "loss": row.loss}
        values |= {tags[place]: value for place, value in row.values.items()}
        for tag, value in values.items():
            last = self._newest.get(tag, (-1, ""))
            point = (row.version, repr(value))  # NaN equals itself as text
            if value is not None and row.version >= last[0] and point != last:
                self._newest[tag] = point
                self.versions += tag == "samples"
                yield {"tag": tag, "simple_value": value}
