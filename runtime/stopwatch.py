"""Counts seconds per phase, on a clock that it is given."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PHASES = ("compute", "encode", "send", "wait", "merge", "apply")


class Stopwatch:
    """Exactly one phase runs at a time. Any thread may read `seconds` or call `timed`.

    No phase's seconds ever fall, since they are exported as counters.
    """

    def __init__(self, clock: Callable[[], float], resting: str) -> None:
        self._clock = clock
        self._phase = resting
        self._since = clock()  # in the future while charged time is still to be made up
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @property
    def seconds(self) -> dict[str, float]:
        seconds = dict(self._seconds)
        seconds[self._phase] += max(0.0, self._clock() - self._since)
        return seconds

    def switch(self, phase: str) -> None:
        if (now := self._clock()) > self._since:
            self._seconds[self._phase] += now - self._since
            self._since = now
        self._phase = phase

    def timed(self, work: Callable[[], T]) -> tuple[T, float]:
        """The result, and the seconds to `charge`."""
        started = self._clock()
        return work(), self._clock() - started

    def charge(self, phase: str, seconds: float) -> None:
        """For work that was timed elsewhere. The current phase rests for as long, so the sum stays true."""
        self.switch(self._phase)
        self._seconds[phase] += seconds
        self._since += seconds
