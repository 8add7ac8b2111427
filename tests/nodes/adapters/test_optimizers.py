"""An optimizer's own copies of the weights move with each sync, and nothing else in it does."""

import copy
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree, SGDScheduleFree
from support.joining import serving, together
from support.scripts import Flat, InState, Listed, Lookahead, Masters, network, regression, train

import syncline

MASTERS = [Masters, Listed, Flat, partial(Flat, alignment=1), InState]
zeros = partial(regression, zero=True)


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def schedule_free(model, kind=SGDScheduleFree):
    optimizer = kind(model.parameters(), 0.1)
    optimizer.train()
    return optimizer


def shift_by(hub, amount, name="model"):
    """A version from outside, which a worker's next sync brings in."""

    async def shift(client):
        state = await client.observe(name)
        await client.publish(name, {key: value + amount for key, value in (await state.pull()).items()})

    hub.ask(shift)


def all_tensors(optimizer):
    return [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]


@pytest.mark.parametrize(
    "make, dtype, zero, overlap",
    [
        *((make, torch.bfloat16, True, False) for make in (*MASTERS, partial(InState, lazy=True))),
        (Masters, torch.bfloat16, False, True),
        (Lookahead, torch.float32, True, False),
        (Lookahead, torch.float32, False, True),
        (schedule_free, torch.float32, True, False),
    ],
)
def test_workers_that_each_see_half_the_features_learn_them_all(hub, caplog, make, dtype, zero, overlap):
    def worker(rank):
        model = regression(rank, dtype=dtype, zero=zero)
        optimizer = make(model)
        with hub.join(model, optimizer=optimizer, every=10, workers=2, overlap=overlap) as run:
            train(model, optimizer, run, 300, seed=rank, half=rank)
        return model.weight.float()

    for weight in together(worker):
        assert weight.flatten().tolist() == pytest.approx([1] * 8, abs=0.03)
    assert not caplog.text


@pytest.mark.parametrize("make, build", [*product(MASTERS, (network, zeros)), (Lookahead, network)])
def test_join_loads_the_newest_version_into_the_copies_too(hub, make, build):
    trained = build(0)
    train(trained, torch.optim.SGD(trained.parameters(), 0.02), None, 5, seed=0)
    hub.join(trained).close()
    model = build(1)
    optimizer = make(model, lr=1e-7)
    with syncline.join(model, optimizer, broker=hub.address, every=100) as run:
        if build is not network and make is not Masters:  # all is zero, so only a step tells copy from moment
            train(model, optimizer, run, 1, seed=0)
        for own, weight, wanted in zip(
            optimizer.copies(), model.parameters(), trained.parameters(), strict=True
        ):
            torch.testing.assert_close(own, wanted.data)
            torch.testing.assert_close(weight, wanted)
        if make is Listed:
            traces = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
            torch.testing.assert_close(optimizer.traces, traces)


def test_slow_weights_of_zeros_that_missed_the_load_are_reported(hub, caplog):
    hub.join(regression(0)).close()
    model = zeros(0)
    optimizer = Lookahead(model)
    with hub.join(model, optimizer=optimizer, every=100) as run:
        train(model, optimizer, run, 5, seed=0)
    assert "all zeros at join()" in caplog.text


def test_a_master_keeps_its_low_bits_and_drops_those_of_weights_that_join_overwrote(hub):
    hub.join(regression(0, dtype=torch.bfloat16, zero=True)).close()
    model = regression(1)
    optimizer = Masters(model)
    model.bfloat16()
    with hub.join(model, optimizer=[optimizer], codec="q4") as run:
        (master, _) = optimizer.copies()
        assert not master.any()
        model.weight.data.copy_(master.add_(1 + 2**-12))
        run.step()
        shift_by(hub, np.float32(0.5).astype(hub.pull()["bias"].dtype))
        run.sync()
        assert (model.weight == 1.5).all() and (master == 1.5 + 2**-12).all()


@pytest.mark.parametrize("make", [Masters, Lookahead, partial(schedule_free, kind=AdamWScheduleFree)])
def test_a_sync_that_brings_nothing_leaves_the_copies_where_they_are(hub, make):
    model = network(0)
    optimizer = make(model)
    with hub.join(model, optimizer=optimizer, every=12, codec="raw") as run:
        train(model, optimizer, run, 11, seed=0)
        held = copy.deepcopy(optimizer.copies() if hasattr(optimizer, "copies") else all_tensors(optimizer))
        weights = copy.deepcopy(list(model.parameters()))
        run.sync()
    now = optimizer.copies() if hasattr(optimizer, "copies") else all_tensors(optimizer)
    # The broker's base + (weights - base) may round, and the copies then move by just as much.
    torch.testing.assert_close(list(model.parameters()), weights, rtol=0, atol=1e-7)
    torch.testing.assert_close(now, held, rtol=0, atol=2e-7)


def test_copies_follow_a_stale_reload_and_the_close(hub, caplog):
    model = regression(0)
    optimizer = InState(model)
    with hub.join(model, optimizer=optimizer, codec="raw") as run:
        train(model, optimizer, run, 1, seed=0)
        for _ in range(17):
            shift_by(hub, np.float32(1))
        train(model, optimizer, run, 1, seed=0)
        assert "dropped" in caplog.text and model.weight.min() > 10
        torch.testing.assert_close(optimizer.copies()[0], model.weight.data)
        shift_by(hub, np.float32(100))
    assert model.weight.min() > 100 and torch.equal(optimizer.copies()[0], model.weight)


def test_a_copy_that_drifted_before_join_keeps_its_distance_and_survives_load_state_dict(hub):
    model = network(0)
    optimizer = schedule_free(model, AdamWScheduleFree)
    optimizer.param_groups[0]["lr"] = 0.01
    train(model, optimizer, None, 20, seed=0)

    def distances():
        return [optimizer.state[weight]["z"] - weight.data for weight in model.parameters()]

    before = distances()
    hub.join(network(1)).close()
    with hub.join(model, optimizer=optimizer) as run:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        shift_by(hub, np.float32(1))
        run.sync()
    assert model[0].bias.min() > 0.9 and all(distance.any() for distance in before)
    torch.testing.assert_close(distances(), before)


class Traced(torch.optim.Optimizer):
    """Its state has no telling names: a gradient that equals the weights, zeros, and ones."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {
                "a": torch.zeros_like(weight),
                "b": torch.ones_like(weight),
                "view": weight.data,
            }

    def step(self):
        for weight, state in self.state.items():
            state["c"] = weight.grad.clone()
            state["a"].lerp_(weight.grad, 0.1)
            weight.data -= 0.01 * weight.grad


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.SGD, lr=0.001, momentum=0.9),
        partial(torch.optim.Adagrad, initial_accumulator_value=1.0),
        *(torch.optim.Adam, torch.optim.Adamax, torch.optim.Adadelta, torch.optim.Rprop, Traced),
    ],
)
def test_a_moment_is_never_taken_for_a_copy_even_when_the_gradient_equals_the_weights(hub, make):
    hub.join(network(1)).close()
    model = network(0)
    optimizer = make(model.parameters())
    with hub.join(model, optimizer=optimizer, every=100, codec="q4") as run:
        for _ in range(3):
            model.zero_grad()
            sum(weight.square().sum() / 2 for weight in model.parameters()).backward()
            optimizer.step()
            run.step()
            moments = [
                t
                for t in all_tensors(optimizer)
                if all(t.data_ptr() != w.data_ptr() for w in model.parameters())
            ]
            before = copy.deepcopy(moments)
            bias = model[0].bias.mean().item()
            shift_by(hub, np.float32(1))
            run.sync()
            assert model[0].bias.mean().item() == pytest.approx(bias + 1, abs=0.1)
            torch.testing.assert_close(moments, before, rtol=0, atol=0)


@pytest.mark.parametrize("shared", [True, False])
def test_a_twin_that_is_trained_beside_the_model_is_not_a_copy(hub, shared):
    hub.join(network(1)).close()
    model, twin = network(0), network(0)
    groups = (
        [[*model.parameters(), *twin.parameters()]] if shared else [model.parameters(), twin.parameters()]
    )
    hub.join(model, optimizer=[torch.optim.Adam(group) for group in groups]).close()
    torch.testing.assert_close(twin.state_dict(), network(0).state_dict(), rtol=0, atol=0)


def test_the_master_of_an_excluded_weight_stays_too(hub):
    trained = network(1)
    for weight in trained.parameters():
        weight.data += 1
    hub.join(trained, exclude=["1"]).close()
    model = network(0)
    optimizer = Listed(model)
    hub.join(model, optimizer=optimizer, exclude=["1"]).close()
    assert (model[1].weight == 1).all() and (model[3].weight == 2).all()
    torch.testing.assert_close(optimizer.copies(), [weight.data for weight in model.parameters()])


def test_a_numpy_optimizers_copy_follows_too(hub):
    class Descent:
        def __init__(self, model):
            self.master = {"w": model["w"].astype(np.float64)}

        def step(self):
            raise NotImplementedError

    hub.join({"w": np.float32([5, 6, 7])}).close()
    model = {"w": np.float32([1, 2, 3])}
    optimizer = Descent(model)
    hub.join(model, optimizer=optimizer).close()
    assert optimizer.master["w"].tolist() == [5, 6, 7]


@pytest.mark.parametrize("wrong", [50, "10s", torch.nn.Linear(1, 1), torch.optim.SGD, [None]])
def test_what_is_not_an_optimizer_is_refused(wrong):
    with pytest.raises(syncline.UsageError, match="not an optimizer"):
        syncline.join(regression(0), wrong)
