"""Tells subscribers which states have changed."""

from collections.abc import Callable
from functools import partial

from ....protocol.messages import Announce
from ....runtime.host import Host
from ..ledger import StateRecord
from .log import Log

_PAUSE_SECONDS = 0.02


class Announcer:
    """Announces a change at once, and then at most once a pause, so that versions may be skipped.

    A state's last change is always announced, and only when it is durable and with the shards. So whoever
    hears of a version can fetch it, or a newer one, without asking first.
    """

    def __init__(
        self,
        host: Host,
        log: Log,
        publish: Callable[[Announce], None],
        announced: Callable[[StateRecord], None],
    ) -> None:
        self._host = host
        self._log = log
        self._publish = publish
        self._announced = announced
        self._changed: set[int] | None = None  # None while no announcement is planned

    def changed(self, key: int) -> None:
        if self._changed is None:
            self._changed = set()
            self._host.call_at(self._host.now(), self._announce)
        self._changed.add(key)

    def _announce(self) -> None:
        keys = self._changed
        if not keys:
            self._changed = None
            return
        self._changed = set()
        self._host.call_at(self._host.now() + _PAUSE_SECONDS, self._announce)
        for key in sorted(keys):
            if record := self._log.ledger.states.get(key):
                self._log.then(partial(self._publish, Announce(key, record.version, len(record.members))))
                self._announced(record)
