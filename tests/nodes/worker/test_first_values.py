"""Two machines, told apart by their names, begin a large state over real sockets."""

import asyncio
import socket
from contextlib import AsyncExitStack

import ml_dtypes
import numpy as np

import syncline
from syncline.nodes.broker.shard import collector
from syncline.nodes.broker.shard.executor import Shard

SIZE = 8_000_000
HEAD_BYTES = 40_000
CHATTER_BYTES = 20_000


def pretrained(head):
    numbers = np.random.default_rng(0)
    return {
        "narrow": numbers.random(1_000_000, np.float32).astype(ml_dtypes.bfloat16),
        "transposed": numbers.random((1000, 1000), np.float32).T,
        "head": np.full(HEAD_BYTES // 4, head, np.float32),
    }


async def test_each_worker_sends_its_own_shards_span_and_downloads_only_the_head(monkeypatch):
    collect = Shard.collect

    def collect_from_the_neighbour_first(shard, peer, supply):
        """Loopback is no slow link, so the creator would often win the race."""
        if supply.near or supply.state in shard.collectors:
            collect(shard, peer, supply)

    monkeypatch.setattr(Shard, "collect", collect_from_the_neighbour_first)
    monkeypatch.setattr(collector, "_STALLED_BEATS", 1000)
    async with AsyncExitStack() as stack:
        monkeypatch.setattr(socket, "gethostname", lambda: "a")
        leader = await stack.enter_async_context(syncline.Broker(shards=2))
        a = await stack.enter_async_context(syncline.connect(leader.address))
        monkeypatch.setattr(socket, "gethostname", lambda: "b")
        await stack.enter_async_context(syncline.Broker(leader=leader.address))
        b = await stack.enter_async_context(syncline.connect(leader.address))

        async def begin(client, head):
            state = await client.open("model", arrays := pretrained(head))
            await state.load_base(arrays)
            return state, arrays

        (state, ours), (_, theirs) = await asyncio.gather(begin(a, 1), begin(b, 2))
        assert SIZE < a.bytes_sent + b.bytes_sent < SIZE + HEAD_BYTES + CHATTER_BYTES
        assert min(a.bytes_sent, b.bytes_sent) > 0.4 * SIZE
        assert a.bytes_received + b.bytes_received < HEAD_BYTES + CHATTER_BYTES
        stored = await state.pull()
        for name, first in pretrained(ours["head"][0]).items():
            assert first.tobytes() == stored[name].tobytes() == ours[name].tobytes() == theirs[name].tobytes()
