"""Logistic regression by consensus SGD: syncline run -n 4 examples/consensus_sgd.py"""

import asyncio

import numpy as np

import syncline
from syncline.learners import ConsensusSGD, logistic

TRUTH = np.array([2.0, -1.0, 0.5, 0.0])


def endless_batches():
    random = np.random.default_rng(syncline.rank())
    while True:
        x = random.normal(size=(32, len(TRUTH)))
        yield x, x @ TRUTH + random.logistic(size=32) > 0


async def main():
    learner = ConsensusSGD(logistic, np.zeros(len(TRUTH)), rate=lambda t: 20 / (t + 20), tolerance=3e-3)
    async with syncline.connect() as client:
        await learner.fit(endless_batches(), client, tau=20)
    distance = np.linalg.norm(learner.estimate - TRUTH)
    print(f"stopped after {learner.samples} batches, distance from the truth {distance:.3f}")


if __name__ == "__main__":
    asyncio.run(main())
