"""What n2 and n3 promise beyond the other codecs."""

import math
import struct

import numpy as np
import pytest
from support.numerics import CHUNK, decoded, each_dtype, encoded, noise, round_trip

from syncline.protocol.codecs import N2, N3, Q8

pytestmark = [
    pytest.mark.usefixtures("form"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.parametrize("codec", [N2(), N3()], ids=["n2", "n3"]),
]

SETS = {"n2": [(19, 64), (0, 64)], "n3": [(7, 22, 40, 64), (0, 13, 32, 64)]}
LLOYD_MAX = {"n2": [0.4528, 1.5104], "n3": [0.2451, 0.7560, 1.3440, 2.1520]}


def deltas(count, seed=0):
    random = np.random.default_rng(seed)
    normal = random.standard_normal(count)
    return {
        "normal": normal,
        "heavy": random.standard_t(3, count),
        "cauchy": random.standard_cauchy(count),
        "sparse": normal * (random.random(count) < 0.05),
        "rows": normal * (random.random(count) < 0.2).repeat(24)[:count],
        "uneven": normal * (10.0 ** random.uniform(-9, 0, count)).repeat(128)[:count],
    }


def squared_error(found, values):
    return np.sum((found.astype(np.float64) - values) ** 2) / np.sum(values.astype(np.float64) ** 2)


def read_by_the_manual(codec, data, count):
    blocks = math.ceil(count / 128)
    width = math.ceil(count / 8)
    (reference,) = struct.unpack("<f", data[:4])
    planes = [int.from_bytes(data[at : at + width], "little") for at in range(4 + blocks, len(data), width)]
    for place in range(count):
        which, step = divmod(data[4 + place // 128], 128)
        octaves, eighths = divmod(step, 8) if step <= 96 else (step - 84, 0)
        scale = 0 if step == 127 else reference * (1 - eighths / 16) / 2**octaves
        sign, *digits = (plane >> place & 1 for plane in planes)
        number = sum(digit << power for power, digit in enumerate(digits))
        yield (-1) ** sign * SETS[codec.name][which][number] / 64 * scale


@each_dtype
@pytest.mark.parametrize("count", [33, 128, 1001, 40_000])
def test_any_bytes_decode_as_the_manual_says(codec, count, dtype):
    data = struct.pack("<f", 3.7) + np.random.default_rng(count).bytes(codec.size(count, dtype) - 4)
    found = decoded(codec, np.frombuffer(data, np.uint8), np.empty(count, dtype))
    np.testing.assert_allclose(found, list(read_by_the_manual(codec, data, count)), rtol=2**-22)


def test_the_bytes_are_as_documented(codec):
    values = np.array([2, -2, 0, 1.25] * 32 + [-0.5] * 4, np.float32)
    planes = {"n2": ["22", "bb"], "n3": ["22", "33", "bb"]}[codec.name]
    data = encoded(codec, values).tobytes()
    assert data[6:].hex() == "".join(16 * octet + "0f" for octet in planes)
    assert (data[4], data[5] >> 7) == (0x80, 0)


@each_dtype
def test_normal_values_lose_what_the_levels_of_lloyd_and_max_lose_and_are_not_shrunk(codec, dtype):
    values = noise(CHUNK, dtype)
    blocks = values.astype(np.float64).reshape(-1, 128)
    levels = np.array(LLOYD_MAX[codec.name])
    sizes = np.abs(blocks) / np.sqrt(np.mean(blocks**2, axis=1, keepdims=True))
    chosen = np.sign(blocks) * levels[np.abs(sizes[..., None] - levels).argmin(axis=2)]
    reference = chosen * (np.sum(blocks**2, axis=1) / np.sum(chosen * blocks, axis=1))[:, None]
    found = round_trip(codec, values)
    assert squared_error(found, values) == pytest.approx(squared_error(reference.ravel(), values), rel=0.04)
    assert np.dot(found, values) / np.dot(values, values) == pytest.approx(1, abs=0.005)


def test_a_value_takes_a_sixteenth_of_a_bit_more_than_its_name_says(codec):
    assert 8 * codec.size(CHUNK, np.float64) / CHUNK == pytest.approx(int(codec.name[1]) + 1 / 16, abs=0.001)


@each_dtype
def test_every_block_gains_however_far_below_the_others_and_no_value_changes_sign(codec, dtype):
    for name, shape in deltas(20_000).items():
        for size in (1e-25, 1, 1e30):
            values = (shape * size).astype(dtype)
            found = round_trip(codec, values)
            assert (np.sign(found) * np.sign(values) >= 0).all()
            assert np.abs(found).max() <= np.abs(values).max().astype(np.float32)
            for start in range(0, len(values), 128):
                block = slice(start, start + 128)
                assert not values[block].any() or squared_error(found[block], values[block]) < 0.8, name


@each_dtype
def test_the_largest_floats_and_denormals_keep_their_shape(codec, dtype):
    values = noise(1000, np.float64)
    usual = squared_error(round_trip(codec, values), values)
    for peak in (np.finfo(np.float32).max, 1e-37, 1e-40):
        scaled = (values / np.abs(values).max() * peak).astype(dtype)
        assert squared_error(round_trip(codec, scaled), scaled) == pytest.approx(usual, rel=0.05)


def test_a_block_too_far_below_the_largest_waits_as_zeros(codec):
    values = np.repeat(np.array([1, 2.0**-42, 2.0**-44], np.float32), 128)
    assert round_trip(codec, values)[::128].tolist() == [1, 2.0**-42, 0]


@each_dtype
def test_a_zero_stays_a_zero_whatever_shares_its_block(codec, dtype):
    for values in deltas(5001).values():
        values = values.astype(dtype)
        values[::100] = 0
        assert not round_trip(codec, values)[values == 0].any()


def test_a_last_block_that_is_short_loses_no_more_than_a_whole_one(codec):
    values = noise(CHUNK // 4, np.float32)
    in_parts = np.concatenate([round_trip(codec, part) for part in values.reshape(-1, 64)])
    assert squared_error(in_parts, values) < 1.02 * squared_error(round_trip(codec, values), values)


@pytest.mark.parametrize("count", [1, 10, 32])
def test_a_tiny_chunk_goes_as_q8(codec, count):
    values = noise(count, np.float32)
    assert encoded(codec, values).tobytes() == encoded(Q8(), values).tobytes()


@pytest.mark.parametrize("kind", deltas(1))
@pytest.mark.parametrize("steady", [False, True], ids=["fresh", "steady"])
def test_the_remainder_stays_within_a_few_deltas_and_dies_away_after_the_last(codec, kind, steady):
    remainder, state = np.zeros((2, 2000), np.float32)
    data = np.empty(codec.size(2000, np.float32), np.uint8)
    largest = 0
    for seed in range(150):
        delta = deltas(2000, 0 if steady else seed)[kind]
        largest = max(largest, np.linalg.norm(delta))
        remainder += delta
        codec.emit(remainder, data, state)
        assert np.linalg.norm(remainder) < 2.5 * largest
    for _ in range(40):
        codec.emit(remainder, data, state)
    assert np.linalg.norm(remainder) < 1e-4 * largest
