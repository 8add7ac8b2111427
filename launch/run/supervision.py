"""What to restart, and when a run is over. Events and the time go in; decisions come out."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ..agent.messages import Death

# An error this soon after a restart for an error is the script's own, and no passing fault.
QUICK_SECONDS = 60.0
REFILL_SECONDS = 600.0  # of running without a failure, for each restart that is given back
RETRY_SECONDS = (0.5, 2.0, 5.0, 10.0)  # the last is repeated
REMINDER_SECONDS = 600.0
HOST_PATIENCE_SECONDS = 600.0
STOP_PATIENCE_SECONDS = 60.0
# Less than the leader's own minute, so that the workers are ended before they lose it and raise.
STOP_SHARD_PATIENCE_SECONDS = 45.0


class Phase(Enum):
    """Where one process is."""

    STARTING = auto()  # a broker that does not serve yet
    RUNNING = auto()  # or, for a worker, about to be
    LEAVING = auto()  # a broker that was stopped, and is about to exit
    AWAY = auto()  # its host is lost, or cannot start it
    DONE = auto()
    ABANDONED = auto()


class HostState(Enum):
    """What the launcher knows of one host."""

    CONNECTED = auto()  # its agent takes orders
    AWAY = auto()  # the connection is gone, and it is tried again for as long as the run lasts


class RunStage(Enum):
    """How far a client's stop has got."""

    TRAINING = auto()
    STOPPING = auto()  # the leader waits for the workers' last steps, so what dies is still restarted
    STOPPED = auto()


@dataclass(frozen=True)
class Ending:
    code: int
    reason: str


@dataclass(eq=False)
class Process:
    label: str  # "rank 1 on gpu-box"
    is_worker: bool
    restarts_allowed: int
    restarts: int = 0  # spent on failures, and not yet given back
    starts: int = 0
    phase: Phase = field(init=False)
    since: float = 0.0  # of its last start, or of being AWAY
    is_alive: bool = False  # started, and not yet known to be gone
    healthy_seconds: float = 0.0  # run since its last failure, in starts that are over
    failures: list[tuple[float, Death]] = field(default_factory=list)
    is_dismissed: bool = False  # the launcher is ending it, so it is not restarted
    is_held: bool = False  # the launcher is moving it, so it starts again only afterwards
    missed_the_stop: bool = False  # a worker that found the broker gone

    def __post_init__(self) -> None:
        self.phase = Phase.RUNNING if self.is_worker else Phase.STARTING


@dataclass(eq=False)
class SupervisedHost:
    name: str
    processes: list[Process]
    state: HostState = HostState.CONNECTED
    since: float = 0.0  # of its state
    reminders: int = 0  # of this absence


def retry_seconds(failed_tries: int) -> float:
    """The pause before the next try at a host, or at a process that its host cannot start."""
    return RETRY_SECONDS[min(failed_tries, len(RETRY_SECONDS) - 1)]


def address_for_all(current: str, reached: Sequence[Sequence[str]]) -> str | None:
    """Given where each caller reached a broker, best first. An address that still works is kept."""
    candidates = [current, *(reached[0] if reached else [])]
    return next((each for each in candidates if reached and all(each in found for found in reached)), None)


def describe(process: Process, death: Death) -> str:
    if death.code < 0:
        name = next((known.name for known in signal.Signals if known == -death.code), f"signal {-death.code}")
        return f"{process.label} was killed by {name}"
    last_words = f" ({death.last_line})" if death.last_line and death.code else ""
    return f"{process.label} exited with code {death.code}{last_words}"


def exit_code(death: Death) -> int:
    return 128 - death.code if death.code < 0 else death.code or 1


def _end_life(process: Process, now: float) -> None:
    """A broker that never served was not healthy."""
    if process.is_alive and process.phase is Phase.RUNNING:
        process.healthy_seconds += now - process.since
    process.is_alive = False


def _stopped_without(shards: Sequence[str]) -> Ending:
    return Ending(
        1,
        f"Stopped while {', '.join(shards)} was down, so steps since the last sync are lost. "
        "Its directory is needed to resume or export.",
    )


class Supervision:
    """Owns each host's state, each process's phase and restarts, and the run's stage. The leader is first.

    Only a failure spends a restart; an outage never does. The run's first failure is final.
    Once the run has failed or is stopped, nothing starts.
    """

    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes
        self._workers = [process for process in processes if process.is_worker]
        self._brokers = [process for process in processes if not process.is_worker]
        self._failure: Ending | None = None
        self._stage = RunStage.TRAINING
        self._stage_since = 0.0
        self._absent: Sequence[str] = ()  # a shard that hangs or is cut off is down only to its leader

    @property
    def is_stopped(self) -> bool:
        return self._stage is RunStage.STOPPED

    @property
    def is_training(self) -> bool:
        """Whether the run is neither ending nor about to."""
        is_wanted = all(map(self.wants, self._brokers)) and any(map(self.wants, self._workers))
        return self._stage is RunStage.TRAINING and is_wanted

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def all_serve(self) -> bool:
        return all(broker.phase is Phase.RUNNING for broker in self._brokers)

    def is_overdue(self, now: float) -> bool:
        """Whether workers that linger after a stop have had their time."""
        return self.is_stopped and now - self._stage_since >= STOP_PATIENCE_SECONDS

    def wants(self, process: Process) -> bool:
        """Whether it should be started."""
        return not (self._failure or self.is_stopped or process.is_dismissed)

    def started(self, process: Process, now: float) -> None:
        process.phase = Phase.RUNNING if process.is_worker else Phase.STARTING
        process.since = now
        process.starts += 1
        process.is_alive = True

    def listening(self, broker: Process) -> None:
        broker.phase = Phase.RUNNING

    def blocked(self, process: Process, now: float) -> None:
        """Its host cannot start it for now. That spends no restart."""
        if process.phase is not Phase.AWAY:
            process.phase = Phase.AWAY
            process.since = now

    def host_lost(self, host: SupervisedHost, now: float) -> None:
        """What was alive there is reported to `lost`. What was only about to start is away from now on."""
        host.state = HostState.AWAY
        host.since = now
        host.reminders = 0
        for process in host.processes:
            if not process.is_alive and process.phase in (Phase.STARTING, Phase.RUNNING):
                self.blocked(process, now)

    def host_back(self, host: SupervisedHost, now: float) -> None:
        host.state = HostState.CONNECTED
        host.since = now

    def reminder(self, host: SupervisedHost, now: float) -> str | None:
        """What to say now and then of a host that stays away."""
        due = int((now - host.since) // REMINDER_SECONDS)
        if host.state is not HostState.AWAY or due <= host.reminders:
            return None
        host.reminders = due
        return f"{host.name} has been away for {(now - host.since) / 60:.0f} minutes. Still trying."

    def abandon(self, process: Process) -> None:
        """It was waiting to start, and is no longer wanted."""
        process.phase = Phase.ABANDONED

    def stopping(self, now: float, absent: Sequence[str] = ()) -> None:
        self._absent = absent
        if self._stage is RunStage.TRAINING and not any(broker.is_dismissed for broker in self._brokers):
            self._stage = RunStage.STOPPING
            self._stage_since = now

    def stop_done(self, broker: Process, now: float, absent: Sequence[str] = ()) -> None:
        broker.phase = Phase.LEAVING
        self.stopping(now)
        if self._stage is RunStage.STOPPING:
            self._stage = RunStage.STOPPED
            self._stage_since = now
        if self.is_stopped and (down := self._brokers_down() or absent):
            self._fail(_stopped_without(down))

    def missed_broker(self, worker: Process) -> None:
        worker.missed_the_stop = self._stage is not RunStage.TRAINING

    def dismiss_brokers(self) -> None:
        for broker in self._brokers:
            broker.is_dismissed = True

    def dismiss_workers(self) -> None:
        for worker in self._workers:
            worker.is_dismissed = True

    def died(self, process: Process, death: Death, now: float) -> bool:
        """Returns whether to restart it."""
        _end_life(process, now)
        if process.is_dismissed or (death.code == 0 if process.is_worker else self.is_stopped):
            process.phase = Phase.DONE
            if death.code and not process.is_worker:
                self._fail(Ending(exit_code(death), f"While stopping, {describe(process, death)}."))
            return False
        if process.missed_the_stop:
            process.phase = Phase.ABANDONED  # it was still starting when the broker ended
            return False
        self._went_down(process, Phase.RUNNING if process.is_worker else Phase.STARTING)
        if process.is_held or (process.is_worker and self._broker_is_away()):
            return True  # not its fault, so it costs nothing
        earlier = process.failures[-1][1] if process.failures else Death(0)
        process.failures.append((now, death))
        healthy_seconds = process.healthy_seconds
        process.healthy_seconds = 0.0
        process.restarts = max(process.restarts - int(healthy_seconds // REFILL_SECONDS), 0)
        # However long it took: a script that fails at its very end would be run again for ever.
        is_same = death.last_line != "" and death == earlier
        if death.code > 0 and earlier.code > 0 and (healthy_seconds < QUICK_SECONDS or is_same):
            self._give_up(process, 2, "It failed again after a restart.", now)
        elif self.is_stopped or process.restarts == process.restarts_allowed:
            spent = f"It had used up its restarts ({process.restarts}); see --restarts."
            self._give_up(process, 1, spent if process.restarts and not self.is_stopped else "", now)
        else:
            process.restarts += 1
        return self._failure is None

    def lost(self, process: Process, now: float) -> bool:
        """Its host is lost. Returns whether to start it when the host is back, which spends no restart.

        What is allowed no restarts at all must not run twice, whatever ended it.
        """
        _end_life(process, now)
        if not self.wants(process) or not process.restarts_allowed:
            process.phase = Phase.ABANDONED
            if not process.is_worker and self.wants(process):
                self._fail(Ending(1, f"Lost {process.label}, which cannot be restarted."))
            return False
        self._went_down(process, Phase.AWAY)
        process.since = now
        return True

    def ending(self, now: float) -> Ending | None:
        if self._failure:
            return self._failure
        phases = {worker.phase for worker in self._workers}
        if self._stage is RunStage.STOPPING:
            down = self._brokers_down()
            if down and Phase.RUNNING not in phases:
                return _stopped_without(down)
            if (down or self._absent) and now - self._stage_since >= STOP_SHARD_PATIENCE_SECONDS:
                return _stopped_without(down or self._absent)
        was_stopped = self._stage is not RunStage.TRAINING
        if Phase.RUNNING not in phases and (Phase.DONE in phases or was_stopped):
            lost = ", ".join(worker.label for worker in self._workers if worker.phase is not Phase.DONE)
            how = "Stopped" if was_stopped else "Finished"
            return Ending(0, f"{how} without {lost}." if lost else f"{how}.")
        if phases == {Phase.ABANDONED}:
            return Ending(1, "Lost every worker's host, and --restarts is 0.")
        if self.is_stopped:
            reason = (
                f"Stopped. Ended the workers that were still running {STOP_PATIENCE_SECONDS:.0f} s later."
            )
            return Ending(0, reason) if self.is_overdue(now) else None
        for process in self._awaited():
            if now - process.since >= HOST_PATIENCE_SECONDS:
                return Ending(
                    1, f"Gave up on {process.label} after {HOST_PATIENCE_SECONDS / 60:.0f} minutes."
                )
        return None

    def _awaited(self) -> list[Process]:
        """What is away, and holds up the run. Any one worker would do, so only the last to go counts."""
        awaited = [broker for broker in self._brokers if broker.phase is Phase.AWAY]
        away = [worker for worker in self._workers if worker.phase is Phase.AWAY]
        if away and not any(worker.phase is Phase.RUNNING for worker in self._workers):
            awaited.append(max(away, key=lambda worker: worker.since))
        return awaited

    def _went_down(self, process: Process, phase: Phase) -> None:
        process.phase = phase
        if process in self._brokers[:1] and self._stage is RunStage.STOPPING:
            self._stage = RunStage.TRAINING  # the next leader will not know of the stop

    def _brokers_down(self) -> list[str]:
        return [broker.label for broker in self._brokers if broker.phase in (Phase.STARTING, Phase.AWAY)]

    def _broker_is_away(self) -> bool:
        return not self.is_stopped and any(broker.phase is Phase.AWAY for broker in self._brokers)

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

    def fail(self, reason: str) -> None:
        self._fail(Ending(1, reason))

    def _fail(self, ending: Ending) -> None:
        self._failure = self._failure or ending
