"""A real broker on its own thread, and workers on threads, for tests of blocking code."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import syncline


class Hub:
    def __init__(self, address):
        self.address = address

    def join(self, model, **settings):
        return syncline.join(model, broker=self.address, **{"every": 1, **settings})

    def ask(self, question):
        async def connected():
            async with syncline.connect(self.address) as client:
                return await question(client)

        return asyncio.run(connected())

    def pull(self, name="model"):
        async def pull(client):
            return await (await client.observe(name, wait=False)).pull()

        return self.ask(pull)

    def status(self):
        return self.ask(lambda client: client.status())

    def state(self):
        (state,) = self.status().states
        return state

    def members(self):
        return [worker for worker in self.state().workers if worker.activity != "finished"]

    def stop(self):
        self.ask(lambda client: client.stop())

    def start(self, *argv, rank=0, workers=1):
        """A Python process that is configured as `syncline run` would."""
        variables = {
            "SYNCLINE_BROKER": self.address,
            "SYNCLINE_RANK": str(rank),
            "SYNCLINE_WORLD_SIZE": str(workers),
            "OMP_NUM_THREADS": "1",
        }
        return Script([sys.executable, *map(str, argv)], env=os.environ | variables, stdout=-1, text=True)


class Script(subprocess.Popen):
    def read_until(self, text):
        for line in self.stdout:
            if text in line:
                return line
        raise AssertionError(f"the script ended with {self.wait()} before it printed {text!r}")

    def output(self):
        text = self.stdout.read()
        assert self.wait() == 0, text
        return text

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)


@contextmanager
def serving(directory=None, **settings):
    started = Future()

    async def serve():
        async with syncline.Broker(directory, **settings) as broker:
            stopped = asyncio.create_task(broker.wait_stopped())
            started.set_result(Hub(broker.address))
            await asyncio.wait([stopped, asyncio.wrap_future(done)], return_when=asyncio.FIRST_COMPLETED)
            stopped.cancel()

    done = Future()
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(asyncio.run, serve())
        try:
            yield started.result(timeout=60)
        finally:
            done.cancel()
            served.result()


def in_background(function, *args):
    result = Future()

    def call():
        try:
            result.set_result(function(*args))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return result


def together(worker, count=2):
    """Run `worker(rank)` on `count` threads, and return their results."""
    futures = [in_background(worker, rank) for rank in range(count)]
    return [future.result(timeout=90) for future in futures]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
