"""Embedded brokers and their clients, all closed at the end of a test."""

import asyncio
from contextlib import AsyncExitStack

import syncline


class Cluster(AsyncExitStack):
    async def start(self, shards=1, **settings):
        self.broker = await self.enter_async_context(syncline.Broker(shards=shards, **settings))
        self.followers = [
            await self.enter_async_context(syncline.Broker(leader=self.broker.address, **settings))
            for _ in range(shards - 1)
        ]
        return self

    async def client(self, **settings):
        return await self.enter_async_context(syncline.connect(self.broker.address, **settings))

    async def workers(self, count, init, name="model", **options):
        return [await (await self.client()).open(name, init, workers=count, **options) for _ in range(count)]

    async def until(self, condition):
        """Wait until the first state's status satisfies `condition`."""
        async with asyncio.timeout(60):
            while not ((states := self.broker.status().states) and condition(states[0])):
                await asyncio.sleep(0.002)


def copy_of(arrays):
    return {name: array.copy() for name, array in arrays.items()}
