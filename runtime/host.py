"""What a pure core asks of the world. The asyncio shells provide it, and so does the simulator."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from enum import Enum
from io import BufferedRandom
from typing import NamedTuple, Protocol

from ..protocol.frames import Frame
from .loan import SetAside
from .stopwatch import Stopwatch


class Hangup(Enum):
    REFUSED = "nothing is listening there"
    CLOSED = "the connection was closed"
    SILENT = "it does not answer"
    DENIED = "it refused the handshake"
    NO_SUCH_HOST = "there is no such host"
    NO_NAME_SERVER = "no such host is known, and the name server does not answer"


class Progress(NamedTuple):
    """About how many bytes a connection has carried, in whole frames or not. Zeros where that is unknown."""

    arrived: int = 0
    departed: int = 0  # taken by the next machine, which may be a relay, and whose process may be frozen


class Wire(Protocol):
    """One connection. It never reconnects, so within it nothing is lost but the end."""

    def send(self, frame: Frame) -> None: ...

    def progress(self) -> Progress: ...

    def close(self) -> None: ...


class Subscription(Protocol):
    def close(self) -> None: ...


class Resources(Protocol):
    """What work on arrays needs, live or in the replay of a journal. Any thread may use it."""

    stopwatch: Stopwatch

    def allocate(self, size: int) -> memoryview:
        """Memory for a frame."""

    def allocate_pages(self, size: int) -> memoryview:
        """Slower memory for a frame, which the system has back as soon as the frame is dropped."""

    def temporary_file(self) -> BufferedRandom: ...

    def overflow(self) -> SetAside:
        """Temporary files, which last as long as the result or anything that it has kept."""

    def one_blas_thread(self) -> AbstractContextManager[None]:
        """Within it, a matrix product runs on the calling thread alone."""

    def load_kernels(self, elements: int, itemsizes: Collection[int]) -> None:
        """A hint: this many elements, in floats of these sizes, are about to be worked on."""


class Host(Resources, Protocol):
    """Callbacks never run inside the call that registers them."""

    def now(self) -> float: ...

    def unix_time(self) -> float:
        """Only for people to read: it may jump."""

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

    def subscribe(self, address: str, on_hint: Callable[[Frame], None]) -> Subscription:
        """Listen to a broker's announcements."""
