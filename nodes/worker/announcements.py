"""What the leader publishes. Any of it may be lost, so it only shortens waits."""

from collections.abc import Callable
from contextlib import suppress

from ...protocol.errors import ProtocolError
from ...protocol.frames import Frame, decode
from ...protocol.messages import Announce
from ...runtime.host import Subscription, WorkerHost


class Announcements:
    """Subscribes only once somebody wants to hear, and again for each new control link."""

    def __init__(self, host: WorkerHost, heard: Callable[[], None]) -> None:
        self.count = 0
        self.latest: dict[int, Announce] = {}  # by state
        self._host = host
        self._heard = heard
        self._wanted = False
        self._address: str | None = None
        self._wire: Subscription | None = None

    def want(self) -> None:
        if not self._wanted:
            self._wanted = True
            self.come_from(self._address)

    def come_from(self, address: str | None) -> None:
        self._address = address
        self.latest.clear()
        if self._wire:
            self._wire.close()
        self._wire = self._host.subscribe(address, self._receive) if address and self._wanted else None

    def _receive(self, frame: Frame) -> None:
        with suppress(ProtocolError):
            if isinstance(message := decode(frame), Announce):
                self.count += 1
                self.latest[message.state] = message
                self._heard()
