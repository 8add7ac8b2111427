"""An MLX network on generated images: syncline run -n 2 examples/mlx_mlp.py"""

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers

import syncline
from syncline.learners import Dataset

data = Dataset.generate()
x, test_x = (each.reshape(-1, 784) / np.float32(128) - 1 for each in (data.train_images, data.test_images))
y = data.train_labels
model = nn.Sequential(nn.Linear(784, 128), nn.BatchNorm(128), nn.ReLU(), nn.Linear(128, 10))
optimizer = optimizers.Adam(1e-3)


def loss_of(images, labels):
    return nn.losses.cross_entropy(model(mx.array(images)), mx.array(labels), reduction="mean")


with syncline.join(model, optimizer, auto=True) as run:
    for batch in run.sampler(len(x), 100, epochs=2):
        loss, gradients = nn.value_and_grad(model, loss_of)(x[batch], y[batch])
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        run.step(samples=len(batch), loss=loss)

model.eval()
right = model(mx.array(test_x)).argmax(1) == mx.array(data.test_labels)
print(f"test accuracy {right.mean().item():.4f}")
