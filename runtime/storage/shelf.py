"""A shard's kept versions: a file for each, in the form of a checkpoint."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import StorageError
from .checkpoint import read_checkpoint, write_checkpoint
from .disk import Checkpoint, KeptArrays, KeptKey, flat, nested
from .files import spare_bytes

_NAME = re.compile(r"kept-([0-9a-f]{16})-([0-9]+)\.safetensors")
# A journal or a checkpoint that finds no room ends the broker. They take up to 4 times a kept version.
_ROOM_FACTOR = 5


class FileShelf:
    """One that is `read_only` holds in memory what a replay gives it, and changes no file."""

    def __init__(self, directory: Path, store: str, read_only: bool) -> None:
        self._directory = directory
        self._store = store
        self._read_only = read_only
        self._unwritten: dict[KeptKey, KeptArrays] = {}

    def listed(self) -> set[KeptKey]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self._directory)))
        return {(int(match[1], 16), int(match[2])) for match in matches}

    def put(self, key: KeptKey, arrays: KeptArrays) -> None:
        named = flat(arrays)
        if self._read_only:
            self._unwritten[key] = nested({name: array.copy() for name, array in named.items()})
            return
        try:
            if spare_bytes(self._directory) < _ROOM_FACTOR * sum(array.nbytes for array in named.values()):
                raise OSError(errno.ENOSPC, "")
            write_checkpoint(self._path(key), Checkpoint(b"", named), self._labels(key))
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = (
                "is nearly full. Free some space, or lower --keep" if is_full else f"says: {error.strerror}"
            )
            raise StorageError(f"The disk of {self._directory} {cause}.") from None

    def get(self, key: KeptKey, into: KeptArrays | None = None) -> KeptArrays:
        if key in self._unwritten:
            return self._unwritten[key]
        path = self._path(key)
        try:
            checkpoint, labels = read_checkpoint(path, None if into is None else flat(into))
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
        except StorageError:
            raise StorageError(f"{path} is damaged.") from None
        if labels != self._labels(key):
            raise StorageError(f"{path} is another store's or another version's.")
        return nested(checkpoint.arrays)

    def remove(self, key: KeptKey) -> None:
        self._unwritten.pop(key, None)
        if not self._read_only:
            with suppress(OSError):  # the next start tries again
                self._path(key).unlink()

    def _path(self, key: KeptKey) -> Path:
        return self._directory / f"kept-{key[0]:016x}-{key[1]}.safetensors"

    def _labels(self, key: KeptKey) -> dict[str, str]:
        return {"store": self._store, "state": str(key[0]), "version": str(key[1])}
