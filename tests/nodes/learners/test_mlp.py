import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import syncline
from syncline.learners import MLP
from syncline.nodes.learners import mlp

SIZES = [20, 2000, 9, 4]  # more parameters than one block of the reduction


def batch(rows, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, SIZES[0])).astype(np.float32), random.integers(SIZES[-1], size=rows)


def torch_twin(model):
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    twin = torch.nn.Sequential(linear(20, 2000), relu(), linear(2000, 9), relu(), linear(9, 4)).double()
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in model.parameters.items()})
    return twin


def torch_loss(twin, x, y):
    twin.zero_grad()
    loss = torch.nn.functional.cross_entropy(twin(torch.from_numpy(x).double()), torch.from_numpy(y))
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(("threads", "rows"), [(1, 1), (1, 1024), (2, 1024), (3, 1001), (8, 130), (4, 3)])
def test_the_gradient_is_pytorchs_however_the_batch_is_split(threads, rows):
    model = MLP(SIZES, threads=threads)
    model.gradient(*batch(1024, seed=1))  # leaves every thread's buffer dirty
    twin = torch_twin(model)
    loss, gradient = model.gradient(*batch(rows))
    assert loss == pytest.approx(torch_loss(twin, *batch(rows)), rel=1e-5)
    for name, parameter in twin.named_parameters():
        np.testing.assert_allclose(gradient[name], parameter.grad, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("threads", [1, 2])
def test_steps_are_pytorchs_adam(threads):
    model = MLP(SIZES, threads=threads)
    twin = torch_twin(model)
    adam = torch.optim.Adam(twin.parameters(), lr=1e-3)
    for seed in range(5):
        model.step(*batch(128, seed), rate=1e-3)
        torch_loss(twin, *batch(128, seed))
        adam.step()
    for name, parameter in twin.named_parameters():
        np.testing.assert_allclose(model.parameters[name], parameter.detach(), atol=5e-5)


def test_a_gradient_is_not_overwritten_by_the_next():
    model = MLP(SIZES)
    _, first = model.gradient(*batch(8))
    kept = first["0.weight"].copy()
    model.gradient(*batch(8, seed=1))
    np.testing.assert_array_equal(first["0.weight"], kept)


def test_writing_into_the_parameters_changes_the_predictions():
    model = MLP(SIZES)
    model.parameters["4.bias"][2] = 1e3
    assert model.predict(batch(2050)[0]).tolist() == [2] * 2050


def test_it_learns_what_no_line_separates():
    x = np.random.default_rng(0).normal(size=(256, 2))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    model = MLP([2, 32, 2], threads=2)
    for _ in range(300):
        model.step(x, y, rate=0.02)
    assert (model.predict(x) == y).mean() > 0.98


def test_blas_is_held_to_one_thread_during_a_step_and_released_after(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, backward = [], mlp._backward
    monkeypatch.setattr(mlp, "_backward", lambda *args: seen.append(blas_threads()) or backward(*args))
    with threadpool_limits(2, user_api="blas"):
        MLP(SIZES).step(*batch(256))
        assert seen == [{1}, {1}]  # two threads, because BLAS was allowed two
        assert blas_threads() == {2}


@pytest.mark.parametrize(
    ("inputs", "labels", "cause"),
    [
        (np.zeros((2, 19)), [0, 1], r"rows of 20 values, but have shape \(2, 19\)"),
        (np.zeros((0, 20)), [], "rows of 20 values"),
        ([["a"] * 20], [0], "array of numbers"),
        (np.zeros((2, 20)), [0], "2 integers"),
        (np.zeros((2, 20)), [0.0, 1.0], "not float64"),
        (np.zeros((2, 20)), [0, -1], "from -1 to 0"),
        (np.zeros((2, 20)), [0, 4], "classes 0 to 3"),
        (np.full((2, 20), np.nan), [0, 1], "loss is nan"),
    ],
)
def test_a_bad_batch_is_explained_and_changes_nothing(inputs, labels, cause):
    model, untouched = MLP(SIZES), MLP(SIZES)
    with pytest.raises(syncline.UsageError, match=cause):
        model.step(inputs, labels)
    model.step(*batch(8))
    untouched.step(*batch(8))
    np.testing.assert_array_equal(model.parameters["0.weight"], untouched.parameters["0.weight"])


@pytest.mark.parametrize("arguments", [{"sizes": [3]}, {"sizes": [3, 0]}, {"sizes": [3, 2], "threads": 0}])
def test_an_impossible_network_is_refused(arguments):
    with pytest.raises(syncline.UsageError, match="positive integer"):
        MLP(**arguments)
