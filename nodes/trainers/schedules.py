"""PyTorch's schedulers, moved to the step that all workers together have reached."""

import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

log = logging.getLogger("syncline")

_SCHEDULED = ("lr", "momentum", "betas")


class _Setting(NamedTuple):
    step: int
    state: dict[str, Any]
    groups: list[dict[str, Any]]


def acts_on_metrics(scheduler: Any) -> bool:
    return hasattr(scheduler, "patience")


def plateau_state(scheduler: Any) -> dict[str, Any]:
    numbers = {key: value for key, value in vars(scheduler).items() if key in _PLATEAU}
    return {"numbers": numbers, "rates": [group["lr"] for group in scheduler.optimizer.param_groups]}


def set_plateau_state(scheduler: Any, state: dict[str, Any]) -> None:
    vars(scheduler).update(state["numbers"])
    for group, rate in zip(scheduler.optimizer.param_groups, state["rates"], strict=False):
        group["lr"] = rate


_PLATEAU = ("best", "num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter", "last_epoch")


class SharedSchedule:
    """The trainer still steps it once for each step of its own. Most can only go on, so it goes back by
    loading an earlier state. It is made before `join`, which may restore an old rate."""

    def __init__(self, scheduler: Any, advance: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._advance = advance
        self._first = self._setting()
        self._last: _Setting | None = None

    @classmethod
    def of(cls, scheduler: Any, advance: Callable[[], None]) -> "SharedSchedule | None":
        if scheduler is None or acts_on_metrics(scheduler):
            return None
        if not hasattr(scheduler, "last_epoch"):
            text = "The scheduler %s has no last_epoch, so it counts only this worker's steps, and from 0."
            log.warning(text, type(scheduler).__name__)
            return None
        return cls(scheduler, advance)

    def _setting(self) -> _Setting:
        scheduler = self._scheduler
        groups = [
            {key: each[key] for key in _SCHEDULED if key in each} for each in scheduler.optimizer.param_groups
        ]
        return _Setting(scheduler.last_epoch, scheduler.state_dict(), groups)

    def move_to(self, step: int) -> None:
        if self._last is None or self._scheduler.last_epoch > step:
            earlier = self._last if self._last and self._last.step <= step else self._first
            self._scheduler.load_state_dict(dict(earlier.state))
            for group, values in zip(self._scheduler.optimizer.param_groups, earlier.groups, strict=False):
                group.update(values)
        if missing := max(0, step - self._scheduler.last_epoch):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*before `optimizer.step")
                for _ in range(missing):
                    self._advance()
        self._last = self._setting()
