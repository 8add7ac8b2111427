"""F, which evens out singular values: its accuracy, and its bits under other BLAS kernels."""

import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from simulation import iso
from support.numerics import each_dtype

from syncline.protocol.kernels import singular
from syncline.protocol.kernels.singular import evened

pytestmark = [pytest.mark.usefixtures("single_threaded"), pytest.mark.filterwarnings("error::RuntimeWarning")]

SHAPES = [(2, 2), (1, 9), (64, 256), (256, 64), (2048, 16), (130, 131)]


def matrices(shape):
    """Each kind, with the bound on its error as a share of its norm."""
    random = np.random.default_rng(0)
    side = min(shape)
    left, right = (np.linalg.qr(random.normal(size=(length, side)))[0] for length in shape)
    lone = np.zeros(shape)
    lone[-1, 1] = -1
    return {
        "noise": (random.normal(size=shape), 1e-5),
        "orthogonal": (left @ right.T, 1e-5),
        "ill-conditioned": (left * np.logspace(0, -12, side) @ right.T, 4e-3),
        "rank 1": (np.outer(left[:, 0], right[:, 0]), 4e-3),
        "constant": (np.ones(shape), 4e-3),
        "one value": (lone, 1e-5),
        "one outlier": (lone + 1e-6 * random.normal(size=shape), 4e-3),
        "uneven rows": (random.normal(size=shape) * np.logspace(0, -9, shape[0])[:, None], 4e-3),
    }


def error(matrix):
    matrix64 = matrix.astype(np.float64)
    peak = np.abs(matrix64).max()
    return np.linalg.norm((evened(matrix, 1.0) - iso.evened(matrix64)) / peak) / np.linalg.norm(
        matrix64 / peak
    )


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_is_within_its_bound_of_plain_float64_at_any_magnitude(shape, dtype):
    for kind, (matrix, bound) in matrices(shape).items():
        for magnitude in (1, 1e23):  # the second is the most that momentum makes of 1e18
            assert error((matrix * magnitude).astype(dtype)) < bound, kind
        assert error((matrix * np.finfo(dtype).smallest_normal / 4).astype(dtype)) < 4e-3, kind


def test_the_bound_holds_for_the_worst_matrix_in_the_largest_tile():
    assert error(matrices((512, 2048))["rank 1"][0]) < 4e-3


@each_dtype
def test_zeros_stay_zeros_and_the_least_numbers_stay_finite(dtype):
    assert not evened(np.zeros((3, 5), dtype), 1.0).any()
    for shape in (6, 40), (40, 6):
        matrix = np.random.default_rng(0).normal(size=shape).astype(dtype)
        matrix[2] = matrix[:, 3] = 0
        assert ((evened(matrix, 1.0) == 0) == (matrix == 0)).all()
        assert np.isfinite(evened(np.sign(matrix) * np.finfo(dtype).smallest_subnormal, 1.0)).all()


def test_no_partial_sum_of_any_product_can_be_rounded(monkeypatch):
    """Checked on the factors themselves, so it holds for a BLAS that this machine does not have."""
    matmul, products = np.matmul, []

    def step_of(factor):
        whole = np.ldexp(factor, 26)
        assert (whole == np.rint(whole)).all()
        return 2.0**-24 if not (whole % 4).any() else 2.0**-26

    def checked(left, right, out):
        products.append(matmul(np.abs(left), np.abs(right)).max() / step_of(left) / step_of(right))
        return matmul(left, right, out)

    monkeypatch.setattr(singular.np, "matmul", checked)
    for shape in SHAPES:
        for matrix, _ in matrices(shape).values():
            evened(matrix, 1.0)
    assert 2**52 < max(products) < 0.75 * 2**53


DIGESTS = """
import json, numpy as np, threadpoolctl, xxhash
from syncline.protocol.kernels.singular import evened

def digest(arrays):
    return xxhash.xxh3_64_hexdigest(b"".join(arrays))

random = np.random.default_rng(0)
matrices = [random.random(shape) - 0.5 for shape in [(64, 256), (257, 63), (200, 900), (3, 5)]]
matrices += [np.outer(m[:, 0], m[0]).astype("f4") for m in matrices]
print(json.dumps({
    "kernel": threadpoolctl.threadpool_info()[0].get("architecture"),
    "plain": digest((m @ m.T @ m).tobytes() for m in matrices),
    "evened": digest(evened(m, 0.3).tobytes() for m in matrices),
}))
"""


def digests(**variables):
    return json.loads(subprocess.check_output([sys.executable, "-c", DIGESTS], env=os.environ | variables))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are OpenBLAS's kernels for x86")
def test_the_bits_are_the_same_under_blas_kernels_and_threads_that_change_a_plain_product():
    kernels = ["Nehalem", "Sandybridge", "Haswell"]
    found = [digests(OPENBLAS_CORETYPE=kernel, OPENBLAS_NUM_THREADS="1") for kernel in kernels]
    assert [each["kernel"] for each in found] == kernels
    assert len({each["plain"] for each in found}) == 3
    found.append(digests(OPENBLAS_NUM_THREADS="2"))
    assert len({each["evened"] for each in found}) == 1
