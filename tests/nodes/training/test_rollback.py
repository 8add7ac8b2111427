"""What a training script sees of a rollback, and of a fresh start."""

import logging
import threading

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor
from support.joining import eventually, serving, together
from support.loaders import prefetched
from support.scripts import InState, Lookahead, Masters, regression, train

from syncline.nodes.worker.client import roll_back


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path, keep=100, keep_every=1) as hub:
        yield hub


def go_back(hub, run, version):
    hub.ask(lambda client: roll_back(client, "model", version))
    eventually(lambda: run._syncer.must_go_back)


@pytest.mark.parametrize("ways", [{}, {"overlap": True}, {"fragments": 2}])
def test_a_run_follows_at_its_next_step_and_its_unsent_steps_count_nowhere(hub, ways, caplog):
    model = {"a": np.zeros(50, np.float32), "b": np.zeros(50, np.float32)}

    def step(size):
        for values in model.values():
            values += size * np.linspace(1, 2, 50, dtype=np.float32)
        return run.step(10)

    with hub.join(model, every=4, rule="sum", **ways) as run:
        step(1)
        assert run.sync() == 1
        good = hub.pull()
        for _ in range(6):
            step(1e9)
        go_back(hub, run, 1)
        assert step(np.nan)
        assert run.samples == 10 and all(np.array_equal(model[name], good[name]) for name in model)
        step(1)
    assert run.samples == 20
    assert np.allclose(model["a"], good["a"] + np.linspace(1, 2, 50), atol=1e-4)
    assert caplog.text.count("was rolled back to version 1") == 1
    assert "restart this worker" in caplog.text


@pytest.mark.parametrize(("to", "ways"), [(0, {}), (3, {"overlap": True})])
def test_after_a_rollback_each_sample_still_counts_once_in_each_epoch(hub, to, ways):
    def count(rank):
        model = {"seen": np.zeros(101, np.float32)}
        with hub.join(model, every=2, rule="sum", codec="raw", workers=2, **ways) as run:
            for batch in prefetched(run.sampler(101, 4, epochs=3), 3):
                model["seen"][batch] += 1
                run.step(len(batch))
                if run.samples > 150 and first.acquire(blocking=False):
                    go_back(hub, run, to)
        return set(model["seen"].tolist()), run.samples

    first = threading.Lock()
    assert together(count) == [({3}, 303)] * 2
    assert first.locked()


OPTIMIZERS = {
    "Adam": lambda model: torch.optim.Adam(model.parameters(), 0.05),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.3),
    "masters": lambda model: Masters(model, inner=torch.optim.Adam),
    "masters in state": InState,
    "lookahead": Lookahead,
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_that_a_divergence_has_poisoned_learns_again(hub, make, caplog):
    caplog.set_level(logging.WARNING)
    model = regression(0)
    optimizer = make(model)

    def explode():
        for weight in model.parameters():
            weight.grad *= 1e12

    with hub.join(model, optimizer=optimizer, every=5, codec="raw") as run:
        train(model, optimizer, run, 5, seed=1)
        train(model, optimizer, run, 1, seed=2, before_step=explode)
        run.sync()
        go_back(hub, run, 1)
        train(model, optimizer, run, 100, seed=3)
    assert torch.allclose(model.weight, torch.ones(8), atol=0.1)
    assert [record.message for record in caplog.records if "rolled back" not in record.message] == []


def test_a_scikit_learn_network_forgets_its_moments(hub):
    x = np.random.default_rng(0).normal(size=(64, 3))
    model = MLPRegressor(hidden_layer_sizes=(4,), learning_rate_init=0.05, random_state=0).partial_fit(
        x, x.sum(1)
    )
    with hub.join(model, every=50) as run:
        model.partial_fit(x, 1e15 * x.sum(1))
        go_back(hub, run, 0)
        for _ in range(100):
            run.step(64)
            model.partial_fit(x, x.sum(1))
    assert model.score(x, x.sum(1)) > 0.95


def test_a_notebook_cell_starts_afresh_with_another_model_while_its_earlier_run_is_open(hub):
    earlier = hub.join(first := {"w": np.zeros(3, np.float32)})
    first["w"] += 1
    earlier.step(5)
    with hub.join(second := {"v": np.ones(4, np.float32)}, fresh=True, rule="diloco") as run:
        assert (run.version, run.samples, second["v"].tolist()) == (0, 0, [1] * 4)
    assert (list(hub.pull()), hub.state().rule) == (["v"], "diloco")
