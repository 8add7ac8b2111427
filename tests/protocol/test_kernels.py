import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.numerics import buffer, each_dtype, encoded, noise, using

from syncline.protocol.codecs import CODECS, Q4, TopK
from syncline.runtime.rules import RULES, DiLoCo, FedAdam, Mean, Sum, TrimmedMean

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

seeded = settings(
    max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
each_codec = pytest.mark.parametrize(
    "codec", [*(codec() for codec in CODECS.values()), TopK(1e-6), TopK(0.6), TopK(1)], ids=repr
)
counts = st.integers(1, 300) | st.sampled_from([1024, 4095, 4096, 4097, 9000])
factors = st.sampled_from([1.0, 0.0, 0.25]) | st.floats(-1000, 1000)


@st.composite
def chunks(draw, count, dtype, wild=False):
    """Noise of any size, or a few repeated values, which makes ties; then some awkward ones planted."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    width, limit = 8 * np.dtype(dtype).itemsize, 2.0**59
    anything = st.floats(width=width) if wild else st.floats(-limit, limit, width=width)
    awkward = anything | st.sampled_from([0.0, -0.0, 0.5, -0.5, 1.0, 3.5, -7.0, 65504.0, 65520.0, 2.0**-149])
    palette = np.array(draw(st.lists(awkward, min_size=1, max_size=6)), dtype)
    if draw(st.booleans()):
        return random.choice(palette, count)
    spread = random.integers(-draw(st.sampled_from([0, 30])), 1, count)
    values = np.ldexp(random.standard_normal(count), draw(st.integers(-160, 56)) + spread).astype(dtype)
    values[random.integers(0, count, len(palette))] = palette
    return values


def assert_same_bits(work):
    results = []
    for form in ("numpy", "numba"):
        with using(form):
            results.append([np.asarray(result).tobytes() for result in work()])
    assert results[0] == results[1]


def decodings(codec, data, base, factor):
    out, total = np.empty_like(base), base.copy()
    codec.decode(data, out, factor)
    codec.add(data, total, factor)
    return out, total


@each_dtype
@each_codec
@seeded
@given(data=st.data(), count=counts, factor=factors)
def test_both_forms_give_the_same_bits_through_a_round(codec, dtype, data, count, factor):
    local, base, change = (data.draw(chunks(count, dtype)) for _ in range(3))
    local.flags.writeable = base.flags.writeable = False

    def work():
        sent, patch = encoded(codec, local, base), buffer(codec.patch_codec, base)
        remainder, state, followed, model = change.copy(), base.copy(), base.copy(), local.copy()
        codec.patch_codec.emit(remainder, patch, state)
        codec.follow(patch, sent, followed, model)
        yield from (encoded(codec, local), sent, codec.peak(sent, count, dtype), patch, remainder, state)
        yield from (followed, model, *decodings(codec, sent, base, factor))

    assert_same_bits(work)


@each_dtype
@each_codec
@seeded
@given(data=st.data(), count=counts)
def test_both_forms_encode_huge_and_broken_values_alike(codec, dtype, data, count):
    values = data.draw(chunks(count, dtype, wild=True))

    def work():
        change, state, patch = np.nan_to_num(values), np.zeros_like(values), buffer(codec, values)
        codec.emit(change, patch, state)
        sent = encoded(codec, values)
        peak = codec.peak(sent, count, dtype)
        return change, state, patch, sent if math.isfinite(peak) else 0, repr(peak)

    assert_same_bits(work)


@each_dtype
@each_codec
@seeded
@given(seed=st.integers(0, 2**32), count=counts, factor=factors)
def test_damaged_bytes_that_pass_the_check_decode_alike_and_within_the_peak(
    codec, dtype, seed, count, factor
):
    random, base = np.random.default_rng(seed), noise(count, dtype)
    data = encoded(codec, base).copy()
    for place in random.integers(0, len(data), 12):
        before, data[place] = data[place], random.choice([0x00, 0x80, 0x88, 0xAA, 0xFF, random.integers(256)])
        if not codec.peak(data, count, dtype) <= 1e18:
            data[place] = before
    assert_same_bits(lambda: decodings(codec, data, base, factor))
    assert np.abs(decodings(codec, data, base, 1)[0]).max() <= codec.peak(data, count, dtype)


@each_dtype
@pytest.mark.parametrize(
    "rule",
    [
        *(rule() for rule in RULES.values()),
        Sum(0.3),
        Mean(1.7),
        DiLoCo(1, 0),
        FedAdam(1, 0, 0.3),
        TrimmedMean(0),
    ],
    ids=repr,
)
@seeded
@given(data=st.data(), count=st.integers(1, 300), workers=st.integers(1, 9) | st.just(40))
def test_both_forms_take_the_same_steps(rule, dtype, data, count, workers):
    codec = CODECS[data.draw(st.sampled_from(["raw", "q4", "topk"]))]()
    start, *deltas = (data.draw(chunks(count, dtype)) for _ in range(1 + min(workers, 4)))
    sent = [(encoded(codec, np.roll(deltas[n % 4], n)), 1 / workers) for n in range(workers)]

    def work():
        change, slots = start.copy(), np.zeros((rule.slots, count), dtype)
        for omitted in range(3):
            rule.step(codec, iter(sent), workers + omitted, slots, change)
        return change, slots

    assert_same_bits(work)


@each_dtype
@each_codec
def test_the_fused_kernels_write_nothing_past_an_arrays_end(codec, dtype):
    with using("numba"):
        for count in (1, 33, 65, 127, 129, 4097):
            floats = np.full((3, count + 256), 7, dtype)
            octets = np.full((2, 8 * count + 1024), 7, np.uint8)
            floats[:, :count] = noise(3 * count, dtype).reshape(3, -1)
            base, local, change = floats[:, :count]
            sent, patch = (
                octets[0, : codec.size(count, dtype)],
                octets[1, : codec.patch_codec.size(count, dtype)],
            )
            codec.encode(local, sent, base)
            codec.decode(sent, change)
            codec.patch_codec.emit(change, patch, base)
            codec.follow(patch, sent, base, local)
            assert (floats[:, count:] == 7).all()
            assert (octets[0, len(sent) :] == 7).all() and (octets[1, len(patch) :] == 7).all()


def test_a_fused_kernel_given_too_few_bytes_reads_zeros_and_not_its_neighbours():
    values = noise(1000, np.float32)
    with using("numba"):
        Q4().decode(encoded(Q4(), values)[:32], values)
    assert not values.any()
