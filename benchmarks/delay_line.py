"""Cables that delay, for kernels without netem. network.py runs `delay_line.py CABLES SECONDS`.

Cable i joins the tap devices host{i} and port{i}. The taps pass TCP's 64 KiB batches of segments whole,
so a full 100 Mbit/s link is a few hundred reads a second and takes little CPU from what is measured.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

FRAME_BYTES, SMALL_BYTES = 66_000, 2000
TURN_FRAMES = 2


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def relay(other_end, seconds):
    """Reads and writes take turns, or one busy direction would bunch up the frames of all others."""
    in_flight, spare = deque(), []
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for tap in select.select(other_end, [], [], wait)[0]:
            with suppress(BlockingIOError):
                for _ in range(TURN_FRAMES):
                    # Fresh memory for each frame would cost more than the copy.
                    spare = spare or [memoryview(bytearray(FRAME_BYTES))]
                    size = os.readv(tap, spare[-1:])
                    frame = spare.pop()[:size] if size > SMALL_BYTES else bytes(spare[-1][:size])
                    in_flight.append((time.monotonic() + seconds, other_end[tap], frame))
        for _ in range(TURN_FRAMES * len(other_end)):
            if not in_flight or in_flight[0][0] > time.monotonic():
                break
            _, tap, frame = in_flight.popleft()
            with suppress(OSError):  # a device that is down loses the frame, as a real one would
                os.write(tap, frame)
            if isinstance(frame, memoryview):
                spare.append(memoryview(frame.obj))


def main():
    other_end = {}
    for i in range(int(sys.argv[1])):
        host, port = open_tap(f"host{i}"), open_tap(f"port{i}")
        other_end |= {host: port, port: host}
    # A cable does not wait for a core.
    os.nice(-20)
    print("ready", flush=True)
    relay(other_end, float(sys.argv[2]))


if __name__ == "__main__":
    main()
