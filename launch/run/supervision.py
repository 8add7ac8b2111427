"""What to restart, and when a run is over. Events and the time go in; decisions come out."""

import signal
from dataclasses import dataclass, field
from enum import Enum, auto

from ...protocol.errors import UnreachableError
from ..agent.messages import Death

# An error this soon after a restart for an error is the script's own, and no passing fault.
QUICK_SECONDS = 60.0
HOST_PATIENCE_SECONDS = 600.0
STOP_PATIENCE_SECONDS = 60.0


class Phase(Enum):
    RUNNING = auto()  # or about to be
    AWAY = auto()  # its host is lost
    DONE = auto()
    ABANDONED = auto()


@dataclass(frozen=True)
class Ending:
    code: int
    reason: str


@dataclass
class Process:
    label: str  # "rank 1 on gpu-box"
    is_worker: bool
    restarts_allowed: int
    restarts: int = 0
    phase: Phase = Phase.RUNNING
    since: float = 0.0
    failures: list[tuple[float, Death]] = field(default_factory=list)


def describe(process: Process, death: Death) -> str:
    if death.code < 0:
        name = next((known.name for known in signal.Signals if known == -death.code), f"signal {-death.code}")
        return f"{process.label} was killed by {name}"
    last_words = f" ({death.last_line})" if death.last_line and death.code else ""
    return f"{process.label} exited with code {death.code}{last_words}"


def exit_code(death: Death) -> int:
    return 128 - death.code if death.code < 0 else death.code or 1


class Supervision:
    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes
        self._workers = [process for process in processes if process.is_worker]
        self._failure: Ending | None = None
        self._stopped_at: float | None = None
        self._brokers_dismissed = False

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at is not None

    def started(self, process: Process, now: float) -> None:
        process.phase = Phase.RUNNING
        process.since = now

    def stopped(self, now: float) -> None:
        """A client has stopped the broker."""
        if self._stopped_at is None and not self._brokers_dismissed:
            self._stopped_at = now

    def dismiss_brokers(self) -> None:
        """The workers are done, and the brokers are about to be told to end."""
        self._brokers_dismissed = True

    def died(self, process: Process, death: Death, now: float) -> bool:
        """Returns whether to restart it."""
        if death.code == 0 if process.is_worker else self.is_stopping or self._brokers_dismissed:
            process.phase = Phase.DONE
            if death.code and not process.is_worker:
                self._fail(Ending(exit_code(death), f"While stopping, {describe(process, death)}."))
            return False
        if self.is_stopping and UnreachableError.__name__ in death.last_line:
            process.phase = Phase.ABANDONED  # it was still starting when the broker ended
            return False
        if process.is_worker and self._broker_is_away():
            return True  # not its fault, so it costs nothing
        earlier = process.failures[-1][1] if process.failures else Death(0)
        process.failures.append((now, death))
        is_same = death.last_line != "" and death == earlier
        if death.code > 0 and earlier.code > 0 and (now - process.since < QUICK_SECONDS or is_same):
            self._give_up(process, 2, "It failed again after a restart.", now)
        elif self.is_stopping or process.restarts == process.restarts_allowed:
            spent = f"It had used up its restarts ({process.restarts}); see --restarts."
            self._give_up(process, 1, spent if process.restarts and not self.is_stopping else "", now)
        else:
            process.restarts += 1
        return self._failure is None

    def lost(self, process: Process, now: float) -> bool:
        """Its host is lost. Returns whether to restart it when the host is back."""
        if self.is_stopping or process.restarts == process.restarts_allowed:
            process.phase = Phase.ABANDONED
            if not process.is_worker and not self.is_stopping:
                self._fail(Ending(1, f"Lost {process.label}, which cannot be restarted."))
            return False
        process.restarts += 1
        process.phase = Phase.AWAY
        process.since = now
        return True

    def ending(self, now: float) -> Ending | None:
        if self._failure:
            return self._failure
        phases = {worker.phase for worker in self._workers}
        if Phase.RUNNING not in phases and (Phase.DONE in phases or self.is_stopping):
            lost = ", ".join(worker.label for worker in self._workers if worker.phase is not Phase.DONE)
            how = "Stopped" if self.is_stopping else "Finished"
            return Ending(0, f"{how} without {lost}." if lost else f"{how}.")
        if phases == {Phase.ABANDONED}:
            return Ending(1, "Lost every worker's host.")
        if self._stopped_at is not None:
            overdue = now - self._stopped_at >= STOP_PATIENCE_SECONDS
            reason = (
                f"Stopped. Ended the workers that were still running {STOP_PATIENCE_SECONDS:.0f} s later."
            )
            return Ending(0, reason) if overdue else None
        for process in self._processes:
            is_needed = not process.is_worker or Phase.RUNNING not in phases
            if is_needed and process.phase is Phase.AWAY and now - process.since >= HOST_PATIENCE_SECONDS:
                return Ending(
                    1, f"Gave up on {process.label} after {HOST_PATIENCE_SECONDS / 60:.0f} minutes."
                )
        return None

    def _broker_is_away(self) -> bool:
        away = any(not process.is_worker and process.phase is Phase.AWAY for process in self._processes)
        return away and not self.is_stopping

    def _give_up(self, process: Process, failures: int, why: str, now: float) -> None:
        """One failure often brings others after it, so the first of the recent ones is the cause."""
        when, death = process.failures[-failures]
        culprit = process
        for other in self._processes:
            for then, failure in other.failures:
                # What was killed and is back at work is no cause.
                is_suspect = other is not process and other.phase is not Phase.DONE and failure.code > 0
                if is_suspect and now - QUICK_SECONDS <= then < when:
                    when = then
                    death = failure
                    culprit = other
        if culprit is not process:
            why = f"Then {describe(process, process.failures[-1][1])}."
        self._fail(Ending(exit_code(death), f"The run failed: {describe(culprit, death)}. {why}".strip()))

    def _fail(self, ending: Ending) -> None:
        self._failure = self._failure or ending
