"""How a chunk of floats becomes bytes. docs/rules-and-codecs.md has the formats.

Arrays are 1-d, contiguous, not empty, and all float32 or all float64. `data` is exactly `size()` bytes
of uint8, and may be unaligned.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from .kernels import forms, normal, plain
from .kernels.plain import BLOCK, NORMAL, PATCH_MAX, RAW, SPARSE_BLOCK, TERMS, sparse_fields
from .scratch import Array, scratch
from .settings import check_setting, make

Terms = Iterable[tuple[Array, float]]  # encoded data, each with its factor

_TINY = 32  # values. Up to here, q8 takes no more bytes than one block of n2


@dataclass(frozen=True)
class Codec(ABC):
    """A codec defines `size`, `encode`, `peak` and `decode`, and may fuse the rest for speed."""

    name: ClassVar[str]
    lossless: ClassVar[bool] = False  # the data is the floats themselves, so chunks may be joined into runs

    @property
    def patch_codec(self) -> "Codec":
        """The codec of the broker's patches."""
        return self

    @abstractmethod
    def size(self, count: int, dtype: DTypeLike) -> int:
        """The exact number of encoded bytes."""

    @abstractmethod
    def encode(self, values: Array, data: Array, minus: Array | None = None) -> None:
        """Encode `values - minus`. A NaN or infinity in it must show in `peak`."""

    @abstractmethod
    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        """A bound on the decoded magnitudes. Not finite if `data` must not be decoded."""

    @abstractmethod
    def decode(self, data: Array, out: Array, factor: float = 1.0) -> None:
        """out = factor * decoded"""

    def add(self, data: Array, out: Array, factor: float = 1.0) -> None:
        """out += factor * decoded"""
        decoded = scratch("codec", len(out), out.dtype)
        self.decode(data, decoded, factor)
        out += decoded

    def sum(self, terms: Terms, like: Array) -> Array:
        """The sum of factor * decoded, in a work array that lasts until this thread's next call."""
        total = scratch("round", len(like), like.dtype)
        accumulate = self.decode
        for data, factor in terms:
            accumulate(data, total, factor)
            accumulate = self.add
        return total

    def add_sum(self, terms: Terms, most: int, out: Array, lr: float) -> None:
        """out += lr * sum(terms), of which there are from 1 to `most`"""
        forms[out.itemsize].add(RAW, self.sum(terms, out).view(np.uint8), out, float(lr))

    def emit(self, change: Array, data: Array, values: Array) -> None:
        """Encode `change` as a patch, and move what the patch holds from `change` into `values`."""
        work = scratch("codec", len(change), change.dtype)
        self.encode(change.clip(-PATCH_MAX, PATCH_MAX, work), data)
        self.decode(data, work)
        change -= work
        values += work

    def follow(self, patch: Array, sent: Array, base: Array, local: Array) -> None:
        """base += patch; local += patch - sent"""
        step, own = scratch("codec", 2 * len(base), base.dtype).reshape(2, -1)
        self.patch_codec.decode(patch, step)
        self.decode(sent, own)
        base += step
        step -= own
        local += step


@dataclass(frozen=True)
class _Dense(Codec):
    """A format with fused kernels."""

    _kind: ClassVar[int]
    _patch_kind: ClassVar[int]

    def _kind_for(self, count: int) -> int:
        return self._kind

    def encode(self, values: Array, data: Array, minus: Array | None = None) -> None:
        forms[values.itemsize].encode(self._kind_for(len(values)), values, minus, data)

    def decode(self, data: Array, out: Array, factor: float = 1.0) -> None:
        forms[out.itemsize].decode(self._kind_for(len(out)), data, out, float(factor))

    def add(self, data: Array, out: Array, factor: float = 1.0) -> None:
        forms[out.itemsize].add(self._kind_for(len(out)), data, out, float(factor))

    def add_sum(self, terms: Terms, most: int, out: Array, lr: float) -> None:
        if most <= TERMS and (fused := getattr(forms[out.itemsize], "add_sum", None)):
            fused(self._kind_for(len(out)), list(terms), out, float(lr))
        else:
            super().add_sum(terms, most, out, lr)

    def emit(self, change: Array, data: Array, values: Array) -> None:
        forms[change.itemsize].emit(self._kind, change, data, values)

    def follow(self, patch: Array, sent: Array, base: Array, local: Array) -> None:
        forms[base.itemsize].follow(self._patch_kind, patch, self._kind, sent, base, local)


def _largest(values: Array) -> float:
    found: float = forms[values.itemsize].largest(values)
    return found


@dataclass(frozen=True)
class Raw(_Dense):
    """The floats themselves."""

    name = "raw"
    lossless = True
    _kind = _patch_kind = RAW

    def size(self, count: int, dtype: DTypeLike) -> int:
        return count * np.dtype(dtype).itemsize

    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        return _largest(data.view(dtype)) if len(data) == self.size(count, dtype) else math.nan


@dataclass(frozen=True)
class _Half(_Dense):
    def size(self, count: int, dtype: DTypeLike) -> int:
        return 2 * count

    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        if len(data) != 2 * count:
            return math.nan
        # Magnitudes order as their bits do, with infinity and NaN on top.
        top = np.bitwise_and(data.view(np.uint16), 0x7FFF, scratch("codec", count, np.uint16)).max()
        if self._kind == plain.F16:
            return float(top.view(np.float16))
        return float(np.uint32(int(top) << 16).view(np.float32))


@dataclass(frozen=True)
class BF16(_Half):
    """bfloat16: float32's range with 8 significant bits."""

    name = "bf16"
    _kind = _patch_kind = plain.BF16


@dataclass(frozen=True)
class F16(_Half):
    """IEEE half precision: 11 significant bits, saturating at 65,504."""

    name = "f16"
    _kind = _patch_kind = plain.F16


@dataclass(frozen=True)
class _Quantizer(_Dense):
    def size(self, count: int, dtype: DTypeLike) -> int:
        bits = self._kind
        whole, rest = divmod(count, BLOCK)
        width = BLOCK * bits // 8
        return whole * (4 + width) + (rest and 4 + min(width, rest * max(1, bits // 8)))

    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        if len(data) != self.size(count, dtype):
            return math.nan
        return _largest(data[: 4 * -(-count // BLOCK)].view(np.float32))


@dataclass(frozen=True)
class Q16(_Quantizer):
    """16 bits a value, and a scale for each 128."""

    name = "q16"
    _kind = _patch_kind = 16


@dataclass(frozen=True)
class Q8(_Quantizer):
    """8 bits a value, and a scale for each 128."""

    name = "q8"
    _kind = _patch_kind = 8


@dataclass(frozen=True)
class Q4(_Quantizer):
    """4 bits a value, and a scale for each 128."""

    name = "q4"
    _kind = _patch_kind = 4


@dataclass(frozen=True)
class Q2(_Quantizer):
    """2 bits a value, and a scale for each 128. Patches are q4."""

    name = "q2"
    _kind = 2
    _patch_kind = 4

    @property
    def patch_codec(self) -> Codec:
        return Q4()


@dataclass(frozen=True)
class _Normal(_Dense):
    """Levels fitted to a normal distribution. A tiny chunk goes as q8."""

    def _kind_for(self, count: int) -> int:
        return self._kind if count > _TINY else Q8._kind

    def size(self, count: int, dtype: DTypeLike) -> int:
        return normal.size(self._kind - NORMAL, count) if count > _TINY else Q8().size(count, dtype)

    def encode(self, values: Array, data: Array, minus: Array | None = None) -> None:
        if len(values) > _TINY:
            forms[values.itemsize].encode_normal(self._kind - NORMAL, values, minus, data)
        else:
            super().encode(values, data, minus)

    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        # Either format starts with its largest scale, and any bytes after that decode within it.
        return abs(float(data[:4].view(np.float32)[0])) if len(data) == self.size(count, dtype) else math.nan

    def emit(self, change: Array, data: Array, values: Array) -> None:
        self.encode(change, data)
        if not self.peak(data, len(change), change.dtype) <= PATCH_MAX:
            self.encode(change.clip(-PATCH_MAX, PATCH_MAX), data)
        self.add(data, change, -1)
        self.add(data, values)

    def follow(self, patch: Array, sent: Array, base: Array, local: Array) -> None:
        kind = self._kind_for(len(base))
        forms[base.itemsize].follow(kind, patch, kind, sent, base, local)


@dataclass(frozen=True)
class N2(_Normal):
    """2 bits a value, in deltas and patches, and a byte for each 128."""

    name = "n2"
    _kind = NORMAL + 2


@dataclass(frozen=True)
class N3(_Normal):
    """3 bits a value, in deltas and patches, and a byte for each 128."""

    name = "n3"
    _kind = NORMAL + 3


@dataclass(frozen=True)
class TopK(Codec):
    """The largest `fraction` of each 4,096 values, in 3 bytes each. Patches are q4."""

    name = "topk"
    fraction: float = 0.1

    def __post_init__(self) -> None:
        check_setting(self, "fraction", 1e-12, 1)

    @property
    def patch_codec(self) -> Codec:
        return Q4()

    def _keep(self, count: int = SPARSE_BLOCK) -> int:
        return max(1, round(self.fraction * count))

    def size(self, count: int, dtype: DTypeLike) -> int:
        whole, rest = divmod(count, SPARSE_BLOCK)
        return whole * (4 + 3 * self._keep()) + (rest and 4 + 3 * self._keep(rest))

    def encode(self, values: Array, data: Array, minus: Array | None = None) -> None:
        form = forms[values.itemsize]
        if minus is not None:
            difference = scratch("dense", len(values), values.dtype)
            form.encode(RAW, values, minus, difference.view(np.uint8))
            values = difference
        form.select(values, self._keep(), data)

    def peak(self, data: Array, count: int, dtype: DTypeLike) -> float:
        if len(data) != self.size(count, dtype):
            return math.nan
        scales, indices, _ = sparse_fields(data, count)
        keep = self._keep()
        rising = indices[1:] > indices[:-1]
        rising[keep - 1 :: keep] = True  # where a block ends
        inside = indices.max() < SPARSE_BLOCK and indices[-1] <= (count - 1) % SPARSE_BLOCK
        return _largest(scales) if inside and rising.all() else math.nan

    def _as_raw(self, data: Array, like: Array) -> Array:
        dense = scratch("dense", len(like), like.dtype)
        forms[like.itemsize].scatter(data, self._keep(), dense)
        return dense.view(np.uint8)

    def decode(self, data: Array, out: Array, factor: float = 1.0) -> None:
        forms[out.itemsize].decode(RAW, self._as_raw(data, out), out, float(factor))

    def add(self, data: Array, out: Array, factor: float = 1.0) -> None:
        forms[out.itemsize].add(RAW, self._as_raw(data, out), out, float(factor))

    def follow(self, patch: Array, sent: Array, base: Array, local: Array) -> None:
        forms[base.itemsize].follow(Q4._kind, patch, RAW, self._as_raw(sent, base), base, local)


CODECS: dict[str, type[Codec]] = {
    "raw": Raw,
    "bf16": BF16,
    "f16": F16,
    "q16": Q16,
    "q8": Q8,
    "q4": Q4,
    "q2": Q2,
    "topk": TopK,
    "n2": N2,
    "n3": N3,
}


def make_codec(name: str, settings: Mapping[str, float] = {}) -> Codec:
    return make("codec", CODECS, name, settings)
