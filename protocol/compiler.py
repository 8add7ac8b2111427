"""Compiles the numba kernels for one dtype, and gives them the calls of the numpy form."""

import zlib
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import numpy as np

from . import kernels_numba, vectors
from .kernels_numpy import BLOCK, SPARSE_BLOCK, sorting_network, sparse_fields
from .scratch import Array, scratch


def compile_kernels(dtype: str, form: SimpleNamespace) -> Iterator[str]:
    """Fill in `form`, pausing after each kernel. It is usable once the iterator ends."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    for name, signature in _signatures(dtype).items():
        setattr(form, name, _compile(getattr(kernels_numba, name), dtype, signature))
        yield name
    _adapt(form, dtype)


def _signatures(dtype: str) -> dict[str, tuple[Any, ...]]:
    """One for each kernel, loose enough that read-only and unaligned arrays need no other."""

    def array(of: str, writes: bool = False, dimensions: int = 1) -> Any:
        element = numba.from_dtype(np.dtype(of))
        return numba.types.Array(element, dimensions, "C", readonly=not writes, aligned=False)

    whole, real = numba.int64, numba.float64
    source, target, data, data_out = array(dtype), array(dtype, True), array("u1"), array("u1", True)
    return {
        "largest": (source,),
        "encode": (whole, source, source, data_out),
        "decode": (whole, data, target, real),
        "add": (whole, data, target, real),
        "emit": (whole, target, data_out, target),
        "follow": (whole, data, whole, data, target, target),
        "select": (source, whole, array("f4", True), array("u2", True), array("i1", True), target),
        "scatter": (array("f4"), array("u2"), array("i1"), whole, target),
        "nesterov": (source, target, target, real, real),
        "adam": (source, target, target, target, real, real, real, real),
        "add_middle": (array(dtype, dimensions=2), whole, target, array("i4", dimensions=2), target),
    }


def _compile(kernel: Callable[..., Any], dtype: str, signature: tuple[Any, ...]) -> Any:
    # numba names cache files after the function, and notices edits to the function's own file only. With
    # one signature to a file, processes that compile at the same time cannot mix their entries up either.
    source = vectors.__loader__.get_data(vectors.__file__)  # type: ignore[union-attr]
    named = FunctionType(kernel.__code__, kernel.__globals__)
    named.__qualname__ += f"_{dtype}_{zlib.crc32(source):08x}"
    try:
        return numba.njit(signature, nogil=True, cache=True, **kernels_numba.OPTIONS)(named)
    except Exception:
        # The cache is damaged, full, or has nowhere to go. Any other fault comes up again here.
        return numba.njit(signature, nogil=True, **kernels_numba.OPTIONS)(named)


def _adapt(form: SimpleNamespace, dtype: str) -> None:
    """Supply the views and work arrays that the loops cannot make for themselves."""
    loops = SimpleNamespace(**vars(form))
    nothing = np.empty(0, dtype)

    def encode(kind: int, values: Array, minus: Array | None, data: Array) -> None:
        loops.encode(kind, values, nothing if minus is None else minus, data)

    def select(values: Array, keep: int, data: Array) -> None:
        loops.select(values, keep, *sparse_fields(data, len(values)), scratch("kept", SPARSE_BLOCK, dtype))

    def scatter(data: Array, keep: int, out: Array) -> None:
        loops.scatter(*sparse_fields(data, len(out)), keep, out)

    def add_middle(table: Array, drop: int, change: Array) -> None:
        work = scratch("columns", len(table) * BLOCK, dtype)
        loops.add_middle(table, drop, change, sorting_network(len(table)), work)

    vars(form).update(encode=encode, select=select, scatter=scatter, add_middle=add_middle)
