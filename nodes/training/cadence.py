"""When a training loop's next sync is due. It is told the time, and has no clock."""

import math
import numbers
import re

from ...protocol.errors import UsageError

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_NEVER = 10**15  # steps or seconds; a message can hold it
_DURATION = re.compile(r"(\d+\.?\d*|\.\d+) *(ms|s|min|m|h)")


class Cadence:
    """An interval, in steps or in seconds, that fragments divide into slots."""

    def __init__(self, steps: int, seconds: float) -> None:
        self._interval_steps = steps
        self._interval_seconds = seconds or math.inf
        self._every_steps = self._every_seconds = math.inf  # of this slot
        self.steps = 0  # since the last restart
        self._skipped = 0
        self._deadline = math.inf
        self._last_step_ended = 0.0
        self._last_step_seconds = 0.0

    def restart(self, now: float, slot: int = 0, slots: int = 1) -> None:
        steps = self._interval_steps
        self._every_steps = (slot + 1) * steps // slots - slot * steps // slots or math.inf
        self._every_seconds = self._interval_seconds / slots
        self.steps = self._skipped = 0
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

    @property
    def phase(self) -> int:
        """The steps that this interval has had, if it is one of steps and not over."""
        return self._skipped + self.steps if self.steps < self._every_steps < math.inf else 0

    def skip(self, steps: int) -> None:
        """An earlier process took this many of the interval's steps."""
        if steps < self._every_steps:
            self._skipped = steps
            self._every_steps -= steps

    def enough_steps(self) -> bool:
        return self.steps >= self._every_steps


def parse_interval(every: object) -> tuple[int, float]:
    """Steps and seconds, of which one is 0."""
    if isinstance(every, numbers.Integral) and not isinstance(every, bool) and int(every) > 0:
        return min(int(every), _NEVER), 0.0
    if isinstance(every, str) and len(text := every.strip().lower()) <= 20:
        if text.isdecimal() and int(text) > 0:  # as it comes from a command line
            return min(int(text), _NEVER), 0.0
        if (match := _DURATION.fullmatch(text)) and float(match[1]) > 0:
            return 0, min(float(match[1]) * _SECONDS[match[2]], _NEVER)
    raise UsageError(
        f"every={every!r} is neither a number of steps nor a time. "
        'Use a positive integer such as 50, or a time such as "500ms", "10s" or "2m".'
    )
