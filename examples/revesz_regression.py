"""Kernel regression over noisy streams of sin πx: syncline run -n 4 examples/revesz_regression.py"""

import asyncio

import numpy as np

import syncline
from syncline.learners import Revesz


def stream(count):
    random = np.random.default_rng(syncline.rank())
    for x in random.random(count):
        yield x, np.sin(np.pi * x) + random.normal(0, 0.5)


async def main():
    points = np.linspace(0.1, 0.9, 33)
    learner = Revesz(points)
    async with syncline.connect() as client:
        await learner.fit(stream(2000), client, tau=20)
    print(f"mean squared error {np.mean((learner.estimate - np.sin(np.pi * points)) ** 2):.5f}")


if __name__ == "__main__":
    asyncio.run(main())
