"""Compiles the numba kernels for one dtype, and gives them the calls of the numpy form."""

import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

from ..scratch import Array, scratch
from . import fused
from .plain import BLOCK, SPARSE_BLOCK, TERMS, sorting_network, sparse_fields
from .vectors import OPTIONS


def compile_kernels(dtype: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each kernel with its name, as it becomes ready."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    for name, signature in _signatures(dtype).items():
        yield name, _adapted(name, _compile(getattr(fused, name), dtype, signature), dtype)


def _signatures(dtype: str) -> dict[str, tuple[Any, ...]]:
    """One for each kernel, loose enough that read-only and unaligned arrays need no other."""

    def array(of: str, writes: bool = False, dimensions: int = 1) -> Any:
        element = numba.from_dtype(np.dtype(of))
        return numba.types.Array(element, dimensions, "C", readonly=not writes, aligned=False)

    whole = numba.int64
    real = numba.float64
    several = numba.types.UniTuple
    source = array(dtype)
    target = array(dtype, True)
    data = array("u1")
    data_out = array("u1", True)
    indices = array("u2", True)
    return {
        "encode": (whole, source, source, data_out),
        "decode": (whole, data, target, real),
        "add": (whole, data, target, real),
        "add_sum": (whole, several(data, TERMS), several(real, TERMS), whole, target, real),
        "emit": (whole, target, data_out, target),
        "follow": (whole, data, whole, data, target, target),
        "largest": (source,),
        "encode_normal": (whole, source, source, data_out, data_out, array("f8", True), array("f4", True)),
        "nesterov": (source, target, target, real, real),
        "select": (source, whole, array("f4", True), indices, array("i1", True), target, indices),
        "scatter": (array("f4"), array("u2"), array("i1"), whole, target),
        "adam": (source, target, target, target, real, real, real, real),
        "add_middle": (array(dtype, dimensions=2), whole, target, array("i4", dimensions=2), target),
    }


def cache_marker(dtype: str) -> Path | None:
    """A file beside numba's cache, named after all that would outdate it. None if there can be no cache."""
    try:
        probe = numba.njit(cache=True)(_named(fused.add, dtype))
        facts = numba.__version__, sys.version, get_host_cpu_name(), Path(fused.__file__).stat().st_mtime
        return Path(
            probe.stats.cache_path, f"{probe.py_func.__qualname__}_{zlib.crc32(repr(facts).encode()):08x}"
        )
    except Exception:
        return None


def _named(kernel: Callable[..., Any], dtype: str) -> FunctionType:
    # numba names cache files after the function, and notices edits to the function's own file only. With
    # one signature to a file, processes that compile at the same time cannot mix their entries up either.
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    named = FunctionType(kernel.__code__, kernel.__globals__)
    named.__qualname__ += f"_{dtype}_{zlib.crc32(source):08x}"
    return named


def _compile(kernel: Callable[..., Any], dtype: str, signature: tuple[Any, ...]) -> Any:
    named = _named(kernel, dtype)
    try:
        return numba.njit(signature, nogil=True, cache=True, **OPTIONS)(named)
    except Exception:
        # The cache is damaged, full, or has nowhere to go. Any other fault comes up again here.
        return numba.njit(signature, nogil=True, **OPTIONS)(named)


def _adapted(name: str, loop: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    """Supply the views and work arrays that some loops cannot make for themselves."""
    nothing = np.empty(0, dtype)

    def encode(kind: int, values: Array, minus: Array | None, data: Array) -> None:
        loop(kind, values, nothing if minus is None else minus, data)

    def encode_normal(bits: int, values: Array, minus: Array | None, data: Array) -> None:
        blocks = -(-len(values) // BLOCK)
        sizes = scratch("rounded", blocks * BLOCK, np.uint8)
        typical = scratch("typical", blocks, np.float64)
        scales = scratch("scales", blocks, np.float32)
        loop(bits, values, nothing if minus is None else minus, data, sizes, typical, scales)

    def add_sum(kind: int, terms: list[tuple[Array, float]], out: Array, lr: float) -> None:
        datas, factors = zip(*terms, *[terms[0]] * (TERMS - len(terms)), strict=True)
        loop(kind, datas, factors, len(terms), out, lr)

    def select(values: Array, keep: int, data: Array) -> None:
        work = scratch("kept", SPARSE_BLOCK, dtype), scratch("places", SPARSE_BLOCK, np.uint16)
        loop(values, keep, *sparse_fields(data, len(values)), *work)

    def scatter(data: Array, keep: int, out: Array) -> None:
        loop(*sparse_fields(data, len(out)), keep, out)

    def add_middle(table: Array, drop: int, change: Array) -> None:
        loop(table, drop, change, sorting_network(len(table)), scratch("columns", len(table) * BLOCK, dtype))

    adapters: list[Callable[..., None]] = [encode, encode_normal, add_sum, select, scatter, add_middle]
    return next((adapter for adapter in adapters if adapter.__name__ == name), loop)
