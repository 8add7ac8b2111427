"""A state's tensors, how they are cut into chunks, and which shard owns each."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from msgspec import Meta, Struct

from .errors import MismatchError, UsageError
from .scratch import Array as Array

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

CHUNK_ELEMENTS = 131_072  # 1 MiB of float64, and a whole number of every codec's blocks
SPAN_BYTES = 256 * 1024  # a smaller span costs more in messages than it saves in bytes
MAX_MAGNITUDE = 1e18  # its square still fits float32, so no rule can overflow

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_EXACT = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
DTYPES = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in _FLOATS + _EXACT}


class Kind(Enum):
    PARAMETER = "parameter"
    BUFFER = "buffer"
    EXACT = "exact"


class TensorSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=64)]
    buffer: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (" (a buffer)" if self.buffer else "")


class Tensor:
    """A tensor's place in a layout. `master` is the dtype in which it is held and merged."""

    def __init__(self, index: int, spec: TensorSpec) -> None:
        if spec.dtype not in DTYPES:
            raise UsageError(
                f"Tensor {spec.name!r} has dtype {spec.dtype}. Convert it to one of {', '.join(DTYPES)}."
            )
        self.index = index
        self.spec = spec
        self.name = spec.name
        self.shape = spec.shape
        self.dtype = DTYPES[spec.dtype]
        self.size = math.prod(spec.shape)
        self.row_size = math.prod(spec.shape[1:])
        self.narrow = spec.dtype in ("float16", "bfloat16")
        self.master = np.dtype("float32") if self.narrow else self.dtype
        self.kind = Kind.EXACT if spec.dtype in _EXACT else Kind.BUFFER if spec.buffer else Kind.PARAMETER
        self.nbytes = self.size * self.master.itemsize


def chunks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    for low in range(start, stop, CHUNK_ELEMENTS):
        yield low, min(low + CHUNK_ELEMENTS, stop)


class Layout:
    """Chunks are dealt to shards in contiguous runs, so a shard holds one span of each tensor."""

    def __init__(self, specs: Iterable[TensorSpec], shards: int) -> None:
        self.tensors = [Tensor(index, spec) for index, spec in enumerate(specs)]
        self.by_name = {tensor.name: tensor for tensor in self.tensors}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        self.elements = sum(tensor.size for tensor in self.tensors)
        self.has_narrow = any(tensor.narrow for tensor in self.tensors)
        self.float_sizes = {t.master.itemsize for t in self.tensors if t.kind is not Kind.EXACT}
        dealt = max(1, min(shards, self.nbytes // SPAN_BYTES))
        # For each shard that takes part: tensor index -> (start, stop). Shard 0 always takes part.
        self.spans: dict[int, dict[int, tuple[int, int]]] = {0: {}}
        before = 0
        for tensor in self.tensors:
            for start, stop in chunks(0, tensor.size):
                middle = before + (start + stop) // 2 * tensor.master.itemsize
                owned = self.spans.setdefault(middle * dealt // self.nbytes, {})
                owned[tensor.index] = (owned.get(tensor.index, (start, stop))[0], stop)
            before += tensor.nbytes

    @staticmethod
    def bytes_of(specs: Iterable[TensorSpec]) -> int:
        """The size, without the work of dealing chunks: it is checked against a limit first."""
        return sum(Tensor(0, spec).nbytes for spec in specs)


def specs_of(arrays: Mapping[str, Any], buffers: Iterable[str] = ()) -> list[TensorSpec]:
    """Describe named arrays. Sorted, so that workers need not agree on an order."""
    if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
        raise UsageError("Expected a dict of at least one name and array, such as {'w': w}.")
    buffers = set(buffers)
    specs = []
    for name in sorted(arrays):
        array = as_array(name, arrays[name])
        specs.append(TensorSpec(name, array.dtype.name, array.shape, name in buffers))
        Tensor(0, specs[-1])
    return specs


def as_array(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name!r} cannot be read as a numpy array: {error}") from None


def mismatch(state: str, name: str, theirs: object, ours: object) -> MismatchError:
    has = f"has {name} as {theirs}" if theirs else f"has no {name}"
    return MismatchError(
        f"State {state!r} {has}, but this worker has {ours or 'none'}. "
        "Use the same model on every worker, or another state name."
    )


def require_same(state: str, theirs: Mapping[str, object], ours: Mapping[str, object]) -> None:
    if theirs != ours:
        name = min(name for name in {*theirs, *ours} if theirs.get(name) != ours.get(name))
        raise mismatch(state, name, theirs.get(name), ours.get(name))
