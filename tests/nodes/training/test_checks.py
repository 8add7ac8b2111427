"""The checks speak up, once and with a remedy, and stay silent about honest training."""

import copy
import pickle
import threading
from functools import partial

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from support.joining import serving, together
from support.scripts import InState, Listed, Lookahead, Masters, network, regression, train
from torch import nn

import syncline


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def said(caplog, words):
    return [text for text in caplog.messages if words in text]


def sgd(model, lr=0.02, **options):
    return torch.optim.SGD(model.parameters(), lr, **options)


# Syncs that are undone


@pytest.mark.parametrize(
    "make, dtype, halves, options",
    [
        (Masters, torch.bfloat16, True, {"every": 10}),
        (Masters, torch.float32, False, {"every": 1}),
        (Listed, torch.bfloat16, True, {"every": 1}),
        (Listed, torch.bfloat16, True, {"every": 10, "rule": "diloco"}),
        (Listed, torch.float32, False, {"every": 5, "codec": "raw"}),
        (Lookahead, torch.float32, True, {"every": 10}),
    ],
)
def test_a_copy_that_join_was_not_given_is_reported(hub, caplog, make, dtype, halves, options):
    def worker(rank):
        model = regression(0, dtype=dtype, zero=True)
        optimizer = make(model)
        with hub.join(model, workers=2, **options) as run:
            train(model, optimizer, run, 60, seed=rank, half=rank if halves else None)

    together(worker)
    assert len(said(caplog, "Syncs are being undone")) == len(caplog.messages) == 2
    assert all("join(model, optimizer)" in text for text in caplog.messages)


def test_a_numpy_script_that_keeps_its_own_weights_is_reported(hub, caplog):
    def worker(rank):
        model, own = {"w": np.zeros(8)}, np.zeros(8)
        with hub.join(model, workers=2) as run:
            for _ in range(5):
                own[rank::2] += 0.1 * (np.arange(4) - own[rank::2])
                model["w"][:] = own
                run.step()

    together(worker)
    assert len(said(caplog, "Syncs are being undone")) == 2


class DualAveraging(torch.optim.Optimizer):
    """As in MADGRAD, the weights tend to the first weights less the sum of all gradients."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            first = state.setdefault("x0", weight.detach().clone())
            state["s"] = state.get("s", 0) + weight.grad
            weight.data.lerp_(first - 0.03 * state["s"], 0.3)


class Leader(DualAveraging):
    """As in FTRL, the weights are computed from a sum that is no copy of them."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["z"] = state.get("z", -20 * weight.data) + weight.grad
            weight.data.copy_(state["z"] / -20)


def schedule_free(model):
    optimizer = AdamWScheduleFree(model.parameters(), 0.05)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize("make", [DualAveraging, schedule_free])
def test_a_copy_that_lies_far_from_the_weights_by_the_first_sync_is_reported(hub, caplog, make):
    def worker(rank):
        model = regression(0)
        optimizer = make(model)
        with hub.join(model, every=50, workers=2) as run:
            train(model, optimizer, run, 400, seed=rank, half=rank)
        return type(optimizer).__name__

    name, _ = together(worker)
    assert len(said(caplog, f"the optimizer {name} keeps its own copy")) == len(caplog.messages) == 2


def test_whoever_gave_the_optimizer_is_not_told_to_give_it(hub, caplog):
    def worker(rank):
        model = regression(0)
        optimizer = Leader(model)
        with hub.join(model, optimizer=optimizer, every=10, workers=2) as run:
            train(model, optimizer, run, 60, seed=rank, half=rank)

    together(worker)
    assert len(said(caplog, "use another")) == len(caplog.messages) == 2
    assert "join(model, optimizer)" not in caplog.text


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("lr", [0.005, 0.05])
def test_clipped_weights_that_return_to_their_bounds_raise_no_alarm(hub, caplog, every, lr):
    def worker(rank):
        model = network(0)
        optimizer = torch.optim.RMSprop(model.parameters(), lr)
        optimizer.register_step_post_hook(lambda *_: [w.data.clamp_(-0.01, 0.01) for w in model.parameters()])
        with hub.join(model, optimizer=optimizer, every=every, workers=2) as run:
            train(model, optimizer, run, 40, seed=rank, sign=1 - 2 * rank)

    together(worker)
    assert not said(caplog, "undone")


def test_an_average_that_is_never_written_back_raises_no_alarm(hub, caplog):
    def worker(rank):
        model = regression(0)
        with hub.join(model, every=3, workers=2) as run:
            train(model, torch.optim.ASGD(model.parameters(), 0.1), run, 30, seed=rank, sign=1 - 2 * rank)

    together(worker)
    assert not caplog.text


@pytest.mark.parametrize("given", [False, True])
def test_an_optimizer_that_reaches_its_own_answer_in_one_step_raises_no_alarm(hub, caplog, given):
    def worker(rank):
        model = regression(0, zero=True)
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
        x, y = torch.randn(32, 9, generator=torch.Generator().manual_seed(rank)).split(8, 1)

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            return loss

        with hub.join(model, optimizer=optimizer if given else None, every=3, workers=2) as run:
            for _ in range(15):
                run.step(loss=optimizer.step(closure))

    together(worker)
    assert not caplog.text


# An optimizer's saved state


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("loaded", ["before join", "after join", "with the weights", "never"])
@pytest.mark.parametrize("make", [InState, DualAveraging, schedule_free])
def test_a_saved_copy_that_rolls_the_model_back_is_reported(hub, caplog, make, loaded, every):
    model = regression(0)
    optimizer = make(model)
    with hub.join(model, optimizer=optimizer, every=10) as run:
        train(model, optimizer, run, 2, seed=0)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, run, 150, seed=1)
    model = regression(1)
    optimizer = make(model)
    if loaded == "with the weights":
        model.load_state_dict(weights)
    if loaded in ("before join", "with the weights"):
        optimizer.load_state_dict(state)
    with hub.join(model, optimizer=optimizer, every=every) as run:
        if loaded == "after join":
            optimizer.load_state_dict(state)
        train(model, optimizer, run, 3, seed=2)
        texts = said(caplog, "old copy of the weights")
    # The first weights lie too far from the saved ones to be recognised, so they do not follow join's load.
    outdated = loaded.endswith("join") or (make is DualAveraging and loaded != "never")
    assert len(texts) == outdated
    assert not outdated or model.weight.mean() < 0.9
    assert all("load both before join()" in text for text in texts)


# Weights that are replaced


def by_copying(model, values):
    for name, tensor in model.state_dict().items():
        tensor.copy_(values[name])


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, by_copying])
@pytest.mark.parametrize("resumed", [False, True])
def test_an_old_checkpoint_that_is_loaded_after_join_is_reported(hub, caplog, load, resumed):
    model = regression(0)
    with hub.join(model, every=5) as run:
        train(model, sgd(model), run, 5, seed=0)
        old = copy.deepcopy(model.state_dict())
        train(model, sgd(model), run, 60, seed=1)
        if not resumed:
            load(model, old)
            train(model, sgd(model, 0.002), run, 15, seed=2)
    if resumed:
        model = regression(0)
        with hub.join(model, every=5) as run:
            load(model, old)
            train(model, sgd(model, 0.002), run, 15, seed=2)
    (text,) = caplog.messages
    assert "weights were replaced" in text and "before join()" in text


@pytest.mark.parametrize(
    "build, change",
    [
        (network, lambda model: model[4].load_state_dict(regression(5).state_dict())),
        (regression, lambda model: by_copying(model, regression(7).state_dict())),
    ],
)
def test_loading_one_layer_is_reported_and_so_is_a_new_initialisation(hub, caplog, build, change):
    model = build(0)
    with hub.join(model, every=5) as run:
        train(model, sgd(model), run, 100, seed=0)
        change(model)
        train(model, sgd(model, 0.001), run, 5, seed=1)
    assert len(said(caplog, "weights were replaced")) == 1


def test_weights_that_are_swapped_out_and_back_or_saved_are_not_reported(hub, caplog):
    model = network(0)
    with hub.join(model, every=5) as run:
        for seed in range(4):
            train(model, sgd(model), run, 3, seed)
            kept = copy.deepcopy(model)
            kept.load_state_dict(network(2).state_dict())
            own = copy.deepcopy(model.state_dict())
            model.load_state_dict(kept.state_dict())
            model.load_state_dict(own)
            assert b"syncline" not in pickle.dumps(model) + pickle.dumps(kept)
    assert not caplog.text and not any(layer._load_state_dict_pre_hooks for layer in model)


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, by_copying])
@pytest.mark.parametrize("steps", [20, 21])
def test_best_weights_that_closing_does_not_keep_are_reported_wherever_the_last_sync_fell(
    hub, caplog, load, steps
):
    def worker(rank):
        model = regression(0)
        with hub.join(model, every=10, workers=2) as run:
            train(model, sgd(model), run, 10, seed=rank)
            best = copy.deepcopy(model.state_dict())
            train(model, sgd(model), run, steps - 10, seed=2 + rank)
            if rank == 0:
                load(model, best)
            else:
                train(model, sgd(model), run, 3, seed=4)

    together(worker)
    (text,) = caplog.messages
    assert "the final model is not those" in text and "after the `with` block" in text


# Tensors that do not travel


def student_and_teacher():
    model = nn.ModuleDict({"student": regression(0), "teacher": regression(0).requires_grad_(False)})
    model.forward = model.student.forward
    return model


def distil(model, run, seed):
    def follow():
        for own, taught in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            own.data.lerp_(taught.data, 0.2)

    train(model, sgd(model.student), run, 40, seed, before_step=follow)


def test_a_frozen_teacher_that_changes_is_reported_before_the_run_ends(hub, caplog):
    model = student_and_teacher()
    with hub.join(model, every=5) as run:
        distil(model, run, 0)
        assert caplog.messages
    (text,) = caplog.messages
    assert "'teacher.weight'" in text and "does not travel" in text and "include=['teacher.weight']" in text


def test_an_included_teacher_is_averaged_and_survives_a_restart(hub, caplog):
    def worker(rank):
        model = student_and_teacher()
        with hub.join(model, every=5, workers=2, include=["teacher"], rule="diloco", codec="q2") as run:
            distil(model, run, rank)
            model.teacher.bias.fill_(rank)
            run.step()
        return model

    first, second = together(worker)
    restarted = student_and_teacher()
    hub.join(restarted, include="teacher.*").close()
    assert first.teacher.bias.item() == 0.5 and first.teacher.weight.min() > 0.5 and not caplog.text
    for other in (second, restarted):
        torch.testing.assert_close(other.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change, name",
    [
        (lambda model: model.table.data[777].add_(1), "'table'"),  # too little for a sample to see
        (lambda model: model.lowest.fill_(3), "'lowest'"),
        (lambda model: model.register_buffer("late", torch.ones(1)), "'late'"),
    ],
)
def test_any_other_tensor_that_changes_without_travelling_is_reported(hub, caplog, change, name):
    model = regression(0)
    model.table = nn.Parameter(torch.zeros(100_000), requires_grad=False)
    model.register_buffer("lowest", torch.tensor(torch.inf))
    with hub.join(model) as run:
        train(model, sgd(model), run, 2, seed=0)
        change(model)
        train(model, sgd(model), run, 3, seed=1)
    (text,) = caplog.messages
    assert name in text and "does not travel" in text


# Workers that send the same deltas


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"every": 1},
        {"every": "1h"},
        {"overlap": True},
        {"mode": "async"},
        *({"rule": rule} for rule in ("sum", "diloco", "iso", "fedadam", "median", "trimmed_mean")),
        *({"codec": codec} for codec in ("raw", "q2", "topk")),
    ],
    ids=str,
)
def test_two_of_three_workers_that_draw_the_same_batches_are_told_once(hub, caplog, options):
    joined = threading.Barrier(
        3, timeout=60
    )  # without rounds, a late worker would start from another version

    def worker(rank):
        model = network(0)
        with hub.join(model, **{"every": 4, "workers": 3, **options}) as run:
            joined.wait()
            train(model, torch.optim.Adam(model.parameters()), run, 12 + rank, seed=rank // 2)

    together(worker, 3)
    assert len(said(caplog, "same deltas")) == len(caplog.messages) == 2
    assert "syncline.rank()" in caplog.text


# Honest training


def clip(model):
    return partial(nn.utils.clip_grad_value_, list(model.parameters()), 1e-3)


def large_first_step(model, run, rank):
    train(model, sgd(model, 2.0), run, 1, seed=9)
    train(model, sgd(model, 1e-4), run, 40, seed=rank)


def frozen_for_a_while(model, run, rank):
    train(model, sgd(model), run, 20, seed=rank)
    train(model, sgd(model, 0), run, 20, seed=rank)
    train(model, sgd(model), run, 20, seed=2 + rank)
    model.requires_grad_(False)
    for _ in range(20):
        run.step()


def only_decay(model, run, rank):
    for _ in range(40):
        for weight in model.parameters():
            weight.data *= 0.9
        run.step()


def restarted_schedule(model, run, rank):
    for lr in (0.02, 1e-5, 0.05, 1e-5):
        train(model, sgd(model, lr), run, 20, seed=hash((lr, rank)), sign=1 - 0.5 * rank)


def weight_decay(model, run, rank):
    train(model, torch.optim.AdamW(model.parameters(), 0.02, weight_decay=5), run, 60, rank)


SCRIPTS = (weight_decay, large_first_step, frozen_for_a_while, only_decay, restarted_schedule)
HONEST = {
    "clipping": lambda m, run, rank: train(m, sgd(m, 1.0), run, 60, rank, before_step=clip(m)),
    "converged": lambda m, run, rank: train(m, sgd(m, 0.1), run, 150, rank),
    "opposite": lambda m, run, rank: train(m, sgd(m, 0.1), run, 60, rank, sign=1 - 2 * rank),
    "opposite, momentum": lambda m, run, rank: train(m, sgd(m, momentum=0.9), run, 60, 0, sign=1 - 2 * rank),
    "halves": lambda m, run, rank: train(m, sgd(m, 0.05), run, 60, rank, half=rank),
    **{script.__name__: script for script in SCRIPTS},
}  # fmt: skip


@pytest.mark.parametrize("script", HONEST)
def test_honest_training_raises_no_alarm_and_neither_does_resuming_it(hub, caplog, script):
    def worker(rank):
        for name, options in enumerate(
            [{"every": 1}, {"every": 10, "rule": "diloco"}, {"every": 4, "overlap": True}, {"every": 4}]
        ):
            model = regression(0, zero=name == 0)
            with hub.join(model, name=str(min(name, 2)), workers=2, **options) as run:  # the last one resumes
                HONEST[script](model, run, rank)

    together(worker)
    assert not caplog.text


@pytest.mark.parametrize("every", [1, 2, 20])
def test_workers_that_each_converge_to_their_own_answer_raise_no_alarm(hub, caplog, every):
    def worker(rank):
        model = {"w": np.zeros(16, np.float32)}
        with hub.join(model, every=every, workers=2) as run:
            for _ in range(12 * every):
                model["w"] += 0.6 * ((1 - 2 * rank) * np.arange(16) - model["w"])
                run.step()

    together(worker)
    assert not caplog.text


def test_a_step_that_does_not_sync_reads_no_weights_once_the_run_is_under_way(hub, monkeypatch):
    model = regression(0)
    optimizer = Masters(model)
    with syncline.join(model, optimizer, broker=hub.address, every=1000) as run:
        train(model, optimizer, run, 16, seed=0)
        with monkeypatch.context() as patched:
            patched.setattr(type(run._adapter), "tensors", None)
            train(model, optimizer, run, 20, seed=1)
