"""A few numbers that two workers share only if their first steps were the same. The leader compares them."""

from functools import cache

import numpy as np

from ....protocol.messages import SKETCH_VALUES
from ...adapters.operations import Sample
from .history import Interval, Picked, WeightReader, norm

_LAST_STEP = 8  # a fixed step, since workers that sync by the clock put different steps into a delta
_ATTEMPTS = 8


class Sketch:
    """Of steps 2 to 8, or of the first whole interval that tells. Many first steps ignore the data."""

    def __init__(self, reader: WeightReader) -> None:
        self._reader = reader
        self._steps = 0
        self._picks: list[Picked | None] = []
        self._attempts = _ATTEMPTS

    @property
    def wants_step(self) -> bool:
        return self._steps < _LAST_STEP and self._attempts == _ATTEMPTS

    def step(self) -> None:
        self._steps += 1
        if self._steps in (1, _LAST_STEP):
            self._picks.append(self._reader.pick())

    def judge(self, interval: Interval, closing: bool) -> list[float]:
        """The sketch, once, and otherwise nothing."""
        if not self._attempts:
            return []
        self._attempts -= 1
        marks = [self._reader.fetch(picked) for picked in self._picks if picked]
        self._picks = []
        start = marks[0] if marks and not (closing and interval.steps == 1) else interval.start
        change = (marks[1] if len(marks) == 2 else interval.end) - start
        if not _depends_on_the_data(change, start):
            return []
        self._attempts = 0
        return [float(value) for value in _directions(len(change)) @ change]


def _depends_on_the_data(change: Sample, weights: Sample) -> bool:
    """Weight decay alone does not, and neither do steps that clipping or Adam's start made all one size."""
    sizes = abs(change[change != 0])
    if not sizes.size or not np.isfinite(sizes).all() or sizes.min() > 0.9 * sizes.max():
        return False
    return bool(change @ weights > -0.999 * norm(change) * norm(weights) or not weights.any())


@cache
def _directions(size: int) -> Sample:
    # The same on every machine and in every release, which a random generator does not promise.
    return np.sin(np.arange(1.0, SKETCH_VALUES * size + 1).reshape(SKETCH_VALUES, size) ** 2)
