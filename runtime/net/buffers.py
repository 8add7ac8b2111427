"""Frames in memory that ZeroMQ owns, so that sending one to many peers takes only a reference count.

pyzmq can send Python's memory without a copy too, but wakes a thread for each frame to release it.
"""

import threading
import weakref
from collections import deque

import zmq

from ...protocol import frames
from ...protocol.frames import Frame

_COPIED_BYTES = 32 << 10  # a smaller frame is cheaper to copy
_BLANK = memoryview(bytes(2 << 20))  # a zmq.Frame can only be made as a copy of something
_SPENT_FRAMES = 32


class _Spent(threading.local):
    """A thread's frames that have done their work. Each is freed only when that thread needs another.

    malloc then hands out the same memory. Freed all at once, it would go back to the kernel, and be faulted
    in again page by page. No frame is written twice, since ZeroMQ may still be sending it.
    """

    def __init__(self) -> None:
        self.frames: deque[zmq.Frame] = deque(maxlen=_SPENT_FRAMES)


_spent = _Spent()


def allocate(size: int) -> memoryview:
    if not _COPIED_BYTES < size <= len(_BLANK):
        return frames.allocate(size)
    if _spent.frames:
        _spent.frames.popleft()
    frame = zmq.Frame(_BLANK[:size], copy=True)
    view = memoryview(frame)  # type: ignore[arg-type]
    weakref.finalize(view, _spent.frames.append, frame)
    return view


def sendable(frame: Frame) -> Frame | zmq.Frame:
    if isinstance(frame, memoryview) and isinstance(frame.obj, zmq.Frame):
        return frame.obj
    return frame
