"""syncline's `state.sync`. Runs as `broker` or as `worker`.

The broker is the class behind `syncline broker`, with its malloc settings. Holding it here lets each
measurement have an empty one without loading the kernels again.
"""

import asyncio
import logging
import sys
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack
from threading import Thread

import syncline
from syncline.launch.cli.heap import tune_heap
from syncline.runtime import kernel_loader

from .member import Worker, obey, release_memory


class Shard:
    def __init__(self):
        tune_heap()

    def open(self, rank, count, shards, addresses, port, directory, key, cold, **_):
        if not cold:
            kernel_loader.prepare(count, wait=True)
        role = {"leader": f"tcp://{addresses[0]}:{port}"} if rank else {"shards": shards}
        settings = {"bind": f"tcp://{addresses[rank]}:{port}", "key": key, "insecure": not key, **role}
        started = Future()
        serving = self._serve(directory and f"{directory}/{rank}", settings, started)
        self.thread = Thread(target=asyncio.run, args=[serving], daemon=True)
        self.thread.start()
        self.broker, self.stop = started.result()

    async def _serve(self, directory, settings, started):
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with syncline.Broker(directory, **settings) as broker:
                started.set_result((broker, lambda: loop.call_soon_threadsafe(stopping.set)))
                await stopping.wait()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    def timers(self):
        return dict(self.broker.timers.seconds)

    def close(self):
        self.stop()
        self.thread.join()
        del self.broker
        release_memory()


class SynclineWorker(Worker):
    accumulates = True

    def __init__(self):
        self.run = asyncio.new_event_loop().run_until_complete

    def join(self, codec, addresses, port, key, cold, **_):
        if not cold:
            kernel_loader.prepare(len(self.values), wait=True)
        self.stack = AsyncExitStack()
        connection = syncline.connect(f"tcp://{addresses[0]}:{port}", key=key)
        self.client = self.run(self.stack.enter_async_context(connection))
        # Zeros from one worker: the others fetch version 0 instead of racing to make it.
        init = None if self.rank else {"w": self.values}
        self.state = self.run(self.client.open("round", init, rule="mean", codec=codec, workers=self.hosts))
        if self.rank:  # as `join` does, or the first round would download it
            self.run(self.state.load_base({"w": self.values}))

    def go(self, start):
        async def timed():  # a user's event loop is already running
            time.sleep(max(0, start - time.monotonic()))
            self.version = await self.state.sync({"w": self.values})
            return time.monotonic()

        return self.run(timed())

    def check(self, numbers):
        if self.version != len(numbers):
            raise RuntimeError(f"{len(numbers)} rounds made {self.version} versions.")
        return super().check(numbers)

    def shared_values(self):
        return self.run(self.state.pull())["w"]

    def timers(self):
        return dict(self.client.timers.seconds)

    def leave(self):
        self.run(self.stack.aclose())
        del self.client, self.state


if __name__ == "__main__":
    logging.getLogger("syncline").setLevel(logging.ERROR)  # the leader would mourn each shard at the end
    obey(Shard() if sys.argv[1] == "broker" else SynclineWorker())
