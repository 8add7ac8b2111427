"""The run of a group's first process, which alone talks to the broker."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from ....protocol.errors import Error, UsageError
from ....runtime.ranks import is_nested, rank, world_size
from ...adapters.optimizers import Copies
from ...adapters.torch_groups import Group
from ...adapters.torch_head import HeadAdapter
from ..crew import Crew
from ..run import Run, RunSettings
from ..saving.saver import Footing
from ..tally import as_count
from .talk import Arrival, LeaveRun, Outcome, Restore, broken_error

T = TypeVar("T")


class _Others(Enum):
    """Where the group's other processes are."""

    AWAY = auto()  # in the script
    LISTENING = auto()
    UNKNOWN = auto()  # a call was cut short


class HeadRun(Run):
    def __init__(self, adapter: HeadAdapter, settings: RunSettings, group: Group) -> None:
        self._group = group
        self._crew = Crew(0, group.size, self._together)
        self._others = _Others.AWAY
        self._arrivals: list[Arrival] = []
        self._shown_stopping = False
        self._prepare(adapter, settings)
        self._together("join", self._begin)

    @property
    def stopping(self) -> bool:
        """All processes must leave at the same step, so it changes only in a call."""
        return super().stopping if self._others is _Others.LISTENING else self._shown_stopping

    def step(self, samples: float = 1, loss: Any = None) -> bool:
        self._require_open()
        own = as_count(samples)
        return self._together("step", lambda: Run.step(self, own + self._samples_of_others(), loss))

    def _samples_of_others(self) -> float:
        return sum(arrival.samples for arrival in self._arrivals)

    def sync(self) -> int:
        self._require_open()
        return self._together("sync", super().sync)

    def close(self, wait: bool | None = None) -> None:
        if self._is_open:
            self._together("close", partial(super().close, wait))

    def _together(self, call: str, work: Callable[[], T]) -> T:
        if self._others is _Others.LISTENING:
            return work()
        self._refuse_forked_child()
        if self._others is _Others.UNKNOWN:
            raise broken_error()
        self._others = _Others.UNKNOWN
        self._arrivals = [self._group.hear(Arrival, other) for other in self._group.others]
        self._sigterm.heard |= any(arrival.heard_sigterm for arrival in self._arrivals)
        self._others = _Others.LISTENING
        try:
            _require_alike(call, self._arrivals)
            result = work()
        except (Error, SystemExit) as error:
            self._conclude(None, type(error).__name__, str(error))
            raise
        except BaseException:
            self._others = _Others.UNKNOWN
            raise
        self._conclude(result)
        return result

    def _conclude(self, result: object, error: str = "", text: str = "") -> None:
        tally = self._tally
        self._shown_stopping = self.stopping
        self._others = _Others.UNKNOWN
        standing = tally.version, tally.merged, tally.progress.value, tally.progress.own
        self._group.tell_all(Outcome(*standing, self._shown_stopping, self._saver.saves, result, error, text))
        self._others = _Others.AWAY

    def _count_workers(self) -> tuple[int, int]:
        """A count that is of processes, as one that was given may be, needs a seat for each of them."""
        if is_nested() and "workers" not in self._settings.options:
            return max(1, world_size() // self._group.size), 1
        return super()._count_workers()[0], len({rank(), *(arrival.rank for arrival in self._arrivals)})

    def _restore(self, start: Footing, copies: Copies) -> None:
        for other, arrival in zip(self._group.others, self._arrivals, strict=True):
            self._group.tell(Restore(start, arrival.rank == rank()), other)
        super()._restore(start, copies)

    def _leave(self) -> None:
        if self._others is _Others.LISTENING:
            self._group.tell_all(LeaveRun(self._sigterm.heard))
        super()._leave()


def _require_alike(call: str, arrivals: list[Arrival]) -> None:
    for number, arrival in enumerate(arrivals, 1):
        if arrival.call != call:
            raise UsageError(
                f"Process 0 of this group called {call}, but process {number} called {arrival.call}. "
                "They are one worker, so all must draw batches and call step, sync and close alike."
            )
