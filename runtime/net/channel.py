"""One end of a connection: byte credits, pings and the count of silence."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.frames import Frame, encode
from ...protocol.messages import Message, Ping
from ..host import Progress

BEATS = 15  # per liveness timeout; silence is counted in beats, so a stalled process blames no peer
WINDOW_BYTES = 16 << 20  # covers 1 Gbit/s with a round trip of 100 ms
FIRST_CREDIT = 1 << 20
_BULK_PING_BEATS = 3
_PING_BYTES = 256  # more than one takes. A frozen peer's machine acknowledges pings too
_UNCOUNTED_BEATS = 8 * BEATS  # where the wire counts no bytes, one large frame is a long silence


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


class Channel:
    """Sends frames in order as credit allows, and judges whether the peer is still there.

    Any message is a sign of life. So is part of one, since a slow link may take minutes over a frame: while
    the peer's pings are overdue, each beat asks `progress` whether anything moves. A link that moves
    with its pings overdue is *backlogged*, and its siblings may be stuck in the same queue.
    """

    def __init__(
        self,
        transmit: Callable[[Frame], None],
        progress: Callable[[], Progress],
        traffic: Traffic,
        *,
        bulk: bool,
    ) -> None:
        self._transmit = transmit
        self._progress = progress
        self._traffic = traffic
        self._bulk = bulk
        self._ping_every = _BULK_PING_BEATS if bulk else 1
        self._queue: deque[Frame] = deque()
        # Bytes of messages other than pings:
        self._sent = 0
        self._received = 0
        self._acknowledged = 0  # of those sent, by the peer's last ping
        self._reported = 0  # of those received, in this end's last ping
        self._credit = FIRST_CREDIT
        self.window = WINDOW_BYTES
        self._beats = 0
        self._silent_beats = 0
        self._unpinged_beats = 0
        self._carried: Progress | None = None  # at the last beat, if pings were overdue then and still are
        self.backlogged = False  # as of the last beat

    @property
    def delivered(self) -> bool:
        return not self._queue and self._acknowledged == self._sent

    @property
    def has_credit(self) -> bool:
        """Whether a frame would leave at once."""
        return self._sent < self._credit

    @property
    def in_flight(self) -> int:
        return self._sent - self._acknowledged

    @property
    def undelivered_bytes(self) -> int:
        return self.in_flight + sum(map(len, self._queue))

    def send(self, message: Message) -> None:
        self.send_frame(encode(message))

    def send_frame(self, frame: Frame) -> None:
        self._queue.append(frame)
        self._flush()

    def _flush(self) -> None:
        while self._queue and self._sent < self._credit:
            frame = self._queue.popleft()
            self._sent += len(frame)
            self._traffic.sent += len(frame)
            self._transmit(frame)

    def heard(self, message: Message, size: int) -> bool:
        """Count a received message. False if a ping shows that one went missing."""
        self._silent_beats = 0
        if isinstance(message, Ping):
            self._unpinged_beats = 0
            self._carried = None
            self._credit = message.credit
            self._acknowledged = message.received
            self._flush()
            if message.ask:
                self.ping()
            return message.sent == self._received
        self._received += size
        self._traffic.received += size
        if self._received - self._reported > self.window // 4 > 0:
            self.ping()
        return True

    def grant(self, window: int) -> None:
        """Change the peer's credit at once."""
        if window != self.window:
            self.window = window
            self.ping()

    def close(self) -> None:
        """Callbacks that still hold this channel then send nothing, and keep nothing."""
        self._queue = deque(maxlen=0)
        self._transmit = lambda frame: None

    def ping(self, ask: bool = False) -> None:
        self._reported = self._received
        self._transmit(encode(Ping(self._sent, self._received, self._received + self.window, ask)))

    def beat(self, excused: bool = False) -> bool:
        """False once the peer has been silent for too long. `excused`: another link to it is backlogged."""
        self._beats += 1
        if self._beats % self._ping_every == 0:
            self.ping()
        self._unpinged_beats += 1
        before = self._carried
        self._carried = self._progress() if self._unpinged_beats > self._ping_every else None
        self.backlogged = self._moved(before, self._carried)
        self._silent_beats = 0 if self.backlogged or excused else self._silent_beats + 1
        return self._silent_beats <= self._patience()

    def _moved(self, before: Progress | None, now: Progress | None) -> bool:
        if before is None or now is None:
            return False
        # Behind a long queue of this end's data wait the acknowledgements that the peer's pings need.
        sends = self._bulk and now.departed - before.departed > _PING_BYTES
        return sends or now.arrived > before.arrived

    def _patience(self) -> int:
        if self._bulk and self._carried and self._carried.arrived < self._received:
            return _UNCOUNTED_BEATS
        return BEATS + self._ping_every - 1  # a whole timeout from when the next ping was due
