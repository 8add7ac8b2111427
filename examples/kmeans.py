"""k-means over points that are spread across workers: syncline run -n 3 examples/kmeans.py

Each worker pushes, per cluster, the sum and the count of its nearest points. The rule `sum` adds
them up, so every round is exactly one step of Lloyd's algorithm on all the points.
"""

import asyncio

import numpy as np

import syncline

CLUSTERS, DIMENSIONS = 5, 8


def make_points():
    random = np.random.default_rng(0)
    centres = random.normal(0, 1.5, (CLUSTERS, DIMENSIONS))
    return centres[random.integers(CLUSTERS, size=6000)] + random.normal(size=(6000, DIMENSIONS))


def statistics(points, centres):
    distances = np.square(points[:, None] - centres).sum(axis=2)
    members = np.eye(CLUSTERS, dtype=np.int64)[distances.argmin(axis=1)]
    return {"sums": members.T @ points, "counts": members.sum(axis=0), "inertia": distances.min(axis=1).sum()}


async def main():
    everything = make_points()
    points = everything[syncline.rank() :: syncline.world_size()]
    centres = everything[:CLUSTERS].copy()
    before = {name: np.zeros_like(value) for name, value in statistics(points, centres).items()}
    async with syncline.connect() as client:
        state = await client.open("kmeans", init=before, rule="sum")
        while True:
            await state.push(statistics(points, centres))
            # The state is a running total, so a round's statistics are the difference of two versions.
            totals = await state.pull()
            step = {name: totals[name] - before[name] for name in totals}
            before, counts = totals, step["counts"][:, None]
            moved = np.where(counts, step["sums"] / np.maximum(counts, 1), centres)
            if np.allclose(moved, centres, rtol=0, atol=1e-9):
                break
            centres = moved
    if syncline.rank() == 0:
        print(f"{totals.version} rounds, sizes {step['counts'].tolist()}, inertia {step['inertia']:.3f}")


if __name__ == "__main__":
    asyncio.run(main())
