"""The built-in MLP on generated images: syncline run -n 2 examples/mlp.py

Under plain `python` it trains alone. Either way, each batch is split across the worker's share of the cores.
"""

import numpy as np

import syncline
from syncline.learners import MLP, Dataset

EPOCHS, BATCH = 7, 256

data = Dataset.generate()
model = MLP([784, 128, 10])
images = len(data.train_labels)

with syncline.join(model.parameters, auto=True) as run:
    for batch in run.sampler(images, BATCH, epochs=EPOCHS):
        rate = 4e-3 * max(0, 1 - run.progress / (EPOCHS * images))
        loss = model.step(data.train_images[batch] / np.float32(128) - 1, data.train_labels[batch], rate)
        run.step(samples=len(batch), loss=loss)

right = model.predict(data.test_images / np.float32(128) - 1) == data.test_labels
print(f"test accuracy {right.mean():.4f}")
