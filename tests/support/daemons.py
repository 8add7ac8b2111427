"""Brokers as processes that a test can kill and start again at the same address."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

PATIENCE_SECONDS = 60

# Run before the command line: checkpoints come every few log entries, so that small runs have many.
OFTEN = "from syncline.nodes.broker import checkpointer; checkpointer.ENTRIES = 3\n"


class Daemon:
    def __init__(self, log, flags):
        # While the broker is down, this keeps its port from being handed to anyone else.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._reservation.getsockname()[1]}"
        self.flags, self._log, self.process = list(flags), log, None

    def launch(self, prelude=""):
        """Start without waiting. `prelude` is Python code that the process runs first."""
        script = f"{prelude}\nfrom syncline.launch.cli import main; main()"
        argv = [sys.executable, "-P", "-c", script, "broker", "--bind", self.address, *map(str, self.flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=log, text=True)
        return self

    def start(self, prelude=""):
        assert self.launch(prelude).process.stdout.readline().startswith("listening on"), self.log
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self, prelude=""):
        self.kill()
        self.start(prelude)

    async def ended(self):
        """The exit code."""
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    @property
    def log(self):
        return self._log.read_text()

    def memory(self, field="VmRSS"):
        report = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(report.split(f"{field}:")[1].split()[0])

    def close(self):
        if self.process:
            self.kill()
        self._reservation.close()


@pytest.fixture
def daemon(tmp_path_factory):
    """Makes a Daemon from flags of `syncline broker`. None of them may crash with a traceback."""
    made = []

    def make(*flags):
        made.append(Daemon(tmp_path_factory.mktemp("daemon") / "log", flags))
        stack.callback(made[-1].close)
        return made[-1]

    with ExitStack() as stack:
        yield make
    for broker in made:
        assert "Traceback" not in broker.log, broker.log


async def until(condition):
    """Poll a function, or a coroutine function, until its result is true."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (await found if asyncio.iscoroutine(found := condition()) else found):
        assert time.monotonic() < deadline, "the awaited condition never came true"
        await asyncio.sleep(0.01)


async def activities(client):
    """What the workers of a broker's first state are doing, sorted."""
    states = (await client.status()).states
    return sorted(worker.activity for state in states[:1] for worker in state.workers)


async def until_doing(client, *expected):
    async def reached():
        return await activities(client) == sorted(expected)

    await until(reached)
