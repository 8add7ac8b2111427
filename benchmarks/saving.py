"""What saving adds to the time of a run with 100 million parameters: python benchmarks/saving.py

One worker trains an MLP with AdamW on every core, so the writer has none to itself. Two whole runs differ by
more than 2% by chance. So one run goes on until its first save is due and written, and the time that this
save took from training is set against the time until the next is due. It takes under three minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from unittest.mock import patch

import torch

import syncline
from syncline.nodes.training.saving.saver import Saver

TARGET = 0.02
LAYERS, WIDTH = 24, 2048
LIMIT_SECONDS = 150


def build():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def step(model, optimizer):
    """Returns its seconds."""
    began = time.perf_counter()
    model(torch.randn(16, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return time.perf_counter() - began


def timed(seconds, method):
    original = getattr(Saver, method)

    def call(*arguments, **options):
        began = time.perf_counter()
        result = original(*arguments, **options)
        seconds.setdefault(method, []).append(time.perf_counter() - began)
        return result

    return patch.object(Saver, method, call)


def measure(address):
    model, optimizer = build()
    seconds, usual, beside = {}, [], []
    began = time.monotonic()
    with (
        timed(seconds, "_pack"),
        timed(seconds, "_write"),
        syncline.join(model, optimizer, broker=address) as run,
    ):
        while "_write" not in seconds:
            (beside if "_pack" in seconds else usual).append(step(model, optimizer))
            run.step(samples=16)
            if time.monotonic() - began > LIMIT_SECONDS:
                sys.exit(f"Nothing was saved in {LIMIT_SECONDS} s.")
        pause = next(wait for wait in range(10**6) if run._saver._budget.allows(time.monotonic() + wait))
    whole = time.monotonic() - began
    (held, held_last), (written, written_last) = seconds["_pack"], seconds["_write"]
    step_seconds = sum(usual[-20:]) / 20
    slowed = max(0.0, sum(beside) - len(beside) * step_seconds)
    cost = held + slowed
    last = held_last + written_last  # at most, since the closing sync travels meanwhile
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, {step_seconds:.2f} s a step")
    print(f"A save holds the loop for {held:.2f} s, and is written in {written:.2f} s.")
    print(f"That slows the steps by {slowed:.2f} s. The next is due {pause} s later: {cost / pause:.2%}.")
    print(
        f"The last save takes {last:.2f} s. With both, these {whole:.0f} s lost {(cost + last) / whole:.2%}."
    )
    return optimizer, max(cost / pause, (cost + last) / whole)


def main():
    command = [sys.executable, "-m", "syncline.launch", "broker", "--bind", "tcp://127.0.0.1:0"]
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        patch.dict(os.environ, SYNCLINE_COPIES=folder),
        patch("syncline.nodes.worker.thread.copies_folder", lambda: None),  # the model's copies are not timed
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as broker,
    ):
        try:
            address = broker.stdout.readline().split()[-1]
            saved, share = measure(address)
            model, restored = build()
            syncline.join(model, restored, broker=address).close()
        finally:
            broker.terminate()
    torch.testing.assert_close(restored.state_dict()["state"], saved.state_dict()["state"], rtol=0, atol=0)
    if share >= TARGET:
        sys.exit(f"The target is {TARGET:.0%}.")


if __name__ == "__main__":
    main()
