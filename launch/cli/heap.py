"""glibc's malloc settings for a broker that has the process to itself. docs/tuning.md has the gains."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tune_heap() -> None:
    """Keep a round's frames for the next, or the kernel would fault them in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Where glibc's own adaptation would end. Any of these settings turns that off.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)
        # One heap for all threads, so that a merge reuses what receiving freed.
        libc.mallopt(_M_ARENA_MAX, 1)
