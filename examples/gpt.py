"""A character GPT with warm-up, gradient accumulation, evaluation and checkpoints.

    syncline run -n 4 --dir gpt-run examples/gpt.py    # `syncline stop` ends it; the same line resumes

It is a script for one machine, but for the five lines that say `added` or `was`. The text is Python's
language reference, unless --text names a file.
"""

import argparse
import itertools
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import syncline  # added

parser = argparse.ArgumentParser(description="Train a character GPT.")
parser.add_argument("--text", type=Path, help="a UTF-8 text file")
parser.add_argument("--checkpoint", type=Path, default=Path("gpt.pt"), help="loaded too, if it is there")
parser.add_argument("--iterations", type=int, default=2000)
parser.add_argument("--warm-up", type=int, default=100)
parser.add_argument("--rate", type=float, default=2e-3)
parser.add_argument("--evaluate-every", type=int, default=100)
parser.add_argument("--log-every", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

LAYERS, HEADS, WIDTH, CONTEXT = 2, 2, 64, 32
BATCH, ACCUMULATED = 4, 2

text = args.text.read_text(encoding="utf-8-sig") if args.text else "".join(topics.values())
alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
windows = torch.tensor([alphabet[character] for character in text]).unfold(0, CONTEXT + 1, 1)
training, held_out = windows.tensor_split([len(windows) * 9 // 10])


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(alphabet), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(alphabet), bias=False)
        self.head.weight = self.characters.weight
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, batch):
        x = self.characters(batch[:, :-1]) + self.positions.weight
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten())


def rate_at(iteration):
    if iteration < args.warm_up:
        return args.rate * (iteration + 1) / args.warm_up
    done = (iteration - args.warm_up) / (args.iterations - args.warm_up)
    return args.rate * (0.55 + 0.45 * math.cos(math.pi * done))


@torch.no_grad()
def evaluate():
    model.eval()
    loss = model(held_out[:: max(1, len(held_out) // 256)]).item()
    model.train()
    return loss


def save():
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": iteration}
    torch.save(state, unfinished := args.checkpoint.with_suffix(f".{os.getpid()}"))
    unfinished.replace(args.checkpoint)


torch.manual_seed(args.seed + syncline.rank())  # was: torch.manual_seed(args.seed)
model = Gpt()
optimizer = torch.optim.AdamW(model.parameters(), args.rate, betas=(0.9, 0.99))
iteration = 0
if args.checkpoint.exists():
    checkpoint = torch.load(args.checkpoint)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    iteration = checkpoint["iteration"]

with syncline.join(model, optimizer, auto=True) as run:  # added
    for own_steps in itertools.count(1):
        iteration = run.progress  # added
        if iteration >= args.iterations:
            break
        rate = optimizer.param_groups[0]["lr"] = rate_at(iteration)
        for _ in range(ACCUMULATED):
            loss = model(training[torch.randint(len(training), (BATCH,))])
            (loss / ACCUMULATED).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if own_steps % args.log_every == 0:
            print(f"iteration {iteration:.0f}: rate {rate:.3e}, loss {loss.item():.3f}", flush=True)
        run.step(loss=loss)  # was: iteration += 1
        if own_steps % args.evaluate_every == 0:
            print(f"held-out loss {evaluate():.4f}")
            save()

save()
print(f"final held-out loss {evaluate():.4f}")
