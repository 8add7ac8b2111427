"""A whole broker without sockets, clock or files: a shard, and in the first process the leader too."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ...protocol.custody import Custody
from ...protocol.errors import Error, ProtocolError, StorageError, UsageError
from ...protocol.frames import Frame, encode
from ...protocol.messages import (
    REVISION,
    Found,
    Hello,
    Legacy,
    Logged,
    MemoryForStates,
    Message,
    Ping,
    Placed,
    Report,
    Stocked,
    Upload,
    Welcome,
)
from ...protocol.status import Status
from ...runtime.host import Host, Progress
from ...runtime.limits import Limits
from ...runtime.net.channel import BEATS, Traffic
from ...runtime.net.link import Locate
from ...runtime.storage.disk import Disk, Extent
from .admission import Admission
from .checkpointer import Checkpointer
from .checkpoints import CheckpointMeta
from .leader.custody import custody_of
from .leader.keeping import KeepFlags
from .leader.log import Follower, Log
from .leader.requests import Leader
from .leader.status import status_of
from .peer import Peer
from .shard.executor import Shard
from .shard.outbox import Outbox
from .succession import Succession
from .uplink import Heir, Uplink

# How long a leader's heir waits for the workers. The survivors are dialling already, and the others are gone.
_HEIRS_SECONDS = 3.0
_HEIRS_SHARE_OF_LIVENESS = 0.2  # if that is longer


class BrokerHost(Host, Protocol):
    def reply(self, route: Hashable, frame: Frame) -> None:
        """Send on an accepted connection. If it is closed, `BrokerCore.lost` is called soon."""

    def progress(self, route: Hashable) -> Progress:
        """As `Wire.progress`, for an accepted connection."""

    def announce(self, frame: Frame) -> None: ...

    def spill(self, record: Frame, done: Callable[[Extent], None]) -> None: ...

    def park(self, frame: Frame) -> Extent:
        """Write to a temporary file, from any thread. Raises StorageError rather than fill the disk."""

    def room(self, held: int) -> MemoryForStates | None:
        """The memory that states can have, given that they hold so much now. None if it is unknown."""

    def stopped(self, error: Error | None) -> None:
        """The broker's work is over: it was asked to stop, or cannot go on."""


@dataclass(frozen=True)
class BrokerConfig:
    address: str = ""  # as workers should dial it
    machine: str = ""  # its name
    announce: str = ""
    leader: str | None = None
    locate_leader: Locate | None = None
    shards: int = 1
    heir: Heir | None = None  # it counts only while the store is blank
    liveness: float = 15.0
    limits: Limits = field(default_factory=Limits)
    keep: KeepFlags = field(default_factory=KeepFlags)


class BrokerCore:
    """Puts a broker's parts together, keeps their beat, and gives each message to the part that it is for.

    It always has a shard, and either a `leader`, an uplink to one, or a succession that will make it one.
    Only these change the shard, by their orders; a worker's upload is staged, and changes nothing until an
    order names it.
    """

    def __init__(
        self,
        host: BrokerHost,
        config: BrokerConfig,
        shard: Shard,
        tail: deque[Logged],
        disk: Disk | None,
    ) -> None:
        self._host = host
        self._config = config
        self.shard = shard
        shard.budget.park = host.park
        self._tail = tail
        self._disk = disk
        self._started = host.now()
        self._traffic = Traffic()
        self._admission = Admission(
            host, self, host.reply, host.progress, self._traffic, lambda: shard.unwritten_bytes
        )
        self._greeting = Welcome(
            config.liveness, config.limits.frame_bytes, 0, bool(disk), [], config.announce, revision=REVISION
        )
        self._beats = 0
        self.checkpointer = Checkpointer(shard, tail, disk) if disk else None
        self.leader: Leader | None = None
        self._uplink: Uplink | None = None
        self._succession: Succession | None = None
        self._check_role()
        if config.leader is not None:
            self._follow(config.leader)
        elif config.heir and not shard.ledger.index:
            self._succession = Succession(
                shard.store, config.shards, config.heir.term, host.random_id(), self._greeting, self._inherit
            )
        else:
            self._lead()
        self._beat()

    def _inherit(self, legacy: CheckpointMeta) -> None:
        def lead() -> None:
            self._admission.drop_all()  # they dial again, and find a leader
            self._succession = None
            self.shard.inherit(legacy.ledger)
            self._tail += legacy.tail
            self._lead(is_heir=True)

        assert self._disk
        data = encode(legacy)
        self._disk.append(encode(Legacy(data, 0, len(data))))
        self._disk.sync(lead)

    def _lead(self, is_heir: bool = False) -> None:
        host = self._host
        config = self._config
        log = Log(self.shard, self._tail, self._disk, host.random_id())
        self._greeting.term = log.ledger.term
        self._greeting.home = config.address if config.shards > 1 else ""
        self.leader = Leader(
            host,
            log,
            self._greeting,
            Placed(0, config.machine, config.address),
            config.limits,
            lambda announcement: host.announce(encode(announcement)),
            self.status,
            self.room,
            partial(host.stopped, None),
            self._admission.turn_away,
            max(_HEIRS_SECONDS, _HEIRS_SHARE_OF_LIVENESS * config.liveness) if is_heir else config.liveness,
            config.keep,
        )
        self.shard.start(host, self._disk, host.spill, config.limits, partial(self.leader.hear, 0))
        if not log.ledger.index:
            log.followers = {index: Follower() for index in range(1, config.shards)}
            log.append(Found(host.random_id(), config.shards, self.shard.store))
        self._greeting.cluster = log.ledger.cluster
        self.shard.announce_all()

    def _follow(self, leader: str) -> None:
        host = self._host
        self._uplink = Uplink(
            host,
            self,
            self.shard,
            self._tail,
            self._disk,
            heir=self._config.heir,
            leader=leader,
            locate=self._config.locate_leader,
            own_address=self._config.address,
            machine=self._config.machine,
            traffic=self._traffic,
            stopped=host.stopped,
        )
        self.shard.start(host, self._disk, host.spill, self._config.limits, self._uplink.send)

    def _check_role(self) -> None:
        if self._config.heir and not self._disk:
            raise UsageError("A shard that replaces another needs a new directory. Add --dir.")
        ledger = self.shard.ledger
        leads = self._config.leader is None
        if ledger.index and leads != (self.shard.index == 0):
            advice = (
                "a further shard's: start it with --leader"
                if leads
                else "the leader's: start it without --leader"
            )
            raise UsageError(f"This directory is {advice}.")
        if ledger.index and leads and ledger.shards != self._config.shards:
            raise UsageError(
                f"This directory was written with --shards {ledger.shards}, not {self._config.shards}. Use "
                f"{ledger.shards}, or let `syncline run --shards {self._config.shards}` deal it out anew."
            )

    def status(self) -> Status:
        if self._succession:
            raise UsageError("This broker does not lead yet. It waits for its shards.")
        if self.leader is None:
            raise UsageError(f"This broker is a shard. Ask its leader, at {self._config.leader}.")
        now = self._host.now()
        return status_of(
            self.leader, self.report(), self._config.address, bool(self._disk), now - self._started, now
        )

    @property
    def uplink(self) -> Uplink | None:
        return self._uplink

    def custody(self) -> Custody | None:
        return custody_of(self.leader) if self.leader and not self.leader.awaits_returns else None

    def report(self) -> Report:
        return Report(self._host.stopwatch.seconds, self._traffic.sent, self._traffic.received)

    def room(self) -> MemoryForStates | None:
        return self._host.room(self.shard.held_bytes)

    def receive(self, route: Hashable, frame: Frame) -> None:
        self._admission.receive(route, frame)

    def lost(self, route: Hashable) -> None:
        self._admission.lost(route)

    def close(self) -> None:
        if self._uplink:
            self._uplink.close()

    def _beat(self) -> None:
        self._beats += 1
        self._host.call_at(self._host.now() + self._greeting.liveness / BEATS, self._beat)
        self._admission.beat()
        for collector in self.shard.collectors.values():
            collector.beat()
        if self._beats % BEATS == 0:
            for state in self.shard.states.values():
                state.drop_cache()
        if self.checkpointer:
            self.checkpointer.take_if_due()
        if self.leader:
            self.leader.beat()
        elif self._uplink:
            self._uplink.beat()
        elif self._succession:
            self._succession.beat()

    # For Admission

    def check_hello(self, hello: Hello) -> None:
        if self._succession:
            if hello.link != "shard":
                raise ProtocolError()
            return
        ledger = self.shard.ledger
        if (
            self.leader
            and hello.link == "shard"
            and hello.cluster == ledger.cluster
            and hello.term > ledger.term
        ):
            replaced = StorageError("Another leader has replaced this one, so its directory is out of date.")
            self._host.call_at(self._host.now(), partial(self._host.stopped, replaced))
            raise ProtocolError()
        if hello.link != "data" and self.leader is None:
            raise UsageError(f"That address is a shard's. Use its leader's: {self._config.leader}.")
        if self._uplink and not self._uplink.enrolled:
            raise ProtocolError()

    def peer_up(self, peer: Peer) -> None:
        if peer.hello.link == "data":
            hang_up = partial(self.lost, peer.route)
            self.shard.outboxes[peer.hello.client] = Outbox(
                self._host, peer.channel, self.shard.budget, hang_up
            )
            peer.channel.send(self._greeting)
        elif self.leader and peer.hello.link == "control":
            self.leader.add_client(peer)
        elif self.leader:
            self.leader.add_shard(peer)
        elif self._succession:
            self._succession.add(peer)

    def peer_message(self, peer: Peer, message: Message, frame: Frame) -> None:
        if isinstance(message, Ping):
            if peer.hello.link == "data":
                self.shard.outboxes[peer.hello.client].flush()
        elif self._succession:
            self._succession.hear(peer, message)
        elif isinstance(message, Upload) and (peer.hello.link == "data" or message.parts == 1):
            _, seconds = self._host.stopwatch.timed(partial(self._stage, peer, message, frame))
            self._host.stopwatch.charge("apply", seconds)
        elif isinstance(message, Stocked) and peer.hello.link == "data":
            message.near &= peer.hello.host == self._config.machine
            self.shard.collect(peer, message)
        elif peer.hello.link == "data":
            raise ProtocolError(f"A data link carries no {type(message).__name__}.")
        elif self.leader and peer.hello.link == "control":
            self.leader.from_client(peer, message)
        elif self.leader:
            self.leader.from_shard(peer, message)

    def _stage(self, peer: Peer, upload: Upload, frame: Frame) -> None:
        self.shard.stage(peer, upload, frame)
        if self.checkpointer:
            self.checkpointer.note_upload(len(frame))
        if peer.hello.link == "data":
            self._admission.uploaded(peer)

    def peer_down(self, peer: Peer, returning: bool) -> None:
        if peer.hello.link == "data":
            self.shard.outboxes.pop(peer.hello.client).close()
            self.shard.forget_uploads_of(peer)
        elif self.leader and peer.hello.link == "control":
            self.leader.remove_client(peer, returning)
        elif self.leader:
            self.leader.remove_shard(peer)
        elif self._succession:
            self._succession.remove(peer)

    # For Uplink

    def leader_up(self, welcome: Welcome, address: str) -> None:
        self._greeting = Welcome(
            welcome.liveness,
            self._config.limits.frame_bytes,
            welcome.cluster,
            revision=REVISION,
            term=welcome.term,
            leader=address,
            home=welcome.home,
        )

    def leader_down(self) -> None:
        # Orders may have been lost. Workers that dial again ask again for all that they still need.
        self._admission.drop_all()
