"""When a training loop's next sync is due. It is told the time, and has no clock."""

import math
import numbers
import re

from ...protocol.errors import UsageError

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s|min|m|h)")


class Cadence:
    def __init__(self, every: int | str) -> None:
        self._every_steps, self._every_seconds = _parse(every)
        self.steps = 0  # since the last restart
        self._deadline = math.inf
        self._last_step_ended = 0.0
        self._last_step_seconds = 0.0

    def restart(self, now: float) -> None:
        self.steps = 0
        self._deadline = now + self._every_seconds
        self._last_step_ended = now

    def step(self, now: float) -> bool:
        """Count a step that ended at `now`, and say whether a sync is due."""
        self.steps += 1
        seconds = now - self._last_step_ended
        # The shorter of two steps, so that one pause (an evaluation, say) is not taken for slowness.
        usual = min(seconds, self._last_step_seconds)
        self._last_step_ended = now
        self._last_step_seconds = seconds
        if usual * 10 > self._every_seconds:
            # If a slow worker's next step would overrun the interval, it waits, and not all the others.
            now += usual
        return self.steps >= self._every_steps or now >= self._deadline

    def enough_steps(self) -> bool:
        return self.steps >= self._every_steps


def _parse(every: object) -> tuple[float, float]:
    if isinstance(every, numbers.Integral) and not isinstance(every, bool) and int(every) > 0:
        return int(every), math.inf
    if isinstance(every, str) and len(text := every.strip().lower()) <= 20:
        if text.isdecimal() and int(text) > 0:  # as it comes from a command line
            return int(text), math.inf
        if (match := _DURATION.fullmatch(text)) and float(match[1]) > 0:
            return math.inf, float(match[1]) * _SECONDS[match[2]]
    raise UsageError(
        f"every={every!r} is neither a number of steps nor a time. "
        'Use a positive integer such as 50, or a time such as "500ms", "10s" or "2m".'
    )
