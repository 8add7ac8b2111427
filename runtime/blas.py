"""Keeps BLAS to the threads that call it. Its own would crowd a pool's, and then spin while they wait."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_changing = threading.Lock()


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Some libraries have a limit for each thread, and others one for the process.

    A caller that finds it at 1 leaves it alone, or it might restore that 1 after the first caller has left.
    """
    with ExitStack() as stack:
        with _changing:
            if any(library.num_threads != 1 for library in _libraries().lib_controllers):
                stack.enter_context(_libraries().limit(limits=1))
        yield
