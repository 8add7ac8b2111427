"""Mode async beside its yardsticks: python benchmarks/asynchronous.py [straggler] [rows] [pushes]

The broker is a process of its own, on loopback. A missed target or a wrong sum ends with exit code 1.
"""

import argparse
import asyncio
import multiprocessing
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from functools import cache
from itertools import count
from statistics import median

import numpy as np
import zmq
import zmq.asyncio

import syncline

SPAWN = multiprocessing.get_context("spawn")
DELTA = np.ones(1000, np.float32)
STEP_SECONDS = 0.01
STALENESS = 3
TABLE_ROWS, TOUCHED_ROWS, ROW_WIDTH = (10_000, 10_000_000), 256, 16
TURNS = 3

manager = cache(SPAWN.Manager)
state_names = map("state {}".format, count())


@contextmanager
def broker_process():
    command = [sys.executable, "-m", "syncline.launch", "--log-level=error", "broker", "--bind=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as broker:
        try:
            yield broker.stdout.readline().split()[-1]
        finally:
            broker.terminate()


def in_processes(pool, coroutine, jobs):
    """Run each job in a process of its own. The coroutine is given a barrier to start on."""
    barrier = manager().Barrier(len(jobs), timeout=60)
    return [future.result() for future in [pool.submit(_run, coroutine, barrier, *job) for job in jobs]]


def _run(coroutine, *arguments):
    return asyncio.run(coroutine(*arguments))


async def repeat(call, seconds, pause=0.0):
    """What each call returned, and calls per second."""
    results, started = [], time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        if pause:
            await asyncio.sleep(pause)
        results.append(await call())
    return results, len(results) / elapsed


async def pushers(barrier, address, name, clients, seconds, pause=0.0, staleness=None):
    async with AsyncExitStack() as stack:
        calls = []
        for _ in range(clients):
            client = await stack.enter_async_context(syncline.connect(address))
            init = {"w": np.zeros_like(DELTA)}
            state = await client.open(name, init, mode="async", rule="sum", staleness=staleness)
            calls.append(lambda state=state: state.push({"w": DELTA}))
        barrier.wait()
        return await asyncio.gather(*(repeat(call, seconds, pause) for call in calls))


def push_from(pool, address, jobs):
    """For each client: the versions that its pushes made, and its pushes per second."""
    name = next(state_names)
    found = [each for job in in_processes(pool, pushers, [(address, name, *j) for j in jobs]) for each in job]

    async def total():
        async with syncline.connect(address) as client:
            return (await (await client.observe(name)).pull())["w"]

    if (asyncio.run(total()) != sum(len(versions) for versions, _ in found)).any():
        sys.exit("The state is not the sum of the pushes.")
    return found


def greatest_lead(versions):
    """Replay the pushes in the broker's order, for as long as every worker has one to come."""
    owners = {version: worker for worker, own in enumerate(versions) for version in own}
    pushes, lead = Counter(dict.fromkeys(range(len(versions)), 0)), 0
    for version in range(1, min(own[-1] for own in versions) + 1):
        pushes[owners[version]] += 1
        lead = max(lead, max(pushes.values()) - min(pushes.values()))
    return lead


def straggler(pool, address, seconds):
    def run(paces, staleness=None):
        found = push_from(pool, address, [(1, seconds, pace * STEP_SECONDS, staleness) for pace in paces])
        return sum(rate for _, rate in found[:3]), greatest_lead([versions for versions, _ in found])

    turns = [(run([1, 1, 1])[0], *run([1, 1, 1, 10])) for _ in range(TURNS)]
    without, beside, free_lead = map(median, zip(*turns, strict=True))
    bounded, lead = run([1, 1, 1, 10], STALENESS)
    print(f"Three workers with {STEP_SECONDS * 1e3:.0f} ms steps: {without:.0f} pushes/s")
    print(f"  beside one ten times slower: {beside:.0f} pushes/s, greatest lead {free_lead}")
    print(f"  and with staleness={STALENESS}: {bounded:.0f} pushes/s, greatest lead {lead}")
    yield f"they keep {beside / without:.1%} (at least 90%)", beside >= 0.9 * without
    yield f"the lead is {lead} (at most {STALENESS})", lead <= STALENESS


async def time_rows(address, seconds):
    random, tables = np.random.default_rng(0), {}
    ones = np.ones((TOUCHED_ROWS, ROW_WIDTH), np.float32)
    async with syncline.connect(address) as creator, syncline.connect(address) as client:
        for size in TABLE_ROWS:
            name, init = next(state_names), {"table": np.zeros((size, ROW_WIDTH), np.float32)}
            await (await creator.open(name, init, mode="async", rule="sum")).close()
            tables[size] = await client.open(name), np.zeros(size, np.int32), []
        deadline = time.perf_counter() + TURNS * seconds
        while time.perf_counter() < deadline:
            for size, (state, pushes, times) in tables.items():
                rows = random.choice(size, TOUCHED_ROWS, replace=False)
                started = time.perf_counter()
                await state.push({"table": syncline.Rows(rows, ones)})
                snapshot = await state.pull(rows={"table": rows})
                times.append(time.perf_counter() - started)
                pushes[rows] += 1
                if (snapshot["table"] != pushes[rows, None]).any():
                    sys.exit("The rows are not the sum of their pushes.")
    return [median(times) for *_, times in tables.values()]


def rows(pool, address, seconds):
    small, large = times = asyncio.run(time_rows(address, seconds))
    for size, took in zip(TABLE_ROWS, times, strict=True):
        print(f"Push and pull {TOUCHED_ROWS} rows of {size:,} × {ROW_WIDTH} float32: {took * 1e3:.2f} ms")
    yield f"the large table takes {large / small:.2f} times as long (at most 2)", large <= 2 * small


async def echo_server(addresses):
    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        addresses.put(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
        while True:
            await socket.send_multipart(await socket.recv_multipart())


async def echoers(barrier, address, clients, seconds):
    payload = DELTA.tobytes()

    async def echo(socket):
        await socket.send(payload)
        if await socket.recv() != payload:
            sys.exit("The echo differs.")

    with zmq.asyncio.Context() as context:
        sockets = [context.socket(zmq.DEALER) for _ in range(clients)]
        for socket in sockets:
            socket.connect(address)
            await echo(socket)
        barrier.wait()
        found = await asyncio.gather(*(repeat(lambda s=socket: echo(s), seconds) for socket in sockets))
        context.destroy(linger=0)
    return sum(rate for _, rate in found)


def pushes(pool, address, seconds):
    addresses = SPAWN.Queue()
    server = SPAWN.Process(target=_run, args=(echo_server, addresses), daemon=True)
    server.start()
    echo = addresses.get(timeout=60)
    for processes, clients in (1, 1), (1, 4), (4, 1):
        turns = [
            (
                sum(in_processes(pool, echoers, [(echo, clients, seconds)] * processes)),
                sum(rate for _, rate in push_from(pool, address, [(clients, seconds)] * processes)),
            )
            for _ in range(TURNS)
        ]
        bare, ours = map(median, zip(*turns, strict=True))
        print(
            f"{processes * clients} client(s) in {processes} process(es), {DELTA.nbytes:,} bytes each: "
            f"{ours:,.0f} pushes/s, {bare:,.0f} echoes/s"
        )
        yield f"{ours / bare:.2f} of the echo (at least 0.2)", ours >= bare / 5
    server.terminate()


def main():
    parts = {part.__name__: part for part in (straggler, rows, pushes)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    missed = False
    with broker_process() as address, ProcessPoolExecutor(4, SPAWN) as pool:
        for name in arguments.parts or parts:
            for verdict, met in parts[name](pool, address, arguments.seconds):
                print(f"  {'met' if met else 'MISSED'}: {verdict}", flush=True)
                missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
