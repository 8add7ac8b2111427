"""The speed-up benchmark runs, and its checks can fail. Nothing here asserts a speed."""

from importlib.util import find_spec
from itertools import islice

import char_gpt
import numpy as np
import pytest
from support.needs import need, need_program, need_root
from time_to_loss import curves, link, page, tuning
from time_to_loss.job import Job
from time_to_loss.results import Results, WrongResult
from time_to_loss.trial import Trial

STEPS = 12
RATE = 0.01
PEERS = {
    "ddp": {"every": 6},
    "post-local": {"every": 6},
    "diloco": {"every": 6, "fragments": 2, "outer_rate": 0.7, "momentum": 0.6, "keep": 0.25},
}


@pytest.fixture(scope="module")
def text():
    need_root()
    need_program("tc", "iproute2")
    need_program("/usr/sbin/sshd", "openssh-server")
    need_program("bible", "bible-kjv")
    return char_gpt.Text()


def train_two_workers(text, method, options):
    job = Job(method, options, RATE, 0, STEPS, STEPS, step_seconds=[0.02] * 2, bits_per_second=[50e6] * 2)
    with Trial(job) as trial:
        trial.evaluate(text)
        return trial.finish()


def tuned_loss(text, method):
    run = tuning.SWEEPS[method].train(text, 0, RATE, **PEERS[method], workers=2)
    merged, _ = next(islice(run, STEPS - 1, None))
    return char_gpt.held_out_loss(merged, text)


@pytest.mark.parametrize("method", PEERS)
def test_a_peer_is_tuned_on_the_arithmetic_that_it_really_does(text, method):
    need(method != "diloco" or find_spec("torchft"), "torchft")
    entry = train_two_workers(text, method, PEERS[method])
    assert entry["losses"][-1] == pytest.approx(tuned_loss(text, method), abs=2e-4)


def test_syncline_is_judged_by_its_merged_model_and_its_waiting_is_no_training(text):
    entry = train_two_workers(text, "syncline", {"every": 6, "codec": "raw"})
    assert entry["losses"][-1] == pytest.approx(tuned_loss(text, "post-local"), abs=2e-4)
    # Each of two syncs sends 639 kB one way or the other.
    waited = entry["seconds"][-1] * (1 - entry["training_shares"][0])
    assert waited > 2 * 639e3 * 8 / 50e6


def falling(speed):
    steps = np.geomspace(400, 1800, 50).round() / speed
    return steps, 3 - 0.2 * np.log(steps * speed)


def test_a_lucky_dip_reaches_no_goal():
    steps, losses = falling(speed=1)
    goal = curves.goal_of(steps, losses)
    losses[np.searchsorted(steps, 1000)] = goal - 0.02
    assert curves.steps_to(goal, steps, losses) == pytest.approx(curves.GOAL_STEPS, rel=0.01)


def entry(speed, padded_to=0.05, share=1.0):
    steps, losses = falling(speed)
    return {
        "padded_to": padded_to,
        "step_seconds": padded_to,
        "training_shares": [share],
        "start_up_seconds": 9,
        "ending_seconds": 2,
        "steps": steps.tolist(),
        "seconds": (steps * padded_to / share).tolist(),
        "losses": losses.tolist(),
    }


@pytest.fixture
def results(tmp_path):
    results = Results(tmp_path / "results.json")
    results.save("one", 1, entry(speed=1))
    return results


def test_the_table_counts_waiting_and_undoes_a_slowed_clock(results, tmp_path):
    results.save("auto-8", 1, entry(speed=5, padded_to=0.1, share=0.8))
    cells = page.cells(Results(tmp_path / "results.json"), "auto-8")
    assert cells[1:] == ["4.00", "300", "5.00", "80.0%", "9", "2"]


@pytest.mark.parametrize(
    ("fault", "message"), [({"losses": [2.0] * 50}, "short of"), ({"step_seconds": 0.06}, "too busy")]
)
def test_a_run_that_missed_the_goal_or_its_pace_gets_no_row(results, fault, message):
    results.save("auto", 1, entry(speed=3) | fault)
    with pytest.raises(WrongResult, match=f"auto, seed 1: .*{message}"):
        page.table(results)


@pytest.mark.parametrize("fault", [{"all_reduce_steps": 80}, {"small_bits_per_second": 50e6}])
def test_a_link_that_is_too_fast_is_refused(fault):
    measured = {"bits_per_second": 2e6, "all_reduce_steps": 101, "small_bits_per_second": 2e6}
    link.check(measured)
    with pytest.raises(WrongResult):
        link.check(measured | fault)
