"""A checkpoint file: safetensors whose last tensor is a checksum of every byte before it.

The bytes are streamed here, not by the safetensors library, so that one pass hashes and writes
them with no copy and without holding the GIL.
"""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from ...protocol.errors import StorageError
from .appending import Appender
from .disk import Checkpoint
from .files import damaged, replacing

_PREFIX = "array/"
_BLOCK_BYTES = 1 << 20
_CACHED_BYTES = 64 << 20  # a larger file bypasses the page cache, where the journal's syncs would wait for it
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


def write_checkpoint(
    path: Path, checkpoint: Checkpoint, labels: dict[str, str], is_large: bool = False
) -> None:
    """Say `is_large` for one of many files."""
    # Metadata is a tensor because the header is text, and limited in size.
    tensors = {_PREFIX + name: array for name, array in checkpoint.arrays.items()}
    tensors["meta"] = np.frombuffer(checkpoint.meta, np.uint8)
    header = _header_of({**tensors, "checksum": np.empty(8, np.uint8)}, labels)
    is_large |= sum(array.nbytes for array in tensors.values()) > _CACHED_BYTES
    checksum = xxh3_64(header)
    with replacing(path) as file:
        appender = Appender(file)
        offset = file.write(0, header)
        for block in chain.from_iterable(map(_blocks_of, tensors.values())):
            checksum.update(block.data)
            if not is_large:
                offset = file.write(offset, block.data)
            elif block[:64].any() or block.max(initial=0):
                offset = appender.write(offset, b"", block.data, cached=False)
            else:
                offset += len(block)  # a hole. After the exact ending, that is all of the remainder
        file.write(offset, checksum.digest())


def _blocks_of(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    step = _BLOCK_BYTES // array.itemsize
    for start in range(0, array.size, step):
        yield np.ascontiguousarray(array[start : start + step], array.dtype.newbyteorder("<")).view(np.uint8)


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


def read_labels(path: Path) -> dict[str, str]:
    """Unchecked."""
    with path.open("rb") as file:
        return _read_header(path, file)[1]


def read_checkpoint(
    path: Path, into: dict[str, NDArray[Any]] | None = None
) -> tuple[Checkpoint, dict[str, str]]:
    """With `into`, arrays are read in place, before they are checked, and any others are only checked."""
    with path.open("rb") as file:
        header, labels, entries = _read_header(path, file)
        checksum = xxh3_64(header)
        tensors: dict[str, NDArray[Any]] = {}
        unwanted = np.empty(_BLOCK_BYTES, np.uint8)
        for name, entry in list(entries.items())[:-1]:
            size = entry.data_offsets[1] - entry.data_offsets[0]
            if into is None or name == "meta":
                tensors[name] = np.empty(entry.shape, _DTYPES[entry.dtype])
            elif (place := into.get(name.removeprefix(_PREFIX))) is not None:
                if (place.dtype, place.shape) != (_DTYPES[entry.dtype], entry.shape):
                    raise damaged(path, f"{name} is not the array that the state has")
                tensors[name] = place
            for start in range(0, size, _BLOCK_BYTES):
                rest = tensors[name].view(np.uint8)[start:] if name in tensors else unwanted[: size - start]
                block = rest[:_BLOCK_BYTES].data
                file.readinto(block)
                checksum.update(block)
        if file.read(9) != checksum.digest():
            raise damaged(path, "it fails its checksum")
    meta = tensors.pop("meta").tobytes()
    return Checkpoint(meta, {name.removeprefix(_PREFIX): array for name, array in tensors.items()}), labels


def _read_header(path: Path, file: BinaryIO) -> tuple[bytes, dict[str, str], dict[str, _TensorHeader]]:
    length = os.fstat(file.fileno()).st_size
    prefix = file.read(8)
    header_bytes = int.from_bytes(prefix, "little")
    if header_bytes > min(length - 8, _MAX_HEADER_BYTES):
        raise damaged(path, "its header is cut short")
    header = file.read(header_bytes)
    return prefix + header, *_parse_header(path, header, length - 8 - header_bytes)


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
