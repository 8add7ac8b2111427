"""The caller's arrays, whatever their dtype and memory order, as flat runs of master values."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ...protocol import ranges
from ...protocol.errors import UsageError
from ...protocol.layout import Array, Kind, Layout, Tensor, mismatch
from ...protocol.messages import Form
from ...protocol.overlap import refuse_shared_memory
from .pieces import Pieces, tensor_named


class Local:
    """The caller's arrays, seen in their master dtypes. Casting to 16 bits drops what `remainders` keeps."""

    def __init__(self, state: str, layout: Layout, aliases: Mapping[str, str]) -> None:
        self._state = state
        self._layout = layout
        self._aliases = aliases
        self._remainders: dict[int, Array] = {}
        self.arrays: dict[int, Array] = {}  # those that are bound
        self._views: dict[int, Array] = {}  # flat, of those that need no copy
        self.last_plan: tuple[dict[int, Form], str, Pieces] = {}, "", {}  # most syncs send the same pieces
        self._places: dict[object, int] = {}  # the first tensor in each piece of memory
        self.tied: dict[int, int] = {}  # second names of an array, which must move only once, to its first

    def bind(self, arrays: Mapping[str, Any], only: Collection[int] | None = None) -> None:
        if not isinstance(arrays, Mapping):
            raise UsageError(f"sync takes a dict such as {{'w': w}}, not a {type(arrays).__name__}.")
        for name in arrays.keys() - self._layout.by_name.keys() - self._aliases.keys():
            tensor_named(self._state, self._layout, name)
        tensors = self._layout.tensors
        bound = {}
        first = dict[object, int]()
        tied = {}
        alone = len(tensors) == 1
        for tensor in tensors if only is None else (tensors[index] for index in sorted(only)):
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
            place = alone or (array.ctypes.data, array.shape, array.strides, array.dtype)
            if (owner := first.setdefault(place, tensor.index)) != tensor.index:
                tied[tensor.index] = owner
            bound[tensor.index] = np.asarray(array)
        if not first.items() <= self._places.items():  # most syncs bring the same memory
            refuse_shared_memory({tensors[index].name: bound[index] for index in first.values()})
            self._places = first
        self.arrays = bound
        self.tied = tied
        self._views = {
            index: array.reshape(-1)
            for index, array in bound.items()
            if ranges.is_plain(array, tensors[index].master)
        }

    @property
    def is_whole(self) -> bool:
        return len(self.arrays) == len(self._layout.tensors)

    def release(self) -> None:
        self.arrays = {}
        self._views = {}

    def rebase(self, base: list[Array]) -> None:
        """Assume that the caller's arrays are the base, cast. Then an untouched model's delta is zero."""
        for tensor in self._layout.tensors:
            if tensor.narrow and tensor.kind is Kind.PARAMETER:
                if (remainder := self._remainders.get(tensor.index)) is None:
                    remainder = self._remainders[tensor.index] = np.empty(tensor.size, tensor.master)
                for start, stop in tensor.chunks():
                    remainder[start:stop] = _dropped(tensor, base[tensor.index][start:stop])

    def load(self, base: list[Array]) -> None:
        self.rebase(base)
        with np.errstate(over="ignore"):
            for index, values in enumerate(base):
                ranges.write(self.arrays[index], 0, values)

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

    def equals(self, tensor: Tensor, base: Array) -> bool:
        return np.array_equal(
            self.arrays[tensor.index], base.reshape(tensor.shape).astype(tensor.dtype, copy=False)
        )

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
