"""Whether something puts the weights back where they were before each sync.

Honest training also goes back when workers pull apart, so that is only a suspicion. Three things are proof:
an optimizer with copies that `join` was not given, a first step that alone takes back the whole sync, and
values that return to the bit. The last two prove nothing of clipped values, or of a step that minimizes.
"""

import numpy as np

from ...adapters.operations import Sample
from ...adapters.optimizers import Copies
from .history import History, Interval, Picked, WeightReader
from .others import OtherOptimizers

_SUSPECT = 0.2  # of a sync, taken back by the next
_SUSPICIONS = 12  # that are followed up
_FIRST_PROBES = 6  # syncs; after them, those whose number is a power of two

_PASS_IT = "Pass the optimizer as in join(model, optimizer), so that its copies follow each sync."
_CHANGE_IT = (
    "If the optimizer computes the weights from a state that cannot follow a sync, as FTRL does, use another."
)
_REFRESH_IT = (
    "If the script keeps the copy itself, refresh it from the model after join() and whenever run.version "
    "changes."
)


class Undone:
    def __init__(
        self, reader: WeightReader, history: History, copies: Copies, others: OtherOptimizers
    ) -> None:
        self._reader = reader
        self._history = history
        self._copies = copies
        self._others = others
        self._syncs = 0  # that moved the model
        self._suspicions = 0
        self._excess = 0.0  # the shares of syncs taken back, less what chance may take, added up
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
        if probed:
            self._probe(interval, steps)
        beyond_rounding = size > (8 * self._reader.epsilon) ** 2 * (interval.end @ interval.end)
        if beyond_rounding and (culprit := self._culprit(float(interval.change @ -correction / size))):
            return (
                f"Syncs are being undone: the optimizer {culprit} keeps its own copy of "
                "the weights, and join() was not given it. Pass it as in join(model, optimizer)."
            )
        if max(self._snaps, self._returns) < (2 if np.count_nonzero(correction) > 1 else 3):
            return None
        if self._others.any_minimizes_in_a_step():  # its own data's answer is the same from any start
            self._snaps = 0
            self._returns = 0
            return None
        return (
            "Syncs are being undone: the step after a sync puts the weights back, as a float32 master "
            "copy does, so this worker learns nothing from the others. "
            f"{_CHANGE_IT if self._copies.optimizers else _PASS_IT} {_REFRESH_IT}"
        )

    def _probe(self, interval: Interval, steps: list[Sample]) -> None:
        """Clipping also puts values back, so those at a bound are left out, but for zeros never trained."""
        last = self._history.intervals[-1].end
        clipped = self._reader.at_a_bound(last) & ((last != 0) | (self._history.joined != 0))
        correction = np.where(clipped, 0, self._history.correction)
        size = correction @ correction
        if len(steps) == 2:
            snapped = size and _snapped(interval.start, steps[0], steps[1], -correction / size)
            self._snaps = self._snaps + 1 if snapped else 0
        self._returns = self._returns + 1 if self._returned(interval, correction) else 0

    def _culprit(self, taken: float) -> str | None:
        """`taken` is the share of the last sync that was taken back."""
        self._excess += min(max(taken, -1), 1) - _SUSPECT
        if self._excess > 1 and self._others.first_holder:
            return self._others.first_holder
        if taken <= _SUSPECT or self._suspicions == _SUSPICIONS:
            return None
        self._suspicions += 1
        return None if self._copies.look() else self._others.holder()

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


def _snapped(start: Sample, first: Sample, second: Sample, back: Sample) -> bool:
    """The second step shows what training alone does. Without that, the first is just minus the sync."""
    taken = (first - start) @ back
    trained = (second - first) @ back
    return bool(taken > 0.8 and abs(taken - trained - 1) < 0.15)
