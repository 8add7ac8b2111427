"""What `push`, `publish` and a first `init` send: the caller's values, checked and cut into pieces."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ...protocol import ranges, rows
from ...protocol.errors import MismatchError, RefusedError, UsageError
from ...protocol.layout import MAX_MAGNITUDE, Array, Kind, Layout, Tensor, as_array
from ...protocol.messages import Form, Piece
from ...protocol.rows import Rows
from ...runtime.lane import Lane
from ...runtime.options import Settings
from .pieces import chunk_pieces, tensor_named
from .remainders import Influence, PushRemainders


def conforming(state: str, tensor: Tensor, value: Any, shape: tuple[int, ...]) -> Array:
    """`value` as an array of the tensor's dtype or its master's. Plain numbers and lists have no dtype."""
    array = as_array(tensor.name, value)
    if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        kinds = "biuf" if tensor.kind is not Kind.EXACT or not array.size else "biu"
        if array.dtype.kind in kinds:
            with np.errstate(over="ignore"):
                cast = array.astype(tensor.master)
            array = cast if tensor.kind is not Kind.EXACT or (cast == array).all() else array
    if array.shape != shape or (array.dtype != tensor.dtype and array.dtype.name not in _names(tensor)):
        expected = tensor.spec if shape == tensor.shape else f"{tensor.spec}, so these rows are {list(shape)}"
        remedy = (
            f"Convert it with .astype({tensor.spec.dtype!r})"
            if array.shape == shape
            else "Give it that shape"
        )
        raise MismatchError(
            f"State {state!r} has {tensor.name} as {expected}, but the delta is "
            f"{array.dtype.name}{list(array.shape)}. {remedy}."
        )
    return array


def _names(tensor: Tensor) -> tuple[str, str]:
    return tensor.spec.dtype, tensor.master.name


def fingerprint(tensors: Iterable[Tensor], arrays: Mapping[str, Array]) -> int | RefusedError:
    """A digest of new values, or why they cannot be a version. Buffers may hold a mask of infinities."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        for start, stop in tensor.chunks():
            values = ranges.read(arrays[tensor.name], start, stop, tensor.master)
            if tensor.kind is Kind.PARAMETER and not np.isfinite(values).all():
                return RefusedError(f"{tensor.name!r} holds NaN or infinity. Give it finite values.")
            digest.update(values.view(np.uint8).data)
    return digest.intdigest()


class Replacement:
    def __init__(self, layout: Layout, settings: Settings, arrays: Mapping[str, Array]) -> None:
        self._tensors = layout.tensors
        self._arrays = arrays
        self.pieces = chunk_pieces(
            layout, dict.fromkeys(range(len(layout.tensors)), Form.VALUE), settings.codec
        )

    def fill(self, piece: Piece, data: Array) -> None:
        tensor = self._tensors[piece.tensor]
        data[:] = ranges.read(self._arrays[tensor.name], piece.start, piece.stop, tensor.master).view(
            np.uint8
        )


class Pushed:
    """`remainders` holds what rounding dropped from earlier pushes. `commit` advances it."""

    def __init__(
        self,
        state: str,
        layout: Layout,
        settings: Settings,
        remainders: PushRemainders,
        delta: Mapping[str, Any],
    ) -> None:
        if not isinstance(delta, Mapping):
            raise UsageError(f"A delta is a dict such as {{'w': change}}, not a {type(delta).__name__}.")
        self._tensors = layout.tensors
        self._codec = settings.codec
        self._remainders = remainders
        self._dense: dict[int, Array] = {}
        self._left: dict[int, Array] = {}
        self._rows: dict[int, tuple[Array, Array]] = {}  # by id of the piece
        tables = []
        for name, value in delta.items():
            tensor = tensor_named(state, layout, name)
            if isinstance(value, Rows):
                tables.append((tensor, *_summed(state, tensor, settings, value)))
                continue
            self._dense[tensor.index] = conforming(state, tensor, value, tensor.shape)
            if tensor.kind is Kind.PARAMETER and not settings.codec.lossless:
                self._left[tensor.index] = np.empty(tensor.size, tensor.master)
        self.elements = sum(array.size for array in self._dense.values())
        self.pieces = chunk_pieces(layout, dict.fromkeys(self._dense, Form.DELTA), settings.codec)
        for tensor, indices, values in tables:
            for shard, spans in layout.spans.items():
                for piece, own, first in (
                    rows.cut(tensor, indices, spans[tensor.index]) if tensor.index in spans else ()
                ):
                    self.pieces[shard].append(piece)
                    self._rows[id(piece)] = own, values[first : first + piece.stop - piece.start]

    def fill(self, piece: Piece, data: Array) -> None:
        tensor = self._tensors[piece.tensor]
        if piece.form is Form.ROWS:
            indices, values = rows.unpack(tensor, piece, data)
            indices[:], values[:] = self._rows[id(piece)]
            return
        values = ranges.read(self._dense[piece.tensor], piece.start, piece.stop, tensor.master)
        if piece.tensor not in self._left:
            data[:] = values.view(np.uint8)
            return
        left = self._left[piece.tensor][piece.start : piece.stop]
        earlier = self._remainders.arrays.get(piece.tensor)
        np.add(values, 0 if earlier is None else earlier[piece.start : piece.stop], out=left)
        self._codec.encode(left, data)
        if self._codec.peak(data, len(left), tensor.master) <= MAX_MAGNITUDE:
            self._codec.add(data, left, -1.0)

    def commit(self, lane: Lane, influence: Influence, version: int) -> None:
        if self._left:
            self._remainders.version = version
            elements = self._remainders.work_to_advance(self._left, influence)
            lane.add(None, partial(self._remainders.advance, self._left, influence), elements)


def _summed(state: str, tensor: Tensor, settings: Settings, given: Rows) -> tuple[Array, Array]:
    """Distinct, sorted rows and their values laid end to end."""
    if tensor.kind is not Kind.PARAMETER:
        raise UsageError(
            f"Rows update float parameters, but {tensor.name!r} is {tensor.spec}. Push it whole."
        )
    if not settings.rule.linear:
        raise UsageError(f"Rows need rule 'sum' or 'mean', but state {state!r} has {settings.rule.name!r}.")
    indices = rows.checked_indices(tensor, given.indices)
    values = conforming(state, tensor, given.values, (len(indices), *tensor.shape[1:]))
    order = indices.argsort(kind="stable")
    indices = indices[order]
    values = values[order].astype(tensor.master, copy=False)
    if (repeated := indices[1:] == indices[:-1]).any():
        firsts = np.flatnonzero(np.r_[True, ~repeated])
        with np.errstate(all="ignore"):
            indices = indices[firsts]
            values = np.add.reduceat(values, firsts)
    return indices, values.reshape(-1)
