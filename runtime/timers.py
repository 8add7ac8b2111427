"""Seconds and share per phase."""

import time
from collections.abc import Callable

PHASES = ("compute", "encode", "send", "wait", "merge", "apply")


class Timers:
    """Where a worker's or a broker's time has gone. docs/api.md defines the phases."""

    def __init__(self, _clock: Callable[[], float] = time.monotonic, _resting: str = "compute") -> None:
        self._clock, self._phase = _clock, _resting
        self._since = _clock()
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @property
    def seconds(self) -> dict[str, float]:
        seconds = dict(self._seconds)
        seconds[self._phase] = max(0.0, seconds[self._phase] + self._clock() - self._since)
        return seconds

    @property
    def shares(self) -> dict[str, float]:
        seconds = self.seconds
        total = sum(seconds.values()) or 1.0
        return {phase: spent / total for phase, spent in seconds.items()}

    def __repr__(self) -> str:
        return f"Timers({', '.join(f'{phase}={spent:.3f}' for phase, spent in self.seconds.items())})"

    def _switch(self, phase: str) -> None:
        now = self._clock()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def _charge(self, phase: str, seconds: float) -> None:
        """Move time from the current phase, for work that was timed elsewhere."""
        self._seconds[phase] += seconds
        self._seconds[self._phase] -= seconds
