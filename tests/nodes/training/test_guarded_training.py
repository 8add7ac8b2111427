"""The guard, on real training loops under `auto`."""

import copy
import math

import numpy as np
import pytest
import torch
from support.joining import serving, together

# The untrained loss is 2.1. With no fault, the timing of the syncs leaves it between 0.001 and 0.07.
LEARNED = 0.5
ADAM = torch.optim.Adam
MOMENTUM = lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9)  # noqa: E731


class Masters(torch.optim.Adam):
    """Steps float32 copies of a bf16 model."""

    def __init__(self, parameters, lr):
        self.weights = list(parameters)
        super().__init__([weight.detach().float().requires_grad_() for weight in self.weights], lr)

    @torch.no_grad()
    def step(self):
        pairs = list(zip(self.weights, self.param_groups[0]["params"], strict=True))
        for weight, master in pairs:
            master.grad, weight.grad = weight.grad.float(), None
        super().step()
        for weight, master in pairs:
            weight.copy_(master)


@pytest.fixture
def hub():
    torch.set_num_threads(1)
    with serving() as hub:
        yield hub


def first_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))


def loss_of(model, generator, size=32):
    x = torch.randn(size, 8, generator=generator)
    return (model(x.to(model[0].weight.dtype)).float() - x[:, :2].sum(1, keepdim=True)).square().mean()


def train(hub, make, rate, *, workers=2, steps=300, given=True, **how):
    """Each worker's model just before it closes, and the final loss. `rate` takes the rank and the step."""
    first = first_model().to(torch.bfloat16 if make is Masters else torch.float32)

    def worker(rank):
        model = copy.deepcopy(first)
        optimizer = make(model.parameters(), lr=0.0)
        generator = torch.Generator().manual_seed(rank)
        options = {"auto": True, "every": 10, "rule": "mean"} | how
        with hub.join(model, optimizer=optimizer if given else None, workers=workers, **options) as run:
            for step in range(steps):
                optimizer.param_groups[0]["lr"] = rate(rank, step)
                loss = loss_of(model, generator)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.step(32, loss)
            state = optimizer.state_dict()["state"].values()
        moments = max(
            (value.abs().max().item() for own in state for value in own.values() if value.ndim), default=0
        )
        return loss_of(model, generator, 1000).item(), moments

    losses, moments = zip(*together(worker, workers), strict=True)
    return max(losses), max(moments)


def bad_for_a_while(good, bad, ranks=(1,), steps=range(150, 160)):
    return lambda rank, step: bad if rank in ranks and step in steps else good


def refusals(hub):
    return [each.count for each in hub.state().outsized if each.refused]


def test_without_auto_one_bad_rate_ruins_the_model_and_is_named(hub):
    loss, _ = train(hub, ADAM, bad_for_a_while(0.01, 100), auto=False)
    assert loss > 100
    assert [each.refused for each in hub.state().outsized] == [False]


@pytest.mark.parametrize(
    ("make", "rate", "how"),
    [
        (ADAM, bad_for_a_while(0.01, 100), {}),
        (ADAM, bad_for_a_while(0.01, 100), {"given": False}),
        (ADAM, bad_for_a_while(0.01, 100), {"overlap": True, "rule": "iso"}),
        (ADAM, bad_for_a_while(0.01, 100), {"fragments": 2}),
        (ADAM, bad_for_a_while(0.01, 100, ranks=(0, 1)), {}),
        (ADAM, bad_for_a_while(0.01, 100, ranks=(0,)), {"workers": 1}),
        (MOMENTUM, bad_for_a_while(0.01, 1e3, steps=[158]), {}),
        (Masters, bad_for_a_while(0.01, 1e4), {}),
    ],
)
def test_under_auto_a_bad_rate_costs_its_steps_and_leaves_nothing_in_the_optimizer(
    hub, caplog, make, rate, how
):
    loss, moments = train(hub, make, rate, **how)
    assert loss < LEARNED
    assert moments < 10
    assert 1 <= sum(refusals(hub)) <= 2
    own = [
        message for message in caplog.messages if not message.startswith(("Refused a", "This worker's delta"))
    ]
    assert not own
    assert hub.state().weight <= how.get("workers", 2) * 300 * 32 - 10 * 32 * (make is not MOMENTUM)


def test_a_worker_whose_rate_is_bad_to_the_end_adds_nothing(hub):
    loss, _ = train(hub, ADAM, bad_for_a_while(0.01, 10, steps=range(305)), steps=305)
    assert loss < LEARNED
    assert (refusals(hub), hub.state().weight) == ([31], 305 * 32)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("bad_steps", [[12], range(12, 10_000)])
def test_the_batches_of_a_refused_delta_and_of_later_steps_are_dealt_again(hub, overlap, bad_steps):
    def worker(rank):
        model = {"seen": np.zeros(400, np.float32)}
        with hub.join(model, auto=True, every=5, rule="sum", codec="raw", workers=2, overlap=overlap) as run:
            for step, batch in enumerate(run.sampler(400, 2)):
                model["seen"][batch] += 1e6 if rank == 1 and step in bad_steps else 1
                run.step(len(batch))
        return model["seen"].tolist(), run.samples

    assert together(worker) == [([1] * 400, 400)] * 2
    assert refusals(hub)


@pytest.mark.parametrize("make", [ADAM, MOMENTUM])
@pytest.mark.parametrize("how", [{"workers": 1}, {"fragments": 4}, {"every": 1, "codec": "n2"}])
def test_a_warm_up_from_zero_and_restarts_that_workers_reach_apart_raise_no_alarm(hub, make, how):
    def rate(rank, step):
        period = 70 + 25 * rank
        return 0.02 * min(1, max(0, step - 15) / 30) * (1 + math.cos(math.pi * (step % period) / period)) / 2

    loss, _ = train(hub, make, rate, steps=203, **how)
    assert loss < LEARNED
    assert not hub.state().outsized
