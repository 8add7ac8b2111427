import numpy as np
import pytest

from syncline import UsageError
from syncline.nodes.training.cadence import Cadence, parse_interval


def steps_until_due(cadence, seconds_each, start=0.0):
    cadence.restart(start)
    for count, seconds in enumerate(seconds_each, 1):
        start += seconds
        if cadence.step(start):
            return count
    return None


@pytest.mark.parametrize("every", [3, "3", np.int64(3)])
def test_a_count_of_steps_ignores_the_clock(every):
    assert steps_until_due(Cadence(*parse_interval(every)), [1000.0] * 9) == 3


@pytest.mark.parametrize(
    "every, seconds",
    [("10s", 10), ("500ms", 0.5), ("2m", 120), (" 1.5 MIN\r\n", 90), ("1h", 3600), (".5s", 0.5)],
)
def test_a_time_is_due_at_the_first_step_after_it(every, seconds):
    assert steps_until_due(Cadence(*parse_interval(every)), [seconds / 50.5] * 99) == 51


def test_a_slow_worker_syncs_before_a_step_that_would_keep_the_others_waiting():
    assert steps_until_due(Cadence(*parse_interval("10s")), [3.0] * 9) == 3


def test_a_worker_whose_step_outlasts_the_interval_syncs_every_step():
    assert steps_until_due(Cadence(*parse_interval("10s")), [25.0] * 9) == 1


def test_one_pause_is_not_taken_for_slowness():
    assert steps_until_due(Cadence(*parse_interval("10s")), [0.25, 6.0] + [0.25] * 99) == 17


def test_time_spent_in_a_sync_does_not_count_towards_the_next():
    cadence = Cadence(*parse_interval("10s"))
    assert steps_until_due(cadence, [0.5] * 99) == steps_until_due(cadence, [0.5] * 99, start=500.0) == 20


@pytest.mark.parametrize(
    "every", [0, -1, 2.5, True, None, "", "0", "0s", "-1s", "ten", "nans", "5d", "9" * 5000]
)
def test_a_bad_interval_is_refused_with_examples(every):
    with pytest.raises(UsageError, match="10s"):
        Cadence(*parse_interval(every))
