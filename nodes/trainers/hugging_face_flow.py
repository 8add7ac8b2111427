"""One `train()` of a `transformers.Trainer`. Each leg is one of the Trainer's own epochs."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from ...runtime.ranks import rank
from .attachment import Attachment, setting, wrapping
from .course import Wish
from .schedules import SharedSchedule, acts_on_metrics, plateau_state, set_plateau_state
from .session import Leg, Session
from .torch_sources import source_of

_TIMINGS = ("_runtime", "_per_second", "_time", "total_flos")


class TrainerFlow:
    """It takes the place of `DefaultFlowCallback`, and comes before and after the script's callbacks.

    The Trainer never stops by itself: a callback's wish to stop goes to a meeting first.
    """

    def __init__(self, trainer: Any, attachment: Attachment, until: ExitStack) -> None:
        self._trainer = trainer
        self._args = trainer.args
        self._attachment = attachment
        self._until = until
        self._session: Session  # from on_train_begin, like the next two
        self._schedule: SharedSchedule | None
        self._loader: Any
        self._wants_to_stop = False
        self._open_epoch: int | None = None  # that the script's callbacks have seen begin, and not end
        self._is_short_step = False
        self._loss: Any = 0.0  # of this step
        self._own_steps = 0
        self._logged = 0, 0  # the Trainer's step and this worker's, at the last log
        self._first_step = 0
        self._previous_step = 0
        self._best: str | None = None  # the name of its checkpoint
        handler = trainer.callback_handler
        callbacks = [each for each in handler.callbacks if type(each) is not DefaultFlowCallback]
        until.enter_context(setting(handler, "callbacks", callbacks))
        until.enter_context(setting(self._args, "ignore_data_skip", True))
        until.enter_context(wrapping(handler, "call_event", self._event))
        for name in (
            "get_train_dataloader",
            "set_initial_training_values",
            "get_batch_samples",
            "training_step",
            "log",
        ):
            until.enter_context(wrapping(trainer, name, getattr(self, f"_{name}")))
        logger = logging.getLogger("transformers.trainer")
        logger.addFilter(_is_not_about_an_empty_epoch)
        until.callback(logger.removeFilter, _is_not_about_an_empty_epoch)

    # The Trainer's methods

    def _get_train_dataloader(self, get: Callable[[], Any]) -> "_Placeholder":
        """Unprepared, since accelerate would split it and fetch ahead."""
        with wrapping(self._trainer.accelerator, "prepare_data_loader", lambda _, loader, *__, **___: loader):
            self._loader = get()
        return _Placeholder(self._loader, self._args.world_size)

    def _set_initial_training_values(self, compute: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        self._epochs, *others = compute(*args)
        return sys.maxsize, *others

    def _get_batch_samples(self, get: Callable[..., Any], _: Any, __: int, *more: Any) -> Any:
        batches = self._session.take()
        self._is_short_step = len(batches) < self._args.gradient_accumulation_steps
        self._loss = 0.0
        return get(iter(batches), len(batches), *more)

    def _training_step(self, step: Callable[..., Any], *args: Any, **more: Any) -> Any:
        loss = step(*args, **more)
        self._loss = self._loss + loss.detach()
        return loss

    def _log(self, write: Callable[..., None], logs: dict[str, Any], *args: Any, **more: Any) -> None:
        """The Trainer divides this worker's losses by all workers' steps."""
        step = self._trainer.state.global_step
        if "loss" in logs:
            logs["loss"] *= (step - self._logged[0]) / max(1, self._own_steps - self._logged[1])
            self._logged = step, self._own_steps
        if "train_loss" in logs:
            logs["train_loss"] *= (step - self._first_step) / max(1, self._own_steps)
        write(logs, *args, **more)

    # Events

    def _event(
        self, call: Callable[..., Any], event: str, args: Any, state: Any, control: Any, **more: Any
    ) -> Any:
        def tell_the_script(event: str = event) -> None:
            vars(control).update(vars(call(event, args, state, control, **more)))
            self._wants_to_stop |= control.should_training_stop
            control.should_training_stop = False

        control.should_training_stop = (
            False  # the Trainer sets it after a leg in which this worker had no step
        )
        if handle := getattr(self, f"_{event}", None):
            handle(state, control, tell_the_script, **more)
        else:
            tell_the_script()
        return control

    def _on_train_begin(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        trainer = self._trainer
        args = self._args
        by_steps = {"eval": args.eval_strategy, "save": args.save_strategy}
        wish = Wish(
            seed=args.seed if args.data_seed is None else args.data_seed,
            batches_in_a_step=args.gradient_accumulation_steps,
            epochs=None if args.max_steps > 0 else args.num_train_epochs,
            steps=args.max_steps if args.max_steps > 0 else None,
            first_step=state.global_step,
            every=tuple(getattr(args, f"{kind}_steps") for kind, how in by_steps.items() if how == "steps"),
        )
        self._schedule = SharedSchedule.of(trainer.lr_scheduler, trainer.lr_scheduler.step)
        self._first_step = state.global_step
        self._logged = state.global_step, 0
        self._inherited_best = state.best_model_checkpoint
        self._best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name
        scaler = trainer.accelerator.scaler
        self._session = self._attachment.begin(
            self._until,
            trainer.model_wrapped,
            getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            source_of(self._loader, args.world_size),
            wish,
            **({"scaler": scaler} if scaler else {}),
        )
        self._session.begin(self)
        state.num_train_epochs = self._epochs
        state.max_steps = min(self._session.course.last_step, sys.maxsize)
        state.compute_steps(args, state.max_steps)
        state.is_world_process_zero &= not rank()  # one progress bar, and one run in each tracker
        self._follow(state)
        tell()

    def _follow(self, state: Any) -> None:
        session = self._session
        self._previous_step = state.global_step
        state.global_step = session.step
        course = session.course
        state.epoch = (
            session.place / course.epoch_size if course.pass_size else session.step / state.max_steps
        )
        if self._schedule:
            self._schedule.move_to(session.schedule_step)

    def _on_epoch_begin(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        session = self._session
        if session.leg is Leg.MEETING:
            session.adjourn(self._wants_to_stop)
            self._wants_to_stop = False
        self._follow(state)
        if session.leg is Leg.TRAINING and self._open_epoch is None:
            self._open_epoch = session.epoch
            tell()
        if self._wants_to_stop:
            session.abandon()
        control.should_epoch_stop = not session.has_work()

    def _on_step_end(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        session = self._session
        self._own_steps += 1
        state.global_step -= 1
        rollbacks = session.rollbacks
        session.count(self._loss)
        self._follow(state)
        if session.rollbacks != rollbacks:  # the Trainer logs nothing until it is past its last log
            self._trainer._globalstep_last_logged = state.global_step - 1
            self._logged = state.global_step - 1, self._logged[1]
        is_logged = state.global_step // max(1, state.logging_steps) > self._previous_step // max(
            1, state.logging_steps
        )
        control.should_log = (self._args.logging_strategy == "steps" and is_logged) or (
            self._args.logging_first_step and self._own_steps == 1
        )
        tell()
        if self._wants_to_stop:
            session.abandon()
        # The Trainer counts on whole steps, so after a short one it begins anew.
        control.should_epoch_stop = session.leg is not Leg.TRAINING or self._is_short_step
        if control.should_evaluate or control.should_save:
            session.show_merged()
            self._claim_checkpoint(state, control)

    def _on_epoch_end(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        session = self._session
        control.should_log = control.should_evaluate = control.should_save = False
        if session.leg is Leg.OVER:
            self._end_epoch(tell)
            control.should_evaluate = control.should_save = False
            control.should_training_stop = True
            if state.best_model_checkpoint:  # the Trainer is about to read it, and to delete the others
                session.writers.hold(self._args.output_dir)
        elif session.meet():
            self._follow(state)
            is_epoch_end = session.ends_epoch or session.is_last_meeting

            def is_due(strategy: str, every: int) -> bool:
                by_steps = every > 0 and (state.global_step % every == 0 or session.is_last_meeting)
                return by_steps if strategy == "steps" else strategy == "epoch" and is_epoch_end

            args = self._args
            elapsed = state.epoch if args.eval_strategy == "epoch" else state.global_step
            has_losses = self._own_steps > self._logged[1]
            control.should_log = args.logging_strategy == "epoch" and is_epoch_end and has_losses
            control.should_evaluate = (
                is_due(args.eval_strategy, state.eval_steps) and elapsed >= args.eval_delay
            )
            control.should_save = is_due(args.save_strategy, state.save_steps)
            if is_epoch_end:
                self._end_epoch(tell)
            self._claim_checkpoint(state, control)

    def _end_epoch(self, tell: Callable[[], None]) -> None:
        if self._open_epoch is not None:
            self._open_epoch = None
            tell()

    def _on_evaluate(
        self, state: Any, control: Any, tell: Callable[[], None], metrics: dict[str, Any]
    ) -> None:
        tell()
        name = self._args.metric_for_best_model or ""
        value = metrics.get(name if name.startswith("eval_") else f"eval_{name}")
        if self._args.save_strategy != "best" or value is None:
            return self._claim_checkpoint(state, control)
        best = state.best_metric
        if best is None or (value > best if self._args.greater_is_better else value < best):
            control.should_save = True
            self._claim_checkpoint(state, control)
            if not control.should_save:  # the Trainer saves whatever it finds to be a new best
                state.best_metric = value
                state.best_global_step = state.global_step

    def _claim_checkpoint(self, state: Any, control: Any) -> None:
        """At the last event before the Trainer saves."""
        writers = self._session.writers
        if control.should_save and not (control.should_evaluate or writers.is_writing):
            control.should_save = writers.claim(
                self._folder(f"checkpoint-{state.global_step}"), self._session.stamp
            )

    def _on_save(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        tell()
        self._session.writers.note_written()
        self._session.writers.release()

    def _on_log(self, state: Any, control: Any, tell: Callable[[], None], logs: dict[str, Any]) -> None:
        self._session.log({name: value for name, value in logs.items() if not name.endswith(_TIMINGS)})
        tell()

    def _on_train_end(self, state: Any, control: Any, tell: Callable[[], None]) -> None:
        self._session.writers.release()
        if self._args.load_best_model_at_end and self._best:
            self._session.settle(has_best=state.best_model_checkpoint is not None)
        tell()

    # Decisions

    def _folder(self, name: str) -> str:
        return os.path.join(self._args.output_dir, name)

    def _has(self, name: str) -> bool:
        folder = self._folder(name)
        return folder == self._inherited_best or self._session.writers.is_of(
            folder, self._session.stamp.state
        )

    def _stateful(self) -> dict[str, Any]:
        callbacks = [
            each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)
        ]
        return {f"{number} {type(each).__name__}": each for number, each in enumerate(callbacks)}

    def decisions(self) -> dict[str, Any]:
        state = self._trainer.state
        scheduler = self._trainer.lr_scheduler
        newest = f"checkpoint-{state.best_global_step}"
        return {
            "best_metric": state.best_metric,
            "best_step": state.best_global_step,
            "best": newest if self._has(newest) else self._best,
            "callbacks": {name: each.state()["attributes"] for name, each in self._stateful().items()},
            "plateau": plateau_state(scheduler) if acts_on_metrics(scheduler) else None,
        }

    def is_out_of_patience(self) -> bool:
        stoppers = [each for each in self._stateful().values() if isinstance(each, EarlyStoppingCallback)]
        return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)

    def adopt(self, decisions: dict[str, Any]) -> None:
        state = self._trainer.state
        state.best_metric = decisions["best_metric"]
        state.best_global_step = decisions["best_step"]
        self._best = best = decisions["best"]
        state.best_model_checkpoint = self._folder(best) if best and self._has(best) else None
        for name, callback in self._stateful().items():
            vars(callback).update(decisions["callbacks"].get(name, {}))
        if decisions["plateau"] and acts_on_metrics(self._trainer.lr_scheduler):
            set_plateau_state(self._trainer.lr_scheduler, decisions["plateau"])


class _Placeholder:
    """What the Trainer measures and iterates. The batches themselves come from `get_batch_samples`."""

    def __init__(self, loader: Any, processes: int) -> None:
        self.dataset = getattr(loader, "dataset", None)
        self._loader = loader
        self._processes = processes

    def __len__(self) -> int:
        return -(-len(self._loader) // self._processes)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _is_not_about_an_empty_epoch(record: logging.LogRecord) -> bool:
    return "not to be a single sample" not in str(record.msg)
