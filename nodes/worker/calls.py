"""A worker's calls, as generators that yield what they wait for. They need no event loop."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

from ...runtime.lane import Lane
from ...runtime.stopwatch import Stopwatch

T = TypeVar("T")

Condition = Callable[[], object]
Steps: TypeAlias = Generator[Condition, None, T]
Outcome = Callable[[Any, Exception | None], None]


class Cancelled(Exception):
    """The caller stopped waiting."""


class CallProgress(Enum):
    NEW = auto()
    STARTED = auto()
    HAS_WAITED = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True)
class Call:
    steps: Steps[Any]
    done: Outcome
    timed: bool = True  # a watcher waits all the time, which says nothing about the worker
    outage_seconds: float = math.inf  # after which it fails, if that is before the client gives up
    cancelled: bool = False
    progress: CallProgress = CallProgress.NEW
    condition: Condition = lambda: True


class Calls:
    """A cancelled call ends at its next interruptible wait, so it can first let go of the caller's arrays."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._calls: list[Call] = []
        self._waking = False
        self.current: Call

    @property
    def idle(self) -> bool:
        return not self._calls

    def alone(self, call: Call) -> bool:
        return self._calls == [call]

    def start(self, call: Call) -> None:
        call.progress = CallProgress.STARTED
        self._calls.append(call)
        if call.timed:
            self._stopwatch.switch("wait")
        self.wake()

    def cancel(self, call: Call) -> None:
        """An interrupt may have come before the call was started. It ends all the same."""
        call.cancelled = True
        if call.progress is CallProgress.NEW:
            call.progress = CallProgress.ENDED
            call.done(None, Cancelled())
        self.wake()

    def abort(self, error: Exception) -> None:
        for call in list(self._calls):
            self._end(call, None, error)

    def enter(self, phase: str) -> None:
        if self.current.timed:
            self._stopwatch.switch(phase)

    def wake(self) -> None:
        """Run every call as far as it can go. Call this after anything that a condition may depend on."""
        if self._waking:
            return
        self._waking = True
        try:
            while call := self._runnable():
                self._step(call)
        finally:
            self._waking = False

    def _runnable(self) -> Call | None:
        for call in self._calls:
            if call.condition():
                return call
        return None

    def _step(self, call: Call) -> None:
        self.current = call
        try:
            call.condition = next(call.steps)
            call.progress = CallProgress.HAS_WAITED
        except StopIteration as end:
            self._end(call, end.value, None)
        except Exception as error:
            self._end(call, None, error)
        finally:
            del self.current

    def _end(self, call: Call, result: Any, error: Exception | None) -> None:
        call.progress = CallProgress.ENDED
        self._calls.remove(call)
        if call.timed and not any(other.timed for other in self._calls):
            self._stopwatch.switch("compute")
        call.done(result, error)

    def drain(self, lane: Lane) -> Steps[None]:
        """Wait, without interruption, for the jobs that are in a lane now."""
        if not lane.idle:
            passed: list[bool] = []
            lane.then(lambda: passed.append(True))
            lane.then(self.wake)
            yield lambda: passed

    def compute(self, lane: Lane, work: Callable[[], T], elements: int) -> Steps[T]:
        results: list[T] = []
        lane.add(None, work, elements, results.append)
        yield from self.drain(lane)
        return results[0]


class Turns:
    """Lets calls take turns, first come first served."""

    def __init__(self) -> None:
        self._queue: list[_Ticket] = []

    @property
    def is_free(self) -> bool:
        return not self._queue

    def queued(self) -> "_Ticket":
        return _Ticket(self._queue)


class _Ticket:
    def __init__(self, queue: list["_Ticket"]) -> None:
        self._queue = queue

    def __enter__(self) -> Condition:
        self._queue.append(self)
        return lambda: self._queue[0] is self

    def __exit__(self, *_: object) -> None:
        self._queue.remove(self)
