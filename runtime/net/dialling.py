"""The sockets that dial a broker: DEALER for a link, and SUB for hints."""

import asyncio
import socket as plain
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from itertools import count

import zmq

from ...protocol.errors import UsageError
from ...protocol.frames import Frame
from ..host import Hangup, Progress
from .addresses import split_address
from .buffers import sendable
from .descriptors import Descriptor, describe, progress
from .forks import withhold
from .keys import Credentials, public_key
from .sockets import DONTWAIT, LINGER_MS, Context, SocketReader, make_socket, next_event
from .tcp import Tuner

_LARGEST_REPLY_BYTES = 256 << 20
_PROBE_SECONDS = 3.0
_monitors = count()


def secure(socket: zmq.Socket[bytes], credentials: Credentials | None) -> None:
    if credentials:
        socket.curve_serverkey = credentials.broker_public.encode()
        socket.curve_secretkey = credentials.secret.encode()
        socket.curve_publickey = public_key(credentials.secret).encode()


class _Monitor:
    """Follows a dialling socket's events, to know the descriptor of its connection and keep it from forks."""

    def __init__(
        self,
        context: Context,
        loop: asyncio.AbstractEventLoop,
        watched: zmq.Socket[bytes],
        on_event: Callable[[int], None],
    ) -> None:
        self._watched = watched
        self._on_event = on_event
        self.descriptor: Descriptor | None = None
        self._socket = make_socket(context, zmq.PAIR, "", -1)
        watched.monitor(place := f"inproc://monitor-{next(_monitors)}")
        self._socket.connect(place)
        self._reader = SocketReader(loop, self._socket, self._read)

    def _read(self) -> None:
        event, value = next_event(self._socket)
        if event == zmq.EVENT_DISCONNECTED:
            self.descriptor = None
        if event != zmq.EVENT_CONNECTED:
            return self._on_event(event)
        self.descriptor = describe(value)
        # The number may be another socket's by now. If so, the end of ours was reported before it closed.
        self._reader.drain(sys.maxsize)
        if self.descriptor:
            withhold(self.descriptor)

    def close(self) -> None:
        self.descriptor = None
        self._reader.stop()
        self._watched.monitor(None, 0)
        self._socket.close()


class _Stage(Enum):
    """A dealer only moves down this list."""

    CONNECTING = auto()  # frames wait for the handshake, and are dropped if it is closed
    CONNECTED = auto()  # frames that are still queued at `close` get a moment to leave
    ENDED = auto()  # the connection is gone; the owner has been told why, or will be once the probe knows
    CLOSED = auto()  # by the owner, who hears nothing more


class Dealer:
    """One connection, as a `Wire`. It reports at most one hangup, and only after the last frame that came.

    ZeroMQ's own reconnection would replay old frames to a new broker, so it is off.
    """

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
        self._tuner = Tuner()
        self._loop = loop
        self._address = address
        self._on_frame = on_frame
        self._on_hangup = on_hangup
        self._socket = socket = make_socket(context, zmq.DEALER, address, _LARGEST_REPLY_BYTES)
        socket.reconnect_ivl = -1
        socket.connect_timeout = 3000
        socket.sndhwm = socket.rcvhwm = 0  # byte credits bound the queues
        secure(socket, credentials)
        self._monitor = _Monitor(context, loop, socket, self._note)
        self._started = loop.time()
        self._stage = _Stage.CONNECTING
        self._reader = SocketReader(loop, socket, self._read)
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

    def progress(self) -> Progress:
        return progress(self._monitor.descriptor)

    def close(self) -> None:
        if self._stage is not _Stage.CLOSED:
            linger = LINGER_MS if self._stage is _Stage.CONNECTED else 0
            self._stage = _Stage.CLOSED
            self._reader.stop()
            self._monitor.close()
            self._socket.close(linger)

    def _read(self) -> None:
        frame = self._socket.recv(DONTWAIT, copy=False)
        self._tuner.heard(frame, self._shards)
        self._on_frame(frame.buffer)

    def _note(self, event: int) -> None:
        if self._stage is _Stage.ENDED:
            return
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._stage = _Stage.CONNECTED
        elif event in (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL):
            self._end(Hangup.DENIED)
        elif event == zmq.EVENT_CLOSED:
            self._end(Hangup.REFUSED if self._loop.time() - self._started < 2.5 else Hangup.SILENT)
        elif event == zmq.EVENT_DISCONNECTED and self._stage is _Stage.CONNECTED:
            self._end(Hangup.CLOSED)
        elif event == zmq.EVENT_DISCONNECTED:
            self._stage = _Stage.ENDED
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
        if self._stage is not _Stage.CLOSED:
            self._stage = _Stage.ENDED
            self._reader.drain(sys.maxsize)  # a last word may say why, and make the owner close this
        if self._stage is _Stage.ENDED:
            self._on_hangup(hangup)


class Subscriber:
    """Hears a broker's hints. They may be lost, so ZeroMQ is left to reconnect it."""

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
        secure(socket, credentials)
        socket.subscribe(b"")
        self._monitor = _Monitor(context, loop, socket, lambda event: None)
        with suppress(zmq.ZMQError):
            socket.connect(address)
        self._reader = SocketReader(loop, socket, self._read)

    def _read(self) -> None:
        self._on_hint(self._socket.recv(DONTWAIT))

    def close(self) -> None:
        self._reader.stop()
        self._monitor.close()
        self._socket.close()
