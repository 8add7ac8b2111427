"""Whether `auto=True` ever ends with a worse model than `rule="mean"`, on real workers and a real broker.

    python benchmarks/auto_quality.py                                   # all tasks
    python benchmarks/auto_quality.py cnn lora --results quality.json   # runs in the file are not repeated

Both sides take the same steps on the same batches. `auto` is worse if its mean held-out loss is above
`mean`'s by more than the range of `mean`'s seeds, and the exit status is then 1.

The workers share a few cores, where chance may starve one, and `auto` would take it for a slow machine.
So a worker that is a few steps ahead of another pauses. Nothing else holds them in step.
"""

import argparse
import asyncio
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from quality import images, texts
from threadpoolctl import threadpool_limits

import syncline

SEEDS = [101, 102, 103]  # the choice of rule was made on seeds below 100
EVERY = 20
MOST_STEPS_AHEAD = 4
LONGEST_PAUSE_SECONDS = 0.1  # the one behind may be waiting for this one's delta


class Task(NamedTuple):
    description: str
    build: Callable
    steps: int  # of each worker
    every: int | None = None  # given to both sides


TASKS = {
    "gpt": Task("A GPT from scratch; AdamW, constant rate", texts.gpt, 400),
    "cnn": Task("The CNN example; Adam, linear decay", images.cnn, 300),
    "resnet": Task("A residual network; SGD with momentum, cosine decay", images.resnet, 300),
    "lora": Task("LoRA on the GPT; AdamW, constant rate", texts.lora, 300),
    "vocabulary": Task("A vocabulary of 8,000 words; AdamW, cosine decay", texts.large_vocabulary, 240),
    "classes": Task(
        "An MLP, workers with different classes; Adam, constant rate", images.different_classes, 900
    ),
    "linear": Task("scikit-learn's `SGDClassifier`", images.Logistic, 200),
    "three-rounds": Task("The GPT in three rounds, `every=80` on both sides", texts.gpt, 240, every=80),
}

steps_taken = None  # in a worker: by each rank, in shared memory


def start_worker(shared):
    global steps_taken
    steps_taken = shared


def pause_if_ahead(step):
    deadline = time.monotonic() + LONGEST_PAUSE_SECONDS
    while step > min(steps_taken) + MOST_STEPS_AHEAD and time.monotonic() < deadline:
        time.sleep(0.002)


def work(task, seed, rank, options):
    learner = task.build(seed, rank, options["workers"])
    with syncline.join(learner.model, learner.optimizer, **options) as run:
        steps_taken[rank] = 0
        while min(steps_taken) < 0:
            time.sleep(0.002)
        for step in range(task.steps):
            pause_if_ahead(step)
            learner.train(step, task.steps)
            steps_taken[rank] = step + 1
            run.step()
    if run.samples != task.steps * options["workers"]:
        raise RuntimeError(f"The final model has {run.samples} steps, which is not those that were taken.")
    return {"loss": learner.held_out_loss(), "versions": run.version} if rank == 0 else None


async def train(pool, shared, task, side, seed):
    if side == "auto":
        options = {"auto": True} | ({"every": task.every} if task.every else {})
    else:
        options = {"auto": False, "rule": "mean", "every": task.every or EVERY}
    shared[:] = [-1] * len(shared)
    async with syncline.Broker() as broker:
        options |= {"broker": broker.address, "workers": len(shared)}
        jobs = [pool.submit(work, task, seed, rank, options) for rank in range(len(shared))]
        result, *_ = await asyncio.gather(*map(asyncio.wrap_future, jobs))
        (state,) = broker.status().states
        return result | {"rule": state.rule}


def measure(names, seeds, workers, path):
    """Results by task, side and seed."""
    results = json.loads(path.read_text()) if path and path.exists() else {}
    context = multiprocessing.get_context("fork")
    shared = context.RawArray("i", workers)
    for name in names:
        sides = results.setdefault(f"{name}, {workers} workers", {"mean": {}, "auto": {}})
        if missing := [(side, seed) for seed in seeds for side in sides if str(seed) not in sides[side]]:
            TASKS[name].build(0, 0, workers)  # so that the workers inherit the data, and a pretrained model
            with ProcessPoolExecutor(workers, context, start_worker, (shared,)) as pool:
                pool.submit(int).result()  # forks them, before a broker starts threads
                for side, seed in missing:
                    result = asyncio.run(train(pool, shared, TASKS[name], side, seed))
                    sides[side][str(seed)] = result
                    print(f"{name}, {side}, seed {seed}: {result}", file=sys.stderr, flush=True)
                    if path:
                        path.write_text(json.dumps(results, indent=1))
        yield name, {side: [runs[str(seed)] for seed in seeds] for side, runs in sides.items()}


def verdict(auto_losses, mean_losses):
    noise = max(mean_losses) - min(mean_losses)
    gain = mean(mean_losses) - mean(auto_losses)
    return "better" if gain > noise else "the same" if gain >= -noise else "worse"  # as NaN is


def spread(losses):
    return f"{mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"


def main():
    parser = argparse.ArgumentParser(description="The held-out loss under auto, against that under mean.")
    parser.add_argument("tasks", nargs="*", metavar="task", help=f"of {', '.join(TASKS)}; all by default")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each run")
    args = parser.parse_args()
    if unknown := set(args.tasks) - TASKS.keys():
        parser.error(f"{min(unknown)!r} is not one of {', '.join(TASKS)}")
    torch.set_num_threads(1)
    threadpool_limits(1)

    rows = ["| Task | Held-out loss, `mean` | `auto` | Its rule | `auto` is |", "|---|---|---|---|---|"]
    verdicts = []
    for name, sides in measure(args.tasks or TASKS, args.seeds, args.workers, args.results):
        losses = {side: [run["loss"] for run in runs] for side, runs in sides.items()}
        verdicts.append(verdict(losses["auto"], losses["mean"]))
        cells = [spread(losses["mean"]), spread(losses["auto"]), f"`{sides['auto'][0]['rule']}`"]
        rows.append(f"| {TASKS[name].description} | {' | '.join(cells)} | {verdicts[-1]} |")
    print(*rows, sep="\n")
    sys.exit("worse" in verdicts)


if __name__ == "__main__":
    main()
