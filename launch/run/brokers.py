"""A run's broker processes: where each is, on which store, and putting one somewhere else."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from ...protocol.custody import Custody
from ...protocol.errors import StorageError, UsageError
from ...runtime import events
from ...runtime.net.addresses import split_address, tcp_address
from ..agent import messages
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from .directory import Record, RunDirectory, StorePath
from .orders import StartOrders, broker_name
from .routes import Routes
from .stores import new_store
from .supervisor import Assignment, Supervisor
from .survey import ShardAddress, Survey

_PORTS_TRIED = 64


class StoreStage(Enum):
    """What the launcher knows of a store that the record names."""

    PROMISED = auto()  # to an heir that has not been started, so it does not exist yet
    USED = auto()  # a broker may have written to it
    SEATED = auto()  # and the last to start has said that it holds the log
    GONE = auto()  # though its host answers


@dataclass(eq=False)
class PlacedBroker:
    """One of the run's broker processes, wherever it is by now."""

    index: int  # in the survey and the record
    assignment: Assignment
    store: StorePath
    seat: int | None = None  # its index in the leader's log, which numbers shards as they first arrive
    flags: list[str] = field(default_factory=list)  # that make a blank store an heir
    stage: StoreStage = StoreStage.USED

    @property
    def host(self) -> Remote:
        return self.assignment.remote

    @property
    def label(self) -> str:
        return self.assignment.process.label


class Brokers:
    """Owns the survey's shards and the record's stores once the brokers serve, and hears the leader.

    A place is in the record before any process hears of it. A store that the record names is made only by
    its heir's first start, since on a blank one a broker would begin another history. That rests on what the
    launcher has done, and on no report, which may be lost with its host.
    """

    def __init__(
        self, plan: Plan, run: RunDirectory, record: Record, survey: Survey, orders: StartOrders
    ) -> None:
        self._plan = plan
        self._run = run
        self._record = record
        self._survey = survey
        self._orders = orders
        self.all: list[PlacedBroker] = []  # the leader first
        self.custody = Custody([], 0, is_whole=True, is_stranded=False)
        self.custody_since = 0.0
        self.upload_seconds = 0.0
        self.leftovers: list[tuple[Remote, StorePath]] = []  # stores that the record no longer names

    def add(self, assignment: Assignment, store: StorePath) -> None:
        self.all.append(broker := PlacedBroker(len(self.all), assignment, store))
        assignment.order = partial(self._order, broker)
        assignment.on_event = partial(self._hear, broker)

    def serve_under(self, supervisor: Supervisor, routes: Routes) -> None:
        self._supervisor = supervisor
        self._routes = routes

    @property
    def term(self) -> int:
        return self._record.term

    def path_of(self, store: StorePath) -> bytes:
        return os.fsencode(self._run.path_of(store))

    async def _order(self, broker: PlacedBroker) -> messages.Start:
        store = broker.store
        path = self._run.path_of(store)
        may_be_blank = broker.stage is StoreStage.PROMISED or store not in self._record.shards
        # The broker looks too, since a store may go between this look and its start.
        flags = broker.flags if may_be_blank else [*broker.flags, "--used"]
        order = await self._orders.for_broker(broker.index, path, flags)
        is_gone = not (may_be_blank or await broker.host.pipe.ask(messages.HasStore(os.fsencode(path)), bool))
        if store is broker.store:  # or it has been replaced meanwhile
            broker.stage = StoreStage.GONE if is_gone else StoreStage.USED
        if is_gone:
            raise StorageError(f"{path} is gone.")
        return order

    def _hear(self, broker: PlacedBroker, event: events.ProcessEvent) -> None:
        if isinstance(event, events.Seated):
            broker.seat = event.index
            broker.stage = StoreStage.SEATED
        elif isinstance(event, events.Uploads):
            self.upload_seconds = event.seconds
        elif isinstance(event, Custody):
            self.custody = event
            self.custody_since = time.monotonic()

    def homes(self) -> dict[Remote, str]:
        """The hosts that may hold a shard, and the name by which the others last reached each."""
        survey = self._survey
        for shard in survey.shards:
            if shard.advertise:
                survey.homes[shard.remote] = split_address(shard.advertise)[0]
        afar = (survey.routes[remote] for remote in survey.remotes if remote is not survey.leader)
        survey.homes[survey.leader] = split_address(next(afar))[0]
        return survey.homes

    def loads(self, without: list[PlacedBroker]) -> dict[Remote, int]:
        """The number of shards on each such host that is there."""
        hosts = [broker.host for broker in self.all if broker not in without]
        return {home: hosts.count(home) for home in filter(self._supervisor.is_connected, self.homes())}

    async def listen(self, host: Remote) -> messages.Probe:
        """On a port that a shard could have. Where --port has fixed the first, the next that is free."""
        first = self._plan.port or 0
        for port in range(first, min(first + _PORTS_TRIED, 1 << 16)) if first else ():
            with suppress(UsageError):
                return await host.pipe.ask(messages.Listen(port, True, False), messages.Probe)
        return await host.pipe.ask(messages.Listen(0, False, False), messages.Probe)

    async def free_ports(self, hosts: list[Remote]) -> list[int]:
        ports = [(await self.listen(host)).port for host in hosts]
        for host in hosts:
            await host.pipe.tell(messages.Unlisten())
        return ports

    def new_store(self, broker: PlacedBroker, host: Remote) -> StorePath:
        return new_store(self._record, host, f"shard-{broker.index}-{secrets.token_hex(3)}")

    def write_down(self, stores: dict[PlacedBroker, StorePath], term: int) -> None:
        record = self._record
        before = record.shards, record.term
        record.shards = [stores.get(broker, broker.store) for broker in self.all]
        record.term = term
        try:
            self._run.write(record)
        except StorageError as error:
            record.shards, record.term = before
            self._supervisor.fail(f"Cannot record where the shards go: {error}")
            raise

    def place(self, broker: PlacedBroker, host: Remote, port: int, store: StorePath) -> None:
        """For one that does not run, once the store is written down."""
        survey = self._survey
        homes = self.homes()
        if broker.index == 0:
            for shard in survey.shards[1:]:  # those that workers reached as they did the leader
                own = tcp_address(homes[shard.remote], split_address(shard.bind)[1])
                shard.advertise = shard.advertise or own
        address = tcp_address(homes[host], port)
        is_beside = broker.index == 0 or host is survey.leader  # so workers reach it as they do that
        survey.shards[broker.index] = ShardAddress(host, f"tcp://*:{port}", None if is_beside else address)
        self.leftovers.append((broker.host, broker.store))
        broker.store = store
        self._routes.moved(broker.index, address)
        label = f"{broker_name(broker.index)} on {host.name}"
        self._supervisor.reassign(broker.assignment, host, label, partial(self._order, broker))
