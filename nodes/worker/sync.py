"""The arithmetic of `sync`: the caller's arrays minus the base go out, and `patch − sent` comes back in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...protocol import layout, ranges, rows
from ...protocol.errors import UsageError
from ...protocol.layout import Array, Kind, Layout, Tensor, chunks, mismatch
from ...protocol.messages import Form, Piece
from ...protocol.scratch import scratch
from ...runtime.options import Settings
from .push import Pieces, chunk_pieces, tensor_named


class Local:
    """The caller's arrays, seen in their master dtypes. Casting to 16 bits drops what `remainders` keeps."""

    def __init__(self, state: str, layout: Layout, aliases: Mapping[str, str]) -> None:
        self._state = state
        self._layout = layout
        self._aliases = aliases
        self._remainders: dict[int, Array] = {}
        self.arrays: list[Array] = []
        self._views: dict[int, Array] = {}  # flat, of those that need no copy
        self.last_plan: tuple[dict[int, Form], Pieces] = {}, {}  # most syncs send the same pieces
        self.tied: set[int] = set()  # a second name for an earlier array, which must move only once

    def bind(self, arrays: Mapping[str, Any]) -> None:
        if not isinstance(arrays, Mapping):
            raise UsageError(f"sync takes a dict such as {{'w': w}}, not a {type(arrays).__name__}.")
        for name in arrays.keys() - self._layout.by_name.keys() - self._aliases.keys():
            tensor_named(self._state, self._layout, name)
        bound = []
        first = dict[object, int]()
        alone = len(self._layout.tensors) == 1
        for tensor in self._layout.tensors:
            if (array := arrays.get(tensor.name)) is None:
                raise mismatch(self._state, tensor.name, tensor.spec, None)
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise UsageError(f"sync writes into {tensor.name!r}, so it must be a writable numpy array.")
            if array.shape != tensor.shape or (
                array.dtype != tensor.dtype and array.dtype.name != tensor.spec.dtype
            ):
                raise mismatch(
                    self._state, tensor.name, tensor.spec, f"{array.dtype.name}{list(array.shape)}"
                )
            first.setdefault(alone or (array.ctypes.data, array.shape, array.strides), tensor.index)
            bound.append(np.asarray(array))
        self.arrays = bound
        self.tied = set(range(len(bound))) - set(first.values())
        self._views = {
            tensor.index: array.reshape(-1)
            for tensor, array in zip(self._layout.tensors, bound, strict=True)
            if ranges.is_plain(array, tensor.master)
        }

    def release(self) -> None:
        self.arrays = []
        self._views = {}

    def rebase(self, base: list[Array]) -> None:
        """Assume that the caller's arrays are the base, cast. Then an untouched model's delta is zero."""
        for tensor in self._layout.tensors:
            if tensor.narrow and tensor.kind is Kind.PARAMETER:
                if (remainder := self._remainders.get(tensor.index)) is None:
                    remainder = self._remainders[tensor.index] = np.empty(tensor.size, tensor.master)
                for start, stop in chunks(0, tensor.size):
                    remainder[start:stop] = _dropped(tensor, base[tensor.index][start:stop])

    def load(self, base: list[Array]) -> None:
        self.rebase(base)
        with np.errstate(over="ignore"):
            for array, values in zip(self.arrays, base, strict=True):
                ranges.write(array, 0, values)

    def read(self, tensor: Tensor, start: int, stop: int) -> Array:
        if tensor.index in self._views:
            return self._views[tensor.index][start:stop]
        values = ranges.read(self.arrays[tensor.index], start, stop, tensor.master)
        if tensor.index in self._remainders:
            values += self._remainders[tensor.index][start:stop]
        return values

    def write(self, tensor: Tensor, start: int, values: Array) -> None:
        if tensor.index in self._remainders:
            self._remainders[tensor.index][start : start + len(values)] = _dropped(tensor, values)
        ranges.write(self.arrays[tensor.index], start, values)

    def write_back(self, tensor: Tensor, start: int, values: Array) -> None:
        """Store what `read` gave, after changing it."""
        if tensor.index not in self._views:
            self.write(tensor, start, values)

    def remainder(self, index: int) -> Array | None:
        return self._remainders.get(index)

    def add_at(self, tensor: Tensor, positions: Array, steps: Array, exact: Array | None) -> None:
        array = self.arrays[tensor.index]
        remainder = self._remainders.get(tensor.index)
        if (values := exact) is None:
            values = array.flat[positions].astype(tensor.master) + steps
            values += 0 if remainder is None else remainder[positions]
        array.flat[positions] = values.astype(tensor.dtype)
        if remainder is not None:
            remainder[positions] = _dropped(tensor, values)


def _dropped(tensor: Tensor, values: Array) -> Array:
    with np.errstate(all="ignore"):
        dropped: Array = values - values.astype(tensor.dtype).astype(tensor.master)
    return dropped


class Synced:
    """One sync. What was sent of a chunk is taken off the caller's array with that chunk's first patch."""

    def __init__(self, layout: Layout, settings: Settings, local: Local, base: list[Array]) -> None:
        self._tensors = layout.tensors
        self._codec = settings.codec
        self._local = local
        self._base = base
        self._sent: dict[tuple[int, int], tuple[Form, Array]] = {}
        self.untouched = True  # the caller has not had its arrays back since they were read
        summed = settings.rule.name == "sum"
        forms = {}
        for tensor in layout.tensors:
            counter = tensor.kind is Kind.EXACT and summed and tensor.dtype.kind != "b"
            if tensor.kind is not Kind.BUFFER or self._changed(tensor):
                forms[tensor.index] = Form.DELTA if counter or tensor.kind is Kind.PARAMETER else Form.VALUE
        if local.last_plan[0] != forms:
            local.last_plan = forms, chunk_pieces(layout, forms, settings.codec)
        self.pieces = local.last_plan[1]

    def _changed(self, tensor: Tensor) -> bool:
        """A constant buffer, such as an attention mask, need not travel or be finite."""
        base = self._base[tensor.index].reshape(tensor.shape).astype(tensor.dtype, copy=False)
        return not np.array_equal(self._local.arrays[tensor.index], base)

    def fill(self, piece: Piece, data: Array) -> None:
        tensor = self._tensors[piece.tensor]
        values = self._local.read(tensor, piece.start, piece.stop)
        base = self._base[piece.tensor][piece.start : piece.stop]
        if tensor.kind is Kind.PARAMETER:
            self._codec.encode(values, data, base)
        else:
            data[:] = (values - base if piece.form is Form.DELTA else values).view(np.uint8)
        if len(values) <= layout.CHUNK_ELEMENTS:
            self._sent[piece.tensor, piece.start] = piece.form, data
            return
        # A run of plain numbers. Patches may come chunk by chunk.
        for start, stop in chunks(0, len(values)):
            own = data[start * values.itemsize : stop * values.itemsize]
            self._sent[piece.tensor, piece.start + start] = piece.form, own

    def encoded(self) -> None:
        self._base = []  # it may be replaced by a copy, and must not be kept twice

    def fold_into_remainders(self) -> None:
        """Once committed, a raw delta of 16-bit tensors need not be held beside a patch that is as large."""
        for index, start in list(self._sent):
            if (remainder := self._local.remainder(index)) is not None and index not in self._local.tied:
                sent = self._sent.pop((index, start))[1].view(remainder.dtype)
                remainder[start : start + len(sent)] -= sent

    @property
    def overwrites(self) -> bool:
        return self.untouched and self._codec.lossless

    def follow(self, tensor: Tensor, piece: Piece, data: Array, held: Array) -> bool:
        if tensor.index in self._local.tied:
            return False
        exact = self.overwrites
        if piece.form is Form.ROWS:
            indices, values = rows.unpack(tensor, piece, data)
            positions = rows.positions(tensor, piece, indices)
            self._local.add_at(tensor, positions, values - held[positions], values if exact else None)
            return False
        if exact or tensor.kind is Kind.BUFFER:  # adding to a buffer could make a variance negative
            for start in range(piece.start, piece.stop, layout.CHUNK_ELEMENTS):
                self._sent.pop((piece.tensor, start), None)
            self._local.write(tensor, piece.start, data.view(tensor.master))
            return False
        sent = self._sent.pop((piece.tensor, piece.start), None)
        local = self._local.read(tensor, piece.start, piece.stop)
        fused = piece.form is Form.DELTA and sent is not None
        if sent and fused:
            self._codec.follow(data, sent[1], held, local)
        elif tensor.kind is Kind.PARAMETER:
            local += self._step(piece, data, held, sent[1] if sent else None)
        else:
            _follow_exact(local, data.view(tensor.master), held, sent)
        self._local.write_back(tensor, piece.start, local)
        return fused

    def _step(self, piece: Piece, data: Array, held: Array, sent: Array | None) -> Array:
        step = scratch("step", len(held), held.dtype)
        if piece.form is Form.DELTA:
            self._codec.patch_codec.decode(data, step)
        else:
            np.subtract(data.view(held.dtype), held, out=step)
        if sent is not None:
            self._codec.add(sent, step, -1.0)
        return step


def _follow_exact(local: Array, new: Array, held: Array, sent: tuple[Form, Array] | None) -> None:
    """Keep what the caller has changed since the sync began."""
    then = held if sent is None else sent[1].view(held.dtype)
    if sent and sent[0] is Form.DELTA:
        then = held + then
    if local.dtype.kind == "b":
        np.copyto(local, new, where=local == then)
    else:
        local += new - then
