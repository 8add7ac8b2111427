"""A large embedding table, trained by rows: syncline run -n 3 examples/embedding_table.py

Each item's row learns to predict how 16 known tastes rate it. A step pulls and pushes only the rows
of its batch, and no worker waits for another. Rank 0 supplies the initial zeros; the others never
hold the table.
"""

import argparse
import asyncio

import numpy as np

import syncline

WIDTH, BATCH = 16, 256


def ratings(items, random):
    """Each item is rated by a random taste; its true row is a function of its number."""
    tastes = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
    raters = tastes[random.integers(WIDTH, size=len(items))].astype(np.float32)
    return raters, (raters * np.sin(np.outer(items + 1, np.arange(1, WIDTH + 1)))).sum(axis=1)


async def main(rows, steps):
    random = np.random.default_rng(syncline.rank() + 1)
    init = {"table": np.zeros((rows, WIDTH), np.float32)} if syncline.rank() == 0 else None
    losses = []
    async with syncline.connect() as client:
        state = await client.open("embeddings", init, mode="async", rule="sum")
        for _ in range(steps):
            # A few items are popular and most are rare, as in real catalogues.
            items = np.unique(random.zipf(1.3, BATCH) * 7919 % rows)
            raters, scores = ratings(items, random)
            embeddings = (await state.pull(rows={"table": items}))["table"]
            errors = ((embeddings * raters).sum(axis=1) - scores).astype(np.float32)
            await state.push({"table": syncline.Rows(items, -0.6 * errors[:, None] * raters)}, len(items))
            losses.append(np.mean(errors**2))
        print(
            f"loss {np.mean(losses[-20:]):.3f}, against 0.5 untrained; "
            f"received {client.bytes_received / 1e6:.1f} MB for a table of {rows * WIDTH * 4 / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=500)
    asyncio.run(main(**vars(parser.parse_args())))
