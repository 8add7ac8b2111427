"""Brokers and workers: the shells that put the real cores on the simulated clock, network and disks."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from syncline.nodes.broker.core import BrokerConfig, BrokerCore
from syncline.nodes.broker.leader.keeping import KeepFlags
from syncline.nodes.broker.recovery import recover
from syncline.nodes.broker.shard.executor import Shard
from syncline.nodes.broker.uplink import Heir
from syncline.nodes.worker.calls import Call
from syncline.nodes.worker.core import Model, WorkerCore
from syncline.nodes.worker.links import Links
from syncline.protocol.messages import PROTOCOL, Hello
from syncline.runtime.limits import Limits
from syncline.runtime.storage import files, journal, store

from .clock import Clock, Process
from .disk import Disk
from .network import Network

LEADER = "tcp://shard0:7700"


class Place(NamedTuple):
    """Where one store is served."""

    host: str
    port: int = 7700
    heir: Heir | None = None

    @property
    def address(self):
        return f"tcp://{self.host}:{self.port}"

    @property
    def folder(self):
        return f"{self.host}-{self.port}" if self.heir else self.host


class World(ExitStack):
    """Use it in `with`. Without a `directory`, its brokers keep nothing."""

    def __init__(self, directory=None, *, seed=0, shards=1, liveness=15.0, limits=None, keep=(0, None)):
        super().__init__()
        self.directory, self.shards, self.liveness = directory, shards, liveness
        self.limits = limits or Limits()
        self.keep = KeepFlags(*keep)
        self.clock = Clock(seed)
        self.network = Network(self.clock)
        self.brokers = {}
        self.places = {}  # by index, as `brokers`
        self.lost = []  # brokers that are out, though some still run
        self.indices = {}  # by address
        self.rooms = {}  # shard -> its memory, if that is limited
        self.callback(self.kill_brokers)
        # The simulated disk decides what is durable, so the real one need not wait.
        for module in (files, journal, store):
            for name in {"flush", "flush_directory"} & vars(module).keys():
                self.set(module, name, lambda _: None)

    def set(self, owner, name, value):
        self.enter_context(patch.object(owner, name, value))

    def start_broker(self, index=0):
        place = self.places.setdefault(index, Place(f"shard{index}"))
        self.brokers[index] = Broker(self, index, place, self.leader)
        return self.brokers[index]

    @property
    def leader(self):
        return self.places[0].address if 0 in self.places else LEADER

    def start_brokers(self):
        for index in range(self.shards):
            self.start_broker(index)
        return self

    def kill_brokers(self):
        for broker in [*self.brokers.values(), *self.lost]:
            if broker.alive:
                broker.kill()

    def wait(self, pending, seconds=60):
        """Let time pass until a call ends. Returns its result, or raises its error."""
        assert self.clock.run(seconds, lambda: pending.done), f"still waiting after {seconds} s"
        if pending.error:
            raise pending.error
        return pending.result


class Broker(Process):
    def __init__(self, world, index, place, leader):
        super().__init__(place.host, world.clock, world.network, "wait")
        self.place, self.leader = place, leader
        world.indices[place.address] = index
        self.index, self.error, self._disk = index, None, None
        self._rooms = world.rooms
        self._spill = journal.Spill()
        if world.directory:
            opened = store.Store(world.directory / place.folder)
            try:
                shard, tail = recover(opened, self)
            except BaseException:
                opened.close()
                raise
            self._disk = Disk(self, opened)
        else:
            shard, tail = Shard(f"{self.random_id():032x}", self), deque()
        config = BrokerConfig(
            address=place.address,
            machine=place.host,
            announce="tcp://*:7701",
            leader=leader if index else None,
            heir=place.heir,
            shards=1 if index else world.shards,
            liveness=world.liveness,
            limits=world.limits,
            keep=world.keep,
        )
        self.core = BrokerCore(self, config, shard, tail, self._disk)
        world.network.listeners[config.address] = self

    def reply(self, route, frame):
        if route.server_closed:
            self.call_at(0, partial(self.core.lost, route))
        else:
            route.down.send(frame)

    def progress(self, route):
        return route.progress_at_server()

    def announce(self, frame):
        self.network.announce(self, frame)

    def spill(self, record, done):
        self.clock.fired["spill"] += 1
        self.soon("disk", partial(done, self._spill.append(record)))

    def park(self, frame):
        self.clock.fired["parked frame"] += 1
        return self._spill.append(frame)

    def room(self, held):
        return self._rooms.get(self.index)

    def stopped(self, error):
        """Its sockets linger for a moment, so what it has sent still arrives."""
        self.error, self.alive = error, False
        self.clock.at(self.now() + 0.5, partial(self.network.bury, self, silently=False))
        if self._disk:
            self._disk.crash(power_cut=False)

    def kill(self, power_cut=False):
        super().kill(power_cut)
        if self._disk:
            self._disk.crash(power_cut)


class Pending:
    """A call that has been started."""

    call = result = error = ended_at = None
    done = False


class Worker(Process):
    def __init__(self, world, name, *, rank=0, run="", timeout=None, host=None):
        super().__init__(name, world.clock, world.network, "compute")
        self._world = world
        self.host = host or name  # brokers on it take this worker for a neighbour
        hello = Hello(PROTOCOL, name=name, rank=rank, host=self.host, pid=self.random_id(), run=run)
        self.news = None  # of the leader's address, as a file may bring it
        self.core = WorkerCore(Links(self, world.leader, hello, timeout, self._locate))
        self.pending = []

    def _locate(self, address):
        news, self.news = self.news, None
        return news or address

    def start(self, steps, then=None):
        pending = Pending()

        def done(result, error):
            pending.done, pending.result, pending.error, pending.ended_at = True, result, error, self.now()
            self.pending.remove(pending)
            if then:
                self.call_at(0, partial(then, pending))

        pending.call = Call(steps, done)
        self.pending.append(pending)
        self.enter(partial(self.core.links.calls.start, pending.call))
        return pending

    def cancel(self, pending):
        self.call_at(0, partial(self.core.links.calls.cancel, pending.call))

    def do(self, steps, seconds=60):
        return self._world.wait(self.start(steps), seconds)

    def open(self, name, init=None, **options):
        return self.do(self.core.open(name, init and Model(init), options, {}))

    def follow(self, script):
        """Run a user's program: a generator that yields a call to make, or a number of seconds to compute."""
        outcome = Pending()

        def step(last=None):
            try:
                wanted = (
                    script.throw(last.error) if last and last.error else script.send(last and last.result)
                )
            except StopIteration as end:
                outcome.done, outcome.result = True, end.value
            else:
                if isinstance(wanted, int | float):
                    self.call_at(self.now() + wanted, step)
                else:
                    self.start(wanted, step)

        self.call_at(0, step)
        return outcome
