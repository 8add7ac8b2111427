"""Keras's `fit`, through a callback. A callback cannot choose the batches, so `fit` is handed a stand-in for
the data, and the callback puts the dealt batch in its place."""

import inspect
import logging
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np

from ...protocol.errors import UsageError
from ...runtime.ranks import rank
from .attachment import Attachment, wrap
from .course import Wish
from .keras_callback import DealingCallback, KerasFlow
from .keras_sources import as_arrays, is_in_memory, length_of, rows, source_of_arrays, source_of_batches
from .sources import BatchSource

log = logging.getLogger("syncline")

_LOGGERS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)
_DATA = (
    "x",
    "y",
    "sample_weight",
    "batch_size",
    "shuffle",
    "validation_split",
    "class_weight",
    "steps_per_epoch",
)


def refuse(model: Any) -> None:
    if (backend := keras.backend.backend()) not in ("torch", "jax"):
        raise UsageError(f"attach() cannot work with Keras on {backend}. Set KERAS_BACKEND to torch or jax.")
    if keras.distribution.distribution() is not None:
        raise UsageError("attach() cannot work with keras.distribution. Start one worker for each device.")
    if getattr(model, "steps_per_execution", 1) > 1:
        raise UsageError("attach() counts each step, so it needs steps_per_execution=1 in compile().")


def hook(model: Any, attachment: Attachment) -> None:
    def fit(fit: Callable[..., Any], *args: Any, **more: Any) -> Any:
        refuse(model)
        if not model.compiled:
            return fit(*args, **more)  # which says so
        given = inspect.signature(keras.Model.fit).bind(model, *args, **more)
        given.apply_defaults()
        with ExitStack() as until:
            return _fit(fit, model, dict(list(given.arguments.items())[1:]), attachment, until)

    def save(save: Callable[..., Any], filepath: Any, *args: Any, **more: Any) -> Any:
        return attachment.write_once(filepath, lambda: save(filepath, *args, **more))

    wrap(model, "fit", fit)
    wrap(model, "save", save)
    wrap(model, "save_weights", save)


def _fit(
    fit: Callable[..., Any], model: Any, given: dict[str, Any], attachment: Attachment, until: ExitStack
) -> Any:
    source, sample = _take_data(given)
    prepare = _Preparer(given["class_weight"])
    sample = prepare(sample)
    if not model.built:
        model(sample[0])
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    wish = Wish(
        seed=random.randrange(2**31),
        epochs=given["epochs"],
        steps_in_an_epoch=given["steps_per_epoch"],
        first_epoch=given["initial_epoch"],
    )
    optimizer = model.optimizer
    iterations = int(optimizer.iterations.numpy())  # before join() restores older ones, as for the rate
    rate = float(optimizer.learning_rate)
    attachment.move_on()
    session = attachment.begin(until, model, optimizer, source, wish)
    course = session.course
    callbacks = [each for each in keras.tree.flatten(given["callbacks"] or []) if _is_wanted(each)]
    dealing = DealingCallback(session, callbacks, prepare, until)
    dealing.set_model(model)
    dealing.start_from(max(0, iterations - course.step_at(course.first_place)), rate)
    flow = KerasFlow(
        dealing,
        partial(_validate, model, given),
        [dealing, *callbacks],
        add_history=True,
        add_progbar=given["verbose"] != 0,
        model=model,
        verbose=given["verbose"],
        epochs=given["epochs"],
        steps=course.steps_in_an_epoch if course.pass_size or given["steps_per_epoch"] else None,
    )
    session.begin(dealing)
    model.stop_training = False
    model.make_train_function()
    flow.on_train_begin()
    if not flow.find_work():
        flow.on_train_end()
        return model.history
    stand_in = (rows(sample, slice(2)) for _ in iter(int, 1))
    kept = {name: value for name, value in given.items() if name not in _DATA}
    own = {"callbacks": flow, "initial_epoch": session.epoch, "epochs": sys.maxsize, "shuffle": False}
    return fit(stand_in, **kept | own)


def _validate(model: Any, given: dict[str, Any], epoch: int) -> dict[str, Any]:
    """As `fit` does."""
    frequency = given["validation_freq"]
    is_due = (epoch + 1) % frequency == 0 if isinstance(frequency, int) else epoch + 1 in frequency
    if given["validation_data"] is None or not is_due:
        return {}
    x, y, weights = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
    size = given["validation_batch_size"]
    logs = model.evaluate(x, y, size, 0, weights, given["validation_steps"], return_dict=True)
    return {f"val_{name}": value for name, value in logs.items()}


def _take_data(given: dict[str, Any]) -> tuple[BatchSource, Any]:
    """It leaves in `given` what Keras needs to validate."""
    if not is_in_memory(given["x"]):
        if given["validation_split"] or given["y"] is not None:
            raise UsageError("y and validation_split go only with arrays. A data set gives its own targets.")
        return source_of_batches(given["x"], bool(given["shuffle"]))
    y = np.asarray(given["y"]) if isinstance(given["y"], list) and np.isscalar(given["y"][0]) else given["y"]
    arrays = as_arrays(keras.utils.pack_x_y_sample_weight(given["x"], y, given["sample_weight"]))
    if given["validation_split"] and given["validation_data"] is None:
        split = int(length_of(arrays) * (1 - given["validation_split"]))
        given["validation_data"] = rows(arrays, slice(split, None))
        arrays = rows(arrays, slice(split))
    given["validation_batch_size"] = given["validation_batch_size"] or given["batch_size"]
    return source_of_arrays(arrays, given["batch_size"] or 32, bool(given["shuffle"]))


def _is_wanted(callback: Any) -> bool:
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        log.info("the run's state is newer than any backup, so BackupAndRestore is left out")
        return False
    return not (rank() and isinstance(callback, _LOGGERS))


class _Preparer:
    def __init__(self, class_weight: dict[int, float] | None) -> None:
        self._class_weight = class_weight

    def __call__(self, batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(as_arrays(batch))
        if self._class_weight:
            classes = y.argmax(-1) if y.ndim > 1 and y.shape[-1] > 1 else y.reshape(len(y))
            weights = np.array(
                [self._class_weight.get(int(each), 1.0) for each in classes], keras.config.floatx()
            )
        return (x, y, weights) if weights is not None else (x, y) if y is not None else (x,)
