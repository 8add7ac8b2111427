"""What `join` costs a worker: python benchmarks/join_costs.py [step] [checks] [memory]

Memory is the peak resident size above that of the bare model, so it is measured on Linux only.
"""

import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

import syncline
from syncline.nodes.adapters.optimizers import Copies
from syncline.nodes.training.checks.checks import Checks

STEP_TARGET_MICROSECONDS = 5
CHECKS_TARGET = 0.02  # of a sync of the 25 MB model
MEMORY_TARGET = 3
SIZES = (20_000_000, 100_000_000)
SETTINGS = [
    ("float32", "q4", False),
    ("float32", "q4", True),
    ("float32", "raw", False),
    ("float32", "raw", True),
    ("bfloat16", "q4", True),
    ("bfloat16", "raw", True),
]


def step_costs(address):
    model = torch.nn.Linear(4, 1)
    losses = {"no loss": None, "a float": 0.5, "a tensor": model(torch.ones(4)).sum()}
    calls, costs = 20_000, []
    with syncline.join(model, broker=address, every="1h") as run:
        for label, loss in losses.items():
            turns = []
            for _ in range(9):
                start = time.perf_counter()
                for _ in range(calls):
                    run.step(samples=2, loss=loss)
                turns.append((time.perf_counter() - start) / calls * 1e6)
            costs.append(statistics.median(turns))
            print(f"run.step() with {label:9} {costs[-1]:.2f} µs")
    return run.samples == 2 * calls * 9 * len(losses) and max(costs) < STEP_TARGET_MICROSECONDS


def timed(seconds, owner, method):
    original = getattr(owner, method)

    def call(*arguments, **options):
        start = time.perf_counter()
        result = original(*arguments, **options)
        seconds[owner] += time.perf_counter() - start
        return result

    return patch.object(owner, method, call)


def check_share(address, width):
    """The checks are timed inside real syncs: the difference between two runs would drown in their noise."""
    syncs, every = 64, 3
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(32)))
    model[24:].requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained)
    seconds = Counter()
    timers = [(Checks, "found"), (Checks, "left"), (Checks, "step"), (Copies, "hold"), (syncline.Run, "step")]
    with syncline.join(model, optimizer, broker=address, every=every, name=f"checks {width}") as run:
        with ExitStack() as stack:
            for timer in timers:
                stack.enter_context(timed(seconds, *timer))
            for _ in range(syncs * every):
                model.zero_grad()
                model(torch.randn(2, width)).square().mean().backward()
                optimizer.step()
                run.step()
        if run.version != syncs:
            sys.exit(f"There were {run.version} syncs, not {syncs}.")
    sync, checks, copies = (seconds[owner] / syncs * 1e3 for owner in (syncline.Run, Checks, Copies))
    megabytes = sum(parameter.nbytes for parameter in trained) / 1e6
    print(
        f"{megabytes:5.2f} MB: a sync takes {sync:.1f} ms, of which "
        f"the checks {checks:.2f} ms ({checks / sync:.1%}) and looking through Adam {copies:.2f} ms"
    )
    return checks / (sync - checks)


def check_costs(address):
    check_share(address, 16)
    return check_share(address, 512) < CHECKS_TARGET


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_bytes(address, size, dtype, codec, overlap):
    model = torch.nn.ParameterList(torch.ones(size // 4, dtype=getattr(torch, dtype)) for _ in range(4))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    name = f"{size} {dtype} {codec} {overlap}"
    with syncline.join(model, broker=address, every=1, name=name, codec=codec, overlap=overlap) as run:
        for _ in range(3):
            for parameter in model:
                parameter.data += 1
            run.step()
            if overlap:  # the worst case: the whole patch arrives during one long step
                time.sleep(size / (5e7 if codec == "raw" else 2e8))
    extra = resident_bytes("VmHWM") - before
    if run.version != 3 or abs(model[3][-1].item() - 4) > 1e-3:
        sys.exit(f"{name}: the result is wrong.")
    return extra


def memory_costs(address):
    slopes = []
    for settings in SETTINGS:
        # A new process each time, so that none reuses what an earlier one freed.
        small, large = (
            int(
                subprocess.check_output(
                    [sys.executable, __file__, "child", address, str(size), *map(str, settings)]
                )
            )
            for size in SIZES
        )
        slopes.append((large - small) / (4 * (SIZES[1] - SIZES[0])))
        constant = (small - slopes[-1] * 4 * SIZES[0]) / 1e6
        label = "{}, {}, overlap={}".format(*settings)
        print(
            f"{label:30} {slopes[-1]:.2f} times the parameters in float32, plus {constant:.0f} MB", flush=True
        )
    return max(slopes) <= MEMORY_TARGET


def main(parts):
    if parts[0] == "child":
        address, size, dtype, codec, overlap = parts[1:]
        print(extra_bytes(address, int(size), dtype, codec, overlap == "True"))
        return
    measures = {"step": step_costs, "checks": check_costs, "memory": memory_costs}
    command = [sys.executable, "-m", "syncline.launch", "broker", "--bind", "tcp://127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as broker:
        try:
            address = broker.stdout.readline().split()[-1]
            passed = [measures[part](address) for part in parts]
        finally:
            broker.terminate()
    if not all(passed):
        sys.exit(
            f"The targets are {STEP_TARGET_MICROSECONDS} µs, {CHECKS_TARGET:.0%} and {MEMORY_TARGET} times."
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["step", "checks", "memory"])
