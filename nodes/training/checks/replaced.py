"""Whether the weights were replaced, as by an old checkpoint, rather than trained.

Size alone proves nothing: a first step, a restarted schedule or a spike can be as large. So a jump must also
leave nothing of the weights, or lead back to where they have been, from where training sets out again.
"""

import math

import numpy as np

from .history import History, Interval, norm

_FEW = 8  # values; with fewer, chance alone often points backwards


class Replaced:
    def __init__(self, history: History) -> None:
        self._history = history
        self._suspect: Interval | None = None  # the last interval, if it jumped back

    def judge(self, interval: Interval) -> bool:
        """Of this interval or the one before."""
        suspect = self._suspect
        large = self._is_out_of_scale(interval, 3, 2)
        self._suspect = interval if large and self._jumped_back(interval) else None
        return bool(suspect and _turns_round(suspect, interval)) or (large and self._left_nothing(interval))

    def judge_last(self, interval: Interval) -> bool:
        """No training follows to confirm a suspicion."""
        history = self._history
        if not history.intervals or interval.length <= 1.5 * norm(history.correction):
            return False
        returned = any(np.array_equal(interval.end, point) for point in history.points)
        return (
            returned or self._left_nothing(interval) or (interval.steps <= 1 and self._jumped_back(interval))
        )

    def _is_out_of_scale(self, interval: Interval, factor: float, intervals: int) -> bool:
        """Training may also answer the last sync, by as much as that moved the model."""
        usual = [_scaled(earlier, interval.steps) for earlier in list(self._history.intervals)[-intervals:]]
        return interval.length > max(factor * max(usual, default=0), 1.5 * norm(self._history.correction))

    def _jumped_back(self, interval: Interval) -> bool:
        history = self._history
        if not self._is_out_of_scale(interval, 3, 2) or interval.length < 0.1 * norm(
            interval.start - history.joined
        ):
            return False
        if not (_is_wide(interval) or self._is_out_of_scale(interval, 5, 8)):
            return False
        ways = np.array(history.points) - interval.start
        lengths = np.linalg.norm(ways, axis=1)
        aimed = ways @ interval.change > 0.8 * lengths * interval.length
        return bool((aimed & (0.2 * lengths < interval.length) & (interval.length < 1.2 * lengths)).any())

    def _left_nothing(self, interval: Interval) -> bool:
        """As a new initialisation does. Growth from zero is training."""
        recent = self._history.intervals
        if len(recent) < 2 or not recent[-1].length or not self._is_out_of_scale(interval, 10, 8):
            return False
        old = norm(interval.start)
        return (
            _is_wide(interval)
            and norm(interval.end) < 3 * old
            and float(interval.end @ interval.start) < 0.3 * old**2
        )


def _turns_round(jump: Interval, then: Interval) -> bool:
    against = float(then.change @ jump.change) < -0.3 * then.length * jump.length
    return against and jump.length > 1.5 * then.length


def _is_wide(interval: Interval) -> bool:
    return bool(np.count_nonzero(interval.change) >= _FEW)


def _scaled(interval: Interval, steps: int) -> float:
    """The most that `steps` steps like these would move, by drift or by diffusion."""
    ratio = steps / interval.steps if interval.steps else 1.0
    return interval.length * max(ratio, math.sqrt(ratio))
