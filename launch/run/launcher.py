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
from ..agent.notices import NOTICES
from ..agent.serve import ranks_in, status_at, stop_at
from ..hosts.pipe import HostLostError
from ..hosts.plan import Plan
from ..hosts.remote import Remote, raise_problems
from ..transcript import Transcript, worker_name
from .directory import RunDirectory, StorePath, new_directory
from .stores import path_of, prepare_stores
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
        self._task_error: BaseException | None = None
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
        main = asyncio.create_task(self._supervise())
        self._catch_signals(main)
        try:
            ending = await main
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

    def _catch_signals(self, main: asyncio.Task[Ending]) -> None:
        def interrupt(number: signal.Signals) -> None:
            if self._signal and number == signal.SIGINT:
                os._exit(128 + number)  # the agents clean up without us
            self._signal = self._signal or number
            main.cancel()

        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
            for number in NOTICES:
                asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)

    def _pass_on(self, notice: signal.Signals) -> None:
        for remote in self._survey.remotes:
            self._spawn(remote.notify(notice))

    async def _supervise(self) -> Ending:
        plan = self._plan
        survey = self._survey
        if self._record.shards and (plan.invite or not plan.durable):
            raise UsageError(
                f"{self.run.path} holds states, which this run would not use. Give another --dir."
            )
        await survey.take()
        raise_problems(survey.remotes)
        for note in survey.notes:
            self._say(note)
        stores = await self._open_record()
        self._ready.update(survey.remotes)

        first = max(survey.taken_ranks, default=-1) + 1
        places = [(remote, local) for remote in survey.remotes for local in range(remote.host.slots or 0)]
        workers = [self._process(worker_name(first + i), remote) for i, (remote, _) in enumerate(places)]
        names = [f"shard {index}" if index else "broker" for index in range(len(survey.shards))]
        brokers = [
            self._process(name, shard.remote) for name, shard in zip(names, survey.shards, strict=True)
        ]
        self._supervision = Supervision(brokers + workers)
        for remote in survey.remotes:
            self._spawn(self._keep_remote(remote))
        for name, shard, store, process in zip(names, survey.shards, stores, brokers, strict=False):
            self.transcript.readers[name] = partial(self._hear_broker, name)
            start = partial(self._start_broker, name, shard, store)
            self._brokers[name] = shard.remote, self._spawn(self._keep(process, shard.remote, start))
        await self._until(lambda: self._all_serve() or self._ending() is not None)

        if self._all_serve():
            self._publish(stores, first, len(workers))
            for rank, (process, (remote, local)) in enumerate(zip(workers, places, strict=True), first):
                start = partial(self._start_worker, remote, rank, local, first + len(workers))
                self._spawn(self._keep(process, remote, start))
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
            return [None] * len(self._survey.shards)
        stores = await prepare_stores(
            self.run, record, [shard.remote for shard in self._survey.shards], self._say
        )
        shutil.rmtree(self.run.fetched, ignore_errors=True)  # about to go stale
        return list(stores)

    def _publish(self, stores: list[StorePath | None], first: int, workers: int) -> None:
        self._record.shards = [store for store in stores if store]
        self.run.write(self._record)
        self.run.put(self.run.invite, self._invite(None))
        if self._plan.durable or not self._plan.is_private or not self._plan.directory:
            self.run.list_here()
        if self._survey.shards and not self._plan.is_private:
            hosts = ", ".join(shard.remote.name for shard in self._survey.shards)
            shards = f", with shards on {hosts}" if len(stores) > 1 else f" on {hosts}"
            self._say(f"The broker is at {self._survey.routes[None]}{shards}.")
        for remote in self._survey.remotes:
            if (count := remote.host.slots) and (first or not self._plan.is_private):
                ranks = f"ranks {first} to {first + count - 1}" if count > 1 else f"rank {first}"
                self._say(f"Starting {ranks} on {remote.name}.")
                first += count

    def _process(self, name: str, remote: Remote) -> Process:
        is_worker = name.startswith("rank")
        label = name if self._plan.is_private else f"{name} on {remote.name}"
        return Process(label, is_worker, self._plan.restarts if is_worker or self._plan.durable else 0)

    def _invite(self, remote: Remote | None) -> str:
        if self._plan.invite:
            return self._plan.invite
        route = self._survey.routes[remote]
        return route if self._plan.is_private else self._keys.invite(route)

    async def _start_broker(self, name: str, shard: ShardAddress, store: StorePath | None) -> messages.Death:
        argv = ["-P", "-m", "syncline.launch", "broker", f"--bind={shard.bind}", *self._plan.broker_options]
        if shard is self._survey.shards[0]:
            argv.append(f"--shards={len(self._survey.shards)}")
        else:
            argv = [word for word in argv if not word.startswith("--metrics")]
            argv += [
                f"--leader={self._survey.routes[shard.remote]}",
                f"--advertise={shard.advertise or shard.bind}",
            ]
        if store:
            argv.append(f"--dir={path_of(self.run, store)}")
        if not self._plan.is_private:
            argv.append(f"--key={await shard.remote.write_secret(f'key of {name}', self._keys.to_text())}")
        order = messages.Start(name, [messages.PYTHON, *map(os.fsencode, argv)], self._plan.environment)
        try:
            return await shard.remote.pipe.ask(order, messages.Death)
        finally:
            self._serving.discard(name)

    def _hear_broker(self, name: str, line: str) -> None:
        if line.startswith("listening on "):
            self._serving.add(name)
        elif line == "stopped by a client":
            self._supervision.stopped(time.monotonic())
        self._changed.set()

    async def _start_worker(
        self, remote: Remote, rank: int, local_rank: int, world_size: int
    ) -> messages.Death:
        variables = {
            "SYNCLINE_BROKER": f"{remote.pipe.hello.scratch}/invite",
            # A new id tells the broker to count its workers afresh, which latecomers must not do.
            "SYNCLINE_RUN": "" if self._survey.taken_ranks else self._id,
            "SYNCLINE_RANK": rank,
            "SYNCLINE_LOCAL_RANK": local_rank,
            "SYNCLINE_WORLD_SIZE": world_size,
        }
        await remote.write_secret("invite", self._invite(remote))
        own = {name: os.fsencode(str(value)) for name, value in variables.items()}
        order = messages.Start(
            worker_name(rank), remote.argv, self._plan.environment | own, remote.host.slots or 1
        )
        return await remote.pipe.ask(order, messages.Death)

    async def _keep(
        self, process: Process, remote: Remote, start: Callable[[], Awaitable[messages.Death]]
    ) -> None:
        supervision = self._supervision
        again = True
        while again:
            await self._until(
                lambda: (
                    supervision.is_stopping
                    or (
                        remote in self._ready
                        and remote.pipe.is_open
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

    async def _keep_remote(self, remote: Remote) -> None:
        while True:
            await remote.pipe.lost()
            self._ready.discard(remote)
            cause = await remote.disconnect()
            if remote.is_local:
                raise Error(f"The launcher's agent on this machine died. {cause}".strip())
            stalls = any(shard.remote is remote for shard in self._survey.shards)
            effect = "It has a shard, so the run waits for it" if stalls else "The others go on"
            self._say(f"Lost {remote.name}{f' ({cause})' if cause else ''}. {effect}. Trying to get it back.")
            attempts = 0
            while remote not in self._ready:
                await asyncio.sleep(RECONNECT_SECONDS[min(attempts, len(RECONNECT_SECONDS) - 1)])
                attempts += 1
                try:
                    await remote.connect()
                    await remote.enter(self._record.id, self._survey.files)
                    self._ready.add(remote)
                except Error as error:
                    await remote.disconnect()
                    if str(error) != cause:
                        cause = str(error)
                        self._say(f"{remote.name} is not back yet: {cause}")
            self._say(f"{remote.name} is back.")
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
        for name, (remote, task) in self._brokers.items():
            with suppress(HostLostError):
                if not self._supervision.is_stopping and not task.done():
                    await remote.pipe.tell(messages.Terminate(name))
                if remote.pipe.is_open:
                    waiting.append(task)
        if waiting:
            await asyncio.wait(waiting, timeout=CHECKPOINT_SECONDS)

    def _all_serve(self) -> bool:
        return len(self._serving) == len(self._survey.shards)

    def _ending(self) -> Ending | None:
        if self._task_error:
            raise self._task_error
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
                self._task_error = self._task_error or task.exception()
            self._changed.set()

        task = asyncio.create_task(work)
        task.add_done_callback(note)
        self._tasks.add(task)
        return task


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
