"""Frames in memory that ZeroMQ owns, so that sending one to many peers takes only a reference count.

pyzmq can send Python's memory without a copy too, but wakes a thread for each frame to release it.
"""

import zmq

from ...protocol import frames
from ...protocol.frames import Frame

_COPIED_BYTES = 32 << 10  # a smaller frame is cheaper to copy
_BLANK = memoryview(bytes(2 << 20))  # a zmq.Frame can only be made as a copy of something


def allocate(size: int) -> memoryview:
    if _COPIED_BYTES < size <= len(_BLANK):
        return zmq.Frame(_BLANK[:size], copy=True).buffer
    return frames.allocate(size)


def sendable(frame: Frame) -> Frame | zmq.Frame:
    if isinstance(frame, memoryview) and isinstance(frame.obj, zmq.Frame):
        return frame.obj
    return frame
