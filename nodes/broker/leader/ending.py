"""The last version of a run, which holds all that lossy codecs held back."""

import math
from collections.abc import Callable, Collection

from ....protocol.messages import Inspected, Order
from ....runtime.host import Host
from .log import Log

_ASK_AGAIN_SECONDS = 1.0  # an order is lost with its link


class ExactEnding:
    """Knows whether the newest version is exact: no remainder waits in the log, and none on a shard.

    Only a shard knows its own remainder, so it is asked. That spares a run that lost nothing a last version.
    """

    def __init__(
        self, key: int, log: Log, host: Host, shards: Collection[int], commit_last: Callable[[], None]
    ) -> None:
        self._key = key
        self._log = log
        self._host = host
        self._shards = shards
        self._commit_last = commit_last
        self._record = log.ledger.states[key]
        self._answers: dict[int, Inspected] = {}
        self._asked = (self._record.version, -math.inf)  # about which version, and when

    def hear(self, shard: int, answer: Inspected) -> None:
        self._answers[shard] = answer

    def _holds_back(self, shard: int) -> bool | None:
        """None if that is not known yet."""
        if (answer := self._answers.get(shard)) and answer.version == self._record.version:
            return answer.holds_back
        return True if shard and self._log.followers[shard].peer is None else None  # it cannot be asked

    @property
    def is_exact(self) -> bool:
        record = self._record
        on_shards = record.holds_back and any(self._holds_back(shard) is not False for shard in self._shards)
        return not (record.remainders or on_shards or record.hollow)

    def make_exact(self) -> bool:
        """Returns whether the newest version is exact now. If not, call again when a shard has answered."""
        if self.is_exact:
            return True
        if self._record.hollow:
            return False
        if self._record.remainders or any(map(self._holds_back, self._shards)):
            self._commit_last()
            return True
        version, when = self._asked
        if version != self._record.version or self._host.now() >= when + _ASK_AGAIN_SECONDS:
            self._asked = (self._record.version, self._host.now())
            self._log.order(Order(inspect=self._key))
        return False
