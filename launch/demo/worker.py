"""One worker of `syncline demo`. It finds its plan and its data in a directory, and reports there."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...nodes.learners.mlp import MLP
from ...nodes.worker.client import connect
from ...runtime.events import RoundDone, tell_launcher
from ...runtime.ranks import rank, world_size
from ...runtime.rules import DiLoCo

BATCH = 128
# Chosen on the last 10,000 training images of Fashion-MNIST, held out.
RATE = 2e-3
RULE = DiLoCo(lr=0.7, momentum=0.8)
PIXEL_DROPOUT = 0.25


class DemoPlan(msgspec.Struct):
    sizes: list[int]
    codec: str
    rounds: int
    steps_per_round: int
    pixel_mean: float
    pixel_deviation: float

    def standardise(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        inputs = images.astype(np.float32)
        inputs -= self.pixel_mean
        inputs *= 1 / self.pixel_deviation
        return inputs


class DemoReport(msgspec.Struct):
    syncs: int
    bytes_to_join: int
    bytes_in_all: int
    timers: dict[str, float]
    broker_timers: dict[str, float]


def _batches(count: int, random: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """This worker's share of the images, shuffled anew for each pass."""
    share = np.arange(rank(), count, world_size())
    while True:
        yield from np.array_split(random.permutation(share), max(1, len(share) // BATCH))


async def _train(directory: Path) -> None:
    plan = msgspec.json.decode((directory / "plan.json").read_bytes(), type=DemoPlan)
    images = np.load(directory / "images.npy", mmap_mode="r")
    labels = np.load(directory / "labels.npy")
    random = np.random.default_rng(rank())
    batches = _batches(len(labels), random)
    model = MLP(plan.sizes)

    def step(rate: float) -> float:
        batch = next(batches)
        inputs = plan.standardise(images[batch])
        inputs *= random.integers(256, size=inputs.shape, dtype=np.uint8) >= int(256 * PIXEL_DROPOUT)
        inputs *= 1 / (1 - PIXEL_DROPOUT)
        return model.step(inputs, labels[batch], rate)

    async with connect() as client:
        state = await client.open("model", model.parameters, rule=RULE, codec=plan.codec)
        await state.load_base(model.parameters)
        bytes_to_join = client.bytes_sent + client.bytes_received
        syncs = 0
        while state.version < plan.rounds:
            done = state.version + np.arange(plan.steps_per_round) / plan.steps_per_round
            loss = float(np.mean([step(rate) for rate in RATE * (1 - done / plan.rounds)]))
            await state.sync(model.parameters, weight=plan.steps_per_round * BATCH)
            syncs += 1
            if rank() == 0:
                tell_launcher(RoundDone(state.version, loss))
        if rank() == 0:
            np.savez(directory / "model.npz", allow_pickle=False, **await state.pull())
        bytes_in_all = client.bytes_sent + client.bytes_received
        timers = client.timers.seconds
        report = DemoReport(syncs, bytes_to_join, bytes_in_all, timers, (await client.status()).timers)
    (directory / f"report-{rank()}.json").write_bytes(msgspec.json.encode(report))


if __name__ == "__main__":
    asyncio.run(_train(Path(sys.argv[1])))
