import math
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pytest
from support.numerics import CHUNK, documented, each_dtype, encoded, noise, round_trip

from syncline.protocol.codecs import CODECS, Q4, Raw
from syncline.protocol.errors import StorageError, UsageError
from syncline.runtime import rules
from syncline.runtime.rules import RULES, DiLoCo, FedAdam, Iso, Mean, Median, Sum, TrimmedMean, make_rule

pytestmark = [pytest.mark.usefixtures("form"), pytest.mark.filterwarnings("error::RuntimeWarning")]

DEFAULTS = [rule() for rule in RULES.values()]
TUNED = [
    Sum(0.25),
    Mean(1.5),
    DiLoCo(0.4, 0.5),
    FedAdam(0.02, 0.8, 0.95, 0.1),
    TrimmedMean(0.4),
    TrimmedMean(0),
]
RAW = Raw()


class Merger:
    def __init__(self, rule, state, codec=RAW):
        self.rule, self.state, self.codec = rule, state, codec
        self.slots = np.zeros((rule.slots, len(state)), state.dtype)

    def merge(self, deltas, weights=None):
        """A delta of None left the tensor out."""
        weights = [1] * len(deltas) if weights is None else weights
        given = (
            (encoded(self.codec, np.asarray(delta, self.state.dtype)), weight / sum(weights))
            for delta, weight in zip(deltas, weights, strict=True)
            if delta is not None
        )
        rules.add_step(
            self.rule, self.codec, given, len(deltas), self.slots, self.state, tempfile.TemporaryFile
        )
        return self.state


def merged(rule, values, weights=None, dtype=np.float32):
    return Merger(rule, np.zeros(1, dtype)).merge([[value] for value in values], weights).item()


def reference_step(rule, deltas, weights, memory):
    g = np.average(deltas, axis=0, weights=weights)
    match rule:
        case Sum():
            return rule.lr * deltas.sum(axis=0)
        case Mean():
            return rule.lr * g
        case DiLoCo() | Iso():  # a vector's step, after the warm-up
            memory["m"] = rule.momentum * memory["m"] + g
            return rule.lr * (g + rule.momentum * memory["m"])
        case FedAdam():
            memory["m"] = rule.beta1 * memory["m"] + (1 - rule.beta1) * g
            memory["v"] = rule.beta2 * memory["v"] + (1 - rule.beta2) * g**2
            return rule.lr * memory["m"] / (np.sqrt(memory["v"]) + rule.tau)
        case Median():
            return np.median(deltas, axis=0)
        case TrimmedMean():
            drop = int(rule.trim * len(deltas))
            return np.sort(deltas, axis=0)[drop : len(deltas) - drop].mean(axis=0)


def check_against_reference(rule, codec, dtype, rounds):
    random = np.random.default_rng(0)
    wanted = noise(300, dtype).astype(np.float64)
    merger, memory = Merger(rule, wanted.astype(dtype), codec), {"m": 0, "v": 0}
    for _ in range(rounds):
        count = random.integers(1, 10)
        deltas, weights = random.standard_normal((count, 300)).astype(dtype), random.uniform(1, 100, count)
        omitted = [index > 0 and random.random() < 0.2 for index in range(count)]
        merger.merge([None if omit else delta for delta, omit in zip(deltas, omitted, strict=True)], weights)
        seen = np.array([round_trip(codec, delta) for delta in deltas], np.float64)
        seen[omitted] = 0
        wanted += reference_step(rule, seen, weights, memory)
        assert np.abs(merger.state - wanted).max() < 20 * np.finfo(dtype).eps * np.abs(wanted).max()


@each_dtype
@pytest.mark.parametrize("rule", DEFAULTS + TUNED, ids=repr)
def test_each_rule_equals_a_float64_reference_over_many_rounds(rule, dtype):
    check_against_reference(rule, RAW, dtype, rounds=100)


@pytest.mark.parametrize("codec", CODECS)
def test_each_rule_merges_what_each_codec_decodes(codec):
    for rule in DEFAULTS:
        check_against_reference(rule, CODECS[codec](), np.float32, rounds=4)


def test_diloco_is_pytorchs_nesterov_sgd_on_the_negated_mean():
    import torch

    parameter = torch.zeros(200, dtype=torch.float64)
    optimizer = torch.optim.SGD([parameter], lr=0.7, momentum=0.9, nesterov=True)
    merger = Merger(DiLoCo(), np.zeros(200))
    for deltas in np.random.default_rng(0).standard_normal((50, 2, 200)):
        parameter.grad = -torch.from_numpy(0.25 * deltas[0] + 0.75 * deltas[1])
        optimizer.step()
        np.testing.assert_allclose(merger.merge(deltas, [1, 3]), parameter.numpy(), rtol=0, atol=1e-12)


@each_dtype
def test_the_check_values(dtype):
    assert abs(merged(Mean(), [1, 3], [1, 2], dtype) - 7 / 3) < 4 * np.finfo(dtype).eps
    assert merged(TrimmedMean(trim=0.25), [0.5, 1, 2, 100], dtype=dtype) == 1.5
    assert merged(Median(), [100, 1, 2], [9, 1, 1], dtype) == 2
    assert merged(Sum(lr=0.5), [1, 3], [1, 2], dtype) == 2
    assert merged(DiLoCo(), [1], dtype=dtype) == pytest.approx(0.7 * 1.9)
    assert merged(FedAdam(), [1], dtype=dtype) == pytest.approx(0.1 * 0.1 / 0.101)


def test_trim_drops_the_share_that_was_written_even_where_floats_fall_short():
    assert merged(TrimmedMean(trim=0.29), [1e6] * 29 + [1] * 71) == 1


def test_a_step_is_rounded_into_a_large_state_only_once():
    assert Merger(Sum(), np.array([2**24], np.float32)).merge([[1]] * 4) == 2**24 + 4
    delta = noise(1000, np.float32)
    for workers in (1, 2, 4):
        state = noise(1000, np.float32, 1)
        assert (state + delta == Merger(Mean(), state).merge([delta] * workers)).all()


def test_only_sum_and_mean_apply_one_delta_at_a_time():
    assert [rule.name for rule in DEFAULTS if rule.linear] == ["sum", "mean"]
    assert (Sum(2).coefficient(0.25), Mean(2).coefficient(0.25)) == (2, 0.5)
    with pytest.raises(UsageError, match="Use sum or mean"):
        Median().coefficient(0.25)


@pytest.mark.parametrize("rule", [Median(), TrimmedMean()], ids=repr)
def test_one_worker_of_five_sending_huge_values_cannot_move_a_robust_rule(rule):
    honest = noise(4000, np.float32).reshape(4, -1)
    step = Merger(rule, np.zeros(1000, np.float32)).merge(
        [*honest, np.sign(honest[0]) * 1e18], [1, 1, 1, 1, 1e9]
    )
    assert ((honest.min(axis=0) <= step) & (step <= honest.max(axis=0))).all()


def test_the_median_is_exact_for_any_number_of_workers():
    for workers in [*range(1, 40), 63, 64, 65, 257]:
        deltas = noise(workers * 500, np.float32, workers).reshape(workers, -1)
        assert (Merger(Median(), np.zeros(500, np.float32)).merge(deltas) == np.median(deltas, axis=0)).all()


@each_dtype
def test_a_round_sorted_through_a_file_gives_the_same_bits(dtype, monkeypatch):
    deltas = [*noise(9 * 1000, dtype).reshape(9, -1), None, None]
    in_memory = Merger(TrimmedMean(), noise(1000, dtype), Q4()).merge(deltas)
    monkeypatch.setattr(rules, "_TABLE_BYTES", 10_000)
    assert Merger(TrimmedMean(), noise(1000, dtype), Q4()).merge(deltas).tobytes() == in_memory.tobytes()


def test_the_medians_memory_does_not_grow_with_the_workers():
    merger = Merger(Median(), np.zeros(CHUNK, np.float32))
    deltas = [np.broadcast_to(np.float32(worker), CHUNK) for worker in range(129)]  # 65 MiB, once decoded
    given = ((np.ascontiguousarray(delta).view(np.uint8), 1 / 129) for delta in deltas)
    tracemalloc.start()
    with ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(
            rules.add_step, Median(), RAW, given, 129, [], merger.state, tempfile.TemporaryFile
        ).result()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (merger.state == 64).all()
    assert most < 24 << 20


def test_a_missing_temporary_directory_is_a_clear_error(monkeypatch, tmp_path):
    monkeypatch.setattr(rules, "_TABLE_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match="TMPDIR"):
        merged(Median(), [1, 2, 3])


@pytest.mark.parametrize(
    "rule",
    [Sum(1000), Mean(1000), DiLoCo(1000, 0.99999), FedAdam(1000, 0.99999, 0, 1e-9), *DEFAULTS],
    ids=repr,
)
def test_the_most_extreme_settings_and_deltas_cannot_overflow(rule):
    top = np.finfo(np.float32).max
    merger = Merger(rule, np.array([top, -top], np.float32))
    if rule.slots:  # where endless rounds of the largest delta would leave it
        merger.slots[0] = np.array([1e18, -1e18]) / (1 - getattr(rule, "momentum", 0))
    for size in (0, 1e18, 1e18, 0):
        assert np.isfinite(merger.merge([[size, -size]] * 100)).all()
        assert np.isfinite(merger.slots).all()


@pytest.mark.parametrize("rule", DEFAULTS + TUNED, ids=repr)
def test_a_rule_survives_the_wire_as_its_name_and_settings(rule):
    assert all(type(value) is float for value in asdict(rule).values())
    assert make_rule(rule.name, asdict(rule)) == rule
    assert (DEFAULTS + TUNED).count(rule) == 1


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("avg", {}, "no rule 'avg'. Choose from sum, mean, diloco, iso, fedadam, median, trimmed_mean"),
        ("diloco", {"beta1": 0.9}, "no setting 'beta1'. It takes lr, momentum"),
        *(("mean", {"lr": bad}, "lr must be") for bad in (0, -1, 1001, math.inf, math.nan, "1", 10**400)),
        ("diloco", {"momentum": 1}, "momentum must be a number from 0 to 0.99999, not 1"),
        ("fedadam", {"beta1": 1}, "beta1 must be"),
        ("fedadam", {"beta2": -0.1}, "beta2 must be"),
        ("fedadam", {"tau": 0}, "tau must be"),
        ("trimmed_mean", {"trim": 0.5}, "trim must be"),
    ],
)
def test_a_wrong_rule_or_setting_is_refused_with_the_choices(name, settings, message):
    with pytest.raises(UsageError, match=message):
        make_rule(name, settings)


def test_the_manuals_recipe_makes_a_working_rule():
    with patch.dict(RULES):
        documented("## Adding a rule")
        rule = make_rule("clipped", {"limit": 2})
        with pytest.raises(UsageError, match="limit must be"):
            make_rule("clipped", {"limit": -1})
    assert Merger(rule, np.ones(2, np.float32)).merge([[1, 10], [2, 20]]).tolist() == [2.5, 3]
