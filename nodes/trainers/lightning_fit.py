"""Lightning's `Trainer`. Its epochs stay its own, and its counters are set to those of all workers."""

import logging
import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ...runtime.ranks import rank
from .attachment import DEEPSPEED, Attachment, setting, unfit, wrap, wrapping
from .course import Wish
from .lightning_decisions import LightningDecisions
from .schedules import SharedSchedule
from .session import Leg, Session
from .sources import StreamSource
from .torch_sources import source_of

log = logging.getLogger("syncline")

_NEVER = 2**40  # batches
_UNFIT = {
    "DeepSpeedStrategy": f"{DEEPSPEED}. Use strategy='ddp', or FSDP2 by ModelParallelStrategy",
    "FSDPStrategy": "FSDP's first version, which flattens the weights. Use FSDP2, by ModelParallelStrategy",
    "_MultiProcessingLauncher": "a strategy that pickles or forks the trainer. Use strategy='ddp'",
    "_XLALauncher": "XLA, whose weights cannot be written in place",
    "BatchSizeFinder": "BatchSizeFinder, whose trials would count as training. Tune before attach()",
    "LearningRateFinder": "LearningRateFinder, whose trials would count as training. Tune before attach()",
    "GradientAccumulationScheduler": "a step size that changes. Give accumulate_grad_batches one number",
    "StochasticWeightAveraging": "StochasticWeightAveraging, whose average would be each worker's own",
}


def refuse(trainer: Any) -> None:
    for part in (trainer.strategy, trainer.strategy.launcher, *trainer.callbacks):
        for kind in type(part).__mro__:
            if reason := _UNFIT.get(kind.__name__):
                raise unfit(reason)
    if trainer.reload_dataloaders_every_n_epochs:
        raise unfit(
            "reload_dataloaders_every_n_epochs, since all epochs are dealt as one order. Leave it at 0"
        )


def hook(trainer: Any, attachment: Attachment) -> None:
    def fit(fit: Callable[..., None], *args: Any, ckpt_path: Any = None, **more: Any) -> None:
        refuse(trainer)
        if trainer.fast_dev_run:
            log.warning("fast_dev_run trains alone, and leaves the shared model as it is")
            return fit(*args, ckpt_path=ckpt_path, **more)
        with ExitStack() as until:
            LightningFlow(trainer, attachment, until)
            try:
                fit(*args, ckpt_path=None if attachment.ignores(ckpt_path) else ckpt_path, **more)
            except SystemExit:
                if trainer.received_sigterm:  # with a code, the run does not wait for the other workers
                    raise SystemExit(143) from None
                raise

    def save_checkpoint(save: Callable[..., None], filepath: Any, *args: Any, **more: Any) -> None:
        if trainer.interrupted:  # no sync may follow an exception
            return save(filepath, *args, **more)
        attachment.write_once(filepath, lambda: save(filepath, *args, **more))

    wrap(trainer, "fit", fit)
    wrap(trainer, "save_checkpoint", save_checkpoint)
    if rank() and trainer.loggers:  # one writer of each log, and one run in each tracker
        trainer.loggers = [_package(trainer, "loggers.logger").DummyLogger()]


def _package(trainer: Any, name: str) -> Any:
    """Lightning comes under two names, whose classes are not the same."""
    new = "lightning.pytorch"
    is_new = new in sys.modules and isinstance(trainer, sys.modules[new].Trainer)
    return import_module(f"{new if is_new else 'pytorch_lightning'}.{name}")


def _callback(base: type, **hooks: Callable[..., None]) -> Any:
    methods = {
        name: lambda _, __, ___, *args, hook=hook, **more: hook(*args, **more) for name, hook in hooks.items()
    }
    return type(f"Syncline{base.__name__}", (base,), methods)()


class LightningFlow:
    """One callback comes before the script's, and one after those that stop and save.

    It validates at meetings by itself, since this worker's last batch before one may lie far back.
    """

    def __init__(self, trainer: Any, attachment: Attachment, until: ExitStack) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._until = until
        self._loop = trainer.fit_loop.epoch_loop
        self._callbacks = _package(trainer, "callbacks")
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
        """`is_between` two epochs, Lightning has yet to count the last as completed."""
        session = self.session
        fit_loop = self._trainer.fit_loop
        self._trainer.should_stop = not session.find_work()
        self._epoch = epoch = session.epoch + (session.leg is Leg.OVER)
        if self._trainer.should_stop:
            self._until.enter_context(setting(fit_loop, "min_epochs", 0))
            self._until.enter_context(setting(self._loop, "min_steps", None))
        for progress in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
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
                self._meet()
                if session.ends_epoch or session.is_last_meeting:
                    raise StopIteration
                self._validate()
                session.adjourn(self._trainer.should_stop and self._may_stop())
                self._trainer.should_stop = False
                self._follow()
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

    def _meet(self) -> None:
        self.session.meet()
        self._follow()

    # Meetings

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
            self._loop.batch_progress.is_last_batch = (
                session.ends_epoch
            )  # for a scheduler that needs a metric

    def _turn_epoch(self) -> None:
        session = self.session
        self._log()
        if session.leg is Leg.TRAINING and session.epoch == self._epoch:
            # Steps were undone, and this worker alone has trained an epoch's worth. The next takes the rest.
            self._trainer.fit_loop.max_epochs += self._trainer.max_epochs >= 0
            return
        session.adjourn(self._trainer.should_stop and self._may_stop())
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
