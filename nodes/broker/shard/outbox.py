"""Frames on their way to readers, in memory that does not grow with the number of readers.

Each reader is owed the version at which its fetch passed through the log, however slow it is. Waiting would
let one reader hold up others, so what does not fit in memory is *parked* in temporary files instead.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ....protocol.errors import StorageError
from ....protocol.frames import Frame
from ....runtime.host import Host
from ....runtime.net.channel import Channel
from ....runtime.storage.disk import Extent

logger = logging.getLogger("syncline")

SPARE_BYTES = 16 << 20  # of answers in memory, beyond each state's own allowance
FLIGHT_BYTES = 32 << 20  # sent and not yet acknowledged; divided among the readers that are being served
_LEAST_FLIGHT_BYTES = 256 << 10
_RETRY_SECONDS = 1.0

FrameOnDisk = Extent | StorageError


class LiveFrame(NamedTuple):
    """A frame of values that is made from the span when it is due. Before they change, it is replaced."""

    tensors: frozenset[int]
    make: Callable[[], Frame]


OutgoingPart = Frame | FrameOnDisk | LiveFrame


@dataclass(eq=False)
class Outgoing:
    """A patch, a lossless copy of a span, or rows of it. Encoded once, whoever asks."""

    size: int
    parts: list[OutgoingPart] = field(default_factory=list)
    is_live: bool = False  # its parts begin as live frames
    queued: Counter[int] = field(default_factory=Counter)  # by part: in how many outboxes it waits
    uses: int = 0  # frames that wait in an outbox, and plans to put some there
    charged: bool = False  # to the budget

    @property
    def lost(self) -> bool:
        return any(isinstance(part, StorageError) for part in self.parts)


class ReaderBudget:
    """One shard's memory for readers. Answers that are charged to it never exceed `allowed_bytes`."""

    def __init__(self) -> None:
        self.allowed_bytes = SPARE_BYTES
        self.charged_bytes = 0
        self.outboxes: set[Outbox] = set()  # all that are open
        self.served: set[Outbox] = set()  # those with frames waiting or in flight
        self.park: Callable[[Frame], Extent] | None = None  # None in a replay, which has no readers

    def charge(self, answer: Outgoing) -> bool:
        """Whether it may stay in memory until its last use."""
        answer.charged = self.charged_bytes + answer.size <= self.allowed_bytes
        self.charged_bytes += answer.size * answer.charged
        return answer.charged

    def release(self, answer: Outgoing) -> None:
        answer.uses -= 1
        if answer.charged and not answer.uses:
            answer.charged = False
            self.charged_bytes -= answer.size

    def parked(self, frame: Frame) -> FrameOnDisk:
        """Writes, so it belongs in a job. A failure costs its readers a retry, and ends no broker."""
        assert self.park
        try:
            return self.park(frame)
        except StorageError as error:
            return StorageError(str(error))  # without the traceback, which would keep the frame

    @property
    def window(self) -> int:
        return max(_LEAST_FLIGHT_BYTES, FLIGHT_BYTES // max(1, len(self.served)))


class Outbox:
    """What one data link is still to carry, in order.

    The network keeps a frame alive until it has arrived, so a frame is handed over only while less than the
    budget's window is in flight. Until then it is part of its answer, and may be parked.
    """

    def __init__(
        self, host: Host, channel: Channel, budget: ReaderBudget, hang_up: Callable[[], None]
    ) -> None:
        self._host = host
        self._channel: Channel | None = channel  # None once closed
        self._budget = budget
        self._hang_up = hang_up
        self._queue: deque[tuple[Outgoing, int]] = deque()
        self._reading_back = False
        self._unasked_bytes = 0  # sent since an acknowledgement was last asked for
        self.versions: dict[int, int] = {}  # by state: the newest that it was given
        budget.outboxes.add(self)

    def add(self, answer: Outgoing, part: int) -> None:
        if self._channel:
            answer.uses += 1
            answer.queued[part] += 1
            self._queue.append((answer, part))
            self._budget.served.add(self)
            self.flush()

    def add_small(self, frame: Frame) -> None:
        """A frame of a few bytes keeps its place in the order, but need not wait for the window."""
        if self._queue:
            self.add(Outgoing(0, [frame]), 0)
        elif self._channel:
            self._channel.send_frame(frame)

    def flush(self) -> None:
        if (channel := self._channel) is None:
            return
        window = self._budget.window
        while self._queue and not self._reading_back and channel.has_credit and channel.in_flight < window:
            answer, index = self._queue[0]
            part = answer.parts[index]
            if isinstance(part, bytes | memoryview):
                self._send(channel, part)
            elif isinstance(part, LiveFrame):
                frame = part.make()
                if answer.parts[index] is part:  # or a merge may have begun meanwhile
                    self._send(channel, frame)
            elif isinstance(part, StorageError):
                return self._give_up(part)
            else:
                self._read_back(part)
        if min(self._unasked_bytes, channel.in_flight) > window // 2:
            self._unasked_bytes = 0
            channel.ping(ask=True)
        if not self._queue and not channel.in_flight:
            self._budget.served.discard(self)

    def close(self) -> None:
        self._channel = None
        self._budget.served.discard(self)
        self._budget.outboxes.discard(self)
        while self._queue:
            self._pop()

    def _pop(self) -> None:
        answer, part = self._queue.popleft()
        answer.queued[part] -= 1
        self._budget.release(answer)

    def _send(self, channel: Channel, frame: Frame) -> None:
        self._pop()
        self._unasked_bytes += len(frame)
        channel.send_frame(frame)

    def _read_back(self, extent: Extent) -> None:
        frames: list[Frame] = []

        def read() -> bool:
            frames.append(extent.read(0, extent.size))
            return True

        self._reading_back = True
        self._host.run(read, partial(self._was_read_back, frames))

    def _was_read_back(self, frames: list[Frame]) -> None:
        self._reading_back = False
        if self._channel:
            self._send(self._channel, frames.pop())
            self.flush()

    def _give_up(self, error: StorageError) -> None:
        """The reader dials and asks again, and by then others may have left room."""
        logger.warning("A download must start again, since earlier ones fill its memory. %s", error)
        self.close()
        self._host.call_at(self._host.now() + _RETRY_SECONDS, self._hang_up)
