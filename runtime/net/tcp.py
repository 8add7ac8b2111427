"""Tunes connections on a local network, under Linux. docs/tuning.md has the reasons and the gains."""

import functools
import math
import os
import socket
import struct
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import zmq

from ...protocol.errors import UsageError

_SWITCH = "SYNCLINE_TCP_TUNING"
_NEAR_MICROSECONDS = 1000  # further away, the system's own choices are better
_LEVELLED_SHARDS = 3
_FIRST_WINDOWS_BYTES = 210_000  # over all shards; the kernel doubles a window
_LEAST_WINDOW_BYTES = 9_000
_WINDOW_SCALE = 10  # times the root of the rate, so that a faster connection's lead does not feed itself
_SLOW_BYTES_PER_SECOND = 50e6
_SAMPLE_BYTES = 256 << 10
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 4.0
_TCP_INFO = struct.Struct("120xQ20xI16xQ")


def check_tuning_switch() -> None:
    if _switch() not in ("on", "off"):
        raise UsageError(f"{_SWITCH} is on or off, not {os.environ[_SWITCH]!r:.40}.")


def _switch() -> str:
    return os.environ.get(_SWITCH, "").strip().lower() or "on"


def _is_tuning() -> bool:
    return sys.platform == "linux" and _switch() == "on"


class Counters(NamedTuple):
    """From Linux's struct tcp_info."""

    acknowledged_bytes: int
    least_round_trip_microseconds: int
    busy_microseconds: int


class Tuner:
    """Looks at one end of a connection now and then, as frames arrive on it."""

    def __init__(self) -> None:
        self._due = 0.0 if _is_tuning() else math.inf
        self._pause = _FIRST_PAUSE_SECONDS
        self._ends: tuple[tuple[str, int], tuple[str, int]] | None = None
        self._last = Counters(0, 0, 0)
        self._best_rate = 0.0

    def heard(self, frame: zmq.Frame, shards: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self._pause
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
        # Where this cannot be done, rounds are only slower.
        with (
            suppress(OSError, struct.error, zmq.ZMQError),
            _borrowed(int(frame.get(zmq.SRCFD))) as connection,
        ):
            counters = Counters(
                *_TCP_INFO.unpack(connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size))
            )
            ends = connection.getsockname(), connection.getpeername()
            self._ends = self._ends or ends
            if ends == self._ends:  # or the descriptor has been closed and given out again
                self.tune(connection, counters, shards, local=ends[0][0] == ends[1][0])

    def tune(self, connection: socket.socket, counters: Counters, shards: int, local: bool) -> None:
        sent = counters.acknowledged_bytes - self._last.acknowledged_bytes
        busy = counters.busy_microseconds - self._last.busy_microseconds
        self._last = counters
        if sent >= _SAMPLE_BYTES and busy:
            # The best, because a busy machine or a slow peer says nothing about the link.
            self._best_rate = max(self._best_rate, 1e6 * sent / busy)
        near = counters.least_round_trip_microseconds < _NEAR_MICROSECONDS
        levelled = shards >= _LEVELLED_SHARDS and not local
        slow = 0 < self._best_rate < _SLOW_BYTES_PER_SECOND
        if _default_is_bbr():
            # With no window to bound it, Reno would overflow a slow link's queue.
            reno = near and (levelled or not slow)
            connection.setsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, b"reno" if reno else b"bbr")
        if near and levelled:
            window = _WINDOW_SCALE * math.isqrt(int(self._best_rate)) or _FIRST_WINDOWS_BYTES // (shards - 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, max(_LEAST_WINDOW_BYTES, window))


def accept_unpaced(listening: int) -> None:
    """A connection that starts under BBR stays paced for good. A distant one gets BBR at its Hello."""
    if _is_tuning() and _default_is_bbr():
        with suppress(OSError), _borrowed(listening) as listener:
            listener.setsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, b"reno")


def _borrowed(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:  # it is no longer a socket's
        os.close(copy)
        raise


@functools.cache
def _default_is_bbr() -> bool:
    with suppress(OSError, AttributeError), socket.socket() as fresh:
        return fresh.getsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0") == b"bbr"
    return False
