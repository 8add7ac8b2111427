"""Start a run's brokers and workers through the hosts' agents, and keep them going."""

import asyncio
import os
import secrets
import shlex
import shutil
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...protocol.errors import Error, UsageError
from ...runtime.net.keys import Keys
from ..agent import messages
from ..agent.serve import ranks_in, status_at, stop_at
from ..hosts.pipe import HostLostError
from ..hosts.plan import Plan
from ..hosts.remote import Remote, raise_problems
from ..transcript import Transcript, worker_name
from .directory import RunDirectory, StorePath, new_directory
from .stores import path_of, shelve
from .supervision import Ending, Process, Supervision, describe
from .survey import ShardAddress, Survey

RECONNECT_SECONDS = (0.5, 2.0, 5.0, 10.0)  # the last is repeated
CHECKPOINT_SECONDS = 300.0


class Launcher:
    def __init__(self, plan: Plan, verbose: bool = True) -> None:
        self._plan = plan
        self.run = RunDirectory(Path(plan.directory) if plan.directory else new_directory())
        self.transcript = Transcript(self.run.logs, verbose)
        self.on_start: Callable[[], Awaitable[None]] | None = None
        self._say = self.transcript.say
        self._id = secrets.token_hex(8)
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._ready: set[Remote] = set()
        self._serving: set[str] = set()
        self._brokers: dict[str, tuple[Remote, asyncio.Task[None]]] = {}
        self._accident: BaseException | None = None
        self._signal: signal.Signals | None = None

    def launch(self) -> int:
        """Returns the run's exit code, once nothing of it is left."""
        self.run.claim()
        try:
            return asyncio.run(self._launch())
        finally:
            self.run.invite.unlink(missing_ok=True)
            self.run.discard_if_unused()
            self.run.unlock()
            self.transcript.close(2 if self._signal else None)

    async def _launch(self) -> int:
        self._record = self.run.read()
        self._survey = Survey(self._plan, self._record, self.transcript)
        conductor = asyncio.create_task(self._conduct())
        self._catch_signals(conductor)
        try:
            ending = await conductor
        except asyncio.CancelledError:
            assert self._signal
            ending = Ending(128 + self._signal, f"Ended by {self._signal.name}.")
        finally:
            for task in self._tasks:
                task.cancel()
            await self._survey.close()
        self._say(ending.reason, always=ending.code != 0 and not self._signal)
        if self._record.shards:
            self._say(f"To resume or export, give --dir {shlex.quote(_shown(self.run.path))}")
        return ending.code

    def _catch_signals(self, conductor: asyncio.Task[Ending]) -> None:
        def interrupt(number: signal.Signals) -> None:
            if self._signal and number == signal.SIGINT:
                os._exit(128 + number)  # the agents clean up without us
            self._signal = self._signal or number
            conductor.cancel()

        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)

    async def _conduct(self) -> Ending:
        plan = self._plan
        survey = self._survey
        if self._record.shards and (plan.invite or not plan.durable):
            raise UsageError(
                f"{self.run.path} holds states, which this run would not use. Give another --dir."
            )
        await survey.take()
        raise_problems(survey.sites)
        for note in survey.notes:
            self._say(note)
        shelves = await self._open_record()
        self._ready.update(survey.sites)

        first = max(survey.taken_ranks, default=-1) + 1
        places = [(site, local) for site in survey.sites for local in range(site.host.slots or 0)]
        workers = [self._process(worker_name(first + i), site) for i, (site, _) in enumerate(places)]
        names = [f"shard {index}" if index else "broker" for index in range(len(survey.seats))]
        brokers = [self._process(name, seat.site) for name, seat in zip(names, survey.seats, strict=True)]
        self._supervision = Supervision(brokers + workers)
        for site in survey.sites:
            self._spawn(self._keep_site(site))
        for name, seat, shelf, process in zip(names, survey.seats, shelves, brokers, strict=False):
            self.transcript.readers[name] = partial(self._hear_broker, name)
            start = partial(self._start_broker, name, seat, shelf)
            self._brokers[name] = seat.site, self._spawn(self._keep(process, seat.site, start))
        await self._until(lambda: self._all_serve() or self._ending() is not None)

        if self._all_serve():
            self._publish(shelves, first, len(workers))
            for rank, (process, (site, local)) in enumerate(zip(workers, places, strict=True), first):
                start = partial(self._start_worker, site, rank, local, first + len(workers))
                self._spawn(self._keep(process, site, start))
            if self.on_start:
                await self.on_start()
        await self._until(lambda: self._ending() is not None)
        ending = self._ending()
        assert ending
        if ending.code == 0 and self._brokers:
            await self._finish_brokers()
        return self._ending() or ending

    async def _open_record(self) -> list[StorePath | None]:
        plan = self._plan
        record = self._record
        where = _shown(self.run.path)
        command = shlex.join(word.decode(errors="replace") for word in plan.command)
        if plan.invite:
            self._say(f"Joining a run. The logs of these workers are in {where}.")
        elif record.shards:
            before = f" Its last command was: {record.command}" if record.command != command else ""
            self._say(f"Resuming the run in {where}.{before}")
        else:
            self._say(f"Starting fresh in {where}." + ("" if plan.durable else " No states will be kept."))
        record.command = command
        record.port = self._survey.port
        record.ssh_config = plan.ssh_config or record.ssh_config
        self.run.write(record)
        if not plan.invite:
            self._keys = Keys.load(self.run.key, create=True)
        if plan.invite or not plan.durable:
            return [None] * len(self._survey.seats)
        shelves = await shelve(self.run, record, [seat.site for seat in self._survey.seats], self._say)
        shutil.rmtree(self.run.fetched, ignore_errors=True)  # about to go stale
        return list(shelves)

    def _publish(self, shelves: list[StorePath | None], first: int, workers: int) -> None:
        self._record.shards = [shelf for shelf in shelves if shelf]
        self.run.write(self._record)
        self.run.put(self.run.invite, self._invite(None))
        if self._plan.durable or not self._plan.is_private or not self._plan.directory:
            self.run.list_here()
        if self._survey.seats and not self._plan.is_private:
            hosts = ", ".join(seat.site.name for seat in self._survey.seats)
            shards = f", with shards on {hosts}" if len(shelves) > 1 else f" on {hosts}"
            self._say(f"The broker is at {self._survey.routes[None]}{shards}.")
        for site in self._survey.sites:
            if (count := site.host.slots) and (first or not self._plan.is_private):
                ranks = f"ranks {first} to {first + count - 1}" if count > 1 else f"rank {first}"
                self._say(f"Starting {ranks} on {site.name}.")
                first += count

    def _process(self, name: str, site: Remote) -> Process:
        is_worker = name.startswith("rank")
        label = name if self._plan.is_private else f"{name} on {site.name}"
        return Process(label, is_worker, self._plan.restarts if is_worker or self._plan.durable else 0)

    def _invite(self, site: Remote | None) -> str:
        if self._plan.invite:
            return self._plan.invite
        route = self._survey.routes[site]
        return route if self._plan.is_private else self._keys.invite(route)

    async def _start_broker(self, name: str, seat: ShardAddress, shelf: StorePath | None) -> messages.Death:
        argv = ["-P", "-m", "syncline.launch", "broker", f"--bind={seat.bind}", *self._plan.broker_options]
        if seat is self._survey.seats[0]:
            argv.append(f"--shards={len(self._survey.seats)}")
        else:
            argv = [word for word in argv if not word.startswith("--metrics")]
            argv += [
                f"--leader={self._survey.routes[seat.site]}",
                f"--advertise={seat.advertise or seat.bind}",
            ]
        if shelf:
            argv.append(f"--dir={path_of(self.run, shelf)}")
        if not self._plan.is_private:
            argv.append(f"--key={await seat.site.keep_secret(f'key of {name}', self._keys.to_text())}")
        order = messages.Start(name, [messages.PYTHON, *map(os.fsencode, argv)], self._plan.environment)
        try:
            return await seat.site.link.ask(order, messages.Death)
        finally:
            self._serving.discard(name)

    def _hear_broker(self, name: str, line: str) -> None:
        if line.startswith("listening on "):
            self._serving.add(name)
        elif line == "stopped by a client":
            self._supervision.stopped(time.monotonic())
        self._changed.set()

    async def _start_worker(
        self, site: Remote, rank: int, local_rank: int, world_size: int
    ) -> messages.Death:
        variables = {
            "SYNCLINE_BROKER": f"{site.link.hello.scratch}/invite",
            # A new id tells the broker to count its workers afresh, which latecomers must not do.
            "SYNCLINE_RUN": "" if self._survey.taken_ranks else self._id,
            "SYNCLINE_RANK": rank,
            "SYNCLINE_LOCAL_RANK": local_rank,
            "SYNCLINE_WORLD_SIZE": world_size,
        }
        await site.keep_secret("invite", self._invite(site))
        own = {name: os.fsencode(str(value)) for name, value in variables.items()}
        order = messages.Start(
            worker_name(rank), site.argv, self._plan.environment | own, site.host.slots or 1
        )
        return await site.link.ask(order, messages.Death)

    async def _keep(
        self, process: Process, site: Remote, start: Callable[[], Awaitable[messages.Death]]
    ) -> None:
        supervision = self._supervision
        again = True
        while again:
            await self._until(
                lambda: (
                    supervision.is_stopping
                    or (
                        site in self._ready
                        and site.link.is_open
                        and (not process.is_worker or self._all_serve())
                    )
                )
            )
            if supervision.is_stopping:
                supervision.lost(process, time.monotonic())
                break
            supervision.started(process, time.monotonic())
            try:
                death = await start()
            except HostLostError:
                again = supervision.lost(process, time.monotonic())
            else:
                again = supervision.died(process, death, time.monotonic())
                if again:
                    self._say(f"{describe(process, death)}. Restarting it.")
            self._changed.set()

    async def _keep_site(self, site: Remote) -> None:
        while True:
            await site.link.lost()
            self._ready.discard(site)
            cause = await site.disconnect()
            if site.is_local:
                raise Error(f"The launcher's agent on this machine died. {cause}".strip())
            stalls = any(seat.site is site for seat in self._survey.seats)
            effect = "It has a shard, so the run waits for it" if stalls else "The others go on"
            self._say(f"Lost {site.name}{f' ({cause})' if cause else ''}. {effect}. Trying to get it back.")
            attempts = 0
            while site not in self._ready:
                await asyncio.sleep(RECONNECT_SECONDS[min(attempts, len(RECONNECT_SECONDS) - 1)])
                attempts += 1
                try:
                    await site.connect()
                    await site.enter(self._record.id, self._survey.files)
                    self._ready.add(site)
                except Error as error:
                    await site.disconnect()
                    if str(error) != cause:
                        cause = str(error)
                        self._say(f"{site.name} is not back yet: {cause}")
            self._say(f"{site.name} is back.")
            self._changed.set()

    async def _finish_brokers(self) -> None:
        """Let invited workers finish, then give the brokers time for their checkpoints."""
        announced = False
        with suppress(Error):
            while self._all_serve() and not self._supervision.is_stopping:
                status = await status_at(self._invite(None), timeout=3)
                if status.stopping:  # the workers hear of a stop before the launcher does
                    self._supervision.stopped(time.monotonic())
                if not (ranks := ranks_in(status)):
                    break
                if not announced:
                    self._say(f"Waiting for the workers that are still connected ({len(ranks)}).")
                announced = True
                await asyncio.sleep(0.5)
        self._supervision.dismiss_brokers()
        if self._all_serve() and not self._supervision.is_stopping:
            # Unlike a signal, this tells observers that the run is over, and gives them a last pull.
            with suppress(Error, TimeoutError):
                await stop_at(self._invite(None), timeout=10)
                # A signal would kill a process that is already on its way out.
                await asyncio.wait([task for _, task in self._brokers.values()], timeout=30)
        waiting = []
        for name, (site, task) in self._brokers.items():
            with suppress(HostLostError):
                if not self._supervision.is_stopping and not task.done():
                    await site.link.tell(messages.Terminate(name))
                if site.link.is_open:
                    waiting.append(task)
        if waiting:
            await asyncio.wait(waiting, timeout=CHECKPOINT_SECONDS)

    def _all_serve(self) -> bool:
        return len(self._serving) == len(self._survey.seats)

    def _ending(self) -> Ending | None:
        if self._accident:
            raise self._accident
        return self._supervision.ending(time.monotonic())

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._changed.wait()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def note(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self._accident = self._accident or task.exception()
            self._changed.set()

        task = asyncio.create_task(work)
        task.add_done_callback(note)
        self._tasks.add(task)
        return task


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
