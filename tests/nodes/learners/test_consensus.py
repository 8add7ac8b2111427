import asyncio
import math

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import syncline
from syncline.learners import ConsensusSGD, Revesz, least_squares, logistic


@pytest.fixture
async def client():
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        yield client


def drifter(start):
    """Adds y to its estimate, so that every average can be worked out by hand."""
    return ConsensusSGD(lambda w, x, y: [-y], [start], rate=1)


def test_revesz_gives_the_check_values():
    learner = Revesz([0, 0.5], kernel="exponential")
    for sample, expected in [
        ((0.25, 0.3), (0.2336402349, 0.2336402349)),
        ((0.6, 1.0), (0.4603342091, 0.6592664371)),
        ((0.1, -0.2), (0.1855151443, 0.4272586295)),
    ]:
        learner.update(*sample)
        assert learner.estimate == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        ("exponential", lambda u: math.exp(-u)),
        ("gaussian", lambda u: math.exp(-u * u / 2)),
        ("epanechnikov", lambda u: max(0, 1 - u * u)),
    ],
)
def test_revesz_averages_outside_the_bracket_and_uses_its_own_estimate_inside(kernel, formula):
    random = np.random.default_rng(0)
    points = random.random((5, 3))
    learner, expected = Revesz(points, kernel), [0.0] * 5
    for t in range(1, 30):
        x, y, others = random.random(3), random.normal(), random.normal(size=(t % 3, 5))
        learner.update(x, y, others)
        h = t ** (-1 / 5)
        expected = [
            (r + sum(others[:, i])) / (1 + len(others))
            + (y - r) * formula(math.dist(point, x) / h) / h**3 / t
            for i, (r, point) in enumerate(zip(expected, points, strict=True))
        ]
    assert learner.estimate == pytest.approx(expected)


async def test_only_fresh_estimates_are_averaged_and_ones_own_counts_once(client):
    learner = drifter(0.0)
    for name, value in [("w/1", 10.0), ("w/2", 19.0), ("w/deeper/1", 1e6), ("w2/1", 1e6)]:
        await client.publish(name, {"estimate": np.array([value])})
    trace = []

    async def stream():
        for t in range(1, 7):
            if t == 5:
                await client.publish("w/2", {"estimate": np.array([100.0])})
            yield 0, 1.0
            trace.append(learner.estimate[0])

    await learner.fit(stream(), client, tau=2, name="w")
    assert trace == [1, (1 + 10 + 19) / 3 + 1, 12, 13, 14, (14 + 100) / 2 + 1]
    assert (await client.newer({}, "w/0"))["w/0"]["estimate"] == [58]


@pytest.mark.parametrize(("tau", "expected"), [(None, 1), (1, 6)])
async def test_tau_none_never_averages_and_one_always_does(client, tau, expected):
    await client.publish("estimate/peer", {"estimate": np.array([10.0])})
    learner = drifter(0.0)
    await learner.fit([(0, 1.0)], client, tau=tau)
    assert learner.estimate == [expected]


async def test_eight_workers_that_average_beat_one_that_saw_as_many_samples_as_each(client):
    points = np.linspace(0.1, 0.9, 33)

    async def error(workers, tau):
        learners = [Revesz(points) for _ in range(workers)]
        x = np.random.default_rng(0).random((workers, 300))
        y = np.sin(np.pi * x) + np.random.default_rng(1).normal(size=x.shape)
        await asyncio.gather(
            *(
                learner.fit(zip(x[i], y[i], strict=True), client, tau=tau, name=f"tau {tau}", worker=i)
                for i, learner in enumerate(learners)
            )
        )
        return np.mean([(learner.estimate - np.sin(np.pi * points)) ** 2 for learner in learners])

    assert await error(8, tau=20) < await error(8, tau=None) / 2  # the mean error of eight lone workers


async def test_workers_that_each_see_one_feature_agree_on_the_whole_solution(client):
    truth = np.array([1.0, -2.0, 3.0])
    learners = [ConsensusSGD(least_squares, np.zeros(3), rate=0.5) for _ in truth]
    for _ in range(60):
        for i, learner in enumerate(learners):
            await learner.fit([(np.eye(3)[i], truth[i])], client, tau=1, worker=i)
    for learner in learners:
        assert learner.estimate == pytest.approx(truth, abs=0.01)


async def test_logistic_descent_stops_by_itself_at_scikit_learns_optimum():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 3))
    y = x @ [1, -2, 0.5] + random.logistic(size=200) > 0
    learner = ConsensusSGD(logistic, np.zeros(3), rate=2, tolerance=1e-8)
    await learner.fit([(x, y)] * 5000)
    assert learner.converged and learner.samples < 5000
    best = LogisticRegression(C=1e12, fit_intercept=False, tol=1e-10).fit(x, y)
    assert learner.estimate == pytest.approx(best.coef_[0], abs=1e-4)


def test_the_ready_gradients_average_over_a_batch_and_cannot_overflow():
    w = np.array([1.0, 2.0])
    assert least_squares(w, [[1, 0], [1, 1]], [0, 1]).tolist() == [1.5, 1.0]
    with np.errstate(all="raise"):
        assert logistic(w, [-1e4, 0], 1).tolist() == [1e4, 0]


async def test_the_stop_rule_needs_small_steps_in_a_row():
    learner = ConsensusSGD(lambda w, x, y: [-y], [0], rate=lambda t: 1 / t, tolerance=0.1, patience=3)
    await learner.fit([(0, y) for y in (0, 0, 6, 0, 0, 0, 9)])
    assert (learner.samples, learner.estimate[0]) == (6, 2)


@pytest.mark.parametrize(
    ("learner", "sample", "cause"),
    [
        (Revesz([0, 1]), (0.5, np.nan), "y must be finite"),
        (Revesz([0, 1]), ([0.5, 0.5], 1), "1 values of x and one y, not 2 and 1"),
        (Revesz([0, 1]), ("a", 1), "x must be numbers"),
        (Revesz([0, 1]), (0.5, 1, [[1, 2, 3]]), r"shape \(3,\), but this one has \(2,\)"),
        (ConsensusSGD(least_squares, [0, 0]), ([1, 2, 3], 1), "as long as w"),
        (ConsensusSGD(least_squares, [0, 0]), ([1e200, 1], 1e200), "NaN or infinite"),
        (ConsensusSGD(logistic, [0, 0]), ([1, 2], -1), "0 or 1"),
        (ConsensusSGD(lambda w, x, y: 1.0, [0, 0]), (0, 0), r"gradient has shape \(\)"),
        (ConsensusSGD(least_squares, [0, 0], rate=-1), ([1, 2], 1), "rate must not be negative"),
    ],
)
def test_a_bad_sample_is_explained_and_changes_nothing(learner, sample, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        learner.update(*sample)
    assert (learner.samples, learner.estimate.tolist()) == (0, [0, 0])


async def test_bad_settings_are_refused():
    with pytest.raises(syncline.UsageError, match="exponential, gaussian, epanechnikov"):
        Revesz([0], kernel="box")
    with pytest.raises(syncline.UsageError, match="None for never"):
        await Revesz([0]).fit([], tau=0)


async def test_two_learners_with_one_name_are_told_so(client):
    async def stream():
        yield 0, 1.0
        await drifter(5.0).fit([], client)

    with pytest.raises(syncline.UsageError, match="also publishes as 'estimate/0'"):
        await drifter(0.0).fit(stream(), client, tau=1)
