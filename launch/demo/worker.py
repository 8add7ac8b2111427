"""One worker of `syncline demo`. It finds its plan and its data in a directory, and reports there."""

import asyncio
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...nodes.learners.mlp import MLP
from ...nodes.training.join import join
from ...nodes.training.run import Run
from ...nodes.worker.client import connect
from ...runtime.events import DemoProgress, tell_launcher
from ...runtime.ranks import rank, world_size
from ...runtime.rules import Iso

BATCH = 128
RULE = Iso()  # `auto` cannot tell that a dict of arrays is a neural network
# Chosen on the last 10,000 training images of Fashion-MNIST, held out.
RATE = 2e-3
PIXEL_DROPOUT = 0.25


class DemoPlan(msgspec.Struct):
    sizes: list[int]
    codec: str
    samples: int  # of all workers together
    pixel_mean: float
    pixel_deviation: float

    def standardise(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        inputs = images.astype(np.float32)
        inputs -= self.pixel_mean
        inputs *= 1 / self.pixel_deviation
        return inputs


class DemoReport(msgspec.Struct):
    synced_elements: int
    bytes_to_join: int
    bytes_in_all: int
    timers: dict[str, float]
    broker_timers: dict[str, float]


def _batches(count: int, random: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """This worker's share of the images, shuffled anew for each pass."""
    share = np.arange(rank(), count, world_size())
    while True:
        yield from np.array_split(random.permutation(share), max(1, len(share) // BATCH))


async def _broker_timers() -> dict[str, float]:
    async with connect() as client:
        return (await client.status()).timers


def _bytes_moved(run: Run) -> int:
    return run._links.traffic.sent + run._links.traffic.received


def _train(directory: Path) -> None:
    plan = msgspec.json.decode((directory / "plan.json").read_bytes(), type=DemoPlan)
    images = np.load(directory / "images.npy", mmap_mode="r")
    labels = np.load(directory / "labels.npy")
    random = np.random.default_rng(rank())
    batches = _batches(len(labels), random)
    model = MLP(plan.sizes)
    loss = math.nan

    with join(model.parameters, auto=True, rule=RULE, codec=plan.codec) as run:
        bytes_to_join = _bytes_moved(run)
        while run.progress < plan.samples:
            batch = next(batches)
            inputs = plan.standardise(images[batch])
            inputs *= random.integers(256, size=inputs.shape, dtype=np.uint8) >= int(256 * PIXEL_DROPOUT)
            inputs *= 1 / (1 - PIXEL_DROPOUT)
            loss = model.step(inputs, labels[batch], RATE * (1 - run.progress / plan.samples))
            if run.step(samples=len(batch), loss=loss) and rank() == 0:
                tell_launcher(DemoProgress(run.samples / plan.samples, loss))
        run.sync()  # so that no sync is under way while the bytes are counted
        report = DemoReport(
            run._syncer.synced_elements,
            bytes_to_join,
            _bytes_moved(run),
            run._thread.timers.seconds,
            asyncio.run(_broker_timers()),
        )
    if rank() == 0:
        tell_launcher(DemoProgress(1, loss))
        np.savez(directory / "model.npz", allow_pickle=False, **model.parameters)
    (directory / f"report-{rank()}.json").write_bytes(msgspec.json.encode(report))


if __name__ == "__main__":
    _train(Path(sys.argv[1]))
