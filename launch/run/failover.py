"""The one authority on where a run's shards are. It replaces lost ones, and evens them out again."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ...protocol.custody import Custody
from ...protocol.errors import Error, StorageError, UsageError
from ...runtime import events
from ...runtime.net.addresses import split_address, tcp_address
from ..agent import messages
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from .directory import Record, RunDirectory, StorePath
from .orders import StartOrders, broker_name
from .placement import heir_host, next_move
from .routes import Routes
from .stores import new_store
from .supervision import Phase
from .supervisor import Assignment, Supervisor
from .survey import ShardAddress, Survey

REVIEW_SECONDS = 0.2
RETURN_SECONDS = 2.5  # a host whose connection was merely dropped has answered again by then
ANSWER_SECONDS = 5.0
SETTLED_SECONDS = 5.0  # a host takes its share once it has been back this long
MOVE_SECONDS = 120.0  # rounds wait while a store is copied
STRANDED_SECONDS = 60.0
_PORTS_TRIED = 64


@dataclass(eq=False)
class _Placed:
    """One of the run's broker processes, wherever it is by now."""

    index: int  # in the survey and the record
    assignment: Assignment
    store: StorePath
    seat: int | None = None  # its index in the leader's log, which numbers shards as they first arrive
    flags: list[str] = field(default_factory=list)  # that make a blank store an heir
    has_ledger: bool = False  # this store has
    is_gone: bool = False  # this store is, though its host answers


class Failover:
    """Owns the survey's shards and the record's stores once the brokers serve.

    A decision is in the record, with a higher term, before any process hears of it, and is never taken back.
    So a shard is given up only while a worker that has just answered holds a copy of every state.
    """

    def __init__(
        self,
        plan: Plan,
        run: RunDirectory,
        record: Record,
        survey: Survey,
        orders: StartOrders,
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._run = run
        self._record = record
        self._survey = survey
        self._orders = orders
        self._say = say
        self._brokers: list[_Placed] = []
        self._workers: list[Assignment] = []
        # The hosts that were found fit for a shard, and the name by which all others reached each.
        self._homes: dict[Remote, str] = {}
        self._custody = Custody([], 0, is_whole=True, is_stranded=False)
        self._last_term = 0  # that this launcher has given
        self._custody_since = 0.0
        self._stranded_since = 0.0
        self._leftovers: list[tuple[Remote, StorePath]] = []  # stores that were replaced
        self._unmovable: dict[Remote, float] = {}  # hosts to which a move failed, and when
        self._complaint = ""

    def manage(self, index: int, assignment: Assignment, store: StorePath) -> None:
        self._brokers.append(broker := _Placed(index, assignment, store))
        assignment.order = partial(self._order, broker)
        assignment.on_event = partial(self._hear, broker)

    def keep(self, supervisor: Supervisor, routes: Routes, workers: list[Assignment]) -> None:
        self._supervisor = supervisor
        self._routes = routes
        self._workers = workers
        if len({broker.assignment.remote for broker in self._brokers}) > 1:
            supervisor.spawn(self._review())

    async def _order(self, broker: _Placed) -> messages.Start:
        remote = broker.assignment.remote
        path = self._run.path_of(broker.store)
        # On a blank directory, a leader would begin another history.
        if broker.has_ledger:
            broker.is_gone = not await remote.pipe.ask(messages.HasStore(os.fsencode(path)), bool)
            if broker.is_gone:
                raise StorageError(f"{path} is gone.")
        return await self._orders.for_broker(broker.index, path, broker.flags)

    def _hear(self, broker: _Placed, event: events.ProcessEvent) -> None:
        if isinstance(event, events.Seated):
            broker.seat = event.index
            broker.has_ledger = True
        elif isinstance(event, Custody):
            self._custody_since = time.monotonic()
            if not self._custody.is_stranded:
                self._stranded_since = self._custody_since
            self._custody = event

    async def _review(self) -> None:
        while True:
            self._note_addresses()
            if self._supervisor.is_training:
                with suppress(Error, TimeoutError):  # another host has gone meanwhile
                    await (self._replace(lost) if (lost := self._lost()) else self._tidy())
            await asyncio.sleep(REVIEW_SECONDS)

    def _note_addresses(self) -> None:
        survey = self._survey
        for shard in survey.shards:
            if shard.advertise:
                self._homes[shard.remote] = split_address(shard.advertise)[0]
        afar = (survey.routes[remote] for remote in survey.remotes if remote is not survey.leader)
        self._homes[survey.leader] = split_address(next(afar))[0]

    # A lost shard

    def _lost(self) -> list[_Placed]:
        def is_lost(broker: _Placed) -> bool:
            remote = broker.assignment.remote
            is_out = self._supervisor.seconds_away(remote) >= RETURN_SECONDS and not remote.pipe.is_open
            return broker.assignment.process.phase is Phase.AWAY and (is_out or broker.is_gone)

        return list(filter(is_lost, self._brokers))

    async def _replace(self, lost: list[_Placed]) -> None:
        if obstacle := await self._obstacle(lost):
            labels = ", ".join(broker.assignment.process.label for broker in lost)
            if (text := f"The run waits for {labels}, since {obstacle}.") != self._complaint:
                self._say(text)
            self._complaint = text
            return
        self._complaint = ""
        loads = self._loads([broker for broker in self._brokers if broker not in lost])
        hosts = []
        for _ in lost:
            hosts.append(host := heir_host(loads, self._rates()))
            loads[host] += 1
        ports = await asyncio.wait_for(self._free_ports(hosts), ANSWER_SECONDS)
        if self._lost()[: len(lost)] != lost or not self._supervisor.is_training:
            return
        stores = [self._new_store(broker, host) for broker, host in zip(lost, hosts, strict=True)]
        first_term = self._record.term + 1
        self._write_down(dict(zip(lost, stores, strict=True)), first_term + len(lost) - 1)
        for term, (broker, host, port, store) in enumerate(
            zip(lost, hosts, ports, stores, strict=True), first_term
        ):
            self._say(
                f"Replacing {broker.assignment.process.label} with one on {host.name}, from workers' copies."
            )
            self._leftovers.append((broker.assignment.remote, broker.store))
            broker.flags = [f"--replace={broker.seat}", f"--term={term}"]
            broker.has_ledger = broker.is_gone = False
            self._place(broker, host, port, store)
        self._last_term = self._record.term

    async def _obstacle(self, lost: list[_Placed]) -> str | None:
        survivors = [each for each in self._brokers if each not in lost and each.has_ledger]
        if any(broker.seat is None for broker in lost):
            return "the shards had not all met yet"
        if not await self._any_answers([each.assignment.remote for each in survivors]):
            return "no other shard is left"
        if (ranks := self._custody.ranks) is None:
            return None
        holders = [
            worker.remote
            for worker in self._workers
            if worker.rank in ranks
            and worker.process.is_alive
            and worker.process.since <= self._custody_since
        ]
        return None if await self._any_answers(holders) else "no running worker has a copy of every state"

    async def _any_answers(self, remotes: list[Remote]) -> bool:
        """Where this machine is the one that is cut off, the hosts are not all missed at the same moment."""
        asking = [
            asyncio.ensure_future(remote.pipe.tell(messages.Unlisten()))
            for remote in dict.fromkeys(remotes)
            if self._supervisor.is_connected(remote)
        ]
        try:
            for answer in asyncio.as_completed(asking, timeout=ANSWER_SECONDS):
                with suppress(Error):
                    await answer
                    return True
            return False
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)

    def _rates(self) -> dict[Remote, float]:
        return self._survey.links.rates if self._survey.links else {}

    def _loads(self, brokers: list[_Placed]) -> dict[Remote, int]:
        homes = filter(self._supervisor.is_connected, self._homes)
        return {home: sum(broker.assignment.remote is home for broker in brokers) for home in homes}

    async def _free_ports(self, hosts: list[Remote]) -> list[int]:
        """Where --port has fixed the first, the next that are free."""

        async def free_port(host: Remote) -> int:
            first = self._plan.port or 0
            for port in range(first, min(first + _PORTS_TRIED, 1 << 16)) if first else ():
                with suppress(UsageError):
                    return (await host.pipe.ask(messages.Listen(port, True, False), messages.Probe)).port
            return (await host.pipe.ask(messages.Listen(0, False, False), messages.Probe)).port

        ports = [await free_port(host) for host in hosts]
        for host in hosts:
            await host.pipe.tell(messages.Unlisten())
        return ports

    def _new_store(self, broker: _Placed, host: Remote) -> StorePath:
        return new_store(self._record, host, f"shard-{broker.index}-{secrets.token_hex(3)}")

    def _write_down(self, stores: dict[_Placed, StorePath], term: int) -> None:
        record = self._record
        before = record.shards, record.term
        record.shards = [stores.get(broker, broker.store) for broker in self._brokers]
        record.term = term
        try:
            self._run.write(record)
        except StorageError as error:
            record.shards, record.term = before
            self._supervisor.fail(f"Cannot record where the shards go: {error}")
            raise

    def _place(self, broker: _Placed, host: Remote, port: int, store: StorePath) -> None:
        address = tcp_address(self._homes[host], port)
        is_beside = broker.index == 0 or host is self._survey.leader  # so workers reach it as they do that
        self._survey.shards[broker.index] = ShardAddress(
            host, f"tcp://*:{port}", None if is_beside else address
        )
        broker.store = store
        self._routes.moved(broker.index, address)
        label = f"{broker_name(broker.index)} on {host.name}"
        self._supervisor.reassign(broker.assignment, host, label, partial(self._order, broker))

    # With every shard in place

    async def _tidy(self) -> None:
        now = time.monotonic()
        if not all(
            each.assignment.process.phase is Phase.RUNNING and each.has_ledger for each in self._brokers
        ):
            self._stranded_since = now
        elif self._custody.is_stranded and now - self._stranded_since >= STRANDED_SECONDS:
            self._supervisor.fail(
                "The workers that had a copy of a lost shard's part were lost too. "
                "Resume the run, to go on from the copies on the hosts' disks."
            )
        elif self._custody.is_whole and self._custody.term >= self._last_term:
            await self._remove_leftovers()
            await self._even_out(now)

    async def _remove_leftovers(self) -> None:
        for remote, store in list(self._leftovers):
            if self._supervisor.seconds_back(remote) >= SETTLED_SECONDS:
                order = messages.Remove(os.fsencode(self._run.path_of(store)))
                self._leftovers.remove((remote, store))
                self._supervisor.tell_soon(remote, order)

    async def _even_out(self, now: float) -> None:
        def is_settled(host: Remote) -> bool:
            back = self._supervisor.seconds_back(host)
            return back >= SETTLED_SECONDS and now - back > self._unmovable.get(host, -1.0)

        loads = self._loads(self._brokers)
        if move := next_move(loads, list(filter(is_settled, loads))):
            source, target = move
            broker = [each for each in self._brokers[1:] if each.assignment.remote is source][-1]
            try:
                await self._move(broker, target)
            except (Error, TimeoutError) as error:
                self._unmovable[target] = now
                self._say(f"The shard stays on {source.name}: {str(error) or 'moving it took too long.'}")

    async def _move(self, broker: _Placed, target: Remote) -> None:
        """With its store, so that no bit changes."""
        source = broker.assignment.remote
        old = broker.store
        new = self._new_store(broker, target)
        self._say(f"Moving {broker.assignment.process.label} to {target.name}.")
        async with self._supervisor.holding(broker.assignment):
            self._leftovers.append((target, new))
            async with asyncio.timeout(MOVE_SECONDS):
                await self._supervisor.stopped(broker.assignment)
                get = messages.Get(os.fsencode(self._run.path_of(old)))
                try:
                    while pieces := await source.pipe.ask(get, list[messages.FilePiece]):
                        await target.pipe.tell(
                            messages.Put(os.fsencode(self._run.path_of(new)), pieces, True)
                        )
                finally:
                    self._supervisor.tell_soon(source, messages.EndGet(get.directory))
                (port,) = await self._free_ports([target])
            self._write_down({broker: new}, self._record.term)
            self._leftovers[-1] = source, old
            self._place(broker, target, port, new)
