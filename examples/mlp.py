"""The built-in MLP on generated images: syncline run -n 2 examples/mlp.py

Under plain `python` it trains alone. Either way, each batch is split across the worker's share of the cores.
"""

import numpy as np

import syncline
from syncline.learners import MLP, Dataset

SAMPLES, BATCH = 200_000, 256

data = Dataset.generate()
model = MLP([784, 128, 10])
random = np.random.default_rng(syncline.rank())

with syncline.join(model.parameters, auto=True) as run:
    while run.samples < SAMPLES:
        batch = random.integers(len(data.train_labels), size=BATCH)
        rate = 4e-3 * (1 - run.samples / SAMPLES)
        loss = model.step(data.train_images[batch] / np.float32(128) - 1, data.train_labels[batch], rate)
        run.step(samples=BATCH, loss=loss)

right = model.predict(data.test_images / np.float32(128) - 1) == data.test_labels
print(f"test accuracy {right.mean():.4f}")
