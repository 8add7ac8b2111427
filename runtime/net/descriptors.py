"""The system's sockets under ZeroMQ's. ZeroMQ tells their numbers, but closes them when it likes."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ..host import Progress

# Of Linux's struct tcp_info: snd_mss, sacked, bytes_acked, bytes_received and rcv_ooopack.
_TCP_INFO = struct.Struct("=16xI8xI88xQQ88xI")
# Told this, Python leaves the blocking mode of a socket that it wraps as it is.
_AS_IT_IS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


class Descriptor(NamedTuple):
    """One stream socket. Once it is closed, whatever gets its number next does not compare equal to it."""

    number: int
    inode: int
    address: Any  # its own end, as `getsockname` gives it


def describe(number: int) -> Descriptor | None:
    """The stream socket that has this number just now, if one has."""
    with suppress(OSError):
        status = os.fstat(number)
        if stat.S_ISSOCK(status.st_mode):
            with _wrapped(number) as wrapped:
                if wrapped.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM:
                    return Descriptor(number, status.st_ino, wrapped.getsockname())
    return None


def open_descriptors() -> list[Descriptor]:
    with suppress(OSError):
        return [found for name in os.listdir("/dev/fd") if (found := describe(int(name)))]
    return []


def is_open(descriptor: Descriptor) -> bool:
    return describe(descriptor.number) == descriptor


def progress(descriptor: Descriptor | None) -> Progress:
    """Segments beyond a lost one count too: behind a long queue, its repeat may take a minute."""
    if sys.platform == "linux" and descriptor and is_open(descriptor):
        with suppress(OSError), _wrapped(descriptor.number) as wrapped:
            info = wrapped.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size)
            info = info.ljust(_TCP_INFO.size, b"\0")  # an older kernel has fewer fields
            segment_bytes, sent_beyond, acknowledged, received, received_beyond = _TCP_INFO.unpack(info)
            return Progress(
                received + received_beyond * segment_bytes, acknowledged + sent_beyond * segment_bytes
            )
    return Progress()


@contextmanager
def _wrapped(number: int) -> Iterator[socket.SocketType]:
    wrapped = socket.SocketType(type=_AS_IT_IS, fileno=number)
    try:
        yield wrapped
    finally:
        wrapped.detach()
