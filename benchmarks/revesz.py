"""Révész regression through a broker: error against samples per worker, by workers and τ.

python benchmarks/revesz.py [--repeats 8] [--plot docs/plots/revesz.png]
"""

import argparse
import asyncio
import sys
from collections import namedtuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

import syncline
from syncline.learners import Revesz

WORKERS = (1, 2, 4, 8)
TAUS = (8, 32, 128)
# One short of a power of two is just before an average, where a worker is at its worst.
MARKS = 2 ** np.arange(2, 10) - 1

Problem = namedtuple("Problem", "points truth x y")


def known_function(random):
    points, x = np.linspace(0.1, 0.9, 33), random.random((max(WORKERS), MARKS[-1]))
    return Problem(points, np.sin(np.pi * points), x, np.sin(np.pi * x) + random.normal(size=x.shape))


def diabetes(random):
    """Progression from body mass index and serum triglycerides, for 100 patients whom no worker sees."""
    x, y = load_diabetes(return_X_y=True)
    held_out, train = np.split(random.permutation(len(y)), [100])
    x = x[:, [2, 8]] / (4 * x[train][:, [2, 8]].std(axis=0))
    y = y - y[train].mean()
    drawn = random.choice(train, (max(WORKERS), MARKS[-1]))
    return Problem(x[held_out], y[held_out], x[drawn], y[drawn])


PROBLEMS = {"sin πx with unit noise": known_function, "diabetes, held-out patients": diabetes}


async def errors(problem, workers, tau):
    """A worker's mean squared error at each mark. Every curve has the same streams, in teams of `workers`."""
    found = np.zeros((max(WORKERS), len(MARKS)))

    async def work(client, worker):
        learner = Revesz(problem.points)

        def stream():
            for sample in zip(problem.x[worker], problem.y[worker], strict=True):
                yield sample
                found[worker, learner.samples == MARKS] = np.mean((learner.estimate - problem.truth) ** 2)

        await learner.fit(stream(), client, tau=tau, name=f"team {worker // workers}", worker=worker)

    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await asyncio.gather(*(work(client, worker) for worker in range(len(found))))
    return found.mean(axis=0)


async def measure(repeats):
    curves = {}
    for title, make in PROBLEMS.items():
        problems = [make(np.random.default_rng(seed)) for seed in range(repeats)]
        alone = np.mean([await errors(problem, 1, None) for problem in problems], axis=0)
        print(f"{title}: error after {MARKS[-1]} samples per worker\n  1 worker   {alone[-1]:.4g}")
        curves |= {(title, 1, tau): alone for tau in TAUS}
        for workers in WORKERS[1:]:
            for tau in TAUS:
                runs = [await errors(problem, workers, tau) for problem in problems]
                curves[title, workers, tau] = np.mean(runs, axis=0)
            cells = (f"τ={tau}: {curves[title, workers, tau][-1]:.4g}" for tau in TAUS)
            print(f"  {workers} workers ", "  ".join(cells), flush=True)
    return curves


def plot(curves, path):
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    grid = figure.subplots(len(PROBLEMS), len(TAUS), sharex=True, sharey="row")
    for title, row in zip(PROBLEMS, grid, strict=True):
        for tau, axes in zip(TAUS, row, strict=True):
            for workers in WORKERS:
                axes.semilogx(MARKS, curves[title, workers, tau], marker=".", label=workers)
            axes.set_title(f"{title}, τ = {tau}", fontsize=9)
            axes.grid(alpha=0.3)
    grid[0, 0].set_yscale("log")
    grid[0, 0].legend(title="workers")
    figure.supxlabel("samples per worker", fontsize=10)
    figure.supylabel("a worker's mean squared error", fontsize=10)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    curves = asyncio.run(measure(arguments.repeats))
    if arguments.plot:
        plot(curves, arguments.plot)
    known = next(iter(PROBLEMS))
    if not all(curves[known, 8, tau][-1] < curves[known, 1, tau][-1] for tau in TAUS):
        sys.exit("On the known function, 8 workers did not beat 1.")


if __name__ == "__main__":
    main()
