import weakref
from concurrent.futures import ThreadPoolExecutor

import zmq

from syncline.runtime.net import buffers

SIZE = 100_000


def test_a_frame_that_zeromq_still_holds_is_not_written_again():
    with zmq.Context() as context, context.socket(zmq.PAIR) as near, context.socket(zmq.PAIR) as far:
        near.bind("inproc://frames")
        far.connect("inproc://frames")
        for number in range(3 * buffers._SPENT_FRAMES):
            frame = buffers.allocate(SIZE)
            frame[:] = bytes([number]) * SIZE
            near.send(buffers.sendable(frame))
        for number in range(3 * buffers._SPENT_FRAMES):
            assert far.recv() == bytes([number]) * SIZE


def test_a_thread_keeps_a_few_spent_frames_and_frees_one_for_each_new_one():
    def alive():
        return sum(frame() is not None for frame in made)

    with ThreadPoolExecutor(1) as thread:
        frames = list(thread.map(buffers.allocate, [SIZE] * 100))
        made = [weakref.ref(frame.obj) for frame in frames]
        thread.submit(frames.clear).result()
        assert alive() == buffers._SPENT_FRAMES
        frames = list(thread.map(buffers.allocate, [SIZE] * 5))
        assert alive() == buffers._SPENT_FRAMES - 5
        frames.clear()
    assert alive() == 0
