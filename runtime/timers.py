"""Seconds and share per phase, as users read them."""

import time

from .stopwatch import Stopwatch


class Timers:
    """Where a worker's or a broker's time has gone. docs/api.md defines the phases."""

    def __init__(self, _stopwatch: Stopwatch | None = None) -> None:
        self._stopwatch = _stopwatch or Stopwatch(time.monotonic, "compute")

    @property
    def seconds(self) -> dict[str, float]:
        return self._stopwatch.seconds

    @property
    def shares(self) -> dict[str, float]:
        seconds = self.seconds
        total = sum(seconds.values()) or 1.0
        return {phase: spent / total for phase, spent in seconds.items()}

    def __repr__(self) -> str:
        return f"Timers({', '.join(f'{phase}={spent:.3f}' for phase, spent in self.seconds.items())})"
