"""`run.progress` rises at every step, never falls short of a rollback, and stays near the truth."""

from itertools import pairwise

import numpy as np
import pytest
from support.joining import serving, together

import syncline
from syncline.nodes.training.progress import ProgressEstimate


def follow(others, workers, steps=10):
    """Estimates and truths, step by step. In each round, the others do that many samples for each of ours."""
    progress = ProgressEstimate()
    progress.begin(0.0, workers)
    truth, pairs = 0.0, []
    for ratio in others:
        for step in range(1, steps + 1):
            progress.count(1)
            truth += 1 + ratio
            if step == steps:
                progress.land(truth, 0)
            pairs.append((progress.value, truth))
    assert all(later > earlier for (earlier, _), (later, _) in pairwise(pairs))
    return pairs


def test_it_is_exact_for_equal_workers_from_the_first_step():
    assert all(estimate == truth for estimate, truth in follow([3] * 3, workers=4))


@pytest.mark.parametrize(
    "others", [[0.25] * 8, [9] * 8, [3, 3, 0, 0] + [0] * 12], ids=["fast", "slow", "left"]
)
def test_it_finds_the_truth_when_workers_are_unequal_or_leave(others):
    assert all(
        estimate == truth for estimate, truth in follow(others, workers=4 if others[0] == 3 else 2)[-10:]
    )


def test_one_pause_of_this_worker_does_not_send_it_ahead():
    assert all(estimate <= truth for estimate, truth in follow([1, 1, 50, 1, 1], workers=2))


def test_it_falls_with_a_rollback():
    progress = ProgressEstimate()
    progress.begin(100.0, 1)
    progress.count(10)
    progress.land(40.0, 0)
    assert progress.value == 40


@pytest.mark.parametrize("how", [{}, {"overlap": True}, {"fragments": 2}, {"broker": None}])
def test_one_workers_progress_is_its_samples(how):
    model = {"a": np.zeros(3), "b": np.zeros(3)}
    with serving() as hub, syncline.join(model, **{"broker": hub.address, "every": 4, **how}) as run:
        seen = [run.progress]
        for _ in range(14):
            run.step(samples=3)
            seen.append(run.progress)
    assert seen == list(range(0, 45, 3)) and run.progress == run.samples == 42


def test_two_workers_count_each_other_from_the_first_step():
    def worker(_):
        with hub.join({"w": np.zeros(3)}, every=4, workers=2) as run:
            return [(run.step(samples=5), run.progress)[1] for _ in range(10)]

    with serving() as hub:
        assert together(worker) == [list(range(10, 110, 10))] * 2
