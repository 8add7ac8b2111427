"""The demo's network on Fashion-MNIST: syncline run --hosts a,b --copy fashion_mlp.py

The schedule and the data follow the samples of all workers, so they may come and go, and the run may resume.
"""

import argparse

import numpy as np

import syncline
from syncline.learners import MLP, Dataset

SIZES, BATCH = [784, 256, 128, 100, 10], 128
PIXEL_DROPOUT = 0.25


def standardise(images):
    return (images - np.float32(73)) * np.float32(1 / 90)


def accuracy(model, data):
    return np.mean(model.predict(standardise(data.test_images)) == data.test_labels)


def train(model, data, epochs):
    random = np.random.default_rng()
    budget = epochs * len(data.train_labels)
    # A dict does not show that it is a neural network, so auto would choose the rule `mean`.
    with syncline.join(model.parameters, auto=True, rule="iso") as run:
        print(f"starting at version {run.version}")
        for batch in run.sampler(len(data.train_labels), BATCH, epochs=epochs):
            inputs = standardise(data.train_images[batch])
            inputs *= random.integers(256, size=inputs.shape, dtype=np.uint8) >= int(256 * PIXEL_DROPOUT)
            inputs *= 1 / (1 - PIXEL_DROPOUT)
            loss = model.step(inputs, data.train_labels[batch], rate=2e-3 * max(0, 1 - run.progress / budget))
            if run.step(samples=len(batch), loss=loss) and run.version % 20 == 0:
                print(f"version {run.version}: {run.samples / budget:.0%} done, loss {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist", help="a folder of IDX files")
    parser.add_argument("--epochs", type=int, default=20, help="passes over the data, by all workers")
    arguments = parser.parse_args()
    data, model = Dataset.read(arguments.data), MLP(SIZES)
    train(model, data, arguments.epochs)
    print(f"test accuracy {accuracy(model, data):.4f}")
