"""From a client's `stop` to the order that ends every shard."""

from collections.abc import Callable, Collection
from enum import Enum, auto

from ....protocol.messages import Order, Role
from ....runtime.host import Host
from .log import Log

STOP_SECONDS = 120.0  # how long workers get to flush after a stop
SHARD_SECONDS = 55.0  # or only this long if a shard is down, since nobody can flush without it
_LAST_PULL_SECONDS = 5.0  # how long observers then get to fetch the final version
_LAST_WORDS_SECONDS = 0.3  # closing a connection can discard what its other end has not read yet


class ShutdownStage(Enum):
    SERVING = auto()
    DRAINING = auto()  # asked to stop; clients get until the deadline to leave
    OVER = auto()  # the shards have been told to go


class Shutdown:
    """`stage` only moves forward, and the deadline only comes nearer."""

    def __init__(self, host: Host, log: Log, stopped: Callable[[], None]) -> None:
        self._host = host
        self._log = log
        self._stopped = stopped
        self.stage = ShutdownStage.SERVING
        self._deadline = 0.0
        self._shard_deadline = 0.0
        self._askers: list[Callable[[], None]] = []
        self.absent: list[str] = []  # the shards that are down, or once it is over, that were not told to go

    @property
    def begun(self) -> bool:
        return self.stage is not ShutdownStage.SERVING

    def begin(self) -> None:
        self.stage = ShutdownStage.DRAINING
        self._deadline = self._host.now() + STOP_SECONDS
        self._shard_deadline = self._host.now() + SHARD_SECONDS

    def when_over(self, callback: Callable[[], None]) -> None:
        if self.stage is ShutdownStage.OVER:
            callback()
        else:
            self._askers.append(callback)

    def advance(self, roles: Collection[Role], make_exact: Callable[[], bool]) -> None:
        """`roles` are those in which states are still open. `make_exact` says if all have ended."""
        if self.stage is ShutdownStage.OVER:
            return self._go_without_a_witness()
        now = self._host.now()
        self.absent = self._log.absent_shards()
        if self.absent and now >= self._shard_deadline:
            self._deadline = now
        if ("worker" in roles and now < self._deadline) or not make_exact():
            return
        if "worker" not in roles:
            self._deadline = min(self._deadline, now + _LAST_PULL_SECONDS * bool(roles))
        if now >= self._deadline:
            self.stage = ShutdownStage.OVER
            for callback in self._askers:
                callback()
            self._log.order(Order(stop=True))
            self._log.then(self._go)
            self._log.once_synced(self._go_without_a_witness)

    def _go(self) -> None:
        self._host.call_at(self._host.now() + _LAST_WORDS_SECONDS, self._stopped)

    def _go_without_a_witness(self) -> None:
        """The shards on this machine get what they lack at the next start."""
        if self._log.is_stalled:
            for follower in self._log.followers.values():
                if follower.peer:
                    follower.peer.channel.send(Order(stop=True))
            self._go()
