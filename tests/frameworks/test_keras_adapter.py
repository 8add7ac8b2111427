"""Keras models under plain `join`. This process has the PyTorch backend."""

import os

os.environ["KERAS_BACKEND"] = "jax" if __name__ == "__main__" else "torch"

import keras
import numpy as np
import pytest
from keras import layers
from support.trainees import BATCH, SIZE, Promises, Trainee, X, Y, assert_same, warnings_in

import syncline
from syncline.nodes.adapters import detect

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

AS_RELEASED = {"include": ["*/moving_*"], "exclude": ["*seed_generator*"]}


class Counter(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = self.add_weight(shape=(SIZE,), dtype="int32", trainable=False, name="seen")

    def call(self, x):
        return x


class KerasTrainee(Trainee):
    def __init__(self, seed=0, **settings):
        keras.utils.set_random_seed(seed)
        parts = [layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Dense(2), Counter()]
        self.model = keras.Sequential([keras.Input((3,)), *parts])
        self.optimizer = keras.optimizers.Adam(**{"learning_rate": 0.01, **settings})
        self.model.compile(self.optimizer, "mse", metrics=["mae"])

    def train(self, x, y, counts):
        self.model.layers[-1].seen.assign_add(counts)
        return self.model.train_on_batch(x, np.tile(y, 2))[0]


def with_dropout():
    parts = [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile("adam", "mse")
    return model


class TestKeras(Promises):
    kind = KerasTrainee

    def test_a_worker_on_jax_goes_on_with_the_state_and_the_optimizer_of_one_on_pytorch(self, hub):
        first = KerasTrainee()
        with first.join(hub, codec="raw") as run:
            first.steps(range(2), run)
        with hub.start(__file__) as script:
            script.output()
        first.steps(range(2, 4))
        final = hub.pull()
        assert final.weight == 4 * BATCH
        for name, values in first.values(final.keys() - {"counter/seen"}).items():
            np.testing.assert_allclose(final[name], values, atol=1e-5, err_msg=name)

    def test_names_do_not_depend_on_what_else_the_process_has_built(self, hub):
        for _ in range(2):
            x = keras.Input((2, 3))
            shared = layers.Dense(3, use_bias=False)
            y = layers.Bidirectional(layers.SimpleRNN(2, use_bias=False))(shared(shared(x)))
            y = layers.Dense(2, use_bias=False)(layers.Dropout(0.5)(y))
            hub.join(keras.Model(x, layers.Dense(1, use_bias=False, name="head_2")(y))).close()
        cells = [f"bidirectional/{way}_simple_rnn/simple_rnn_cell" for way in ("backward", "forward")]
        assert sorted(hub.pull()) == [
            *(f"{cell}/{name}" for cell in cells for name in ("kernel", "recurrent_kernel")),
            *("dense/kernel", "dense_1/kernel", "head_2/kernel"),
        ]

    def test_a_frozen_layer_does_not_travel_and_an_unbuilt_model_is_refused(self, hub):
        model = with_dropout()
        model.layers[-1].trainable = False
        hub.join(model).close()
        assert not [name for name in hub.pull() if "dense" in name or "seed" in name]
        with pytest.raises(syncline.UsageError, match="not built"):
            hub.join(keras.Sequential([layers.Dense(1)]))

    @pytest.mark.parametrize("is_old", [False, True])
    def test_the_call_of_the_last_release_works_and_resumes_its_state(self, hub, monkeypatch, is_old):
        def fresh():
            keras.backend.clear_session(free_memory=False)  # as in a new process
            return with_dropout()

        first = fresh()
        with monkeypatch.context() as patch:
            patch.setattr(detect, "_may_have_replicas", lambda model: is_old)
            with hub.join(first, optimizer=first.optimizer, **AS_RELEASED) as run:
                first.train_on_batch(X, Y)
                run.step()
        assert all(("_torch_params" in name) == is_old for name in hub.pull())
        joined = fresh()
        hub.join(joined, optimizer=joined.optimizer, **AS_RELEASED).close()
        loaded = fresh()
        hub.pull().load_into(loaded)
        assert first.layers[0].moving_mean.numpy().all()
        for model in (joined, loaded):
            np.testing.assert_equal(model.get_weights(), first.get_weights())

    def test_a_moving_average_follows_the_model_and_a_new_rate_holds(self, hub, caplog):
        def distance(trainee):
            average = trainee.optimizer._model_variables_moving_average[0]
            return average.numpy() - trainee.model.weights[0].numpy()

        first = KerasTrainee(use_ema=True)
        with first.join(hub) as run:
            first.steps(range(3), run)
        second = KerasTrainee(1, use_ema=True, learning_rate=0.5)
        second.join(hub).close()
        np.testing.assert_allclose(distance(second), distance(first), atol=1e-6)
        assert_same(second.values(hub.pull()), hub.pull())
        assert (second.optimizer.learning_rate.numpy(), second.optimizer.iterations.numpy()) == (0.5, 3)
        assert ["learning_rate" in text for text in warnings_in(caplog)] == [True]


if __name__ == "__main__":
    second = KerasTrainee(1)
    with syncline.join(second.model, second.optimizer, every=1) as run:
        # During `fit`, this backend takes the values out of the variables.
        stepping = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: run.step(BATCH))
        rows = slice(2 * BATCH, 4 * BATCH)
        second.model.fit(X[rows], np.tile(Y[rows], 2), BATCH, shuffle=False, verbose=0, callbacks=[stepping])
