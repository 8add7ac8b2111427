"""Makes the connections to several shards share a local network evenly.

A round lasts as long as its slowest connection. Left alone, TCP lets some race ahead and starves others, and
links then idle while the last ones finish. Equal, fixed windows keep them level.
"""

import os
import socket
import struct
import sys
from contextlib import suppress

_NEAR_MICROSECONDS = 1000  # further away, a fixed window might not fill the link
_ALL_WINDOWS_BYTES = 210_000  # the kernel doubles it
_LEAST_WINDOW_BYTES = 32_000
_MIN_RTT = struct.Struct("148xI")  # tcpi_min_rtt in Linux's struct tcp_info


def level(descriptor: int, shards: int) -> bool:
    """Tune one end of a connection. False if it should be tried again: a queue can hide that it is near."""
    if shards < 3 or sys.platform != "linux":
        return True
    # Where this cannot be done, rounds are only slower.
    with suppress(OSError, struct.error), socket.socket(fileno=os.dup(descriptor)) as connection:
        (round_trip,) = _MIN_RTT.unpack(connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _MIN_RTT.size))
        if round_trip >= _NEAR_MICROSECONDS:
            return False
        if connection.getsockname()[0] != connection.getpeername()[0]:
            window = max(_LEAST_WINDOW_BYTES, _ALL_WINDOWS_BYTES // (shards - 1))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, window)
            # BBR would pace each connection by its own past share. Reno is open to every user.
            connection.setsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, b"reno")
    return True
