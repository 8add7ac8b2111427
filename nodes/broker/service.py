"""The broker as users run it: the pure core on a thread of its own, with sockets and a directory."""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Self

from ...protocol.errors import Error, UsageError
from ...protocol.frames import Frame
from ...protocol.kernels import WORTH_LOADING
from ...protocol.messages import Logged, MemoryForStates
from ...protocol.status import Status
from ...runtime.events import ProcessEvent, Seated, Uploads
from ...runtime.host import Progress
from ...runtime.limits import Limits
from ...runtime.loop import LoopHost, LoopThread
from ...runtime.memory import kernels_fit, room_for_states
from ...runtime.net.addresses import (
    has_name,
    is_local,
    is_wildcard,
    normal_address,
    split_address,
    tcp_address,
)
from ...runtime.net.keys import Keys, parse_target, require_text
from ...runtime.net.listener import Listener, as_seen_from, resolved
from ...runtime.net.locator import Locator, WatchedFile
from ...runtime.net.tcp import check_tuning_switch
from ...runtime.stopwatch import Stopwatch
from ...runtime.storage.disk import Extent
from ...runtime.storage.journal import Spill
from ...runtime.storage.reader_files import ReaderFiles
from ...runtime.storage.store import Store
from ...runtime.storage.writer import ThreadedDisk, Writer
from ...runtime.system import JOIN_INSTEAD, require_posix
from ...runtime.timers import Timers
from .core import BrokerConfig, BrokerCore
from .leader.keeping import KeepFlags
from .recovery import recover
from .shard.executor import Shard
from .uplink import Heir

logger = logging.getLogger("syncline")

_MOST_SHARDS = 1024
_MOST_KEPT = 1000
_PLACE_SECONDS = 1.0


class Broker:
    """Serves states, inside `async with`. With a `directory`, they survive a crash.

    `bind` is where it listens; port 0 takes a free one. Beyond loopback it needs `key`, the path of a key
    file that is made if missing, or `insecure`. The first of several shards is told their number, `shards`;
    each other is told its `leader`, and may `advertise` the address at which workers reach it.
    A directory keeps the last `keep` of the versions whose number `keep_every` divides; by default, a few.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        bind: str = "tcp://127.0.0.1:0",
        key: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        shards: int = 1,
        leader: str | None = None,
        advertise: str | None = None,
        announce_port: int = 0,
        limits: Limits | None = None,
        liveness: float = 15.0,
        keep: int | None = None,
        keep_every: int | None = None,
    ) -> None:
        require_posix("syncline.Broker", JOIN_INSTEAD)
        require_text(directory=directory, bind=bind, key=key, leader=leader, advertise=advertise)
        check_tuning_switch()
        if "://" in str(directory):
            raise UsageError(f"A broker's first argument is its directory. Use bind={directory!r}.")
        self._open_store = None if directory is None else partial(Store, directory)
        self._key = key
        self._announce_port = announce_port
        self._bind = resolved(normal_address(str(bind).strip()))
        if key and insecure:
            raise UsageError("Give a key or --insecure, not both.")
        if not (key or insecure or is_local(self._bind)):
            raise UsageError(
                f"Other machines can reach {bind}. Add --key FILE, which is made if it is missing, "
                "or --insecure to let anyone join."
            )
        if not isinstance(shards, int) or not 1 <= shards <= _MOST_SHARDS or (leader and shards > 1):
            raise UsageError(
                f"--shards is from 1 to {_MOST_SHARDS}, and only for the leader, which has no --leader."
            )
        if not isinstance(liveness, int | float) or not 0.05 <= liveness < math.inf:
            raise UsageError(f"liveness is a number of seconds from 0.05 up, not {liveness!r}.")
        self._leader_file = WatchedFile(leader) if leader else None
        self._advertised = WatchedFile(advertise) if advertise else None
        if advertise and os.path.isfile(advertise):
            advertise = parse_target(advertise).address
        self._config: BrokerConfig = BrokerConfig(
            address=normal_address(advertise) if advertise else "",
            locate_leader=Locator(leader).locate if leader else None,
            leader=parse_target(leader).address if leader else None,
            shards=shards,
            liveness=float(liveness),
            limits=limits or Limits(),
            keep=_keep_flags(keep, keep_every, directory is not None),
        )
        self._stopwatch: Stopwatch = Stopwatch(time.monotonic, "wait")
        self._service: _Service | None = None

    @property
    def address(self) -> str:
        """Where workers connect."""
        return self._started().address

    @property
    def timers(self) -> Timers:
        return Timers(self._stopwatch)

    def status(self) -> Status:
        service = self._started()
        with suppress(RuntimeError):  # the loop has closed
            if not service.ended.done():
                return service.thread.submit(service.core.status).result(timeout=60)
        return service.core.status()

    async def wait_stopped(self) -> None:
        """Return when a client has stopped the broker. Raise if it could not go on."""
        service = self._started()
        await asyncio.wrap_future(service.ended)
        service.raise_failure()

    def _started(self) -> "_Service":
        if self._service is None:
            raise UsageError(
                "The broker has not started. Use it as `async with syncline.Broker() as broker`."
            )
        return self._service

    async def __aenter__(self) -> Self:
        if self._service and not self._service.ended.done():
            raise UsageError("This broker is running already.")
        keys = Keys.load(self._key, create=True) if self._key else None
        service = _Service(keys, self._stopwatch, self._advertised, self._leader_file)
        start = partial(service.start, self._open_store, self._bind, self._announce_port, self._config)
        try:
            await asyncio.wrap_future(service.thread.submit(start))
        except BaseException:
            await service.close()
            raise
        self._service = service
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        service = self._started()
        await service.close()
        if kind is None:
            service.raise_failure()


def _keep_flags(keep: int | None, every: int | None, durable: bool) -> KeepFlags:
    for flag, value, most in (("--keep", keep, _MOST_KEPT), ("--keep-every", every, 10**9)):
        if value is not None and (type(value) is not int or not 0 <= value <= most):
            raise UsageError(f"{flag} is a whole number from 0 to {most:,}, not {value!r:.40}.")
        if value and not durable:
            raise UsageError(f"Versions are kept in the broker's directory. Add --dir, or leave out {flag}.")
    return KeepFlags(keep, every)


def _place_of(bound: str, leader: str | None) -> str:
    """Workers dial a further shard's. The leader's is only shown, and must name a machine."""
    if leader:
        return as_seen_from(leader, bound)
    return tcp_address(socket.gethostname(), split_address(bound)[1]) if is_wildcard(bound) else bound


class _ServiceStage(Enum):
    STARTING = auto()
    SERVING = auto()
    CLOSING = auto()  # nothing is read and no timer runs, but the last checkpoint is written
    RELEASED = auto()  # sockets and files are closed


def absent_at_stop(broker: Broker) -> list[str] | None:
    """The shards that a stopping leader misses. None until it is asked to stop. It never waits."""
    leader = broker._started().core.leader
    return leader.shutdown.absent if leader and leader.shutdown.begun else None


def make_heir(broker: Broker, shard: int, term: int) -> None:
    """Before it starts: on a blank directory, it takes the place of a shard that is lost for good."""
    config = broker._config
    if (shard == 0) != (config.leader is None):
        raise UsageError("Shard 0 is the leader: replace it with --shards, and any other with --leader.")
    if shard == 0 and config.shards == 1:
        raise UsageError("A leader is replaced from its further shards. Give --shards, as the lost one had.")
    broker._config = replace(config, heir=Heir(shard, term))


def expect_store(broker: Broker) -> None:
    """Before it starts: its directory has been used, so a blank one is an error and no fresh start."""
    if broker._open_store:
        broker._open_store = partial(broker._open_store, must_exist=True)


async def standing(broker: Broker) -> list[ProcessEvent]:
    """What a launcher needs to know before it replaces or moves a shard."""
    service = broker._started()

    def look() -> list[ProcessEvent]:
        index = service.core.shard.index
        events: list[ProcessEvent] = [] if index is None else [Seated(index)]
        if (leader := service.core.leader) and (seconds := leader.upload_seconds()) is not None:
            events.append(Uploads(round(seconds, 1)))  # so that it seldom changes
        return [*events, custody] if (custody := service.core.custody()) else events

    with suppress(RuntimeError):  # the loop has closed
        return await asyncio.wrap_future(service.thread.submit(look))
    return []


class _Service(LoopHost):
    """The host of one broker core. Owns its thread, sockets and directory, and releases them exactly once."""

    core: BrokerCore
    address: str

    def __init__(
        self,
        keys: Keys | None,
        stopwatch: Stopwatch,
        advertised: WatchedFile | None,
        leader_file: WatchedFile | None,
    ) -> None:
        self.thread = LoopThread("syncline-broker")
        super().__init__(self.thread, keys.credentials if keys else None, self._fail, stopwatch)
        self._keys = keys
        self._advertised = advertised
        self._leader_file = leader_file
        self._process = os.getpid()
        self.ended: Future[None] = self.thread.ended
        self._failure: Error | None = None
        self._cleanup = ExitStack()
        self._spill = Spill()
        self._spiller = Writer(self.post, self._fail)
        self._stage = _ServiceStage.STARTING

    def start(
        self, open_store: Callable[[], Store] | None, bind: str, announce_port: int, config: BrokerConfig
    ) -> None:
        store = open_store() if open_store else None
        self._reader_files = ReaderFiles(store.directory if store else None)
        if store:
            self._cleanup.callback(store.close)
        self._cleanup.callback(self._spiller.close)
        blank = Shard(secrets.token_hex(16), self), deque[Logged]()
        shard, tail = recover(store, self) if store else blank
        disk = ThreadedDisk(store, self.post, self._fail) if store else None
        if disk:
            self._cleanup.callback(disk.close)
        port = None if config.leader else announce_port
        self._listener = Listener(
            self.thread.context, self._loop, bind, port, self._keys, config.limits.frame_bytes
        )
        self._cleanup.callback(self._listener.close)
        self.address = bound = self._listener.address
        if is_wildcard(bound) and config.address:
            self.address = config.address
        elif is_wildcard(bound):
            self.address = f"tcp://0.0.0.0:{split_address(bound)[1]}"
        place = config.address or _place_of(bound, config.leader)
        config = replace(
            config,
            machine=socket.gethostname()[:100],
            address=place,
            announce=self._listener.announce_address,
        )
        self.core = BrokerCore(self, config, shard, tail, disk)
        self._cleanup.callback(self.core.close)
        self._listener.start(partial(self.guarded, self.core.receive), lambda: shard.ledger.shards)
        self._stage = _ServiceStage.SERVING
        if self._advertised or (is_wildcard(bound) and self.is_here(place)):
            self._review_place(place)
        self._review_leader()

    def _review_leader(self) -> None:
        """A leader that has been replaced may still answer."""
        if self._leader_file and (uplink := self.core.uplink):
            if news := self._leader_file.news():
                uplink.follow(news)
            self.call_at(self.now() + _PLACE_SECONDS, self._review_leader)

    def _review_place(self, place: str) -> None:
        """A further shard's address follows the file that gave it, or else the machine's own."""
        if not (uplink := self.core.uplink):
            return
        if self._advertised:
            place = self._advertised.news() or place
        elif not self.is_here(place) and not has_name(leader := self.last_answered(uplink.leader)):
            found = as_seen_from(leader, self._listener.address)
            place = place if is_wildcard(found) else found
        uplink.advertise(place)
        self.call_at(self.now() + _PLACE_SECONDS, partial(self._review_place, place))

    def reply(self, route: Hashable, frame: Frame) -> None:
        started = time.perf_counter()
        if self._stage is not _ServiceStage.RELEASED and not self._listener.reply(route, frame):
            self.call_at(0, partial(self.core.lost, route))
        self.stopwatch.charge("send", time.perf_counter() - started)

    def progress(self, route: Hashable) -> Progress:
        return self._listener.progress(route)

    def announce(self, frame: Frame) -> None:
        if self._stage is not _ServiceStage.RELEASED:
            self._listener.announce(frame)

    def spill(self, record: Frame, done: Callable[[Extent], None]) -> None:
        self._spiller.add(partial(self._spill.append, record), done)

    def park(self, frame: Frame) -> Extent:
        return self._reader_files.park(frame)

    def room(self, held: int) -> MemoryForStates | None:
        return room_for_states(held)

    def load_kernels(self, elements: int, itemsizes: Collection[int]) -> None:
        """A state runs without them, so they get only the memory that is left once it counts."""
        if elements >= WORTH_LOADING:
            self.post(self._load_kernels_if_they_fit, elements, itemsizes)

    def _load_kernels_if_they_fit(self, elements: int, itemsizes: Collection[int]) -> None:
        if self._stage is not _ServiceStage.SERVING:
            return
        if kernels_fit(self.core.shard.held_bytes, self.core.shard.peak_bytes):
            super().load_kernels(elements, itemsizes)
        else:
            logger.info("Using the slower numpy kernels, because memory is short.")

    def stopped(self, error: Error | None) -> None:
        if error:
            return self._fail(error)
        if self._stage is _ServiceStage.STARTING:
            self._release()
        elif self._stage is _ServiceStage.SERVING:
            self._stage = _ServiceStage.CLOSING
            self.timers_run = False
            self._listener.stop_reading()
            self.core.close()
            if self.core.checkpointer:
                self.core.checkpointer.take(self._release)
            else:
                self._loop.call_soon(self._release)

    def _fail(self, error: Exception) -> None:
        """Nothing more is written or acknowledged: what is on disk stays the truth."""
        if self._failure is None:
            self._failure = error if isinstance(error, Error) else Error(f"The broker failed: {error!r}")
            if error is not self._failure:
                logger.error("The broker failed.", exc_info=error)
        self._release()

    def _release(self) -> None:
        if self._stage is not _ServiceStage.RELEASED:
            self._stage = _ServiceStage.RELEASED
            self.timers_run = False
            try:
                self._cleanup.close()
            except Error as error:
                self._failure = self._failure or error
            finally:
                self.thread.stop()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    async def close(self) -> None:
        if os.getpid() != self._process:
            return  # a forked child has no such thread
        with suppress(RuntimeError):  # the loop has closed
            self.post(self.stopped, None)
        await asyncio.wrap_future(self.ended)
