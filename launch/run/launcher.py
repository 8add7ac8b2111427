"""A run from its command to its exit code: check the hosts, start it, and end it in order."""

import asyncio
import os
import shlex
import shutil
import signal
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from ...protocol.errors import UsageError
from ...runtime.events import ProcessEvent
from ...runtime.net.keys import Keys
from ..agent.messages import CopiesPlace
from ..agent.notices import NOTICES
from ..hosts.plan import Plan
from ..hosts.remote import Remote, raise_problems
from ..transcript import Transcript, worker_name
from .brokers import Brokers
from .directory import RunDirectory, StorePath, new_directory
from .failover import Failover
from .levelling import Levelling
from .orders import StartOrders, broker_name
from .ranks import Places
from .routes import Routes
from .stores import copies_of, prepare_stores
from .supervision import Ending, Process
from .supervisor import Assignment, Supervisor
from .survey import Survey


class Launcher:
    """Owns a run's directory, its transcript, and through the survey its hosts. Used once.

    It holds the directory's lock for as long as any process of the run may live. The invite exists only
    while brokers serve, and the record names only stores that brokers have served from. However the run
    ends, the workers end before the brokers do.
    """

    def __init__(self, plan: Plan, verbose: bool = True) -> None:
        self._plan = plan
        self.run = RunDirectory(Path(plan.directory) if plan.directory else new_directory())
        self.transcript = Transcript(self.run.logs, verbose)
        self.on_start: Callable[[], Awaitable[None]] | None = None
        self.on_event: Callable[[ProcessEvent], None] = lambda event: None  # a worker's
        self._say = self.transcript.say
        self._supervisor: Supervisor | None = None  # from the moment that the hosts are ready
        self._signal: signal.Signals | None = None  # the first to arrive

    def launch(self) -> int:
        """Returns the run's exit code, once nothing of it is left."""
        self.run.claim()
        try:
            return asyncio.run(self._launch())
        finally:
            self.run.release()
            self.transcript.wait(1 if self._signal else None)

    async def _launch(self) -> int:
        self._record = self.run.read()
        self._survey = Survey(self._plan, self._record)
        main = asyncio.create_task(self._start_and_supervise())
        self._catch_signals(main)
        try:
            ending = await main
        except asyncio.CancelledError:
            assert self._signal
            ending = Ending(128 + self._signal, f"Ended by {self._signal.name}.")
        finally:
            if self._supervisor:
                await self._supervisor.end_workers(self._plan.shutdown_seconds)
                await self._supervisor.close()
            await self._survey.close()
        self._say(ending.reason, always=ending.code != 0 and not self._signal)
        if ending.code:
            self.run.note_failure(ending.reason)
        if self._record.shards:
            self._say(f"To resume or export, give --dir {shlex.quote(_shown(self.run.path))}")
        return ending.code

    def _catch_signals(self, main: asyncio.Task[Ending]) -> None:
        def interrupt(number: signal.Signals) -> None:
            if self._signal is None:
                self._signal = number
                main.cancel()
            elif number == signal.SIGINT:  # other signals often come twice by accident
                os._exit(128 + number)  # the agents clean up without us

        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
            for number in NOTICES:
                asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)

    def _pass_on(self, notice: signal.Signals) -> None:
        if self._supervisor:
            for remote in self._survey.remotes:
                self._supervisor.spawn(remote.notify(notice))

    async def _start_and_supervise(self) -> Ending:
        plan = self._plan
        survey = self._survey
        await self._check_hosts()
        self._places = places = Places(plan, survey)
        await places.claim_through(survey.remotes[0])
        self._open_record()
        keys = None if plan.invite else Keys.load(self.run.key, create=True)
        orders = StartOrders(plan, survey, None if plan.is_private else keys, places.run_id)
        stores = await self._open_stores()
        brokers = self._brokers(orders, stores)
        workers = self._workers(orders)
        placed = Brokers(plan, self.run, self._record, survey, orders)
        for index, store in enumerate(stores):
            placed.add(brokers[index], store)
        self._supervisor = supervisor = Supervisor(brokers + workers, self.transcript, self.on_event)
        self._routes = Routes(plan, survey, orders, supervisor, self._say)
        for remote in survey.remotes:
            supervisor.keep_connected(remote, partial(self._reconnect, remote))

        if await supervisor.start_brokers():
            self._publish(stores, orders.invite(None))
            supervisor.start_workers()
            self._routes.keep(partial(self.run.put, self.run.invite))
            if len({broker.host for broker in placed.all}) > 1:
                placed.serve_under(supervisor, self._routes)
                levelling = Levelling(placed, survey, supervisor, self._say)
                supervisor.spawn(Failover(placed, workers, supervisor, levelling, self._say).keep())
            if not plan.invite:
                supervisor.spawn(places.hold_here(str(self.run.invite)))
            if self.on_start:
                await self.on_start()
        ending = await supervisor.ending()
        if ending.code == 0 and survey.shards:
            await supervisor.finish_brokers(orders.invite(None))
            return await supervisor.ending()  # a last checkpoint may have failed
        return ending

    async def _reconnect(self, remote: Remote) -> None:
        await self._survey.prepare(remote)
        await self._routes.rejoin(remote)
        await self._places.claim_through(remote)

    async def _check_hosts(self) -> None:
        if self._record.shards and (self._plan.invite or not self._plan.durable):
            raise UsageError(
                f"{self.run.path} holds states, which this run would not use. Give another --dir."
            )
        await self._survey.take()
        if self._record.shards and not all(remote.pipe.is_open for remote in self._survey.remotes):
            self._say("To resume without a host that is gone for good, leave it out of the hosts.")
        raise_problems(self._survey.remotes)
        for note in self._survey.notes:
            self._say(note)

    def _open_record(self) -> None:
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
        used = filter(None, (copies_of(plan, record, remote) for remote in self._survey.remotes))
        record.copies = list({(place.disk, place.path): place for place in (*record.copies, *used)}.values())
        self.run.write(record)

    async def _open_stores(self) -> list[StorePath]:
        """One for each shard, or none if the run keeps no states."""
        if self._plan.invite or not self._plan.durable:
            return []
        remotes = [shard.remote for shard in self._survey.shards]
        stores = await prepare_stores(self.run, self._record, remotes, self._survey.remotes, self.transcript)
        shutil.rmtree(self.run.fetched, ignore_errors=True)  # about to go stale
        return stores

    def _brokers(self, orders: StartOrders, stores: list[StorePath]) -> list[Assignment]:
        brokers = []
        restarts = self._plan.restarts if stores else 0
        for index, shard in enumerate(self._survey.shards):
            process = Process(self._label(broker_name(index), shard.remote), False, restarts)
            directory = self.run.path_of(stores[index]) if stores else None
            brokers.append(Assignment(process, shard.remote, partial(orders.for_broker, index, directory)))
        return brokers

    def _workers(self, orders: StartOrders) -> list[Assignment]:
        workers = []
        for rank, (remote, local_rank) in enumerate(self._places, self._places.first_rank):
            process = Process(self._label(worker_name(rank), remote), True, self._plan.restarts)
            order = partial(
                orders.for_worker, remote, rank, local_rank, self._places.world_size, self._copies(remote)
            )
            workers.append(Assignment(process, remote, order, rank))
        return workers

    def _copies(self, remote: Remote) -> CopiesPlace | None:
        if not (place := copies_of(self._plan, self._record, remote)):
            return None
        is_listed = any(each.over_ssh for each in self._survey.remotes)
        return CopiesPlace(os.fsencode(self.run.path_of(place)), is_listed)

    def _label(self, name: str, remote: Remote) -> str:
        return name if self._plan.is_private else f"{name} on {remote.name}"

    def _publish(self, stores: list[StorePath], invite: str) -> None:
        plan = self._plan
        survey = self._survey
        self._record.shards = stores
        self.run.write(self._record)
        self.run.put(self.run.invite, invite)
        if plan.durable or not plan.is_private or not plan.directory:
            self.run.list_here()
        if survey.shards and not plan.is_private:
            hosts = ", ".join(shard.remote.name for shard in survey.shards)
            shards = f", with shards on {hosts}" if len(survey.shards) > 1 else f" on {hosts}"
            self._say(f"The broker is at {survey.routes[None]}{shards}.")
        first = self._places.first_rank
        for remote in survey.remotes:
            if (count := remote.host.slots) and (first or not plan.is_private):
                ranks = f"ranks {first} to {first + count - 1}" if count > 1 else f"rank {first}"
                self._say(f"Starting {ranks} on {remote.name}.")
                first += count


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
