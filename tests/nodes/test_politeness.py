"""A user's process is the user's: syncline changes nothing that holds for all of it."""

import json
import os
import platform
import subprocess
import sys

import pytest

# What a user has set, before syncline is imported and while it is in use.
SCRIPT = """
import asyncio, ctypes, gc, json, logging, os, resource, signal, socket, sys
import numpy as np

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def is_mapped_alone(size):
    block = libc.malloc(size)  # never freed, so that the next probe cannot find it in the heap
    return bool(ctypes.c_size_t.from_address(block - 8).value & 2)  # glibc's IS_MMAPPED


def settings():
    root = logging.getLogger()
    return {
        "malloc maps 16 MiB alone": is_mapped_alone(16 << 20),
        "signal handlers": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "limits": [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if "RLIMIT" in name],
        "environment": dict(os.environ),
        "root logger": [root.level, repr(root.handlers), repr(root.filters)],
        "event loop policy": id(asyncio.get_event_loop_policy()),
        "numpy errors": np.geterr(),
        "interpreter": [gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), repr(sys.excepthook)],
        "socket timeout": socket.getdefaulttimeout(),
    }


async def use_broker(model):
    async with syncline.Broker(sys.argv[2]):
        return settings()


async def use_connect(model):
    async with syncline.connect(sys.argv[2]) as client:
        state = await client.open("model", model)
        model["w"] += 1
        assert await state.sync(model) == 1
        return settings()


async def use_join(model):
    with syncline.join(model, broker=sys.argv[2], every=1) as run:
        model["w"] += 1
        run.step()
        assert run.version == 1
        return settings()


resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
np.seterr(all="raise")
loop = asyncio.new_event_loop()  # asyncio.run would set a signal handler of its own
before = settings()
import syncline

during = loop.run_until_complete(globals()["use_" + sys.argv[1]]({"w": np.zeros(300_000, np.float32)}))
print(json.dumps([before, during, settings()]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the malloc probe is glibc's")
@pytest.mark.parametrize("part", ["connect", "join", "broker"])
def test_the_library_leaves_the_process_as_the_user_set_it_up(part, daemon, tmp_path):
    place = tmp_path if part == "broker" else daemon().start().address
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, part, place], env=environment)
    before, during, after = json.loads(printed)
    assert before["malloc maps 16 MiB alone"]
    assert during == before
    assert after == before
