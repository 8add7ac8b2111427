"""Carry out what `Supervision` decides, through the hosts' agents."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...protocol.errors import Error
from ...runtime import events
from ..agent import messages
from ..agent.serve import ranks_in, status_at, stop_at
from ..hosts.pipe import HostLostError
from ..hosts.remote import Remote
from ..transcript import Transcript
from .supervision import (
    Ending,
    HostState,
    Phase,
    Process,
    SupervisedHost,
    Supervision,
    describe,
    retry_seconds,
)

CHECKPOINT_SECONDS = 300.0
_UNANNOUNCED_SECONDS = 2.0  # a shorter wait for the workers to end is not worth a line


@dataclass(eq=False)
class Assignment:
    """A broker or a worker, its host, and how to start it."""

    process: Process
    remote: Remote
    order: Callable[[], Awaitable[messages.Start]]
    rank: int | None = None  # of a worker
    on_event: Callable[[events.ProcessEvent], None] = lambda event: None  # a broker's


class Supervisor:
    """Owns a task for each process, which starts it again and again, and one for each host's connection.

    A process runs only while its task is in `AgentPipe.run`, so never twice at once. Workers start only while
    all brokers serve. No task outlives `close`, and an error in one is raised by the next `ending`.
    """

    def __init__(
        self,
        assignments: list[Assignment],
        transcript: Transcript,
        on_event: Callable[[events.ProcessEvent], None],
    ) -> None:
        self._brokers = [each for each in assignments if not each.process.is_worker]
        self._workers = [each for each in assignments if each.process.is_worker]
        self._transcript = transcript
        self._say = transcript.say
        self._on_event = on_event
        self._supervision = Supervision([each.process for each in assignments])
        self._hosts: dict[Remote, SupervisedHost] = {}
        self._running: dict[Assignment, str] = {}  # with the name by which its agent knows it
        self._tasks: set[asyncio.Task[None]] = set()
        self._task_error: BaseException | None = None
        self._changed = asyncio.Event()

    def keep_connected(self, remote: Remote, reconnect: Callable[[], Awaitable[None]]) -> None:
        processes = [each.process for each in self._brokers + self._workers if each.remote is remote]
        self._hosts[remote] = SupervisedHost(remote.name, processes)
        self.spawn(self._keep_connected(remote, reconnect))

    def is_connected(self, remote: Remote) -> bool:
        return self._hosts[remote].state is HostState.CONNECTED and remote.pipe.is_open

    def seconds_away(self, remote: Remote) -> float:
        host = self._hosts[remote]
        return time.monotonic() - host.since if host.state is HostState.AWAY else -1.0

    def seconds_back(self, remote: Remote) -> float:
        return time.monotonic() - self._hosts[remote].since if self.is_connected(remote) else -1.0

    @property
    def is_training(self) -> bool:
        return self._supervision.is_training

    def fail(self, reason: str) -> None:
        self._supervision.fail(reason)
        self._changed.set()

    def reassign(
        self, broker: Assignment, remote: Remote, label: str, order: Callable[[], Awaitable[messages.Start]]
    ) -> None:
        """For one that does not run."""
        self._hosts[broker.remote].processes.remove(broker.process)
        self._hosts[remote].processes.append(broker.process)
        broker.remote = remote
        broker.order = order
        broker.process.label = label
        self._changed.set()

    @asynccontextmanager
    async def holding(self, broker: Assignment) -> AsyncIterator[None]:
        """Within it, the broker may be `stopped`, and does not start."""
        broker.process.is_held = True
        try:
            yield
        finally:
            broker.process.is_held = False
            self._changed.set()

    async def stopped(self, broker: Assignment) -> None:
        if broker in self._running:
            await broker.remote.pipe.tell(messages.Terminate(self._running[broker]))
        await self._until(lambda: broker not in self._running)

    def tell_soon(self, remote: Remote, order: messages.AnyOrder) -> None:
        self.spawn(_tell_if_there(remote, order))

    def serves(self, remote: Remote) -> bool:
        """Whether all of a host's brokers do."""
        phases = {broker.process.phase for broker in self._brokers if broker.remote is remote}
        return self.is_connected(remote) and phases <= {Phase.RUNNING}

    async def start_brokers(self) -> bool:
        """Returns whether they all serve. If not, the run has failed."""
        for broker in self._brokers:
            self.spawn(self._keep_running(broker))
        await self._until(lambda: self._ending() or self._supervision.all_serve)
        return self._supervision.all_serve

    def start_workers(self) -> None:
        for worker in self._workers:
            self.spawn(self._keep_running(worker))

    async def ending(self) -> Ending:
        while not (ending := self._ending()):
            await self._until(self._ending)
        return ending

    async def finish_brokers(self, invite: str) -> None:
        """Let invited workers finish, then give the brokers time for their checkpoints."""
        supervision = self._supervision

        def is_over() -> bool:
            return supervision.has_failed or not self._alive(self._brokers)

        with suppress(Error):
            await self._wait_for_invited_workers(invite)
        supervision.dismiss_brokers()
        if supervision.all_serve and not supervision.is_stopped:
            # Unlike a signal, this tells observers that the run is over, and gives them a last pull.
            with suppress(Error, TimeoutError):
                await stop_at(invite, timeout=10)
                await self._until(is_over, seconds=30)
        for broker in self._alive(self._brokers):
            if broker.process.phase is not Phase.LEAVING:  # a signal would kill it on its way out
                self.tell_soon(broker.remote, messages.Terminate(self._running[broker]))
        await self._until(is_over, CHECKPOINT_SECONDS)

    async def end_workers(self, seconds: float) -> None:
        """The brokers go on meanwhile, and are restarted, so that a script can close its run and save."""
        self._supervision.dismiss_workers()
        if self._supervision.is_overdue(time.monotonic()):
            return

        def alive() -> str:
            return ", ".join(worker.process.label for worker in self._alive(self._workers))

        self._signal_workers("SIGTERM")
        if not await self._until(lambda: not alive(), min(seconds, _UNANNOUNCED_SECONDS)):
            if seconds > _UNANNOUNCED_SECONDS:
                self._say(f"Waiting up to {seconds:g} s for {alive()} to end.")
            if not await self._until(lambda: not alive(), seconds - _UNANNOUNCED_SECONDS):
                remedy = "To allow more time, raise --shutdown-timeout."
                self._say(f"Killing {alive()}, {seconds:g} s after SIGTERM. {remedy}", always=True)
                self._signal_workers("SIGKILL")
                await self._until(lambda: not alive(), _UNANNOUNCED_SECONDS)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def note(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                self._task_error = self._task_error or task.exception()
            self._changed.set()

        task = asyncio.create_task(work)
        task.add_done_callback(note)
        self._tasks.add(task)

    async def _keep_running(self, assignment: Assignment) -> None:
        supervision = self._supervision
        process = assignment.process
        while order := await self._next_order(assignment):
            supervision.started(process, time.monotonic())
            self._running[assignment] = order.name
            try:
                death = await assignment.remote.pipe.run(order, partial(self._hear, assignment))
            except HostLostError:
                again = supervision.lost(process, time.monotonic())
                if not again and supervision.wants(process):
                    self._say(f"{process.label} will not start again, since --restarts is 0.", always=True)
            else:
                again = supervision.died(process, death, time.monotonic())
                if again and not process.is_held:
                    self._say(f"{describe(process, death)}. Restarting it.")
                elif process.is_worker and process.is_dismissed and 0 < death.code < 128:
                    self._say(f"While ending, {describe(process, death)}.")
            del self._running[assignment]
            self._changed.set()
            if not again:
                return
        supervision.abandon(process)

    async def _next_order(self, assignment: Assignment) -> messages.Start | None:
        """Waits until the process can start. None if it is no longer wanted."""
        supervision = self._supervision
        process = assignment.process

        def can_start() -> bool:
            is_free = supervision.all_serve if process.is_worker else not process.is_held
            return is_free and self.is_connected(assignment.remote)

        def was_reassigned(order: object) -> bool:
            return assignment.order is not order

        complaint = ""
        tries = itertools.count()
        while True:
            await self._until(lambda: can_start() or not supervision.wants(process))
            if not supervision.wants(process):
                return None
            make_order = assignment.order
            try:
                order = await make_order()
            except HostLostError:
                supervision.blocked(process, time.monotonic())
            except Error as error:
                text = f"Cannot start {process.label}: {error}"
                if not process.starts:
                    raise Error(text) from None
                if text != complaint:
                    complaint = text
                    self._say(f"{text} {_effect(stalls=not process.is_worker)}. Trying again.")
                supervision.blocked(process, time.monotonic())
                await self._until(partial(was_reassigned, make_order), retry_seconds(next(tries)))
            else:
                if not was_reassigned(make_order):
                    return order if supervision.wants(process) else None

    def _hear(self, assignment: Assignment, report: messages.Output | messages.Told) -> None:
        if isinstance(report, messages.Output):
            if assignment.rank is None:
                self._transcript.broker_output(report)
            else:
                self._transcript.worker_output(assignment.rank, report)
            return
        process = assignment.process
        match report.event:
            case events.BrokerMissed():
                self._supervision.missed_broker(process)
            case events.JoinedWithoutAuto():
                self._transcript.say_once("auto", events.AUTO_HINT)
            case event if process.is_worker:  # a broker that a script starts is not the run's
                self._on_event(event)
            case events.LogLine() as line:
                self._transcript.broker_log(report.name, line)
            case events.Listening():
                self._supervision.listening(process)
            case events.Stopping(absent):
                self._supervision.stopping(time.monotonic(), absent)
            case events.StopDone(absent):
                self._supervision.stop_done(process, time.monotonic(), absent)
            case event:
                assignment.on_event(event)
        self._changed.set()

    async def _keep_connected(self, remote: Remote, reconnect: Callable[[], Awaitable[None]]) -> None:
        supervision = self._supervision
        host = self._hosts[remote]
        while True:
            await remote.pipe.lost()
            supervision.host_lost(host, time.monotonic())
            cause = await remote.disconnect()
            if remote.is_local:
                raise Error(f"The launcher's agent on this machine died. {cause}".strip())
            effect = _effect(stalls=any(broker.remote is remote for broker in self._brokers))
            self._say(f"Lost {remote.name}{f' ({cause})' if cause else ''}. {effect}. Trying to get it back.")
            for tries in itertools.count():
                await asyncio.sleep(retry_seconds(tries))
                try:
                    await reconnect()
                    break
                except Error as error:
                    await remote.disconnect()
                    if str(error) != cause:
                        cause = str(error)
                        self._say(f"{remote.name} is not back yet: {cause}")
                if reminder := supervision.reminder(host, time.monotonic()):
                    self._say(reminder)
            supervision.host_back(host, time.monotonic())
            self._say(f"{remote.name} is back.")
            self._changed.set()

    async def _wait_for_invited_workers(self, invite: str) -> None:
        announced = False
        while self._supervision.all_serve and not self._supervision.is_stopped:
            status = await status_at(invite, timeout=3)
            if status.stopping:  # the workers may hear of a stop before the launcher does
                self._supervision.stopping(time.monotonic())
            if not (ranks := ranks_in(status)):
                return
            if not announced:
                self._say(f"Waiting for the workers that are still connected ({len(ranks)}).")
            announced = True
            await asyncio.sleep(0.5)

    def _signal_workers(self, name: str) -> None:
        for remote in filter(self.is_connected, self._hosts):
            self.tell_soon(remote, messages.EndWorkers(name))

    def _alive(self, assignments: list[Assignment]) -> list[Assignment]:
        return [each for each in assignments if each in self._running]

    def _ending(self) -> Ending | None:
        if self._task_error:
            raise self._task_error
        return self._supervision.ending(time.monotonic())

    async def _until(self, condition: Callable[[], object], seconds: float = float("inf")) -> bool:
        """Looks every second too, since a condition may depend on the time. False if the time ran out."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left, 1)):
                    await self._changed.wait()
        return True


def _effect(stalls: bool) -> str:
    return "It has a shard, so the run waits for it or for its replacement" if stalls else "The others go on"


async def _tell_if_there(remote: Remote, order: messages.AnyOrder) -> None:
    with suppress(HostLostError):
        await remote.pipe.tell(order)
