"""Measure links: a probe's port sends zeros to a caller who knows its secret, and the caller counts them.

The caller asks for more as they arrive, so that a link is full and its queue short. On a slow link, TCP by
itself would put seconds of traffic ahead of the launcher's next order.
"""

import hmac
import selectors
import socket
import struct
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

from ...protocol.errors import UnreachableError
from .messages import ProbeAddress, Pull, Pulled

# Neither end waits or sends for longer than this, whatever the other does.
LIMIT_SECONDS = 4.0
# All hosts call at about the same time, and need idle links to learn the time of a round trip.
PAUSE_SECONDS = 0.05
# A measurement counts once TCP's slow start is over, and it has more bytes than a token bucket's usual burst.
SLOW_START_ROUND_TRIPS = 8
ENOUGH_BYTES = 200_000
# A caller asks ahead for as much as came in this time and a round trip,
QUEUE_SECONDS = 0.025
# but for no more than this share of all that came, so that a bucket's burst does not set the pace.
START_SHARE = 0.125
PACKET_BYTES = 1400

_REQUEST = struct.Struct("!H")  # so many more packets
_MOST_PACKETS = 4000


def send_zeros(caller: socket.socket, secret: str) -> None:
    """Until the caller hangs up."""
    deadline = time.monotonic() + LIMIT_SECONDS
    caller.settimeout(LIMIT_SECONDS)
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if not hmac.compare_digest(caller.recv(len(secret)), secret.encode()):
        return
    with caller.makefile("rb") as requests:
        while time.monotonic() < deadline and len(request := requests.read(_REQUEST.size)) == _REQUEST.size:
            caller.sendall(bytes(_REQUEST.unpack(request)[0] * PACKET_BYTES))


def pull(order: Pull) -> Pulled:
    """From all sources at once, over the later half of the time that it takes."""
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        called_at = time.monotonic()
        connections = [stack.enter_context(_call(source)) for source in order.sources]
        for connection in connections:
            selector.register(connection, selectors.EVENT_WRITE)
        if not selector.select(LIMIT_SECONDS):
            raise UnreachableError("no other host answered.")
        round_trip = time.monotonic() - called_at
        time.sleep(PAUSE_SECONDS)
        streams = [
            _Stream(connection, source.secret, round_trip, selector)
            for connection, source in zip(connections, order.sources, strict=True)
        ]

        start = time.monotonic()
        half = order.least_seconds / 2
        _rates(selector, streams, start + half)
        while True:
            counted_at = time.monotonic()
            before = _device_bytes()
            rates = _rates(selector, streams, start + 2 * half)
            counts = half > SLOW_START_ROUND_TRIPS * round_trip and sum(rates) * half > 8 * ENOUGH_BYTES
            if counts or 2 * half >= order.most_seconds:
                return Pulled(rates, *_carried(before, counted_at))
            half *= 2


def _device_bytes() -> dict[str, tuple[int, int]]:
    """Sent and received so far. Empty where the system does not tell."""
    with suppress(OSError, ValueError, IndexError):
        rows = [line.rpartition(":") for line in Path("/proc/net/dev").read_text("latin-1").splitlines()[2:]]
        devices = {name.strip(): counts.split() for name, _, counts in rows}
        return {name: (int(counts[8]), int(counts[0])) for name, counts in devices.items() if name != "lo"}
    return {}


def _carried(before: dict[str, tuple[int, int]], since: float) -> tuple[float, float]:
    after = _device_bytes()
    seconds = time.monotonic() - since
    moved = [
        (after[name][0] - before[name][0], after[name][1] - before[name][1]) for name in after.keys() & before
    ]
    sent, received = max(moved, key=lambda counts: counts[1], default=(0, 0))
    return 8 * sent / seconds, 8 * received / seconds


def _call(source: ProbeAddress) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in source.address else socket.AF_INET)
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.connect_ex((source.address, source.port))
    return connection


class _Stream:
    """Asks one source for zeros and counts them, whenever the selector finds its connection ready."""

    def __init__(
        self, connection: socket.socket, secret: str, round_trip: float, selector: selectors.BaseSelector
    ) -> None:
        self._connection = connection
        self._secret = secret
        self._round_trip = round_trip
        self._selector = selector
        self._arrivals: deque[tuple[float, int]] = deque()  # when, and the bytes received until then
        self._asked = 0  # packets
        self.received = 0
        selector.modify(connection, selectors.EVENT_WRITE, self._greet)

    def _greet(self) -> None:
        self._connection.send(self._secret.encode())
        self._selector.modify(self._connection, selectors.EVENT_READ, self._read)

    def _read(self) -> None:
        if not (count := len(self._connection.recv(1 << 22))):
            raise UnreachableError("another host hung up.")
        now = time.monotonic()
        self._arrivals.append((now, self.received))
        self.received += count
        while self._arrivals[0][0] < now - self._round_trip - QUEUE_SECONDS:
            self._arrivals.popleft()
        lately = self.received - self._arrivals[0][1]
        distance = self._round_trip / QUEUE_SECONDS  # a distant source has few turns to gather speed in
        ahead = min(lately * (1 + distance), self.received * (START_SHARE + distance))
        more = min(int(self.received + ahead) // PACKET_BYTES + 2 - self._asked, _MOST_PACKETS)
        if more > min(ahead / 4 // PACKET_BYTES, 100):  # single packets would keep both processors busy
            self._connection.send(_REQUEST.pack(more))
            self._asked += more


def _rates(selector: selectors.BaseSelector, streams: list[_Stream], deadline: float) -> list[float]:
    """Over the time that really passed, which is longer if this process had to wait for a core."""
    start = now = time.monotonic()
    before = [stream.received for stream in streams]
    while now == start or now < deadline:
        for key, _ in selector.select(deadline - now):
            key.data()
        now = time.monotonic()
    return [
        8 * (stream.received - count) / (now - start) for stream, count in zip(streams, before, strict=True)
    ]
