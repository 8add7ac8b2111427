"""MLX modules and optimizers."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn, optimizers
from support.trainees import SIZE, PromisesOfProcesses, Trainee, assert_same, warnings_in, work_as_a_process

import syncline


class MlxTrainee(Trainee):
    options = (("include", ["seen"]),)

    def __init__(self, seed=0, rate=0.01):
        mx.random.seed(seed)
        self.model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm(4), nn.Linear(4, 2))
        self.model.seen = mx.zeros(SIZE, mx.int32)
        self.model.freeze(keys="seen", recurse=False)
        self.optimizer = optimizers.Adam(rate, bias_correction=True)

    def train(self, x, y, counts):
        """Nothing is evaluated here."""
        with_gradients = nn.value_and_grad(
            self.model, lambda: (self.model(mx.array(x)) - mx.array(y)).square().mean()
        )
        loss, gradients = with_gradients()
        self.optimizer.update(self.model, gradients)
        self.model.seen += mx.array(counts)
        return loss


class TestMlx(PromisesOfProcesses):
    kind = MlxTrainee

    def test_a_compiled_step_sees_the_load_and_the_restored_optimizer(self, hub, caplog):
        """The state is captured before `join`."""

        class Counting(optimizers.Optimizer):
            def init_single(self, parameter, state):
                state["total"] = mx.zeros_like(parameter)

            def apply_single(self, gradient, parameter, state):
                state["total"] = state["total"] + gradient
                return parameter + state["total"]

        def work():
            model = nn.Module()
            model.layers = [{"w": mx.zeros(2)}]
            optimizer = Counting()
            state = [model.state, optimizer.state]
            step = mx.compile(lambda g: optimizer.update(model, {"layers": [{"w": g}]}), state, state)
            with hub.join(model, optimizer=optimizer, codec="raw") as run:
                for _ in range(2):
                    step(mx.ones(2))
                    run.step()

        work()
        work()
        assert hub.pull()["layers.0.w"].tolist() == [1 + 2 + 3 + 4] * 2
        assert not warnings_in(caplog)

    def test_a_new_rate_holds_in_a_restored_optimizer(self, hub):
        first = MlxTrainee()
        with first.join(hub) as run:
            first.steps(range(2), run)
        second = MlxTrainee(rate=0.5)
        second.join(hub).close()
        assert (second.optimizer.learning_rate.item(), second.optimizer.step.item()) == (0.5, 2)

    def test_frozen_layers_are_compared_a_shared_one_travels_once_and_bfloat16_stays(self, hub):
        def join(base, head):
            mx.random.seed(base)
            model = nn.Sequential(nn.QuantizedLinear(64, 2))
            mx.random.seed(head)
            model.layers += [nn.Linear(2, 2, bias=False)] * 2
            model.set_dtype(mx.bfloat16)
            with hub.join(model) as run:
                run.step()
            return model.layers[2].weight

        first = join(0, 0)
        second = join(0, 1)
        assert second.dtype == mx.bfloat16
        assert_same(hub.pull(), {"layers.1.weight": np.array(second.astype(mx.float32))})
        assert mx.array_equal(first, second)
        with pytest.raises(syncline.MismatchError, match="frozen"):
            join(1, 0)


if __name__ == "__main__":
    work_as_a_process(MlxTrainee)
