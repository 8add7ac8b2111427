"""The few operations on a framework's tensors that the checks and an optimizer's copies need."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Sample = NDArray[np.float64]


class Operations:
    """On numpy arrays. Another framework overrides them all."""

    def is_tensor(self, thing: object) -> bool:
        return isinstance(thing, np.ndarray)

    def is_parameter(self, tensor: Any) -> bool:
        """Whether the framework marks it as some model's."""
        return False

    def floats(self, tensor: Any) -> Any | None:
        """The same memory as writable real floats, or None. Complex numbers become pairs."""
        tensor = as_pairs(tensor)
        return tensor if is_float(tensor) and tensor.flags.writeable else None

    def gradient(self, tensor: Any) -> Any | None:
        return None

    def extent(self, tensor: Any) -> tuple[Hashable, int, int]:
        """The device, and the addresses at which the tensor starts and ends."""
        return "cpu", *np.lib.array_utils.byte_bounds(tensor)

    def epsilon(self, tensor: Any) -> float:
        return float(np.spacing(np.ones((), tensor.dtype)))

    def sample(self, tensor: Any, count: int) -> Sample:
        """Up to `count` values, from places that depend on the size alone."""
        return self.fetch(self.pick(as_pairs(tensor), count))

    def pick(self, floats: Any, count: int) -> Any:
        """The first half of `sample`, which does not wait for a device."""
        return floats.flat[positions(floats.size, count)]

    def fetch(self, picked: Any) -> Sample:
        return np.asarray(picked, np.float64)

    def clone(self, tensor: Any) -> Any:
        return tensor.copy()

    def assign(self, tensor: Any, values: Any) -> None:
        np.copyto(tensor, values, casting="unsafe")

    def moved(self, copy: Any, before: Any, after: Any, afresh: bool) -> Any:
        """`copy` at the distance from `after` that it had from `before`, and untouched where they are equal.

        With `afresh`, a distance that is only rounding is dropped.
        """
        wide = np.float64 if np.float64 in (copy.dtype, after.dtype) else np.float32
        before = before.reshape(copy.shape)
        after = after.reshape(copy.shape)
        distance = copy.astype(wide) - before.astype(wide)
        if afresh:
            distance = np.where(copy.astype(before.dtype) == before, 0, distance)
        return np.where(after == before, copy.astype(wide), after.astype(wide) + distance)


@lru_cache(maxsize=1024)
def positions(size: int, count: int) -> NDArray[np.int64]:
    """One place in each of `count` equal stretches, at offsets that no row's length falls in step with."""
    if size <= count:
        return np.arange(size, dtype=np.int64)
    stretches = np.arange(count, dtype=np.int64)
    offsets = stretches * 0.6180339887498949 % 1 * (size // count)
    return stretches * size // count + offsets.astype(np.int64)


def as_pairs(array: NDArray[Any]) -> NDArray[Any]:
    """The same memory, with each complex number as two reals. That is how they travel."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def is_float(array: NDArray[Any]) -> bool:
    return bool(array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16)
