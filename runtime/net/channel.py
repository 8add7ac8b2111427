"""One end of a connection: byte credits, pings and the count of silence."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol.frames import Frame, encode
from ...protocol.messages import Message, Ping

BEATS = 15  # per liveness timeout; silence is counted in beats, so a stalled process blames no peer
WINDOW_BYTES = 16 << 20  # covers 1 Gbit/s with a round trip of 100 ms
FIRST_CREDIT = 1 << 20


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0


class Channel:
    def __init__(self, transmit: Callable[[Frame], None], traffic: Traffic, *, bulk: bool) -> None:
        self._transmit = transmit
        self._traffic = traffic
        # One large frame on a slow link is a long silence. Control links carry none, so they judge liveness.
        self._patience, self._ping_every = (8 * BEATS, 5) if bulk else (BEATS, 1)
        self._queue: deque[Frame] = deque()
        self._sent = self._received = self._acknowledged = self._reported = self._beats = 0
        self._credit = FIRST_CREDIT
        self.window = WINDOW_BYTES
        self.silent_beats = 0

    @property
    def delivered(self) -> bool:
        return not self._queue and self._acknowledged == self._sent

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
        self.silent_beats = 0
        if isinstance(message, Ping):
            self._credit = message.credit
            self._acknowledged = message.received
            self._flush()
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

    def ping(self) -> None:
        self._reported = self._received
        self._transmit(encode(Ping(self._sent, self._received, self._received + self.window)))

    def beat(self) -> bool:
        """False once the peer has been silent for too long."""
        self._beats += 1
        self.silent_beats += 1
        if self._beats % self._ping_every == 0:
            self.ping()
        return self.silent_beats <= self._patience
