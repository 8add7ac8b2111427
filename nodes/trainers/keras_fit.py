"""Keras's `fit`, through a callback. A callback cannot choose the batches, so `fit` is handed a stand-in for
the data, and the callback puts the dealt batch in its place."""

import inspect
import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from ...protocol.errors import UsageError
from ...runtime.ranks import rank
from .attachment import Attachment, setting, wrap
from .course import Wish
from .keras_sources import as_arrays, is_in_memory, length_of, rows, source_of_arrays, source_of_batches
from .session import Leg, Session
from .sources import BatchSource

log = logging.getLogger("syncline")

_DECIDERS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_DECIDED = ("best", "wait", "best_epoch", "stopped_epoch", "cooldown_counter")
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
    session = attachment.begin(until, model, model.optimizer, source, wish)
    course = session.course
    callbacks = [each for each in keras.tree.flatten(given["callbacks"] or []) if _is_wanted(each)]
    dealing = DealingCallback(session, callbacks, prepare, until)
    flow = KerasFlow(
        dealing,
        [dealing, *callbacks],
        add_history=True,
        add_progbar=given["verbose"] != 0,
        model=model,
        verbose=given["verbose"],
        epochs=given["epochs"],
        steps=course.steps_in_an_epoch if course.pass_size or given["steps_per_epoch"] else None,
    )
    session.begin(dealing)
    if not session.find_work():  # Keras cannot do without a step
        flow.on_train_begin()
        flow.on_train_end()
        return model.history
    stand_in = (rows(sample, slice(2)) for _ in iter(int, 1))
    kept = {name: value for name, value in given.items() if name not in _DATA}
    return fit(stand_in, **kept | {"callbacks": flow, "initial_epoch": session.epoch, "shuffle": False})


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


class DealingCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """It comes before the script's callbacks, which therefore see the merged model at an epoch's end."""

    def __init__(self, session: Session, callbacks: list[Any], prepare: _Preparer, until: ExitStack) -> None:
        super().__init__()
        self.session = session
        self._prepare = prepare
        self._until = until
        deciders = [each for each in callbacks if isinstance(each, _DECIDERS)]
        self._deciders = {f"{number} {type(each).__name__}": each for number, each in enumerate(deciders)}
        self._stoppers = [each for each in deciders if getattr(each, "restore_best_weights", False)]
        self._adopted: dict[str, Any] = {}
        self._held: dict[int, int] = {}  # by the id of a stopper: the epoch whose weights it has

    def on_train_begin(self, logs: Any = None) -> None:
        self._until.enter_context(
            setting(self.model, "train_function", self._dealt(self.model.train_function))
        )

    def _dealt(self, train: Callable[..., Any]) -> Callable[..., Any]:
        def batch() -> Any:
            (dealt,) = self.session.take()
            return keras.tree.map_structure(keras.ops.convert_to_tensor, self._prepare(dealt))

        if keras.backend.backend() == "jax":
            return lambda state, _: train(state, iter([batch()]))
        return lambda _: train([batch()])

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """A schedule reads the optimizer's count of steps."""
        optimizer = self.model.optimizer
        self.session.train_on()
        if self._has_schedule:
            optimizer.iterations.assign(self.session.schedule_step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model  # noqa: B018  (reading it puts JAX's state back into the variables)
        self.session.count((logs or {}).get("loss"))

    @property
    def _has_schedule(self) -> bool:
        optimizer = self.model.optimizer
        rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
        return isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)

    # Decisions

    def note_best(self, epoch: int) -> None:
        self._held |= {id(each): epoch for each in self._stoppers if each.best_epoch == epoch}

    def settle(self) -> None:
        if self._stoppers:
            self.session.settle(all(self._held.get(id(each)) == each.best_epoch for each in self._stoppers))
        elif getattr(self.model.optimizer, "use_ema", False):  # each worker has just loaded its own average
            self.session.settle(has_best=True)

    def decisions(self) -> dict[str, Any]:
        states = {
            name: {key: value for key, value in vars(each).items() if key in _DECIDED}
            for name, each in self._deciders.items()
        }
        is_lowered = any(
            isinstance(each, keras.callbacks.ReduceLROnPlateau) for each in self._deciders.values()
        )
        return {
            "callbacks": states,
            "rate": float(self.model.optimizer.learning_rate.numpy()) if is_lowered else None,
        }

    def is_out_of_patience(self) -> bool:
        stoppers = [
            each for each in self._deciders.values() if isinstance(each, keras.callbacks.EarlyStopping)
        ]
        return any(each.wait >= each.patience for each in stoppers)

    def adopt(self, decisions: dict[str, Any] | None = None) -> None:
        """Without an argument, the last again: callbacks forget theirs when training begins."""
        self._adopted = decisions or self._adopted
        if not self._adopted:
            return
        for name, callback in self._deciders.items():
            vars(callback).update(self._adopted["callbacks"].get(name, {}))
        for stopper in self._stoppers:
            if stopper.best_weights is None:  # it would take the next epoch for the best
                stopper.best_weights = self.model.get_weights()
        if self._adopted["rate"] is not None:
            self.model.optimizer.learning_rate = self._adopted["rate"]


class KerasFlow(keras.callbacks.CallbackList):  # type: ignore[misc]
    """What must follow the script's callbacks. It also gives them the epoch of all workers."""

    def __init__(self, dealing: DealingCallback, callbacks: list[Any], **settings: Any) -> None:
        super().__init__(callbacks, **settings)
        self._dealing = dealing
        self._session = dealing.session

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._dealing.adopt()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(self._session.epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        if self.model.stop_training:
            self._session.abandon()
        # That is the one way to end an epoch early. `on_epoch_end` takes it back.
        self.model.stop_training = self._session.meet()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        session = self._session
        self.model.stop_training = False
        super().on_epoch_end(session.epoch, logs)
        session.log(logs or {})
        self._dealing.note_best(session.epoch)
        session.adjourn(self.model.stop_training)
        self.model.stop_training = not session.find_work()

    def on_train_end(self, logs: Any = None) -> None:
        assert self._session.leg is Leg.OVER
        super().on_train_end(logs)
        self._dealing.settle()
