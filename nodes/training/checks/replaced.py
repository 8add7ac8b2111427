"""Whether the weights were replaced, as by an old checkpoint, rather than trained.

Size alone proves nothing: a first step, a restarted schedule or a spike can be as large. So a jump must also
leave nothing of the weights, or lead back to where they have been, from where training sets out again.
"""

import math

import numpy as np

from .trail import Stretch, Trail, norm

_FEW = 8  # values; with fewer, chance alone often points backwards


class Replaced:
    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self._suspect: Stretch | None = None  # the last stretch, if it jumped back

    def judge(self, stretch: Stretch) -> bool:
        """Of this stretch or the one before."""
        suspect = self._suspect
        large = self._is_out_of_scale(stretch, 3, 2)
        self._suspect = stretch if large and self._jumped_back(stretch) else None
        return bool(suspect and _turns_round(suspect, stretch)) or (large and self._left_nothing(stretch))

    def judge_last(self, stretch: Stretch) -> bool:
        """No training follows to confirm a suspicion."""
        trail = self._trail
        if not trail.stretches or stretch.length <= 1.5 * norm(trail.correction):
            return False
        returned = any(np.array_equal(stretch.end, point) for point in trail.points)
        return returned or self._left_nothing(stretch) or (stretch.steps <= 1 and self._jumped_back(stretch))

    def _is_out_of_scale(self, stretch: Stretch, factor: float, stretches: int) -> bool:
        """Training may also answer the last sync, by as much as that moved the model."""
        usual = [_scaled(earlier, stretch.steps) for earlier in list(self._trail.stretches)[-stretches:]]
        return stretch.length > max(factor * max(usual, default=0), 1.5 * norm(self._trail.correction))

    def _jumped_back(self, stretch: Stretch) -> bool:
        trail = self._trail
        if not self._is_out_of_scale(stretch, 3, 2) or stretch.length < 0.1 * norm(
            stretch.start - trail.joined
        ):
            return False
        if not (_is_wide(stretch) or self._is_out_of_scale(stretch, 5, 8)):
            return False
        ways = np.array(trail.points) - stretch.start
        lengths = np.linalg.norm(ways, axis=1)
        aimed = ways @ stretch.change > 0.8 * lengths * stretch.length
        return bool((aimed & (0.2 * lengths < stretch.length) & (stretch.length < 1.2 * lengths)).any())

    def _left_nothing(self, stretch: Stretch) -> bool:
        """As a new initialisation does. Growth from zero is training."""
        recent = self._trail.stretches
        if len(recent) < 2 or not recent[-1].length or not self._is_out_of_scale(stretch, 10, 8):
            return False
        old = norm(stretch.start)
        return (
            _is_wide(stretch)
            and norm(stretch.end) < 3 * old
            and float(stretch.end @ stretch.start) < 0.3 * old**2
        )


def _turns_round(jump: Stretch, then: Stretch) -> bool:
    against = float(then.change @ jump.change) < -0.3 * then.length * jump.length
    return against and jump.length > 1.5 * then.length


def _is_wide(stretch: Stretch) -> bool:
    return bool(np.count_nonzero(stretch.change) >= _FEW)


def _scaled(stretch: Stretch, steps: int) -> float:
    """The most that `steps` steps like these would move, by drift or by diffusion."""
    ratio = steps / stretch.steps if stretch.steps else 1.0
    return stretch.length * max(ratio, math.sqrt(ratio))
