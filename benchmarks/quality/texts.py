"""Language models. Needs Debian's bible-kjv."""

import copy
import functools
import itertools
import re
import subprocess

import char_gpt
import numpy as np
import torch
from torch import nn

from .learner import TorchLearner, constant, cosine

LAYERS = 2
CONTEXT = 32
PRETRAINING_STEPS = 1500
RANK = 4
LORA_RATE = 1e-2
WORDS = 8000
WORD_CONTEXT = 16
WORD_WIDTH = 32


@functools.cache
def characters():
    return char_gpt.Text(CONTEXT)


def language_model(model, rate, schedule, stream, held_out):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    @torch.no_grad()
    def held_out_loss():
        return torch.stack([model(windows) for windows in held_out.split(32)]).mean().item()

    return TorchLearner(
        model, optimizer, schedule, lambda: model(next(stream)), held_out_loss, char_gpt.WARM_UP_STEPS
    )


def gpt(seed, rank, workers):
    text = characters()
    model = char_gpt.build_model(text, seed, LAYERS)
    return language_model(model, char_gpt.RATE, constant, text.batches(seed, rank), text.held_out)


@functools.cache
def pretrained():
    learner = gpt(seed=0, rank=0, workers=1)
    for step in range(PRETRAINING_STEPS):
        learner.train(step, PRETRAINING_STEPS)
    return learner.model


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + 2 * self.up(self.down(x))


def lora(seed, rank, workers):
    """The pretrained model learns a language that is new to it: the same book, read from the end."""
    model = copy.deepcopy(pretrained()).requires_grad_(False)
    torch.manual_seed(seed)
    for block in model.blocks:
        for name, layer in block.named_children():
            if isinstance(layer, nn.Linear):
                setattr(block, name, LowRank(layer))
    text = characters()
    stream = (windows.flip(1) for windows in text.batches(seed, rank))
    return language_model(model, LORA_RATE, constant, stream, text.held_out.flip(1))


@functools.cache
def words():
    """Windows of word numbers, to train on and to hold out. The rarest words share the last number."""
    book = subprocess.check_output(["bible", "gen1:1-rev22:21"], stdin=subprocess.DEVNULL, text=True)
    _, codes, counts = np.unique(re.findall(r"[a-z]+", book.lower()), return_inverse=True, return_counts=True)
    places = np.argsort(np.argsort(-counts, kind="stable"))
    windows = torch.tensor(places[codes]).clamp(max=WORDS - 1).unfold(0, WORD_CONTEXT + 1, WORD_CONTEXT + 1)
    is_held_out = torch.arange(len(windows)) % 100 == 0
    return windows[~is_held_out], windows[is_held_out]


def large_vocabulary(seed, rank, workers):
    """Nearly all parameters are in the two tables, and a batch has fewer than 2% of the words."""
    training, held_out = words()
    random = np.random.default_rng([seed, rank])
    stream = (training[random.integers(len(training), size=char_gpt.BATCH)] for _ in itertools.count())
    torch.manual_seed(seed)
    model = char_gpt.CharGpt(WORDS, WORD_CONTEXT, layers=1, width=WORD_WIDTH)
    return language_model(model, char_gpt.RATE, cosine, stream, held_out)
