"""Samples per second with no syncing, with blocking syncs and with overlap, on two hosts. Needs root.

    python benchmarks/overlap.py [cuda]

The interval is set to twice the measured time of a sync. A last row slows one worker down tenfold.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from two_hosts import is_worker, run_workers

import syncline

DEVICE = sys.argv[1] if sys.argv[1:] else "cpu"
RATE = "100mbit"
BATCH = 64
INTERVALS = 8  # in one turn
TURNS = 3
TARGET = 0.9


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(
            nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 1024), nn.ReLU(), nn.Linear(1024, 10)
        ).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.images, self.labels = torch.randn(BATCH, 784).to(DEVICE), torch.randint(10, (BATCH,)).to(DEVICE)

    def step(self):
        loss = nn.functional.cross_entropy(self.model(self.images), self.labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def speed_alone(self, seconds):
        dist.barrier()
        start, steps = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            self.step()
            steps += 1
        return steps * BATCH / (time.perf_counter() - start)

    def speed_joined(self, interval, name, overlap=False, pause=0.0):
        """Samples per second over whole intervals, each with the full cost of one sync."""
        with syncline.join(self.model, every=f"{interval:.3f}s", name=name, overlap=overlap) as run:
            syncs, steps = [], 0
            while len(syncs) <= INTERVALS:
                time.sleep(pause) if pause else None
                steps += 1
                if run.step(samples=BATCH, loss=self.step()):
                    syncs.append((time.perf_counter(), steps))
        if run.samples != total(steps * BATCH) or run.version != INTERVALS + 1:
            sys.exit(f"{name}: version {run.version} does not hold every worker's samples.")
        (start, first), (end, last) = syncs[0], syncs[-1]
        return (last - first) * BATCH / (end - start)

    def sync_seconds(self):
        times = []
        with syncline.join(self.model, name="calibration") as run:
            for _ in range(9):
                self.step()
                dist.barrier()
                start = time.perf_counter()
                run.sync()
                times.append(time.perf_counter() - start)
        return total(statistics.median(times)) / 2


def total(number):
    tensor = torch.tensor(float(number), dtype=torch.float64)
    dist.all_reduce(tensor)
    return tensor.item()


def worker():
    dist.init_process_group("gloo", rank=syncline.rank(), world_size=2)
    trainer = Trainer()
    sync = trainer.sync_seconds()
    interval = 2 * sync
    speeds = {"no syncing": [], "overlap": [], "blocking": []}
    for turn in range(TURNS):  # taking turns exposes all three to the same disturbances
        speeds["no syncing"].append(total(trainer.speed_alone(INTERVALS * interval)))
        speeds["overlap"].append(total(trainer.speed_joined(interval, f"overlap {turn}", overlap=True)))
    beside_equal = trainer.speed_joined(interval, "blocking")
    speeds["blocking"].append(total(beside_equal))
    unsynced = statistics.mean(speeds["no syncing"])
    beside_slow = trainer.speed_joined(interval, "unequal", pause=syncline.rank() * 9 * 2 * BATCH / unsynced)
    slow = total(beside_slow) - beside_slow
    dist.destroy_process_group()
    if syncline.rank() == 0:
        parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
        print(f"{parameters:,} parameters at {RATE}: a sync takes {sync:.3f} s, every={interval:.3f}s")
        for label, turns in speeds.items():
            speed = statistics.mean(turns)
            print(
                f"{label:11} {speed:6.0f} samples/s  {speed / unsynced:4.0%}  of {[round(t) for t in turns]}"
            )
        print(
            f"one blocking worker makes {beside_equal:.0f} samples/s beside its equal, "
            f"and {beside_slow:.0f} beside one that makes {slow:.0f}"
        )
        if statistics.mean(speeds["overlap"]) < TARGET * unsynced:
            sys.exit(f"The target is {TARGET:.0%}.")


if __name__ == "__main__":
    worker() if is_worker() else run_workers(RATE)
