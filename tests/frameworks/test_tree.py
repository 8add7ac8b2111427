"""JAX pytrees in a `Tree`."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.trainees import SIZE, PromisesOfProcesses, Trainee, assert_same, warnings_in, work_as_a_process

import syncline

ADAM = optax.inject_hyperparams(optax.adam)


def variables(seed):
    random = np.random.default_rng(seed)
    layers = [{"kernel": random.normal(size=shape).astype(np.float32)} for shape in [(3, 4), (4, 2)]]
    statistics = {"mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}
    return jax.device_put({"params": layers, "batch_stats": statistics, "seen": np.zeros(SIZE, np.int32)})


@partial(jax.jit, donate_argnums=(0, 1))
def train(old, state, x, y, counts):
    def loss_of(layers):
        return ((jnp.tanh(x @ layers[0]["kernel"]) @ layers[1]["kernel"] - y) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(old["params"])
    updates, state = ADAM(0.0).update(gradients, state)
    statistics = jax.tree.map(
        lambda a, b: (a + b) / 2, old["batch_stats"], {"mean": x.mean(0), "var": x.var(0)}
    )
    layers = optax.apply_updates(old["params"], updates)
    return {"params": layers, "batch_stats": statistics, "seen": old["seen"] + counts}, state, loss


class TreeTrainee(Trainee):
    def __init__(self, seed=0, rate=0.01):
        self.model = syncline.Tree(variables(seed))
        self.optimizer = syncline.Tree(ADAM(rate).init(self.model.value["params"]))

    def train(self, x, y, counts):
        self.model.value, self.optimizer.value, loss = train(
            self.model.value, self.optimizer.value, x, y, counts
        )
        return loss


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    """As in Equinox, a function is a leaf."""

    weight: jax.Array
    activation: object
    key: jax.Array
    old_key: jax.Array


class TestTree(PromisesOfProcesses):
    kind = TreeTrainee

    def test_a_new_rate_holds_and_the_moments_are_restored(self, hub, caplog):
        first = TreeTrainee()
        with first.join(hub) as run:
            first.steps(range(2), run)
        second = TreeTrainee(rate=0.5)
        second.join(hub).close()
        assert second.optimizer.value.hyperparams["learning_rate"] == 0.5
        np.testing.assert_equal(
            *jax.device_get([each.optimizer.value.inner_state for each in (first, second)])
        )
        assert "has changed hyperparams.learning_rate" in caplog.text

    def test_a_linen_train_state_has_its_optimizer_saved_and_not_sent(self, hub, caplog):
        from flax import linen
        from flax.training.train_state import TrainState

        def fresh(seed):
            kernel = variables(seed)["params"][0]["kernel"]
            params = linen.FrozenDict({"kernel": kernel})
            return TrainState.create(apply_fn=apply, params=params, tx=adam)

        @jax.jit
        def step(state):
            loss = jax.grad(lambda params: state.apply_fn({"params": params}, jnp.ones(3)).var())
            return state.apply_gradients(grads=loss(state.params))

        apply = linen.Dense(4, use_bias=False).apply
        adam = optax.adam(0.1)
        for seed in range(2):
            tree = syncline.Tree(fresh(seed))
            with hub.join(tree, codec="raw") as run:
                tree.value = step(tree.value)
                run.step()
        assert tree.value.step == 2
        assert_same(hub.pull(), {"params.kernel": np.asarray(step(step(fresh(0))).params["kernel"])})
        assert not warnings_in(caplog)

    def test_dtypes_functions_and_keys_stay_as_they_are(self, hub):
        for seed in range(2):
            weight = jax.device_put(np.full(2, seed + 1, jnp.bfloat16))
            tree = syncline.Tree([Layer(weight, jnp.tanh, jax.random.key(seed), jax.random.PRNGKey(seed)), 7])
            with hub.join(tree) as run:
                run.step()
        layer, number = tree.value
        assert layer.weight.dtype == jnp.bfloat16 and layer.weight.tolist() == [1, 1]
        assert not layer.weight.committed and layer.activation is jnp.tanh and number == 7
        assert jax.random.key_data(layer.key).tolist() == layer.old_key.tolist() == [0, 1]
        assert list(hub.pull()) == ["0.weight"]

    def test_arrays_stay_on_their_devices(self, hub, monkeypatch):
        """In a process of its own, since JAX counts its devices once."""
        hub.join(syncline.Tree(dict.fromkeys("abc", np.ones(4, np.float32)))).close()
        monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
        with hub.start("-c", ON_DEVICES) as script:
            script.output()

    def test_a_donated_array_and_a_bare_state_are_refused_with_the_remedy(self, hub):
        trainee = TreeTrainee()
        with pytest.raises(syncline.UsageError, match=r"syncline\.Tree\(tx\.init"):
            trainee.join(hub, optimizer=trainee.optimizer.value)
        with pytest.raises(syncline.UsageError, match=r"tree\.value = step"), trainee.join(hub) as run:
            trainee.model.value["params"][0]["kernel"].delete()
            run.step()


ON_DEVICES = """
import jax, numpy as np, syncline
zeros = np.zeros(4, np.float32)
spread = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
with jax.default_device(jax.devices()[1]):
    free = jax.device_put(zeros)
before = {"a": jax.device_put(zeros, spread), "b": jax.device_put(zeros, jax.devices()[1]), "c": free}
tree = syncline.Tree(before)
with syncline.join(tree) as run:
    run.step()
for name, array in tree.value.items():
    assert (array.sharding, array.committed) == (before[name].sharding, before[name].committed), name
    assert np.asarray(array).all()
"""

if __name__ == "__main__":
    work_as_a_process(TreeTrainee)
