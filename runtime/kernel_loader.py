"""Swaps the fused kernels in: at once those that this host has compiled, and others once they are used."""

import atexit
import importlib.util
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..protocol.kernels import NAMES, WORTH_LOADING, forms, plain
from .kernel_cache import KernelCache, find_cache
from .kernel_helper import CompileHelper
from .system import at_fork

_log = logging.getLogger("syncline")
_exiting = threading.Event()
# Held for one kernel at a time. LLVM crashes if the process ends under it, and a fork would copy numba's
# locks while they are held.
_in_numba = threading.RLock()


@contextmanager
def _using_numba() -> Iterator[None]:
    time.sleep(0.001)  # lets a waiting fork take the lock
    with _in_numba:
        if _exiting.is_set():
            raise RuntimeError("the process is exiting")
        yield


class _MixedForm:
    """Each fused kernel becomes an attribute. Until then its numpy form serves, and a use asks for it."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if name in NAMES:
            _loader.ask_for(self, name)
        return getattr(plain, name)


class _Loader:
    """Runs jobs in order, on a thread that lives while there are any. After a failure it takes no more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()
        self._is_working = False
        self._has_failed = False
        self._asked: set[tuple[str, str]] = set()
        self._forms: dict[int, _MixedForm | None] = {}  # None without numba
        self._cache: KernelCache | None = None
        self.helper: CompileHelper | None = None

    def begin(self, itemsize: int, wait: bool) -> None:
        with self._lock:
            if is_new := itemsize not in self._forms:
                has_numba = importlib.util.find_spec("numba")
                self._forms[itemsize] = _MixedForm(f"f{itemsize}") if has_numba else None
        if (form := self._forms[itemsize]) and (is_new or wait):
            forms[itemsize] = form
            if wait:
                self._attempt(partial(_compile_all, form))
            else:
                self._add(partial(self._read_all, form))

    def ask_for(self, form: _MixedForm, name: str) -> None:
        if (form.dtype, name) not in self._asked:
            self._asked.add((form.dtype, name))
            self._add(partial(self._provide, form, name))

    def _add(self, job: Callable[[], None]) -> None:
        with self._lock, suppress(RuntimeError):  # a script that is exiting can start no thread
            self._jobs.append(job)
            if not self._is_working:
                threading.Thread(target=self._work, name="syncline-kernels", daemon=True).start()
                self._is_working = True

    def _work(self) -> None:
        self._attempt(self._find_cache)
        while True:
            while self._jobs:
                self._attempt(self._jobs.popleft())
            if self.helper:
                self.helper.rest()
            with self._lock:
                if not self._jobs:
                    self._is_working = False
                    return

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            if not (self._has_failed or _exiting.is_set()):
                job()
        except Exception as error:
            self._has_failed = True
            if not _exiting.is_set():
                _log.warning("Using the slower numpy kernels, because numba failed: %s", error)

    def _find_cache(self) -> None:
        """Anew for each thread, since temporary folders are cleaned."""
        self._cache = find_cache()
        self.helper = CompileHelper(self._cache, _exiting) if self._cache else None

    def _read_all(self, form: _MixedForm) -> None:
        for name in NAMES:
            self._read(form, name)

    def _read(self, form: _MixedForm, name: str) -> bool:
        """numba is not even imported before there is something to read."""
        if name not in vars(form) and self._cache and self._cache.has(name, form.dtype):
            with _using_numba():
                from ..protocol.kernels.compiler import cached_kernel

                if kernel := cached_kernel(name, form.dtype, self._cache.anchor):
                    setattr(form, name, kernel)
        return name in vars(form)

    def _provide(self, form: _MixedForm, name: str) -> None:
        # A second try is for a kernel that a host with another CPU put into a shared folder meanwhile.
        for _ in range(2):
            is_noted = bool(self._cache and self._cache.has(name, form.dtype))
            if self._read(form, name):
                return
            if not (self.helper and self.helper.compile(name, form.dtype, is_stale=is_noted)):
                break
        if not self._read(form, name):
            _compile_here(form, name, self._cache)


def _compile_all(form: _MixedForm) -> None:
    cache = find_cache()
    for name in NAMES:
        _compile_here(form, name, cache)


def _compile_here(form: _MixedForm, name: str, cache: KernelCache | None) -> None:
    if name in vars(form):
        return
    with _using_numba():
        from ..protocol.kernels.compiler import compile_kernel

        if cache:
            with suppress(Exception):  # the disk may be full. Any other fault comes up again below
                setattr(form, name, compile_kernel(name, form.dtype, cache.anchor))
                return cache.note(name, form.dtype)
        setattr(form, name, compile_kernel(name, form.dtype, None))


_loader = _Loader()


def prepare(elements: int, itemsizes: Iterable[int] = (4,), wait: bool = False) -> None:
    """Use the fused kernels for floats of these sizes, if numba is installed and a state this large gains.

    `wait` is for benchmarks: it has every kernel before it returns, and compiles on the caller's thread.
    """
    if elements >= WORTH_LOADING:
        for itemsize in itemsizes:
            _loader.begin(itemsize, wait)


@atexit.register
def _stop_loading() -> None:
    _exiting.set()
    if helper := _loader.helper:
        helper.kill()
    with _in_numba:
        pass


def _start_afresh() -> None:
    """In a forked child, which has neither the thread nor the helper."""
    global _loader
    _loader = _Loader()
    _in_numba.release()


at_fork(before=_in_numba.acquire, after_in_parent=_in_numba.release, after_in_child=_start_afresh)
