"""The callback through which Keras's `fit` trains the dealt batches, and what follows the script's own."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras

from .attachment import setting
from .session import Leg, Session

_DECIDERS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_DECIDED = ("best", "wait", "best_epoch", "stopped_epoch", "cooldown_counter")
_RATE_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class DealingCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """It comes before the script's callbacks, which therefore see the merged model at an epoch's end."""

    def __init__(
        self, session: Session, callbacks: list[Any], prepare: Callable[[Any], Any], until: ExitStack
    ) -> None:
        super().__init__()
        self.session = session
        self._prepare = prepare
        self._until = until
        deciders = [each for each in callbacks if isinstance(each, _DECIDERS)]
        self._deciders = {f"{number} {type(each).__name__}": each for number, each in enumerate(deciders)}
        self._stoppers = [each for each in deciders if getattr(each, "restore_best_weights", False)]
        self._sets_the_rate = any(isinstance(each, _RATE_SETTERS) for each in callbacks)
        self._adopted: dict[str, Any] = {}
        self._earlier_iterations = 0
        self._held: dict[int, int] = {}  # by the id of a stopper: the epoch whose weights it has

    def start_from(self, iterations: int, rate: float) -> None:
        self._earlier_iterations = iterations
        if self._sets_the_rate:  # it may go by the last, and the minutes have the last meeting's
            self.model.optimizer.learning_rate = rate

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
        self.session.train_on()
        self._follow()

    def _follow(self) -> None:
        """A schedule reads the optimizer's count of steps."""
        if self._has_schedule:
            self.model.optimizer.iterations.assign(self._earlier_iterations + self.session.schedule_step)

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

    def _holds_best(self, stopper: Any) -> bool:
        return bool(self._held.get(id(stopper)) == stopper.best_epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self._follow()
        for stopper in self._stoppers:
            if not self._holds_best(stopper):
                stopper.best_weights = None

    def settle(self) -> None:
        if self._stoppers:
            self.session.settle(all(map(self._holds_best, self._stoppers)))
        elif getattr(self.model.optimizer, "use_ema", False):  # each worker has just loaded its own average
            self.session.settle(has_best=True)

    def decisions(self) -> dict[str, Any]:
        states = {
            name: {key: value for key, value in vars(each).items() if key in _DECIDED}
            for name, each in self._deciders.items()
        }
        rate = float(self.model.optimizer.learning_rate) if self._sets_the_rate else None
        return {"callbacks": states, "rate": rate}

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

    def __init__(
        self, dealing: DealingCallback, validate: Callable[[int], Any], callbacks: list[Any], **settings: Any
    ) -> None:
        super().__init__(callbacks, **settings)
        self._dealing = dealing
        self._session = dealing.session
        self._validate = validate
        self._has_begun = False

    def on_train_begin(self, logs: Any = None) -> None:
        """Once, although `fit` calls it again."""
        if not self._has_begun:
            self._has_begun = True
            super().on_train_begin(logs)
            self._dealing.adopt()

    def find_work(self) -> bool:
        """`fit` cannot have an epoch without a step, so such epochs pass here."""
        session = self._session
        while not session.has_work() and session.meet():
            self.on_epoch_begin(session.epoch)
            logs = self._validate(session.epoch)
            session.log(logs)
            self._end_epoch({"loss": math.nan, **logs})
        return session.leg is not Leg.OVER

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(self._session.epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        if self.model.stop_training:
            self._session.abandon()
        # That is the one way to end an epoch early. `on_epoch_end` takes it back.
        self.model.stop_training = self._session.meet()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._session.log(logs or {})
        self._end_epoch(logs)
        self.model.stop_training = not self.find_work()

    def _end_epoch(self, logs: Any) -> None:
        self.model.stop_training = False
        super().on_epoch_end(self._session.epoch, logs)
        self._dealing.note_best(self._session.epoch)
        self._session.adjourn(self.model.stop_training)

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._dealing.settle()
