"""From a client's `stop` to the order that ends every shard."""

from collections.abc import Callable, Collection
from enum import Enum, auto

from ....protocol.messages import Order, Role
from ....runtime.host import Host
from .log import Log

STOP_SECONDS = 120.0  # how long workers get to flush after a stop
_LAST_PULL_SECONDS = 5.0  # how long observers then get to fetch the final version
_LAST_WORDS_SECONDS = 0.3  # closing a connection can discard what its other end has not read yet


class Duty(Enum):
    SERVING = auto()
    DRAINING = auto()  # asked to stop; clients get until the deadline to leave
    OVER = auto()  # the shards have been told to go


class Shutdown:
    """`duty` only moves forward, and the deadline only comes nearer."""

    def __init__(self, host: Host, log: Log, stopped: Callable[[], None]) -> None:
        self._host = host
        self._log = log
        self._stopped = stopped
        self.duty = Duty.SERVING
        self._deadline = 0.0

    @property
    def begun(self) -> bool:
        return self.duty is not Duty.SERVING

    def begin(self) -> None:
        self.duty = Duty.DRAINING
        self._deadline = self._host.now() + STOP_SECONDS

    def advance(self, roles: Collection[Role]) -> None:
        """`roles` are those in which states are still open."""
        now = self._host.now()
        if "worker" not in roles:
            self._deadline = min(self._deadline, now + _LAST_PULL_SECONDS * bool(roles))
        if now >= self._deadline:
            self.duty = Duty.OVER
            self._log.order(Order(stop=True))
            self._log.then(lambda: self._host.call_at(self._host.now() + _LAST_WORDS_SECONDS, self._stopped))
