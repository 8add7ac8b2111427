"""A forked child holds none of syncline's sockets, and all of the user's."""

import asyncio
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
from network import Network
from support.needs import need, need_root

import syncline

# Scripts do the forking. Their children live until the test closes their stdin.
PRELUDE = """
import asyncio, multiprocessing, os, socket, stat, sys, time
from contextlib import ExitStack, suppress
import numpy as np
import syncline

ONES = {"w": np.ones(10_000, np.float32)}

def sockets():
    '''{number: address} of this process's sockets, but for the nameless pairs that wake event loops.'''
    found = {}
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError), socket.socket(fileno=os.dup(number)) as copy:
            if address := copy.getsockname() or copy.getpeername():
                found[number] = address
    return found

def fork(check=lambda: True):
    '''Returns once a child has found `check` true.'''
    heard, told = os.pipe()
    if os.fork() == 0:
        try:
            os.write(told, b"%d" % check())
            os.read(0, 1)
        finally:
            os._exit(0)
    os.close(told)
    assert os.read(heard, 1) == b"1", "the check failed in the child"

def dial(address):
    if address.startswith("ipc://"):
        (connection := socket.socket(socket.AF_UNIX)).connect(address[6:].replace("@", "\\0", 1))
        return connection
    host, _, port = address[6:].rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)))
"""

WORKER = """
async def main(address, way):
    async with syncline.connect(address) as client:
        await client.open("model")
        if way == "DataLoader":
            from torch.utils.data import DataLoader
            batches = iter(DataLoader(Stuck(), num_workers=1, multiprocessing_context="fork"))
        elif way == "multiprocessing":
            multiprocessing.get_context("fork").Process(target=Stuck().__getitem__, args=[0]).start()
        else:
            fork()
            print("forked", flush=True)
        await asyncio.sleep(600)

class Stuck:
    stdin = os.dup(0)
    def __len__(self):
        return 1
    def __getitem__(self, index):
        print("forked", flush=True)
        os.read(self.stdin, 1)
        os._exit(0)
"""

BROKER = """
async def main(bind):
    async with syncline.Broker(bind=bind, insecure=True) as broker:
        address = broker.address.replace("0.0.0.0", "127.0.0.1")
        async with syncline.connect(address) as client:
            state = await client.open("model", ONES, rule="sum")
            versions = (await client.observe("model")).watch()
            await anext(versions)
            watching = asyncio.create_task(anext(versions))
            while len(sockets()) < 8:  # two listen, and both ends of control, data and hints
                await asyncio.sleep(0.01)
            await client.status()  # by its answer, the client knows that the hints are connected
            before = sockets()
            fork(lambda: not sockets())
            assert await state.push(ONES) == (await watching).version == 1
            assert sockets() == before
        accepted = dial(address)
        assert accepted.recv(1) == b"\\xff"
        fork()
    accepted.settimeout(30)
    while accepted.recv(100):
        pass
    async with syncline.Broker(bind=broker.address, insecure=True):
        pass
"""

USERS_SOCKETS = """
async def main():
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        port = earlier.getsockname()[1]
        own = [socket.create_connection(("127.0.0.1", port)), earlier.accept()[0]]
    async with syncline.Broker(bind=f"tcp://127.0.0.1:{port}") as broker:
        async with syncline.connect(broker.address) as client:
            await client.open("model", ONES)
            own += [dial(broker.address), socket.create_server(("127.0.0.2", port))]
            own.append(datagrams := socket.socket(type=socket.SOCK_DGRAM))
            datagrams.bind(("127.0.0.1", port))
            socket.setdefaulttimeout(5)  # would make Python unblock any socket that it wraps
            async with syncline.Broker():
                fork(lambda: all(stat.S_ISSOCK(os.fstat(each.fileno()).st_mode) for each in own))
            assert all(os.get_blocking(each.fileno()) for each in own)
"""

REUSED_NUMBERS = """
async def main():
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await client.open("model", ONES)
        used = set(sockets())
    own = [socket.create_server(("127.0.0.1", int(broker.address.rpartition(":")[2])))]
    while len(own) < 50:
        own += [dial(broker.address), own[0].accept()[0]]
    numbers = {each.fileno() for each in own}
    assert used <= numbers
    fork(lambda: set(sockets()) == numbers)
"""

CHILD_CONNECTS = """
async def main():
    async def push(address):
        async with syncline.connect(address) as client:
            state = await client.open("model")
            fork(lambda: not sockets())
            return await state.push(ONES)

    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", ONES, rule="sum", mode="async")
        await asyncio.to_thread(fork, lambda: asyncio.run(push(broker.address)) == 1)
        assert await state.push(ONES) == 2
"""


def start(script, *arguments, within=list):
    source = f"{PRELUDE}{script}\nasyncio.run(main(*sys.argv[1:]))"
    argv = [sys.executable, "-P", "-c", source, *arguments]
    return subprocess.Popen(within(argv), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run(script, *arguments, within=list):
    with start(script, *arguments, within=within) as process:
        try:
            assert process.wait(120) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("way", "bind"),
    [
        ("DataLoader", "tcp://127.0.0.1:0"),
        ("multiprocessing", "tcp://127.0.0.1:0"),
        ("fork", "ipc://{}/socket"),
    ],
)
async def test_a_killed_worker_is_not_awaited_although_its_child_lives(tmp_path_factory, way, bind):
    ones = {"w": np.ones(4, np.float32)}
    broker = syncline.Broker(bind=bind.format(tmp_path_factory.mktemp("ipc")))
    async with broker, syncline.connect(broker.address) as client:
        state = await client.open("model", ones)
        with start(WORKER, broker.address, way) as worker:
            try:
                assert await asyncio.to_thread(worker.stdout.readline) == b"forked\n"
                assert len(broker.status().states[0].workers) == 2
            finally:
                worker.kill()
            started = time.monotonic()
            assert await state.push(ones) == 1
            assert time.monotonic() - started < 10  # silence would take 15 s


@pytest.mark.parametrize(
    "bind",
    ["tcp://127.0.0.1:0", "tcp://[::1]:0", "ipc://{folder}/socket", "ipc://@{name}"],
)
def test_a_child_keeps_neither_a_brokers_ports_nor_its_connections(tmp_path_factory, bind):
    need("[" not in bind or os.path.exists("/proc/net/if_inet6"), "IPv6")
    run(BROKER, bind.format(folder=tmp_path_factory.mktemp("ipc"), name=f"syncline-test-{os.getpid()}"))


def test_nor_those_of_a_broker_that_listens_on_every_interface():
    need_root()
    with Network(hosts=1) as network:
        run(BROKER, "tcp://0.0.0.0:0", within=partial(network.command, 0))


def test_a_child_keeps_the_users_sockets_even_at_the_brokers_port():
    run(USERS_SOCKETS)


def test_a_child_keeps_the_users_sockets_that_took_the_numbers_and_port_of_closed_ones():
    run(REUSED_NUMBERS)


def test_a_child_can_connect_and_fork_in_its_turn():
    run(CHILD_CONNECTS)
