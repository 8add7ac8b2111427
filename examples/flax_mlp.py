"""A Flax NNX network on generated images: syncline run -n 2 examples/flax_mlp.py"""

import numpy as np
import optax
from flax import nnx

import syncline
from syncline.learners import Dataset

data = Dataset.generate()
x, test_x = (each.reshape(-1, 784) / np.float32(128) - 1 for each in (data.train_images, data.test_images))
y = data.train_labels
rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(784, 128, rngs=rngs), nnx.BatchNorm(128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs)
)
optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, images, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


with syncline.join(model, optimizer, auto=True) as run:
    for batch in run.sampler(len(x), 100, epochs=2):
        loss = train_step(model, optimizer, x[batch], y[batch])
        run.step(samples=len(batch), loss=loss)

model.eval()
right = model(test_x).argmax(1) == data.test_labels
print(f"test accuracy {right.mean():.4f}")
