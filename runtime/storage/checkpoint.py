"""A checkpoint file: safetensors whose last tensor is a checksum of every byte before it.

The bytes are streamed here, not by the safetensors library, so that one pass hashes and writes
them with no copy and without holding the GIL.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from ...protocol.errors import StorageError
from .disk import Checkpoint
from .files import damaged, write_atomically

_PREFIX = "array/"
_BLOCK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _TensorHeader(msgspec.Struct):
    dtype: str
    shape: tuple[int]
    data_offsets: tuple[int, int]


def write_checkpoint(path: Path, checkpoint: Checkpoint, labels: dict[str, str]) -> None:
    # Metadata is a tensor because the header is text, and limited in size.
    tensors = {_PREFIX + name: array for name, array in checkpoint.arrays.items()}
    tensors["meta"] = np.frombuffer(checkpoint.meta, np.uint8)
    header = _header_of({**tensors, "checksum": np.empty(8, np.uint8)}, labels)

    def parts() -> Iterator[bytes | memoryview]:
        checksum = xxh3_64(header)
        yield header
        for array in tensors.values():
            step = _BLOCK_BYTES // array.itemsize
            for start in range(0, array.size, step):
                block = np.ascontiguousarray(array[start : start + step], array.dtype.newbyteorder("<"))
                checksum.update(block.data)
                yield block.view(np.uint8).data
        yield checksum.digest()

    write_atomically(path, parts())


def _header_of(tensors: dict[str, NDArray[Any]], labels: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": labels}
    offset = 0
    for name, array in tensors.items():
        dtype = _DTYPE_NAMES.get(array.dtype.newbyteorder("<"))
        if dtype is None or array.ndim != 1:
            raise StorageError(f"A checkpoint cannot hold {name!r}, a {array.dtype}{list(array.shape)}.")
        entries[name] = _TensorHeader(dtype, (array.size,), (offset, offset + array.nbytes))
        offset += array.nbytes
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise StorageError(
            f"The names of {len(tensors)} arrays are too many for one checkpoint. Use more shards."
        )
    return len(text).to_bytes(8, "little") + text


def read_checkpoint(path: Path) -> tuple[Checkpoint, dict[str, str]]:
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        prefix = file.read(8)
        header_bytes = int.from_bytes(prefix, "little")
        if header_bytes > min(length - 8, _MAX_HEADER_BYTES):
            raise damaged(path, "its header is cut short")
        header = file.read(header_bytes)
        labels, entries = _parse_header(path, header, length - 8 - header_bytes)
        checksum = xxh3_64(prefix + header)
        tensors: dict[str, NDArray[Any]] = {}
        for name, entry in list(entries.items())[:-1]:
            tensors[name] = np.empty(entry.shape, _DTYPES[entry.dtype])
            view = tensors[name].view(np.uint8).data
            for start in range(0, len(view), _BLOCK_BYTES):
                block = view[start : start + _BLOCK_BYTES]
                file.readinto(block)
                checksum.update(block)
        if file.read(9) != checksum.digest():
            raise damaged(path, "it fails its checksum")
    meta = tensors.pop("meta").tobytes()
    return Checkpoint(meta, {name.removeprefix(_PREFIX): array for name, array in tensors.items()}), labels


def _parse_header(
    path: Path, header: bytes, data_bytes: int
) -> tuple[dict[str, str], dict[str, _TensorHeader]]:
    """Accept only tensors that tile the file, so a damaged size can never be allocated."""
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        labels = msgspec.json.decode(raw.pop("__metadata__", b"{}"), type=dict[str, str])
        entries = {name: msgspec.json.decode(entry, type=_TensorHeader) for name, entry in raw.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise damaged(path, "its header cannot be parsed") from None
    offset = 0
    for entry in entries.values():
        if entry.dtype not in _DTYPES or entry.shape[0] < 0:
            raise damaged(path, "its header names an impossible tensor")
        end = offset + entry.shape[0] * _DTYPES[entry.dtype].itemsize
        if entry.data_offsets != (offset, end):
            raise damaged(path, "its tensors do not follow one another")
        offset = end
    if offset != data_bytes:
        raise damaged(path, f"it has {data_bytes} bytes of tensors, but its header promises {offset}")
    if list(entries)[-2:] != ["meta", "checksum"]:
        raise damaged(path, "it does not end with metadata and a checksum")
    return labels, entries
