"""How one broker process bears a restart, many large pushes or joiners, a large state, and many workers.

    python benchmarks/broker_scale.py [restart] [memory] [joiners] [create] [workers] [--scale 1.0]

Everything is on loopback, and every result is checked. docs/reliability.md has the method and the figures.
"""

import argparse
import asyncio
import gc
import os
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

import syncline
from syncline.nodes.broker import checkpointer
from syncline.runtime.net.addresses import split_address

MB = 1_000_000
RESTARTS = 3
PUSHERS = 32
JOINERS = 64
TRICKLE_BYTES_PER_SECOND = 200_000
ROUNDS = 9


class WrongResult(Exception):
    pass


def check(correct, what):
    if not correct:
        raise WrongResult(f"The broker gave a wrong {what}.")


@contextmanager
def broker_process(*flags, bind="tcp://127.0.0.1:0"):
    """Yields its address and pid, and ends it with SIGKILL."""
    argv = [sys.executable, "-P", "-m", "syncline.launch", "broker", "--bind", bind, *map(str, flags)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            check(line.startswith("listening on "), "greeting")
            yield line.split()[-1], process.pid
        finally:
            process.kill()


async def open_many(stack, address, count, init, **options):
    """Workers that each have a client, and so connections, of their own."""
    clients = [await stack.enter_async_context(syncline.connect(address)) for _ in range(count)]
    first = await clients[0].open("model", init, **options)
    return [first, *await asyncio.gather(*(client.open("model") for client in clients[1:]))]


def peak_memory(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def read_seconds(directory):
    start = time.perf_counter()
    for path in directory.iterdir():
        path.read_bytes()
    return time.perf_counter() - start


async def restart(scale):
    elements = int(100 * MB * scale) // 4
    delta = {"w": np.random.default_rng(0).standard_normal(elements, np.float32)}
    for rule, codec, bits in [("mean", "raw", 32), ("diloco", "q4", 4.25)]:
        # The longest replay: one more push would make a checkpoint due. A merge is two passes.
        count = 100 * MB / 4
        journal_bytes = max(checkpointer.JOURNAL_BYTES, checkpointer.JOURNAL_BYTES_OF_EACH * count)
        merged = max(checkpointer.MERGED_ELEMENTS, checkpointer.MERGES_OF_EACH * count)
        pushes = int(min(journal_bytes / (count * bits / 8), merged / (2 * count) - 1))
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            async with syncline.Broker(directory) as broker, syncline.connect(broker.address) as client:
                await client.open("model", delta, rule=rule, codec=codec)
            with broker_process("--dir", directory) as (address, pid):
                async with syncline.connect(address) as client:
                    state = await client.open("model")
                    for _ in range(pushes):
                        await state.push(delta)
                    expected = await state.pull()
                    os.kill(pid, signal.SIGKILL)  # in mid-run: a close would make one more version
            times = [await time_restart(directory, expected) for _ in range(RESTARTS)]
            size = sum(path.stat().st_size for path in directory.iterdir())
            print(
                f"restart, {4 * elements / MB:.0f} MB, {rule}, {codec}, {pushes} versions to replay: "
                f"{statistics.median(times):.2f} s, worst {max(times):.2f} (target 5); "
                f"a plain read of its {size / MB:.0f} MB takes {read_seconds(directory):.2f} s"
            )


async def time_restart(directory, expected):
    """From starting the process until a new client holds the whole state."""
    start = time.perf_counter()
    with broker_process("--dir", directory) as (address, _):
        async with syncline.connect(address) as client:
            found = await (await client.observe("model")).pull()
            seconds = time.perf_counter() - start
    check(found.version == expected.version and np.array_equal(found["w"], expected["w"]), "state")
    return seconds


async def memory(scale):
    delta = {"w": np.arange(int(25 * MB * scale) // 4, dtype=np.float32) % 1000}
    for durable in (False, True):
        with (
            tempfile.TemporaryDirectory() as directory,
            broker_process(*["--dir", directory] * durable) as (address, pid),
        ):
            async with AsyncExitStack() as stack:
                states = await open_many(stack, address, PUSHERS, delta, rule="sum")
                for version in (1, 2, 3):
                    await asyncio.gather(*(state.push(delta) for state in states))
                    snapshots = await asyncio.gather(*(state.pull() for state in states))
                    expected = delta["w"] * (1 + PUSHERS * version)
                    check(all(np.array_equal(found["w"], expected) for found in snapshots), "sum")
                peak = peak_memory(pid)
        size = delta["w"].nbytes / MB
        print(
            f"memory, {PUSHERS} workers push {size:.0f} MB raw, {'with' if durable else 'no'} directory: "
            f"peak {peak / MB:.0f} MB (target {5 * size + 400:.0f})"
        )


@asynccontextmanager
async def slow_link(address, widened):
    """Yields an address that leads to the broker. Until `widened` is set, each connection only trickles."""

    async def carry(reader, writer, slow):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
                if slow and not widened.is_set():
                    await asyncio.sleep(len(data) / TRICKLE_BYTES_PER_SECOND)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*split_address(address))
        far_writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        await asyncio.gather(carry(reader, far_writer, False), carry(far_reader, writer, True))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def joiners(scale):
    """Each joiner asks at another version, and none has its copy before the last has asked."""
    model = {"w": np.zeros(int(25 * MB * scale) // 4, np.float32)}
    options = {"rule": "sum", "mode": "async", "staleness": None}
    for codec, count, keyed in [
        ("raw", JOINERS // 2, False),
        ("raw", JOINERS, False),
        ("q4", JOINERS, False),
        ("q4", JOINERS, True),
    ]:
        async with AsyncExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            key = directory / "key" if keyed else None
            flags = ["--key", key, "--dir", directory / "states"] * keyed
            address, pid = stack.enter_context(broker_process(*flags))
            slow = await stack.enter_async_context(slow_link(address, widened := asyncio.Event()))
            clients = [
                await stack.enter_async_context(syncline.connect(place, key=key))
                for place in [address, *[slow] * count]
            ]
            trainer = await clients[0].open("model", model, codec=codec, **options)
            digests = {}
            joins = []
            for client in clients[1:]:
                await trainer.push({"w": model["w"] + 1})
                newest = await trainer.pull()
                digests[newest.version] = xxh3_64_intdigest(newest["w"])
                joins.append(asyncio.create_task(client.open("model", {"w": model["w"]})))
                await asyncio.sleep(0.1)
            widened.set()
            found = {"w": np.empty_like(model["w"])}
            versions = set()
            for state in await asyncio.gather(*joins):
                versions.add(version := await state.load_base(found))
                check(xxh3_64_intdigest(found["w"]) == digests[version], "copy")
            size = model["w"].nbytes / MB
            print(
                f"joiners, {count} get {len(versions)} versions of {size:.0f} MB {codec}"
                f"{', with a key and a directory' * keyed}: "
                f"peak {peak_memory(pid) / MB:.0f} MB (target {5 * size + 400:.0f})"
            )


async def create(scale):
    """Tensors of a few megabytes, as a real model has."""
    tensor = np.ones(int(4 * MB * scale) // 4, np.float32)
    model = {f"w{number}": tensor for number in range(250)}
    with broker_process() as (address, _):
        async with syncline.connect(address) as client, syncline.connect(address) as asker:

            async def make():
                state = await client.open("model", model, rule="diloco", codec="q4")
                await state.push({"w0": 0 * tensor})  # its merge frees the first version's patch
                return await state.pull(rows={"w249": [len(tensor) - 1]})

            making = asyncio.create_task(make())
            waits = []
            while not making.done():
                start = time.perf_counter()
                await asker.status()
                waits.append(time.perf_counter() - start)
                await asyncio.sleep(0.01)
            check(making.result()["w249"] == [1], "row")
    print(
        f"create, {250 * tensor.nbytes / MB:.0f} MB: another client waits at most {1e3 * max(waits):.0f} ms "
        f"for a status, and {1e3 * statistics.median(waits):.1f} ms as a median"
    )


async def workers(scale):
    first = None
    for count in (max(1, int(count * scale)) for count in (125, 250, 500, 1000)):
        with broker_process() as (address, pid):
            async with AsyncExitStack() as stack:
                models = [{"w": np.zeros(1000, np.float32)} for _ in range(count)]
                states = await open_many(stack, address, count, models[0], rule="sum")
                gc.freeze()  # or this one process would keep scanning a thousand clients' objects
                # The clock that clock_getcpuclockid() names.
                times, cpu = [], time.clock_gettime(clock := ~pid << 3 | 2)
                for number in range(1, ROUNDS + 1):
                    for model in models:
                        model["w"] += 1
                    start = time.perf_counter()
                    await asyncio.gather(*map(syncline.State.sync, states, models))
                    times.append(time.perf_counter() - start)
                    check(all((model["w"] == number * count).all() for model in models), "sum")
                cpu = (time.clock_gettime(clock) - cpu) / ROUNDS
        each = statistics.median(times) / count
        first = first or each
        print(
            f"workers {count:4}: {1e3 * each * count:6.1f} ms a round, {1e6 * each:4.0f} µs a worker "
            f"({each / first:.2f} of the first row), {1e6 * cpu / count:4.0f} µs of the broker's CPU a worker"
        )


def main():
    parts = {part.__name__: part for part in (restart, memory, joiners, create, workers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies sizes and numbers of workers")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts) or not 0.001 <= arguments.scale <= 1:
        parser.error(f"The parts are {', '.join(parts)}, and --scale is from 0.001 to 1.")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # this process plays every worker
    for name in arguments.parts or parts:
        asyncio.run(parts[name](arguments.scale))


if __name__ == "__main__":
    main()
