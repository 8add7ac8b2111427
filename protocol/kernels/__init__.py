"""Chooses between the two forms of the kernels. They give the same bits, so they can swap at any time."""

import atexit
import importlib.util
import logging
import os
import threading
from types import SimpleNamespace
from typing import Any

from . import plain

# Loading numba costs each process about half a second and 100 MB. Smaller states never win that back.
_WORTH_LOADING = 500_000

_log = logging.getLogger("syncline")
_loaders: dict[int, threading.Thread] = {}
_starting = threading.Lock()
_exiting = threading.Event()
# Held for one kernel at a time. LLVM crashes if the process ends under it, and a fork would copy numba's
# locks while they are held.
_compiling = threading.RLock()


class _Forms(dict[int, Any]):
    def __missing__(self, itemsize: int) -> Any:
        form = self.setdefault(itemsize, plain)
        _start(itemsize)
        return form


# By the item size of the arrays.
forms = _Forms({4: plain, 8: plain})


def prepare(elements: int, wait: bool = False) -> None:
    """Load the fused kernels in the background, if numba is installed and a state this large gains."""
    if elements < _WORTH_LOADING:
        return
    if _start(4):
        forms.pop(8, None)  # float64 is rare, so its kernels are loaded when first asked for
    if wait:
        for loader in list(_loaders.values()):
            loader.join()


def _start(itemsize: int) -> bool:
    with _starting:
        if itemsize in _loaders or _exiting.is_set() or importlib.util.find_spec("numba") is None:
            return False
        loader = threading.Thread(target=_load, args=(itemsize,), name="syncline-kernels", daemon=True)
        loader.start()
        _loaders[itemsize] = loader
        return True


def _load(itemsize: int) -> None:
    try:
        with _compiling:
            from .compiler import compile_kernels
        form, steps = SimpleNamespace(**vars(plain)), compile_kernels(f"f{itemsize}")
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
