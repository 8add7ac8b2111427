"""A state's tensors, how they are cut into bands and chunks, and which shard owns each."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Any, TypeVar

import ml_dtypes
import numpy as np
from msgspec import Meta, Struct

from .errors import MismatchError, UsageError
from .scratch import Array as Array

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Position = TypeVar("Position", int, Array)
Spans = dict[int, dict[int, tuple[int, int]]]

CHUNK_ELEMENTS = 131_072  # 1 MiB of float64, and a whole number of every codec's blocks
SPAN_BYTES = 256 * 1024  # a smaller span costs more in messages than it saves in bytes
TILED_SPAN_BYTES = 16 * 1024  # a tiled layout is for slow links, where bytes cost more than messages
TILE_SIDE = 512  # the most for a tile's shorter side, which sets the cost of an element under `iso`
BAND_ELEMENTS = 1 << 21  # a band is merged in one piece, in a thread's work arrays
_FLAT_BAND_UNIT = 4096  # a whole number of every codec's blocks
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
    """A tensor's place in a layout. `master` is the dtype in which it is held and merged.

    In a tiled layout it is cut into *bands*, each with one owner. A matrix, seen as its first axis by the
    rest, has bands of whole rows, which are cut across into *tiles*. Neither depends on the shards.
    """

    def __init__(self, index: int, spec: TensorSpec, tiled: bool = False) -> None:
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
        # A chunk never crosses the edge of a band. Only in a tiled layout has a tensor more than one.
        self.tile = _tile_of(self) if tiled else None
        if self.tile:
            self.band_size = self.tile[0] * self.row_size
        else:
            self.band_size = _flat_band_size(self.size) if tiled else max(1, self.size)

    def bands(self, start: int, stop: int) -> range:
        """The numbers of the bands in a shard's span."""
        return range(start // self.band_size, -(-stop // self.band_size))

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """The chunks between two edges of chunks; by default, all."""
        stop = self.size if stop is None else stop
        while start < stop:
            end = self.chunk_stop(start)
            yield start, end
            start = end

    def chunk_start(self, position: Position) -> Position:
        """Of the chunk that holds an element, or each of an array of them."""
        start: Position = position - position % self.band_size % CHUNK_ELEMENTS
        return start

    def chunk_stop(self, start: int) -> int:
        return min(start + CHUNK_ELEMENTS, start - start % self.band_size + self.band_size, self.size)


def _even_part(length: int, most: int) -> int:
    """The length of the fewest parts within `most`, alike but for the last."""
    parts = -(-length // most)
    return -(-length // parts)


def _tile_of(tensor: Tensor) -> tuple[int, int] | None:
    """Rows and columns. None unless this is a parameter with at least two of each in a tile."""
    rows = tensor.shape[0] if tensor.shape else 1
    columns = tensor.row_size
    if tensor.kind is not Kind.PARAMETER or min(rows, columns) < 2 or 2 * columns > BAND_ELEMENTS:
        return None
    square = TILE_SIDE * TILE_SIDE
    most_rows = BAND_ELEMENTS // columns
    if tensor.size > (square if columns > 16 * rows else 4 * square):
        most_rows = min(most_rows, max(2, -(-rows // 4)))  # too much for one link, so at least four bands
    side = TILE_SIDE if min(rows, columns) <= TILE_SIDE else TILE_SIDE // 2  # large models have many tiles
    if rows > columns:
        # Tall tiles of four squares lose little, but a thin matrix needs more for a band to repay its calls.
        width = _even_part(columns, side)
        tall = max(TILE_SIDE, 4 * width, square // 8 // columns)
        return _even_part(rows, min(most_rows, tall)), width
    height = _even_part(rows, min(most_rows, side))
    return height, _even_part(columns, 4 * square // height)


def _flat_band_size(size: int) -> int:
    """A few dozen bands can be dealt evenly."""
    return min(CHUNK_ELEMENTS, _FLAT_BAND_UNIT * max(1, size // (32 * _FLAT_BAND_UNIT)))


class Layout:
    """A shard holds one contiguous span of a tensor, and the spans are in the order of the shards.

    Stored states rest on how both kinds of layout are cut and dealt, so neither may change.
    """

    def __init__(self, specs: Iterable[TensorSpec], shards: int, tiled: bool = False) -> None:
        self.tensors = [Tensor(index, spec, tiled) for index, spec in enumerate(specs)]
        self.by_name = {tensor.name: tensor for tensor in self.tensors}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        self.elements = sum(tensor.size for tensor in self.tensors)
        self.traffic = self.elements * (10 if tiled else 1)  # a tiled state is likely to sync every few steps
        self.has_narrow = any(tensor.narrow for tensor in self.tensors)
        self.float_sizes = {t.master.itemsize for t in self.tensors if t.kind is not Kind.EXACT}
        # For each shard that takes part: tensor index -> (start, stop). Shard 0 always takes part.
        self.spans = self._deal_bands(shards) if tiled else self._deal_chunks(shards)

    def _deal_chunks(self, shards: int) -> Spans:
        """The tensors are laid end to end, and each shard gets one run of their chunks."""
        dealt = max(1, min(shards, self.nbytes // SPAN_BYTES))
        spans: Spans = {0: {}}
        before = 0
        for tensor in self.tensors:
            for start, stop in tensor.chunks():
                middle = before + (start + stop) // 2 * tensor.master.itemsize
                owned = spans.setdefault(middle * dealt // self.nbytes, {})
                owned[tensor.index] = (owned.get(tensor.index, (start, stop))[0], stop)
            before += tensor.nbytes
        return spans

    def _deal_bands(self, shards: int) -> Spans:
        """Each tensor is spread as widely as its bands allow, so that any few tensors use every link.

        What is left over goes to the least loaded shards. Small bands go last, and fill the gaps.
        """
        loads = [0] * max(1, min(shards, self.nbytes // TILED_SPAN_BYTES))
        spans: Spans = {0: {}}
        for tensor in sorted(self.tensors, key=lambda t: -min(t.size, t.band_size) * t.master.itemsize):
            each, extra = divmod(-(-tensor.size // tensor.band_size), len(loads))
            lightest = set(sorted(range(len(loads)), key=loads.__getitem__)[:extra])
            start = 0
            for shard in range(len(loads)) if each else sorted(lightest):
                stop = min(start + (each + (shard in lightest)) * tensor.band_size, tensor.size)
                spans.setdefault(shard, {})[tensor.index] = start, stop
                loads[shard] += (stop - start) * tensor.master.itemsize
                start = stop
        return {shard: dict(sorted(spans[shard].items())) for shard in sorted(spans)}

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
