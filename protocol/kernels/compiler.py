"""Compiles the numba kernels, and gives them the calls of the numpy form."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import event

from ..scratch import Array, scratch
from . import NAMES, fused
from .plain import BLOCK, SPARSE_BLOCK, TERMS, sorting_network, sparse_fields
from .vectors import OPTIONS

# numba notices edits only to the file that a function claims to be from, so they show in its name.
_SOURCE = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

Kernel = Callable[..., Any]


def compile_kernels(dtype: str) -> Iterator[tuple[str, Kernel]]:
    """Each kernel with its name, and with no cache."""
    for name in NAMES:
        yield name, compile_kernel(name, dtype, None)


def compile_kernel(name: str, dtype: str, anchor: Path | None) -> Kernel:
    """`anchor` is an empty file, beside which numba keeps its cache as if that were the source."""
    function = _named(name, dtype, anchor)
    try:
        return _jit(function, name, dtype, cache=bool(anchor))
    except Exception:
        if not anchor:
            raise
        numba.njit(cache=True)(function).recompile()  # this forgets what was cached, which may be damaged
        return _jit(function, name, dtype, cache=True)


def cached_kernel(name: str, dtype: str, anchor: Path) -> Kernel | None:
    """Compiles nothing. None if the cache lacks it, or has it damaged, or for another CPU or numba."""
    function = _named(name, dtype, anchor)
    with suppress(Exception), event.install_listener("numba:compile", _Veto(function)):
        return _jit(function, name, dtype, cache=True)
    return None


class _Veto(event.Listener):  # type: ignore[misc]
    """Stops numba where it would begin to compile one function."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func is self._function:
            raise LookupError("it is not in the cache")

    def on_end(self, ended: Any) -> None:
        pass


def _named(name: str, dtype: str, anchor: Path | None) -> FunctionType:
    # numba names cache files after the function. With one signature to a file, processes that compile at
    # the same time cannot mix their entries up.
    kernel = getattr(fused, name)
    code = kernel.__code__.replace(co_filename=str(anchor)) if anchor else kernel.__code__
    named = FunctionType(code, kernel.__globals__)
    named.__qualname__ += f"_{dtype}_{_SOURCE:08x}"
    return named


def _jit(function: FunctionType, name: str, dtype: str, cache: bool) -> Kernel:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    loop = numba.njit(_signatures(dtype)[name], nogil=True, cache=cache, **OPTIONS)(function)
    return _adapted(name, loop, dtype)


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


def _adapted(name: str, loop: Kernel, dtype: str) -> Kernel:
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
