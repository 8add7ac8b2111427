"""Keeps glibc from handing every round's frames back to the kernel, to be faulted in again page by page."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


@functools.cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@functools.cache
def keep_freed_memory(*, broker: bool = False) -> None:
    """These are the values that glibc's own adaptation ends at once a process has freed a large array."""
    if _is_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        if broker:
            # A round's deltas fill several of a thread's 64 MiB heaps, and only this keeps an empty one.
            libc.mallopt(_M_TOP_PAD, 64 << 20)


def share_freed_memory() -> None:
    """One heap for all threads, so that a merge reuses what receiving freed. Not for a user's process."""
    if _is_glibc():
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Threads have heaps of their own, so what one freed is of no use to another until the kernel has it."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)
