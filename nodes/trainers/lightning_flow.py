"""Lightning's `Trainer`. Its epochs stay its own, and its counters are set to those of all workers."""

import logging
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from .attachment import Attachment, setting, unfit, wrapping
from .course import Wish
from .lightning_decisions import LightningDecisions
from .schedules import SharedSchedule
from .session import Leg, Session
from .sources import StreamSource
from .torch_sources import source_of

log = logging.getLogger("syncline")

_NEVER = 2**40  # batches


def _callback(base: type, **hooks: Callable[..., None]) -> Any:
    methods = {
        name: lambda _, __, ___, *args, hook=hook, **more: hook(*args, **more) for name, hook in hooks.items()
    }
    return type(f"Syncline{base.__name__}", (base,), methods)()


class LightningFlow:
    """One callback comes before the script's, and one after those that stop and save.

    It validates at meetings by itself, since this worker's last batch before one may lie far back.
    """

    def __init__(self, trainer: Any, callbacks: Any, attachment: Attachment, until: ExitStack) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._until = until
        self._loop = trainer.fit_loop.epoch_loop
        self._callbacks = callbacks
        self._session: Session | None = None
        self._loaders: list[Any] = []
        self._schedules: list[tuple[Any, SharedSchedule]] = []
        self._batches: deque[Any] = deque()  # the rest of this step
        self._loss: Any = None
        self._every_validation = 0  # steps, if they run on through the epochs
        self._validates_by_time = False
        self._epoch = 0
        first = _callback(
            self._callbacks.Callback,
            setup=self._setup,
            on_train_start=self._begin,
            on_train_batch_start=self._begin_batch,
            on_train_batch_end=self._end_batch,
            on_validation_start=self._begin_validation,
            on_validation_end=self._log,
            on_train_epoch_end=self._end_epoch,
            on_train_end=self._end,
        )
        last = _callback(self._callbacks.Checkpoint, on_train_epoch_end=self._turn_epoch)
        trainer.callbacks = [first, *trainer.callbacks, last]
        until.callback(
            lambda: setattr(trainer, "callbacks", [c for c in trainer.callbacks if c not in (first, last)])
        )
        until.enter_context(wrapping(trainer.strategy, "process_dataloader", self._process_dataloader))
        until.enter_context(wrapping(trainer.strategy, "remove_checkpoint", _remove_if_there))

    @property
    def session(self) -> Session:
        assert self._session
        return self._session

    def _checkpoints(self) -> list[Any]:
        return [each for each in self._trainer.callbacks if isinstance(each, self._callbacks.ModelCheckpoint)]

    def _setup(self, stage: str) -> None:
        """The default folder is in a logger's version, which differs between workers and between starts."""
        for checkpoint in self._checkpoints():
            checkpoint.dirpath = checkpoint.dirpath or os.path.join(
                self._trainer.default_root_dir, "checkpoints"
            )
            self._until.enter_context(wrapping(checkpoint, "file_exists", self._is_another_runs))

    def _is_another_runs(self, exists: Callable[..., bool], path: str, trainer: Any) -> bool:
        """Then ModelCheckpoint takes another name. It must not for a file that a fellow worker wrote."""
        if "://" in path or self._session is None:
            return exists(path, trainer)
        writers = self.session.writers
        writers.hold(os.path.dirname(path))
        try:
            is_ours = writers.crew.together("save", lambda: writers.is_of(path, self.session.stamp.state))
            return exists(path, trainer) and not is_ours
        finally:
            writers.release()

    def _process_dataloader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if not self._trainer.training:
            return process(loader)
        if self._loaders:
            raise unfit("several training loaders, since it deals one order. Put the data into one data set")
        self._loaders.append(process(loader))
        if _length(self._loaders[0]) == _NEVER:
            warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
        return _DealtLoader(self._loaders[0], self._next_batch)

    # Beginning

    def _begin(self) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        most = (
            trainer.num_training_batches if trainer.num_training_batches < _length(self._loaders[0]) else None
        )
        source = source_of(self._loaders[0], trainer.world_size, most)
        if isinstance(source, StreamSource):
            source.is_split = True  # Lightning leaves that to the data set
        if trainer.num_training_batches == _NEVER:
            trainer.fit_loop.max_batches = math.inf
        self._steps_in_a_step = 1 if module.automatic_optimization else max(1, len(trainer.optimizers))
        for config in trainer.lr_scheduler_configs:
            advance = partial(module.lr_scheduler_step, config.scheduler, None)
            if not module.automatic_optimization:
                log.warning(
                    "Under manual optimization, a scheduler counts only the steps that its worker gives it."
                )
            elif schedule := SharedSchedule.of(config.scheduler, advance):
                self._schedules.append((config, schedule))
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        keep = {"scaler": scaler} if scaler else {}
        self._session = self._attachment.begin(
            self._until, trainer.model, trainer.optimizers, source, self._wish(), **keep
        )
        self._validates_by_time = trainer.val_check_batch is None
        if not self._validates_by_time:
            trainer.val_check_batch = _NEVER
        self.session.begin(LightningDecisions(trainer, self._callbacks))
        self._begin_epoch(is_between=False)

    def _wish(self) -> Wish:
        trainer = self._trainer
        accumulated = trainer.accumulate_grad_batches
        every = [each._every_n_train_steps for each in self._checkpoints()]
        every = [math.ceil(steps / self._steps_in_a_step) for steps in every]
        interval = trainer.val_check_interval
        in_epoch = None
        if (
            trainer.enable_validation
            and isinstance(interval, int | float)
            and trainer.val_check_batch is not None
        ):
            in_epoch = math.ceil(interval / accumulated) if isinstance(interval, int) else interval
            if isinstance(in_epoch, int) and trainer.check_val_every_n_epoch is None:
                self._every_validation, in_epoch = in_epoch, None
        return Wish(
            seed=torch.initial_seed() % 2**31,
            batches_in_a_step=accumulated,
            epochs=trainer.max_epochs if trainer.max_epochs >= 0 else None,
            steps=math.ceil(trainer.max_steps / self._steps_in_a_step) if trainer.max_steps >= 0 else None,
            first_step=trainer.global_step // self._steps_in_a_step,
            every=(*every, self._every_validation),
            in_epoch=in_epoch,
        )

    def _begin_epoch(self, is_between: bool) -> None:
        """`is_between` two epochs, Lightning has yet to count the last as completed.

        A script's hooks may not bear an epoch without a step, so meetings before the first are held here.
        """
        session = self.session
        while not session.has_work() and session.leg is not Leg.OVER:
            self._set_epoch(session.epoch)
            self._meet_without_a_step()
            self._validate()
            if self._is_epoch_over:
                self._call_monitors("on_train_epoch_end")
            self._adjourn()
        self._set_epoch(session.epoch + (session.leg is Leg.OVER), is_between)
        self._trainer.should_stop = session.leg is Leg.OVER
        if self._trainer.should_stop:
            self._until.enter_context(setting(self._trainer.fit_loop, "min_epochs", 0))
            self._until.enter_context(setting(self._loop, "min_steps", None))

    def _set_epoch(self, epoch: int, is_between: bool = False) -> None:
        self._epoch = epoch
        epochs = self._trainer.fit_loop.epoch_progress
        for progress in (epochs.current, epochs.total):
            progress.ready = progress.started = progress.processed = epoch
            progress.completed = epoch - is_between
        self._follow()

    def _follow(self) -> None:
        session = self.session
        step = session.step * self._steps_in_a_step
        self._loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        self._loop.manual_optimization.optim_step_progress.total.completed = step
        has_ended = session.leg is not Leg.TRAINING and session.ends_epoch
        for config, schedule in self._schedules:
            count = session.schedule_step if config.interval == "step" else session.epoch + has_ended
            schedule.move_to(count // config.frequency)

    # Batches

    def _next_batch(self) -> Any:
        session = self.session
        while not self._batches:
            if session.leg is Leg.OVER or session.epoch != self._epoch:
                raise StopIteration
            if not session.has_work():
                self._meet_without_a_step()
                if self._is_epoch_over:
                    raise StopIteration
                self._validate()
                self._adjourn()
            elif batches := session.take():
                self._batches.extend(batches)
                self._loss = None
        return self._batches.popleft()

    def _may_stop(self) -> bool:
        trainer = self._trainer
        epochs = trainer.fit_loop.epoch_progress.current.processed
        return bool(epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0))

    def _begin_batch(self, batch: Any, batch_idx: int) -> None:
        """Lightning steps at multiples of the accumulated batches, so a short step jumps to the next."""
        if not self._batches:
            progress = self._loop.batch_progress.current
            progress.ready += -progress.ready % self._trainer.accumulate_grad_batches

    def _end_batch(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else None) is not None:
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        if not self._batches:
            if self.session.count(self._loss):
                self._log()
            self._meet()  # now, so that a checkpoint of this step is the merged model

    # Meetings

    def _meet(self) -> bool:
        is_due = self.session.meet()
        self._follow()
        return is_due

    def _meet_without_a_step(self) -> None:
        if self._meet():
            self._call_monitors("on_train_batch_end", None, None, 0)

    def _call_monitors(self, hook: str, *args: Any) -> None:
        """Those that stop and save, unless they go by a training metric that this worker lacks."""
        trainer = self._trainer
        for callback in trainer.callbacks:
            is_monitor = isinstance(callback, self._callbacks.EarlyStopping | self._callbacks.ModelCheckpoint)
            if is_monitor and callback.monitor in (None, *trainer.callback_metrics):
                getattr(callback, hook)(trainer, trainer.lightning_module, *args)

    @property
    def _is_epoch_over(self) -> bool:
        return self.session.ends_epoch or self.session.is_last_meeting

    def _adjourn(self) -> None:
        trainer = self._trainer
        if self.session.leg is Leg.MEETING and self.session.ends_epoch:
            # Lightning would step these only later, and the minutes would lack that.
            monitors = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
            if self._loop.batch_progress.is_last_batch or monitors <= trainer.callback_metrics.keys():
                self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._loop.batch_progress.reset_on_run()
        self.session.adjourn(trainer.should_stop and self._may_stop())
        trainer.should_stop = False
        self._follow()

    def _validate(self) -> None:
        trainer = self._trainer
        course = self.session.course
        if self._every_validation:
            is_due = self.session.step % self._every_validation == 0
        else:
            done = self.session.step - self.session.epoch * course.steps_in_an_epoch
            is_its_epoch = (self.session.epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
            is_due = is_its_epoch and done % course.interval_in_epoch == 0
        if is_due and trainer.enable_validation and not self._validates_by_time:
            # Lightning does the same around a validation: otherwise the epoch's means would begin anew.
            with setting(
                trainer._logger_connector, "_first_loop_iter", trainer._logger_connector._first_loop_iter
            ):
                trainer.validating = True
                self._loop.val_loop.run()
                trainer.training = True

    def _begin_validation(self) -> None:
        if self._session and not self._batches:
            self.session.show_merged()

    def _log(self) -> None:
        if self._session:
            self.session.log(self._trainer.callback_metrics)

    def _end_epoch(self) -> None:
        session = self.session
        if self._trainer.should_stop and self._may_stop():
            session.abandon()
        self._batches.clear()
        self._meet()
        if session.leg is Leg.MEETING:
            self._validate()
            self._loop.batch_progress.is_last_batch = session.ends_epoch

    def _turn_epoch(self) -> None:
        session = self.session
        self._log()
        if session.leg is Leg.TRAINING and session.epoch == self._epoch:
            # Steps were undone, and this worker alone has trained an epoch's worth. The next takes the rest.
            self._trainer.fit_loop.max_epochs += self._trainer.max_epochs >= 0
            return
        self._adjourn()
        self._begin_epoch(is_between=True)

    def _end(self) -> None:
        session = self.session
        session.abandon()
        session.meet()
        session.adjourn(wants_to_stop=False)


class _DealtLoader:
    """It always has a length, or Lightning would ask for a batch before it has trained the last."""

    def __init__(self, loader: Any, next_batch: Callable[[], Any]) -> None:
        self._loader = loader
        self._next_batch = next_batch

    def __len__(self) -> int:
        return _length(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._next_batch()

    def __getattr__(self, name: str) -> Any:
        """Scripts read `trainer.train_dataloader.dataset` and the like."""
        return getattr(self._loader, name)


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return _NEVER


def _remove_if_there(remove: Callable[[Any], None], path: Any) -> None:
    with suppress(FileNotFoundError):  # a fellow worker was quicker
        remove(path)
