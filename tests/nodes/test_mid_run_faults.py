"""Faults that users of similar tools have met in mid-run, with real processes and sockets."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from support.daemons import activities, until, until_doing
from support.needs import need
from support.relay import Relay

import syncline

LARGE = 2_000_000  # elements: many frames

PUSHER = """
import asyncio, sys
import numpy as np
import syncline

async def main(address, size):
    async with syncline.connect(address) as client:
        state = await client.open("model")
        print("opened", flush=True)
        for _ in sys.stdin:
            print(await state.push({"w": np.full(int(size), 1000, np.float32)}), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def filled(value, size=LARGE):
    return {"w": np.full(size, value, np.float32)}


@contextmanager
def pusher(address, size=LARGE):
    """A worker process that pushes 1000s for each line on its stdin."""
    argv = [sys.executable, "-P", "-c", PUSHER, address, str(size)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            assert process.stdout.readline() == b"opened\n"
            yield process
        finally:
            process.kill()


async def test_one_tensor_over_2_gib_syncs(daemon):
    need(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > 15 << 30, "16 GiB of memory")
    size = 2**28 + 1000
    marks = [0, 2**27, 2**28 - 1, 2**28, size - 1]  # the last two lie beyond byte 2**31
    model = {"w": np.zeros(size, np.float64)}
    model["w"][marks] = 1
    async with syncline.connect(daemon().start().address) as client:
        state = await client.open("model", model, rule=syncline.Sum(lr=2), codec="q8")
        model["w"][marks] += 127
        assert await state.sync(model) == 1
        assert (await state.pull(rows={"w": marks}))["w"].tolist() == [255] * 5
    assert np.flatnonzero(model["w"]).tolist() == marks
    assert model["w"][marks].tolist() == [255] * 5


async def test_the_brokers_memory_is_level_over_500_rounds_of_churn_with_a_deaf_client(daemon):
    broker, size = daemon("--liveness", 3600).start(), 50_000  # nobody is dropped for silence

    async def visit():
        async with syncline.connect(broker.address) as visitor:
            await (await visitor.open("model")).push(filled(1, size))

    async def watch(state):
        async for _ in state.watch():
            pass

    with Relay(broker.address) as relay:
        async with syncline.connect(broker.address) as client, syncline.connect(relay.address) as deaf:
            model, memory, visits = filled(0, size), {}, []
            state = await client.open("model", model, rule="sum", grace=0.2)
            unheard = await deaf.open("model")
            relay.freeze("down")
            waits = [asyncio.create_task(call) for call in (unheard.pull(), watch(unheard))]
            for number in range(1, 501):
                if number % 5 == 0:
                    visits.append(asyncio.create_task(visit()))
                    await asyncio.gather(*visits[-3:-2])  # on a slow machine they must not pile up
                model["w"] += 1
                await state.sync(model)
                memory[number] = broker.memory()
            await state.close()
            await asyncio.gather(*visits)
            assert ((await (await client.observe("model")).pull())["w"] == 600).all()
            assert not any(wait.done() for wait in waits)
            for wait in waits:
                wait.cancel()
    assert memory[500] <= 1.1 * memory[50]


@pytest.mark.parametrize("codec", ["raw", "q4"])
async def test_nan_in_the_last_chunk_of_one_worker_leaves_the_mean_of_the_others(codec):
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        init = filled(0) | {"bias": np.zeros(3)}
        states = [await client.open("model", init, codec=codec, workers=3) for _ in range(3)]
        spoilt = filled(700) | {"bias": np.ones(3)}
        spoilt["w"][-1] = np.nan
        pushes = map(syncline.State.push, states, (filled(7), filled(21), spoilt))
        first, second, error = await asyncio.gather(*pushes, return_exceptions=True)
        assert (first, second, type(error)) == (1, 1, syncline.RefusedError)
        assert "'w' holds NaN" in str(error)
        snapshot = await states[2].pull()
        assert (snapshot["w"] == 14).all() and not snapshot["bias"].any()
        assert await asyncio.gather(*(state.push(filled(7)) for state in states)) == [2, 2, 2]
        np.testing.assert_allclose((await states[2].pull())["w"], 21, rtol=1e-6)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["SIGKILL", "SIGSTOP"])
async def test_a_worker_struck_in_mid_upload_adds_nothing_and_holds_nobody_up(number):
    async with syncline.Broker(liveness=2) as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", filled(0), rule="sum", workers=2, grace=3600)
        with Relay(broker.address) as relay, pusher(relay.address) as victim:
            relay.allowance = 2 * LARGE  # half of the delta
            victim.stdin.write(b"\n")
            await until(lambda: relay.allowance <= 0)
            victim.send_signal(number)
            relay.allowance = float("inf")
            if number == signal.SIGKILL:
                victim.wait()
                relay.cut()
            assert await state.push(filled(1)) == 1
            assert ((await state.pull())["w"] == 1).all()
            if number == signal.SIGSTOP:
                victim.send_signal(signal.SIGCONT)
                await until_doing(client, "waiting", "working")
                assert await state.push(filled(1)) == int(victim.stdout.readline()) == 2
                assert ((await state.pull())["w"] == 1002).all()


@pytest.mark.parametrize("silent", [("up", "down"), ("up",), ("down",)], ids="-and-".join)
async def test_work_resumes_by_itself_after_a_half_open_connection(silent):
    async with syncline.Broker(liveness=1) as broker:
        with Relay(broker.address) as relay:
            async with syncline.connect(relay.address) as client:
                model = filled(0, 1000)
                state = await client.open("model", model, rule="sum")
                for number in (1, 2):
                    relay.freeze(*silent)
                    model["w"] += 1
                    assert await state.sync(model) == number
                assert (model["w"] == 2).all()
                assert await activities(client) == ["working"]
