"""Swaps the fused kernels in, one by one, as a background thread compiles them."""

import atexit
import importlib.util
import logging
import os
import threading
from collections.abc import Iterable
from types import SimpleNamespace

from . import WORTH_LOADING, forms, plain
from .turns import turn_to_compile

_log = logging.getLogger("syncline")
_loaders: dict[int, threading.Thread] = {}
_starting = threading.Lock()
_exiting = threading.Event()
# Held for one kernel at a time. LLVM crashes if the process ends under it, and a fork would copy numba's
# locks while they are held.
_compiling = threading.RLock()


def prepare(elements: int, itemsizes: Iterable[int] = (4,), wait: bool = False) -> None:
    """Load the kernels for floats of these sizes, if numba is installed and a state this large gains."""
    if elements < WORTH_LOADING:
        return
    for itemsize in itemsizes:
        _start(itemsize)
    if wait:
        for loader in list(_loaders.values()):
            loader.join()


def _start(itemsize: int) -> None:
    with _starting:
        if itemsize not in _loaders and not _exiting.is_set() and importlib.util.find_spec("numba"):
            loader = threading.Thread(target=_load, args=(itemsize,), name="syncline-kernels", daemon=True)
            loader.start()
            _loaders[itemsize] = loader


def _load(itemsize: int) -> None:
    try:
        with _compiling:
            from .compiler import cache_marker, compile_kernels

            marker = cache_marker(f"f{itemsize}")
        form = SimpleNamespace(**vars(plain))
        steps = compile_kernels(f"f{itemsize}")
        with turn_to_compile(marker, _exiting):
            # The pause lets a waiting fork take the lock.
            while not _exiting.wait(0.001):
                with _compiling:
                    ready = next(steps, None)
                if ready is None:
                    return
                setattr(form, *ready)
                forms[itemsize] = form
    except Exception as error:
        _log.warning("Using the slower numpy kernels, because numba failed: %s", error)


@atexit.register
def _stop_loading() -> None:
    _exiting.set()
    for loader in list(_loaders.values()):
        loader.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )
