"""Ordering for the array work of one state, so that it needs no locks."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .host import Host

T = TypeVar("T")

MOST_THREADS = 8  # of a pool: kernels are bound by memory, so more do not help
INLINE_ELEMENTS = 32_768  # less work than this is quicker than a hand-over to another thread
NEVER_INLINE = 1 << 62  # as a job's elements: it uses the disk, and the core's thread must not wait for that


def _nothing() -> None:
    pass


@dataclass(slots=True)
class _Job:
    step: Hashable
    work: Callable[[], Any]
    elements: int
    done: Callable[[Any], None] | None
    finished: bool = False
    result: Any = None


class Lane:
    """Neighbouring jobs of one step run in parallel; steps, and all callbacks, run in order.

    A step of None is one that no other job shares. Either all jobs of a step have a callback, or none has.
    With no host, everything runs inline.
    """

    def __init__(self, host: Host | None) -> None:
        self.host = host
        self._waiting: deque[_Job] = deque()
        self._running: deque[_Job] = deque()
        self._advancing = False

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(
        self, step: Hashable, work: Callable[[], T], elements: int, done: Callable[[T], None] | None = None
    ) -> None:
        """No callback of an earlier job runs inside this call."""
        self._waiting.append(_Job(step, work, elements, done))
        if len(self._waiting) == 1 or not self._running:
            self._advance()

    def then(self, callback: Callable[[], None]) -> None:
        """Call back on the core's thread once all earlier jobs are done."""
        self.add(None, _nothing, 0, lambda _: callback())

    def _work(self, job: _Job) -> bool:
        """On another thread. If nothing waits for the job, the core's thread is spared a wake-up."""
        job.result = job.work()
        job.work = _nothing
        if job.done is None:
            job.finished = True
        return bool(job.done or self._waiting)

    def _finish(self, job: _Job) -> None:
        job.finished = True
        self._advance()

    def _advance(self) -> None:
        if self._advancing:
            return
        self._advancing = True
        waiting = self._waiting
        running = self._running
        try:
            while True:
                if running and running[0].finished:
                    job = running.popleft()
                    if job.done:
                        job.done(job.result)
                elif waiting and (not running or running[0].step == waiting[0].step is not None):
                    running.append(job := waiting.popleft())
                    if self.host and job.elements > INLINE_ELEMENTS:
                        self.host.run(partial(self._work, job), partial(self._finish, job))
                    else:
                        job.finished = True
                        job.result = job.work()
                else:
                    return
        finally:
            self._advancing = False
