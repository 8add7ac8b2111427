"""Lets one process of a machine fill numba's cache, while the others wait for it on the numpy kernels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.1
_MOST_POLLS = 600  # a claim that lasts longer is taken for a killed process's


@contextmanager
def turn_to_compile(marker: Path | None, give_up: threading.Event) -> Iterator[None]:
    """`marker` exists once the cache is full. Two that compile at once only waste time."""
    if marker is None:
        yield
        return
    claim = marker.with_suffix(".claim")
    for _ in range(_MOST_POLLS):
        if marker.exists() or _take(claim):
            break
        if give_up.wait(_POLL_SECONDS):
            yield
            return
    try:
        yield
        if not give_up.is_set():
            with suppress(OSError):
                marker.touch()
    finally:
        with suppress(OSError):
            claim.unlink()


def _take(claim: Path) -> bool:
    try:
        claim.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
