from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn

from syncline import Iso, Mean
from syncline.nodes.adapters.detect import adapt
from syncline.nodes.training.auto_rule import choose_rule


class Muon(torch.optim.SGD):
    pass


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def choice(model, *optimizers, workers=4):
    adapter = adapt(model)
    adapter.check()
    return choose_rule(adapter, optimizers, workers)


def rule(model, *optimizers):
    return type(choice(model, *optimizers)[0])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_network_under_a_usual_optimizer_gets_iso(kind):
    model = network()
    optimizer = kind(model.parameters())
    assert rule(model, optimizer) is Iso
    assert rule(model, SimpleNamespace(optimizer=optimizer)) is Iso


def test_convolutions_count_as_matrices():
    assert rule(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 1))) is Iso


def test_momentum_grows_with_the_workers_up_to_a_limit():
    momenta = [choice(network(), workers=workers)[0].momentum for workers in (1, 2, 4, 8, 1000)]
    assert momenta == [0.33, 0.5, 0.67, 0.7, 0.7]


@pytest.mark.parametrize("kind", [Muon, torch.optim.LBFGS])
@pytest.mark.parametrize("given", [True, False])
def test_one_other_optimizer_gives_mean_even_if_join_was_not_told_of_it(kind, given):
    model = network()
    optimizers = [torch.optim.Adam(model[0].parameters()), kind(model[2].parameters())]
    chosen, reason = choice(model, *(optimizers if given else ()))
    assert chosen == Mean()
    assert kind.__name__ in reason


def test_the_optimizer_of_another_model_is_ignored():
    _other = Muon(network().parameters())
    assert rule(network()) is Iso


def test_adapters_on_a_frozen_model_get_half_the_momentum():
    adapters = nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 16))
    model = nn.ModuleList([network(), adapters])
    assert choice(model)[0] == Iso(momentum=0.67)
    model[0].requires_grad_(False)
    assert choice(model)[0] == Iso(momentum=0.33)


def test_a_frozen_table_or_a_large_mask_does_not_make_a_network_an_adapter():
    model = network()
    model.positions = nn.Parameter(torch.ones(4, 16), requires_grad=False)
    model.register_buffer("mask", torch.full((64, 64), -torch.inf))
    assert choice(model)[0] == choice(network())[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(16, 4),
        lambda: nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)),
        lambda: SGDClassifier().fit(np.eye(3), range(3)),
        lambda: {"means": np.zeros((3, 8)), "variances": np.ones((3, 8))},
    ],
    ids=["linear", "only vectors", "scikit-learn", "arrays"],
)
def test_other_models_get_mean(build):
    assert rule(build()) is Mean
