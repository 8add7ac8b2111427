"""What all ZeroMQ sockets share: their options, and how an event loop reads them."""

import asyncio
import struct
from collections.abc import Callable
from enum import Enum, auto

import zmq

from ...protocol.errors import LimitError

Context = zmq.Context[zmq.Socket[bytes]]

DONTWAIT = int(zmq.DONTWAIT)
LINGER_MS = 1000
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_BATCH = 64  # messages before the loop gets a turn


def make_socket(context: Context, kind: int, address: str, frame_bytes: int) -> zmq.Socket[bytes]:
    """ZMTP heartbeats stay off: with a full queue they abort the process. Pings and TCP do their work."""
    try:
        socket = context.socket(kind)
    except zmq.ZMQError as error:
        raise LimitError(
            f"Cannot make a socket: {error.strerror}. Raise the limit with `ulimit -n`."
        ) from None
    socket.linger = 0
    socket.maxmsgsize = frame_bytes
    socket.ipv6 = "[" in address
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 15
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 4
    return socket


def next_event(monitor: zmq.Socket[bytes]) -> tuple[int, int]:
    """Its kind and its value, which is often a descriptor."""
    return struct.unpack("=Hi", monitor.recv_multipart()[0])


class _Reading(Enum):
    IDLE = auto()  # the socket was empty when last used, so its descriptor will signal the next message
    DUE = auto()  # a drain is running or planned, and looks at the socket before it rests
    STOPPED = auto()  # for good: the socket may be closed


class SocketReader:
    """Calls `read` for each message.

    The socket's descriptor signals edges only, and a send can eat one. So no message is left waiting as long
    as every send is followed by `look_again`.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, socket: zmq.Socket[bytes], read: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._socket = socket
        self._read = read
        self._descriptor = socket.fileno()
        self._state = _Reading.IDLE
        loop.add_reader(self._descriptor, self.drain)
        self.look_again()

    def look_again(self) -> None:
        if self._state is _Reading.IDLE:
            self._state = _Reading.DUE
            self._loop.call_soon(self.drain)

    def drain(self, most: int = _BATCH) -> None:
        for _ in range(most):
            if self._state is _Reading.STOPPED:
                return
            if not self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                self._state = _Reading.IDLE
                return
            self._state = _Reading.DUE
            self._read()
        self._loop.call_soon(self.drain)

    def stop(self) -> None:
        if self._state is not _Reading.STOPPED:
            self._state = _Reading.STOPPED
            self._loop.remove_reader(self._descriptor)
