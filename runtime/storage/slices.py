"""The slices of a shard's large states: a file for each, in the form of a checkpoint."""

import os
import re
from collections.abc import Container
from pathlib import Path

from .checkpoint import read_checkpoint, read_labels, write_checkpoint
from .disk import Checkpoint, KeptArrays, Slice, flat
from .files import damaged, explained

_NAME = re.compile(r"slice-([0-9a-f]{16})-[0-9]+\.safetensors")


class SliceFiles:
    def __init__(self, directory: Path, store: str) -> None:
        self._directory = directory
        self._store = store

    def path(self, state: int, number: int) -> Path:
        return self._directory / f"slice-{state:016x}-{number}.safetensors"

    def find(self, state: int, number: int) -> Slice | None:
        """Only `read` checks the entry that this gives."""
        path = self.path(state, number)
        with explained("read", path):
            if not path.exists():
                return None
            entry = read_labels(path).get("entry", "")
        if not re.fullmatch("[0-9]{1,19}", entry):
            raise damaged(path, "it does not say which entry it follows")
        return Slice(state, number, int(entry))

    def read(self, part: Slice, into: KeptArrays) -> None:
        path = self.path(part.state, part.number)
        with explained("read", path):
            checkpoint, labels = read_checkpoint(path, wanted := flat(into))
        if labels != self._labels(part) or checkpoint.arrays.keys() != wanted.keys():
            raise damaged(path, "it belongs to another store or another state")

    def write(self, part: Slice, arrays: KeptArrays) -> None:
        path = self.path(part.state, part.number)
        write_checkpoint(path, Checkpoint(b"", flat(arrays)), self._labels(part), is_large=True)

    def remove_all_but(self, states: Container[int]) -> None:
        for name in os.listdir(self._directory):
            if (match := _NAME.fullmatch(name)) and int(match[1], 16) not in states:
                (self._directory / name).unlink()

    def _labels(self, part: Slice) -> dict[str, str]:
        return {"store": self._store} | {name: str(value) for name, value in part._asdict().items()}
