"""What the tests of codecs, kernels and rules share."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from filelock import FileLock

from support import ROOT
from syncline.protocol import kernels
from syncline.protocol.kernels import NAMES, plain
from syncline.runtime.blas import one_blas_thread
from syncline.runtime.kernel_cache import find_cache

CHUNK = 131_072
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@cache
def fused(itemsize):
    from syncline.protocol.kernels.compiler import compile_kernel

    anchor = find_cache().anchor
    with FileLock(f"{anchor}.tests.lock"):  # the other test processes then read what the first has compiled
        return SimpleNamespace(**{name: compile_kernel(name, f"f{itemsize}", anchor) for name in NAMES})


@contextmanager
def using(form):
    with patch.dict(kernels.forms, {size: fused(size) if form == "numba" else plain for size in (4, 8)}):
        yield


@pytest.fixture(params=["numpy", "numba"])
def form(request):
    with using(request.param):
        yield request.param


def buffer(codec, like):
    """Unaligned, as inside a frame, and not blank."""
    return np.full(codec.size(len(like), like.dtype) + 1, 0xA5, np.uint8)[1:]


def encoded(codec, values, minus=None):
    data = buffer(codec, values)
    codec.encode(values, data, minus)
    data.flags.writeable = False
    return data


def decoded(codec, data, like):
    out = np.full_like(like, np.nan)
    codec.decode(data, out)
    return out


def round_trip(codec, values):
    return decoded(codec, encoded(codec, values), values)


def noise(count, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(count).astype(dtype)


def documented(heading):
    """Run the example under a heading of the manual, and return what it defines."""
    page = (ROOT / "docs" / "rules-and-codecs.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    exec(page.split(heading)[1].split("```python")[1].split("```")[0], names)
    return names


@pytest.fixture
def single_threaded():
    """On a busy machine, BLAS's threads wait for each other far longer than they work."""
    with one_blas_thread():
        yield
