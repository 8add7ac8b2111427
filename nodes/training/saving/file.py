"""The file of one worker's saved state. docs/resuming.md has the format."""

import json
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from ....protocol.copy_label import are_kin
from ....protocol.errors import StorageError
from ...copies import BLOCK_BYTES, require_room, write_whole
from .trees import Blob, unpack

FORMAT = 1
_MAGIC = b"syncsave"
_PREFIX = struct.Struct("<8sIQ")  # magic, format, size of the JSON
_CHECKSUM_BYTES = 8
_NAME = re.compile(r"([0-9a-f]{16})-[0-9a-f]{8}\.saved")


class DamagedError(StorageError):
    pass


class Packed(NamedTuple):
    tree: Any
    blobs: list[Blob]


class RankFolder:
    """One rank's folder. It has a file for each state and each set of kinds that were saved with it.

    So a script that tries another optimizer overwrites nothing.
    """

    def __init__(self, folder: Path, state: int, kinds: str) -> None:
        self.path = folder
        self._state = state
        self._own = folder / f"{state:016x}-{xxh3_64(kinds.encode()).hexdigest()[:8]}.saved"

    def files(self) -> list[Path]:
        """Those of this state, also from before it was rebuilt. The newest is first."""
        try:
            matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
            paths = [self.path / match[0] for match in matches if are_kin(int(match[1], 16), self._state)]
            return sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path == self._own), reverse=True)
        except OSError:
            return []

    def clear_leftovers(self) -> None:
        """Of a worker that was killed while it wrote."""
        with suppress(OSError):
            for path in self.path.glob(f"{self._state:016x}-*.unfinished"):
                path.unlink()

    def write(self, packed: Packed) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        require_room(self.path, sum(map(len, packed.blobs)))
        write_whole(self._own, _parts(packed))


def _parts(packed: Packed) -> Iterator[bytes]:
    text = json.dumps([[len(blob) for blob in packed.blobs], packed.tree]).encode()
    yield _PREFIX.pack(_MAGIC, FORMAT, len(text)) + text
    for blob in packed.blobs:
        for offset in range(0, len(blob), BLOCK_BYTES):
            # A copy, so that the checksum is of what is written even if the blob's owner changes it.
            yield blob[offset : offset + BLOCK_BYTES].tobytes()


def read_saved(path: Path, device: Any) -> Any:
    with path.open("rb") as file:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise DamagedError("it does not begin like a saved state")
        _, found, size = _PREFIX.unpack(prefix)
        if found != FORMAT:
            raise StorageError(f"it has format {found}, but this syncline reads {FORMAT}")
        rest = os.fstat(file.fileno()).st_size - len(prefix) - size - _CHECKSUM_BYTES
        try:
            text = file.read(size) if rest >= 0 else b""
            sizes, tree = json.loads(text)
            if sum(sizes) != rest or min(sizes, default=0) < 0:
                raise DamagedError("it has the wrong length")
            checksum = xxh3_64(prefix + text)
            blobs = [np.empty(each, np.uint8) for each in sizes]
            for blob in blobs:
                file.readinto(blob.data)
                checksum.update(blob.data)
            if checksum.digest() != file.read():
                raise DamagedError("it fails its checksum")
            return unpack(tree, blobs, device)
        except (ValueError, TypeError, LookupError, RecursionError):
            raise DamagedError("its head cannot be parsed") from None
