import math
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
from support.numerics import CHUNK, buffer, decoded, documented, each_dtype, encoded, noise, round_trip

from syncline.protocol.codecs import BF16, CODECS, F16, Q2, Q4, Q8, Q16, Raw, TopK, make_codec
from syncline.protocol.errors import UsageError

pytestmark = [pytest.mark.usefixtures("form"), pytest.mark.filterwarnings("error::RuntimeWarning")]

each_codec = pytest.mark.parametrize("codec", [codec() for codec in CODECS.values()], ids=list(CODECS))
COUNTS = [1, 2, 31, 33, 64, 65, 127, 128, 129, 1000, 4096, 4097, CHUNK - 1, CHUNK]


@each_dtype
@pytest.mark.parametrize("codec, bits", [(Q2(), 2), (Q4(), 4), (Q8(), 8), (Q16(), 16)])
def test_a_quantizer_is_within_half_a_level_of_each_blocks_peak(codec, bits, dtype):
    for count in COUNTS:
        for size in (1e-44, 1e-39, 1e-30, 1, 1e18, 1e37):
            values = (noise(count, np.float64, count) * size).astype(dtype)
            peaks = np.maximum.reduceat(np.abs(values), np.arange(0, count, 128)).astype(np.float64)
            bounds = peaks * (1 / (2**bits - 2) + 2**-22) + 2.0**-149
            errors = np.abs(round_trip(codec, values).astype(np.float64) - values)
            assert (errors <= np.repeat(bounds, 128)[:count]).all(), (count, size)


@pytest.mark.parametrize("codec", [Q2(), Q4(), Q8(), Q16(), TopK(1)], ids=repr)
def test_a_blocks_largest_value_survives_exactly_and_rounding_has_no_bias(codec):
    constant = np.repeat(noise(32, np.float32), 4096)
    assert (round_trip(codec, constant) == constant).all()
    values = noise(CHUNK, np.float32)
    assert (round_trip(codec, -values) == -round_trip(codec, values)).all()


def test_q4_is_seven_and_a_half_times_smaller_and_no_codec_inflates():
    assert Raw().size(CHUNK, np.float32) / Q4().size(CHUNK, np.float32) > 7.5
    for codec in [*(codec() for codec in CODECS.values()), TopK(1)]:
        assert all(0 < codec.size(count, np.float32) <= 4 * count + 4 for count in COUNTS)


def test_the_bytes_are_as_documented():
    def hexed(codec, values):
        return encoded(codec, np.array(values, np.float32)).tobytes().hex(" ")

    assert hexed(Raw(), [1, -2]) == "00 00 80 3f 00 00 00 c0"
    assert hexed(BF16(), [1, -2]) == "80 3f 00 c0"
    assert hexed(F16(), [1, -2]) == "00 3c 00 c0"
    assert hexed(Q16(), [0.5, -2]) == "00 00 00 40 00 20 01 80"
    assert hexed(Q8(), [0.5, -2]) == "00 00 00 40 20 81"
    assert hexed(Q4(), [1, -7, *[0] * 62, 3, -2]) == "00 00 e0 40 31 e9" + " 00" * 62
    assert hexed(Q2(), np.repeat([2, 0, -2, 2], 32)) == "00 00 00 40" + " 71" * 32
    assert hexed(TopK(0.5), [0.1, 0.5, 0, -2]) == "00 00 00 40 01 00 03 00 20 81"
    assert hexed(Q8(), [1] * 128 + [-2]) == "00 00 80 3f 00 00 00 40" + " 7f" * 128 + " 81"


@each_dtype
@pytest.mark.parametrize("codec, half", [(BF16(), ml_dtypes.bfloat16), (F16(), np.float16)])
def test_half_codecs_round_every_value_and_midpoint_as_the_reference_does(codec, half, dtype):
    infinity = np.array(np.inf, half).view(np.uint16)
    exact = np.arange(infinity, dtype=np.uint16).view(half).astype(np.float32)
    middles = exact[:-1] + np.diff(exact) / 2
    for values in (exact, middles, np.nextafter(middles, np.float32(0)), np.nextafter(middles, exact[1:])):
        values = np.concatenate([values, -values])
        wanted = values.astype(half).astype(np.float32).astype(dtype)
        assert round_trip(codec, values.astype(dtype)).tobytes() == wanted.tobytes()


@each_dtype
def test_f16_saturates_finite_values(dtype):
    values = np.array([65520, -1e18, np.finfo(dtype).max], dtype)
    assert round_trip(F16(), values).tolist() == [65504, -65504, 65504]


@each_dtype
@pytest.mark.parametrize("fraction", [1e-9, 0.03, 0.1, 1])
def test_topk_keeps_each_blocks_largest_and_the_first_of_equals(fraction, dtype):
    values = np.round(noise(3 * 4096 + 30, dtype) * 4) + dtype(0.5)
    result = round_trip(TopK(fraction), values)
    for start in range(0, len(values), 4096):
        block, got = values[start : start + 4096], result[start : start + 4096]
        kept = np.argsort(-np.abs(block), kind="stable")[: max(1, round(fraction * len(block)))]
        assert np.flatnonzero(got).tolist() == sorted(kept)
        assert np.abs(got - block)[kept].max() <= np.abs(block).max() / 254 * 1.0001


@each_dtype
@each_codec
def test_zeros_stay_zeros_and_tiny_values_stay_finite(codec, dtype):
    for count in (1, 129, 5000):
        assert not round_trip(codec, np.zeros(count, dtype)).any()
        for size in (np.finfo(dtype).smallest_subnormal, np.finfo(dtype).tiny, 1e-45):
            assert (np.abs(round_trip(codec, np.full(count, size, dtype))) <= 2 * size).all()


def check_that_nothing_is_lost(codec, count, dtype):
    """One worker and a broker that adds what it sends."""
    state, remainder, base, local = np.zeros((4, count), dtype)
    total = np.zeros(count)
    for seed in range(10):
        delta = noise(count, dtype, seed)
        local += delta
        total += delta
        sent, patch = encoded(codec, local, base), buffer(codec.patch_codec, state)
        assert sent.tobytes() == encoded(codec, local - base).tobytes()
        codec.add(sent, remainder)
        observer = state.copy()
        codec.patch_codec.emit(remainder, patch, state)
        codec.follow(patch, sent, base, local)
        codec.patch_codec.add(patch, observer)
        assert base.tobytes() == state.tobytes() == observer.tobytes()
        # The state, what its patches dropped, and what the worker has yet to send.
        held = state.astype(np.float64) + remainder + (local - base)
        assert np.abs(held - total).max() < 100 * np.finfo(dtype).eps
    assert np.linalg.norm(state - total) < 0.6 * np.linalg.norm(total)


@each_dtype
@each_codec
@pytest.mark.parametrize("count", [1, 77, 5000])
def test_what_was_sent_plus_the_remainders_is_what_was_put_in(codec, count, dtype):
    check_that_nothing_is_lost(codec, count, dtype)


@each_codec
def test_patches_are_in_the_deltas_codec_except_under_q2_and_topk(codec):
    assert codec.patch_codec == (Q4() if codec.name in ("q2", "topk") else codec)
    assert codec.lossless == (codec.name == "raw")


@each_dtype
@each_codec
def test_a_value_that_is_not_finite_shows_in_the_peak_wherever_it_is(codec, dtype):
    count = 4096 + 130
    all_ones = np.frombuffer(b"\xff" * 8, dtype)[0]  # a NaN that careless rounding turns into zero
    for bad in (np.nan, all_ones, np.inf, -np.inf):
        for place in (0, 127, 4095, count - 1):
            values = noise(count, dtype)
            values[place] = bad
            for pair in ((values, None), (values, values), (np.zeros_like(values), values)):
                assert not math.isfinite(codec.peak(encoded(codec, *pair), count, dtype))


@each_dtype
@each_codec
def test_the_peak_is_the_largest_decoded_magnitude(codec, dtype):
    for count in COUNTS:
        values = noise(count, dtype, count)
        data = encoded(codec, values)
        assert codec.peak(data, count, dtype) == np.abs(decoded(codec, data, values)).max()
        for wrong in (data[:-1], data[:0], np.append(data, data[:4])):
            assert math.isnan(codec.peak(wrong, count, dtype))


@pytest.mark.parametrize("indices", [(1, 1), (3, 1), (1, 4), (1, 4096), (65535, 0)])
def test_topk_indices_that_repeat_or_leave_the_block_are_refused(indices):
    def peak(indices):
        return TopK(0.5).peak(
            np.frombuffer(struct.pack("<f2H2b", 1, *indices, 5, 5), np.uint8), 4, np.float32
        )

    assert peak((1, 3)) == 1
    assert math.isnan(peak(indices))


@each_dtype
@each_codec
def test_no_finite_change_can_make_the_state_overflow(codec, dtype):
    top = np.finfo(dtype).max
    change = np.array([top, -top, 1e30, 1, top], dtype)
    state = np.array([top, -top, 0, 0, -top], dtype)
    data = buffer(codec, state)
    for _ in range(3):
        codec.emit(change, data, state)
        assert np.isfinite([change, state]).all()
        assert 0 < codec.peak(data, len(state), dtype) <= 2.0**100


@each_codec
def test_a_warm_thread_allocates_nothing_near_a_chunks_size(codec):
    base, local = noise(CHUNK, np.float32), noise(CHUNK, np.float32, 1)
    sent, patch = buffer(codec, base), buffer(codec.patch_codec, base)
    for _ in range(2):
        tracemalloc.start()
        codec.encode(local, sent, base)
        codec.peak(sent, CHUNK, np.float32)
        codec.add(sent, local, 0.5)
        codec.patch_codec.emit(local, patch, base)
        codec.follow(patch, sent, base, local)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert most < base.nbytes / 2


@each_codec
def test_threads_do_not_disturb_one_another(codec):
    chunks = [noise(CHUNK, np.float32, seed) for seed in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda values: round_trip(codec, values), chunks))
    assert np.array_equal(together, [round_trip(codec, values) for values in chunks])


@each_codec
def test_a_codec_survives_the_wire_as_its_name_and_settings(codec):
    assert make_codec(codec.name, asdict(codec)) == codec
    assert [other() for other in CODECS.values()].count(codec) == 1


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("q3", {}, "no codec 'q3'. Choose from raw, bf16, f16, q16, q8, q4, q2, topk"),
        ("q4", {"fraction": 0.1}, "no setting 'fraction'. It takes none"),
        *(("topk", {"fraction": bad}, "fraction must be") for bad in (0, 1.1, math.nan, "0.1", None, True)),
    ],
)
def test_a_wrong_codec_or_setting_is_refused_with_the_choices(name, settings, message):
    with pytest.raises(UsageError, match=message):
        make_codec(name, settings)


@each_dtype
def test_the_manuals_recipe_makes_a_working_codec(dtype):
    with patch.dict(CODECS):
        documented("## Adding a codec")
        codec = make_codec("sign")
    check_that_nothing_is_lost(codec, 1001, dtype)
    assert not math.isfinite(codec.peak(encoded(codec, np.array([1, np.nan], dtype)), 2, dtype))
