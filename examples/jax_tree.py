"""Plain JAX and optax on generated images: syncline run -n 2 examples/jax_tree.py"""

import jax
import numpy as np
import optax

import syncline
from syncline.learners import Dataset

data = Dataset.generate()
x, test_x = (each.reshape(-1, 784) / np.float32(128) - 1 for each in (data.train_images, data.test_images))
y = data.train_labels
initialize = jax.nn.initializers.he_normal()
first, second = jax.random.split(jax.random.key(0))
adam = optax.adam(1e-3)
params = syncline.Tree({"hidden": initialize(first, (784, 128)), "output": initialize(second, (128, 10))})
state = syncline.Tree(adam.init(params.value))


def predict(params, images):
    return jax.nn.relu(images @ params["hidden"]) @ params["output"]


@jax.jit
def train_step(params, state, images, labels):
    def loss_of(params):
        return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = adam.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


with syncline.join(params, state, auto=True) as run:
    for batch in run.sampler(len(x), 100, epochs=2):
        params.value, state.value, loss = train_step(params.value, state.value, x[batch], y[batch])
        run.step(samples=len(batch), loss=loss)

right = predict(params.value, test_x).argmax(1) == data.test_labels
print(f"test accuracy {right.mean():.4f}")
