"""What a pure core asks of the world. The asyncio shells provide it, and so does the simulator."""

from collections.abc import Callable
from enum import Enum
from typing import Protocol

from ..protocol.frames import Frame
from .storage.store import Checkpoint, Extent


class Hangup(Enum):
    REFUSED = "nothing is listening there"
    CLOSED = "the connection was closed"
    SILENT = "it does not answer"
    DENIED = "it refused the handshake"


class Wire(Protocol):
    """One connection. It never reconnects, so within it nothing is lost but the end."""

    def send(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


class Host(Protocol):
    """Callbacks never run inside the call that registers them."""

    def now(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], None]) -> None: ...

    def random_id(self) -> int: ...

    def run(self, job: Callable[[], bool], wake: Callable[[], None]) -> None:
        """Run a job off the core's thread, and call back if it returns True."""

    def dial(
        self, address: str, on_frame: Callable[[Frame], None], on_hangup: Callable[[Hangup], None]
    ) -> Wire: ...


class WorkerHost(Host, Protocol):
    def is_here(self, address: str) -> bool:
        """Whether an address is known to be this machine's."""

    def subscribe(self, address: str, on_hint: Callable[[], None]) -> Wire:
        """Listen to a broker's announcements."""


class Disk(Protocol):
    """A store that works in the background. Calls take effect, and call back, in order."""

    id: str
    segment: int

    def append(
        self, record: Frame, done: Callable[[Extent], None] | None = None, cached: bool = False
    ) -> None:
        """Ask for `cached` if the record will be read back soon."""

    def sync(self, done: Callable[[], None]) -> None: ...

    def uncache(self) -> None:
        """A hint: nothing that was appended so far will be read soon."""

    def rotate(self) -> None: ...

    def save(self, checkpoint: Checkpoint, keep_from: int, done: Callable[[], None]) -> None:
        """The one call that later ones may overtake."""
