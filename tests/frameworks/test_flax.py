"""Flax NNX modules and optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.trainees import SIZE, PromisesOfProcesses, Trainee, X, Y, warnings_in, work_as_a_process

import syncline

ADAM = optax.adam(0.01)  # one object, or each optimizer would be compiled for anew


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.last = nnx.Linear(4, 2, rngs=rngs)
        self.seen = nnx.Variable(jnp.zeros(SIZE, jnp.int32))

    def __call__(self, x):
        return self.last(self.norm(self.first(x)))


@nnx.jit(donate_argnums=(0, 1))
def train(model, optimizer, x, y, counts):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    model.seen[...] += counts
    return loss


class FlaxTrainee(Trainee):
    def __init__(self, seed=0):
        self.model = Network(nnx.Rngs(seed))
        self.optimizer = nnx.Optimizer(self.model, ADAM, wrt=nnx.Param)

    def train(self, x, y, counts):
        return train(self.model, self.optimizer, x, y, counts)


class TestFlax(PromisesOfProcesses):
    kind = FlaxTrainee

    def test_generators_and_sown_values_stay_each_workers_own_and_can_be_kept(self, hub, caplog):
        def work(seed, **options):
            model = Network(nnx.Rngs(0))
            model.rngs = nnx.Rngs(seed)
            model.twin = model.last
            with hub.join(model, **{name: {"rngs": model.rngs} for name in options}) as run:
                key = jax.random.key_data(model.rngs()).tolist()
                model.hidden = nnx.Intermediate(jnp.ones(2))
                run.step()
            return key

        plain = nnx.Rngs(1)
        first, second = (jax.random.key_data(plain()).tolist() for _ in range(2))
        assert [work(1, keep=True), work(2, keep=True)] == [first, second]
        assert work(1) == first
        assert not [name for name in hub.pull() if name.startswith(("rngs", "hidden", "twin"))]
        assert not warnings_in(caplog)

    def test_what_the_optimizer_leaves_out_is_frozen(self, hub):
        def join(seed):
            model = nnx.LoRALinear(3, 4, lora_rank=2, rngs=nnx.Rngs(seed))
            hub.join(model, optimizer=nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam)).close()

        join(0)
        assert sorted(hub.pull()) == ["lora.lora_a", "lora.lora_b"]
        with pytest.raises(syncline.MismatchError, match="kernel as a frozen"):
            join(1)

    def test_a_schedule_free_optimizers_copy_follows_the_load(self, hub):
        hub.join(FlaxTrainee(1).model).close()
        model = Network(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.contrib.schedule_free_sgd(0.1), wrt=nnx.Param)
        hub.join(model, optimizer=optimizer).close()
        z = optimizer.opt_state.z["first"]["kernel"][...]
        np.testing.assert_allclose(z, hub.pull()["first.kernel"], atol=1e-6)

    def test_a_step_does_not_read_the_loss(self, hub):
        trainee = FlaxTrainee()
        with trainee.join(hub, every=10) as run:
            loss = trainee.train(X[:4], Y[:4], np.zeros(SIZE, np.int32))
            run.step(4, loss)
            assert run._tally._losses[0] is loss
        assert hub.state().loss == pytest.approx(float(loss))


if __name__ == "__main__":
    work_as_a_process(FlaxTrainee)
