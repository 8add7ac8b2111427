"""Runs the checks around each sync, and lets each speak once."""

import logging
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from ...adapters.base import Adapter, Arrays
from ...adapters.optimizers import Copies
from .history import History, Interval, WeightReader, norm
from .others import OtherOptimizers
from .outdated import Outdated
from .replaced import Replaced
from .sketch import Sketch
from .undone import Undone
from .unsent import Unsent

log = logging.getLogger("syncline")

_REPLACED = (
    "The weights were replaced after join(), as by loading a checkpoint, and the jump reaches every worker "
    "as if it were training. join() has loaded the newest version already: load a checkpoint before join(), "
    "or after the run is closed. With a Trainer and resume_from_checkpoint, use syncline.attach()."
)
_NOT_KEPT = (
    "The weights were replaced just before the run closed, as by restoring the best ones, but the final "
    "model is not those: closing merged them with the other workers' and loaded the result. Restore them "
    "after the `with` block, or after close()."
)


class Finding(Enum):
    UNDONE = auto()
    OUTDATED = auto()
    REPLACED = auto()
    UNSENT = auto()


class Checks:
    """Sees a sample of the weights each time before syncline moves them (`found`), and after (`left`)."""

    def __init__(
        self,
        adapter: Adapter,
        arrays: Arrays,
        fingerprints: Mapping[str, str | None],
        copies: Copies,
    ) -> None:
        """Made before `join` loads the newest version."""
        self._adapter = adapter
        self._reader = WeightReader(adapter, arrays)
        self._history = History(self._reader.read(arrays))
        self.others = OtherOptimizers(adapter, copies.optimizers)
        self._undone = Undone(self._reader, self._history, copies, self.others)
        self._outdated = Outdated(adapter, copies)
        self._replaced = Replaced(self._history)
        self._unsent = Unsent(adapter, fingerprints)
        self._sketch = Sketch(self._reader)
        self._unsent_sketch: list[float] = []
        self._said: set[Finding] = set()
        self._steps = 0  # of the run, when the model was last found
        self._closing = False
        self._restored: Interval | None = None

    @property
    def wants_step(self) -> bool:
        return self._sketch.wants_step or self._probes or self.others.wants_step or self._outdated.wants_step

    @property
    def _probes(self) -> bool:
        return Finding.UNDONE not in self._said and self._undone.wants_step

    def note_joined(self, version: int) -> None:
        self.others.note_joined()
        self._outdated.note_joined(version)

    def step(self) -> None:
        if self.others.wants_step:
            self.others.step()
        if self._outdated.wants_step:
            self._say(Finding.OUTDATED, self._outdated.step())
        if self._sketch.wants_step:
            self._sketch.step()
        if self._probes:
            self._undone.step()

    @np.errstate(all="ignore")  # the broker refuses what is not finite, and says why
    def found(self, arrays: Arrays, steps: int) -> None:
        interval = self._history.interval_to(self._reader.read(arrays), steps - self._steps)
        loaded = self._adapter.loaded_by_script()
        if not (interval.steps or interval.length or loaded):
            return
        self._steps = steps
        # DDP replicas take the same steps on purpose, so the first speaks for them all.
        if (sketch := self._sketch.judge(interval, self._closing)) and not self._adapter.replica():
            self._unsent_sketch = sketch
        if Finding.UNSENT not in self._said:
            self._say(Finding.UNSENT, self._unsent.judge())
        if Finding.UNDONE not in self._said:
            self._say(Finding.UNDONE, self._undone.judge(interval))
        if self._closing and (loaded or self._replaced.judge_last(interval)):
            self._restored = interval
        elif loaded or self._replaced.judge(interval):
            self._say(Finding.REPLACED, _REPLACED)
        self._history.add(interval)

    def left(self, arrays: Arrays) -> None:
        self._history.leave_at(self._reader.read(arrays, self._history.loaded))
        self._outdated.note_moved()

    def forget_the_way(self) -> None:
        """After a rollback, training passes where it has been before, and that is no sign of anything."""
        self._history.start_at(self._history.loaded)

    def take_sketch(self) -> list[float]:
        sketch = self._unsent_sketch
        self._unsent_sketch = []
        return sketch

    def begin_closing(self) -> None:
        self._closing = True

    @np.errstate(all="ignore")
    def end_closing(self) -> None:
        if restored := self._restored:
            if norm(self._history.loaded - restored.end) > self._reader.epsilon * 4 * norm(restored.end):
                log.warning(_NOT_KEPT)
            else:
                self._say(Finding.REPLACED, _REPLACED)
        if Finding.UNSENT not in self._said:
            self._say(Finding.UNSENT, self._unsent.judge_in_full())

    def _say(self, finding: Finding, text: str | None) -> None:
        if text and finding not in self._said:
            self._said.add(finding)
            log.warning("%s", text)
