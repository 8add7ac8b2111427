"""Whether something puts the weights back where they were before each sync.

Honest training also goes back when workers pull apart, so that is only a suspicion. Three things are proof:
an optimizer with copies that `join` was not given, a first step that alone takes back the whole sync, and
values that return to the bit.
"""

import weakref

import numpy as np

from ...adapters.base import Adapter
from ...adapters.instances import instances, subclasses
from ...adapters.operations import Sample
from ...adapters.optimizers import Copies, holds_copies
from .history import History, Interval, Picked, WeightReader

_SUSPECT = 0.2  # of a sync, taken back by the next
_SUSPICIONS = 12  # that are followed up
_FIRST_PROBES = 6  # syncs; after them, those whose number is a power of two

_REMEDY = (
    "Pass the optimizer as in join(model, optimizer), so that its copies follow each sync. If the script "
    "keeps the copy itself, refresh it from the model after join() and whenever run.version changes."
)


class Undone:
    def __init__(self, adapter: Adapter, reader: WeightReader, history: History, copies: Copies) -> None:
        self._adapter = adapter
        self._reader = reader
        self._history = history
        self._copies = copies
        self._syncs = 0  # that moved the model
        self._suspicions = 0
        self._others: list[weakref.ref[object]] = []  # the optimizers of this process
        self._snaps = 0  # in a row
        self._returns = 0  # in a row
        self._steps: list[Picked | None] = []  # the model after each of the first steps of this interval

    @property
    def wants_step(self) -> bool:
        return self._is_probed and len(self._steps) < 2 and bool(self._history.correction.any())

    @property
    def _is_probed(self) -> bool:
        """Whether this interval is examined closely. What undoes one sync undoes them all."""
        number = self._syncs + 1
        return bool(number <= _FIRST_PROBES or self._snaps or self._returns or not number & (number - 1))

    def step(self) -> None:
        self._steps.append(self._reader.pick())

    def judge(self, interval: Interval) -> str | None:
        steps = [self._reader.fetch(picked) for picked in self._steps if picked]
        self._steps = []
        correction = self._history.correction
        if not (size := correction @ correction):
            return None
        probed = self._is_probed
        self._syncs += 1
        back = -correction / size
        if len(steps) == 2:
            self._snaps = self._snaps + 1 if _snapped(interval.start, steps[0], steps[1], back) else 0
        self._returns = self._returns + 1 if probed and self._returned(interval, correction) else 0
        beyond_rounding = size > (8 * self._reader.epsilon) ** 2 * (interval.end @ interval.end)
        if beyond_rounding and interval.change @ back > _SUSPECT and self._suspicions < _SUSPICIONS:
            self._suspicions += 1
            if (culprit := self._search()) is not None:
                return (
                    f"Syncs are being undone: the optimizer {type(culprit).__name__} keeps its own copy of "
                    "the weights, and join() was not given it. Pass it as in join(model, optimizer)."
                )
        if max(self._snaps, self._returns) >= (2 if np.count_nonzero(correction) > 1 else 3):
            return (
                "Syncs are being undone: the step after a sync puts the weights back, as a float32 master "
                f"copy does, so this worker learns nothing from the others. {_REMEDY}"
            )
        return None

    def _returned(self, interval: Interval, correction: Sample) -> bool:
        """Values that training leaves alone are back. Many steps could converge to the bit, but not one."""
        last = self._history.intervals[-1]
        if not (back := interval.end == last.end).any():
            return False
        moved = abs(correction) > 4 * self._reader.epsilon * abs(last.end)
        back &= moved & (interval.start != last.start)
        if interval.steps != 1:
            back &= interval.end == self._history.joined
        return bool(back.sum() > moved.sum() / 4)

    def _search(self) -> object | None:
        """The process is searched once. Slow weights are not always near, so what it finds is kept."""
        if self._copies.look():
            return None
        if self._suspicions == 1:
            optimizers = instances([kind for kind in subclasses([object]) if _is_optimizer_class(kind)])
            self._others = [weakref.ref(each) for each in optimizers if type(each).__weakrefoffset__]
        alive = (other for reference in self._others if (other := reference()) is not None)
        return next((other for other in alive if holds_copies(other, self._adapter)), None)


def _snapped(start: Sample, first: Sample, second: Sample, back: Sample) -> bool:
    """The second step shows what training alone does. Without that, the first is just minus the sync."""
    taken = (first - start) @ back
    trained = (second - first) @ back
    return bool(taken > 0.8 and abs(taken - trained - 1) < 0.15)


def _is_optimizer_class(kind: type) -> bool:
    # Not hasattr, which would run a metaclass's code.
    bases = kind.__mro__
    return any("step" in vars(base) for base in bases) and any("zero_grad" in vars(base) for base in bases)
