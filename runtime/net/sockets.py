"""ZeroMQ sockets under an event loop: what all share, and the dialling ones."""

import asyncio
import socket as plain
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import zmq

from ...protocol.errors import LimitError, UsageError
from ...protocol.frames import Frame
from ..host import Hangup
from .addresses import split_address
from .buffers import sendable
from .keys import Credentials, public_key
from .tcp import Tuner

Context = zmq.Context[zmq.Socket[bytes]]

DONTWAIT, _EVENTS, _POLLIN = int(zmq.DONTWAIT), int(zmq.EVENTS), int(zmq.POLLIN)
LINGER_MS = 1000
_BATCH = 64  # messages before the loop gets a turn
_LARGEST_REPLY_BYTES = 256 << 20
_PROBE_SECONDS = 3.0
_monitors = count()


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


def _secure(socket: zmq.Socket[bytes], credentials: Credentials | None) -> None:
    if credentials:
        socket.curve_serverkey = credentials.broker_public.encode()
        socket.curve_secretkey = credentials.secret.encode()
        socket.curve_publickey = public_key(credentials.secret).encode()


def next_event(monitor: zmq.Socket[bytes]) -> tuple[int, int]:
    """Its kind and its value, which is often a descriptor."""
    return struct.unpack("=Hi", monitor.recv_multipart()[0])


class SocketReader:
    """Calls `read` for each message. The socket's descriptor signals edges only, and a send can eat one."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, socket: zmq.Socket[bytes], read: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._socket = socket
        self._read = read
        self._descriptor = socket.fileno()
        self._due = self._stopped = False
        loop.add_reader(self._descriptor, self.drain)
        self.look_again()

    def look_again(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self.drain)

    def drain(self, most: int = _BATCH) -> None:
        self._due = True
        for _ in range(most):
            if self._stopped or not self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                self._due = False
                return
            self._read()
        self._loop.call_soon(self.drain)

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._loop.remove_reader(self._descriptor)


class Dealer:
    """One connection. ZeroMQ's own reconnection would replay old frames to a new broker, so it is off."""

    def __init__(
        self,
        context: Context,
        loop: asyncio.AbstractEventLoop,
        address: str,
        credentials: Credentials | None,
        on_frame: Callable[[Frame], None],
        on_hangup: Callable[[Hangup], None],
        shards: int,
    ) -> None:
        self._shards = shards
        self._tuner = Tuner(dialled=True)
        self._loop = loop
        self._address = address
        self._on_frame = on_frame
        self._on_hangup = on_hangup
        self._socket = socket = make_socket(context, zmq.DEALER, address, _LARGEST_REPLY_BYTES)
        socket.reconnect_ivl = -1
        socket.connect_timeout = 3000
        socket.tcp_maxrt = 20_000
        socket.sndhwm = socket.rcvhwm = 0  # byte credits bound the queues
        _secure(socket, credentials)
        self._monitor = make_socket(context, zmq.PAIR, "", -1)
        socket.monitor(place := f"inproc://monitor-{next(_monitors)}")
        self._monitor.connect(place)
        self._started = loop.time()
        self._connected = self._ending = False
        self._reader = SocketReader(loop, socket, self._read)
        self._events = SocketReader(loop, self._monitor, self._read_event)
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(f"Cannot dial {address}: {error.strerror}. Check the address.") from None

    def send(self, frame: Frame) -> None:
        try:
            self._socket.send(sendable(frame), DONTWAIT)
        except zmq.Again:
            return  # the connection has ended, as the monitor is about to say
        finally:
            self._reader.look_again()

    def close(self) -> None:
        if not self._socket.closed:
            self._reader.stop()
            self._events.stop()
            self._socket.monitor(None, 0)
            self._monitor.close()
            self._socket.close(LINGER_MS if self._connected and not self._ending else 0)

    def _read(self) -> None:
        frame = self._socket.recv(DONTWAIT, copy=False)
        self._tuner.heard(frame, self._shards)
        self._on_frame(frame.buffer)

    def _read_event(self) -> None:
        event, _ = next_event(self._monitor)
        if self._ending:
            return
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._connected = True
        elif event in (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL):
            self._end(Hangup.DENIED)
        elif event == zmq.EVENT_CLOSED:
            self._end(Hangup.REFUSED if self._loop.time() - self._started < 2.5 else Hangup.SILENT)
        elif event == zmq.EVENT_DISCONNECTED and self._connected:
            self._end(Hangup.CLOSED)
        elif event == zmq.EVENT_DISCONNECTED:
            self._ending = True
            self._probe()

    def _probe(self) -> None:
        """A broker hangs up on a wrong key just as a tunnel to a dead one does. Only the broker greets."""

        def greets() -> bool:
            tcp = self._address.startswith("tcp://")
            with suppress(OSError):
                if tcp:
                    probe = plain.create_connection(split_address(self._address), _PROBE_SECONDS)
                else:
                    probe = plain.socket(plain.AF_UNIX)
                with probe:
                    probe.settimeout(_PROBE_SECONDS)
                    if not tcp:
                        probe.connect(self._address.removeprefix("ipc://"))
                    return probe.recv(1) == b"\xff"
            return False

        probing = self._loop.run_in_executor(None, greets)
        probing.add_done_callback(lambda _: self._end(Hangup.DENIED if probing.result() else Hangup.CLOSED))

    def _end(self, hangup: Hangup) -> None:
        self._ending = True
        self._reader.drain(sys.maxsize)  # a last word may say why
        if not self._socket.closed:
            self._on_hangup(hangup)


class Subscriber:
    def __init__(
        self,
        context: Context,
        loop: asyncio.AbstractEventLoop,
        address: str,
        credentials: Credentials | None,
        on_hint: Callable[[Frame], None],
    ) -> None:
        self._on_hint = on_hint
        self._socket = socket = make_socket(context, zmq.SUB, address, 4096)
        socket.reconnect_ivl_max = 10_000  # behind a firewall or a tunnel, this port never answers
        _secure(socket, credentials)
        socket.subscribe(b"")
        with suppress(zmq.ZMQError):
            socket.connect(address)
        self._reader = SocketReader(loop, socket, self._read)

    def _read(self) -> None:
        self._on_hint(self._socket.recv(DONTWAIT))

    def send(self, frame: Frame) -> None:
        raise NotImplementedError("a subscriber only listens")

    def close(self) -> None:
        self._reader.stop()
        self._socket.close()
