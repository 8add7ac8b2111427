"""A character GPT that trains from scratch on the King James Bible. Needs Debian's bible-kjv.

text = Text()
model = build_model(text, seed)
optimizer = build_optimizer(model)
for step, batch in zip(range(2000), text.batches(seed, worker)):
    warm_up(optimizer, step)
    train_step(model, optimizer, batch)
print(held_out_loss(model, text))
"""

import subprocess

import numpy as np
import torch
from torch import nn
from torch.nn import functional

LAYERS = 3
WIDTH = 64
HEAD_WIDTH = 32
CONTEXT = 32
BATCH = 8
RATE = 3e-3
WARM_UP_STEPS = 50
PASSAGE = 4096
HELD_OUT_EVERY = 20
HELD_OUT_WINDOWS = 512


class Text:
    """4.3 million characters, as numbers. One passage in twenty is held out."""

    def __init__(self, context=CONTEXT):
        whole_book = ["bible", "-l100000", "gen1:1-rev22:21"]
        raw = np.frombuffer(subprocess.check_output(whole_book, stdin=subprocess.DEVNULL), np.uint8)
        present = np.bincount(raw) > 0
        codes = (present.cumsum() - 1).astype(np.uint8)[raw]
        passages = codes[: len(codes) // PASSAGE * PASSAGE].reshape(-1, PASSAGE)
        is_held_out = np.arange(len(passages)) % HELD_OUT_EVERY == 0
        self.vocabulary = int(present.sum())
        self.context = context
        self._training = self._windows(passages[~is_held_out])
        windows = self._windows(passages[is_held_out])
        self.held_out = windows[:: len(windows) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS].long()

    def _windows(self, passages):
        return torch.from_numpy(passages).flatten().unfold(0, self.context + 1, 1)

    def batches(self, seed, worker=0, size=BATCH):
        """Random windows without end. Each seed and worker has its own."""
        random = np.random.default_rng([seed, worker])
        while True:
            yield self._training[random.integers(len(self._training), size=size)].long()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(functional.relu(self.mlp_in(self.mlp_norm(x))))


class CharGpt(nn.Module):
    def __init__(self, vocabulary, context, layers, width):
        super().__init__()
        self.characters = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows):
        """The mean loss of predicting each character but the first, in nats."""
        inputs = windows[:, :-1]
        x = self.characters(inputs) + self.positions.weight[: inputs.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def build_model(text, seed, layers=LAYERS, width=WIDTH):
    torch.manual_seed(seed)
    return CharGpt(text.vocabulary, text.context, layers, width)


def build_optimizer(model, rate=RATE):
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    optimizer.param_groups[0]["full_lr"] = rate
    return optimizer


def warm_up(optimizer, step):
    """Sets the rate for a step, counted from 0. It is constant after the warm-up."""
    for group in optimizer.param_groups:
        group["lr"] = group["full_lr"] * min(1, (step + 1) / WARM_UP_STEPS)


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def held_out_loss(model, text):
    return torch.stack([model(windows) for windows in text.held_out.split(32)]).mean().item()
