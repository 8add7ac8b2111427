"""The MLP's back-propagation on one thread and on two: python benchmarks/mlp_threads.py"""

import statistics
import sys
import time

import numpy as np

from syncline.learners import MLP, Dataset

SIZES = [784, 256, 128, 100, 10]
BATCH = 1024
TARGET = 1.5


def seconds_per_call(call, *arguments):
    start = time.perf_counter()
    for _ in range(5):
        call(*arguments)
    return (time.perf_counter() - start) / 5


def main():
    data = Dataset.generate(train=BATCH, test=0)
    batch = data.train_images / np.float32(128) - 1, data.train_labels
    one, two = MLP(SIZES, threads=1), MLP(SIZES, threads=2)

    (_, alone), (_, split) = one.gradient(*batch), two.gradient(*batch)
    difference = max(np.abs(alone[name] - split[name]).max() / np.abs(alone[name]).max() for name in alone)
    print(f"batch {BATCH}; the gradients differ by at most {difference:.1e} of a tensor's largest element")
    if not difference < 1e-4:
        sys.exit("That is more than rounding.")

    speedups = []
    for method in (MLP.gradient, MLP.step):
        # Taking turns exposes both to the same disturbances.
        turns = [[seconds_per_call(method, model, *batch) for model in (one, two)] for _ in range(25)]
        slow, fast = map(statistics.median, zip(*turns, strict=True))
        speedups.append(slow / fast)
        print(
            f"{method.__name__:8} {slow * 1e3:.1f} ms, on two threads {fast * 1e3:.1f} ms: {slow / fast:.2f}x"
        )
    if min(speedups) < TARGET:
        sys.exit(f"The target is {TARGET}x.")


if __name__ == "__main__":
    main()
