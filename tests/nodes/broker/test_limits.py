"""Each limit admits its own value, refuses the next with the flag that raises it, and harms nobody else."""

import asyncio
import dataclasses
import re
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
import zmq
import zmq.asyncio
from support import ROOT
from support.cli_processes import cli
from support.daemons import until

import syncline
from syncline.nodes.broker.leader import requests
from syncline.nodes.worker.client import connect_as_operator
from syncline.protocol.frames import decode, encode
from syncline.protocol.layout import TensorSpec
from syncline.protocol.messages import PROTOCOL, Definition, Done, Hello, Open, Options

ONE = {"w": np.ones(1)}


@asynccontextmanager
async def limited(**limits):
    """A client of such a broker. Afterwards a state that it opened beforehand must still work."""
    async with (
        syncline.Broker(limits=syncline.Limits(**limits)) as broker,
        syncline.connect(broker.address) as client,
    ):
        bystander = await client.open("b", ONE)
        yield broker, client
        assert await bystander.push(ONE) == 1


def refused(limit, allowed):
    return pytest.raises(
        syncline.LimitError, match=rf"limit of {allowed:,}\..*--max-{limit.replace('_', '-')} "
    )


def tensors(count, name_length=1):
    return {str(number).rjust(name_length, "x"): np.ones(1) for number in range(count)}


@pytest.mark.parametrize(
    ("limit", "allowed", "state"),
    [
        ("tensors", 10, lambda n: ("model", tensors(n))),
        ("name_length", 20, lambda n: ("x" * n, ONE)),
        ("name_length", 20, lambda n: ("model", tensors(1, n))),
        ("state_bytes", 1000, lambda n: ("model", {"w": np.ones(n, np.uint8)})),
    ],
)
async def test_a_state_over_a_limit_is_not_made(limit, allowed, state):
    async with limited(**{limit: allowed}) as (broker, client):
        for make in (client.open, client.publish):
            with refused(limit, allowed):
                await make(*state(allowed + 1))
        assert len(broker.status().states) == 1
        await client.open(*state(allowed))


async def test_one_state_too_many_is_refused():
    async with limited(states=2) as (_, client):
        await client.publish("second", ONE)
        with refused("states", 2):
            await client.open("third", ONE)
        assert await client.publish("second", ONE) == 2


async def test_one_worker_too_many_is_refused_until_another_leaves():
    async def connects():
        try:
            async with syncline.connect(broker.address):
                return True
        except syncline.LimitError:
            return False

    async with limited(workers=2) as (broker, _):
        async with syncline.connect(broker.address):
            with refused("workers", 2):
                async with syncline.connect(broker.address, timeout=3600):
                    pass
        await until(connects)


async def test_a_request_over_the_frame_limit_is_refused_by_its_sender():
    async with limited(frame_bytes=2 << 20) as (_, client):
        with refused("frame_bytes", 2 << 20):
            await client.open("model", tensors(3000, name_length=900))
        table = await client.open("table", {"w": np.zeros(600_000)})  # its data is cut to fit
        with refused("frame_bytes", 2 << 20):
            await table.pull(rows={"w": np.arange(300_000)})
        assert await table.push({"w": syncline.Rows(np.arange(300_000), np.ones(300_000))}) == 1


async def test_deltas_over_the_staging_limit_are_refused_and_their_space_returns():
    async with limited(staged_bytes=3 << 20) as (_, client):
        halves = {name: np.ones(2**18) for name in "ab"}  # 2 MiB each
        with refused("staged_bytes", 3 << 20):
            await client.open("large", halves)
        state = await client.open("model", {"a": halves["a"]})
        for number in range(1, 5):
            await state.pull()  # a delta counts until it has been merged
            assert await state.push({"a": halves["a"]}) == number


@pytest.mark.parametrize("durable", [False, True])
async def test_deltas_beyond_the_memory_limit_are_read_back_from_disk(tmp_path, durable):
    values = np.random.default_rng(0).normal(size=300_000)
    async with (
        syncline.Broker(
            tmp_path if durable else None, limits=syncline.Limits(staged_memory_bytes=0)
        ) as broker,
        syncline.connect(broker.address) as client,
    ):
        state = await client.open("model", {"w": values}, rule="sum")
        await state.push({"w": values})
        assert ((await state.pull())["w"] == 2 * values).all()


@pytest.fixture
def bare():
    """A DEALER that skips the checks a client makes on its own requests."""
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        yield socket


async def test_a_huge_state_or_frame_is_refused_before_any_allocation(daemon, bare):
    broker = daemon().start()
    hangups = bare.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    bare.connect(broker.address)
    before = broker.memory("VmHWM")
    await bare.send(encode(Hello(PROTOCOL)))
    for shape in [(2**35,), (2**62,) * 64]:
        definition = Definition([TensorSpec("w", "float32", shape)], Options())
        await bare.send(encode(Open(1, "model", 1, "worker", definition=definition)))
        while not isinstance(reply := decode(await bare.recv()), Done):
            pass
        assert reply.error == "LimitError" and "--max-state-bytes" in reply.text
    await bare.send(bytes(100 << 20), copy=False)
    await hangups.recv_multipart()
    bare.disable_monitor()
    hangups.close()
    assert broker.memory("VmHWM") - before < 10 << 20
    async with syncline.connect(broker.address) as client:
        assert await client.publish("model", ONE) == 1


@pytest.mark.parametrize("limits", [{"workers": 0}, {"tensors": 1.5}, {"frame_bytes": 1000}, {"states": "9"}])
def test_a_limit_that_cannot_work_is_an_error(limits):
    with pytest.raises(syncline.UsageError, match=f"limit {next(iter(limits))} must be a whole number from"):
        syncline.Limits(**limits)


def test_the_docs_give_every_limit_with_its_default():
    page = (ROOT / "docs/security.md").read_text()
    units = {"": 1, "MiB": 1 << 20, "GiB": 1 << 30}
    documented = {
        flag.replace("-", "_"): int(number.replace(",", "")) * units[unit]
        for flag, number, unit in re.findall(r"^\| `--max-([a-z-]+)` \| ([\d,]+) ?(\w*) \|", page, re.M)
    }
    assert documented == dataclasses.asdict(syncline.Limits())


async def test_status_and_stop_work_at_the_limit_on_workers(daemon):
    broker = daemon("--max-workers", 1).start()
    async with syncline.connect(broker.address) as client:
        state = await client.open("model", ONE)
        shown = await asyncio.to_thread(cli, "status", "--broker", broker.address)
        assert shown.returncode == 0 and "model" in shown.stdout
        stopping = asyncio.create_task(asyncio.to_thread(cli, "stop", "--broker", broker.address))
        await until(lambda: client.stopping)
        await state.close()
        assert (await stopping).returncode == 0
    assert await broker.ended() == 0


async def test_operators_take_no_workers_place_cannot_train_and_are_bounded_too(monkeypatch):
    monkeypatch.setattr(requests, "OPERATORS", 2)
    async with limited(workers=2) as (broker, _), AsyncExitStack() as stack:
        enter = stack.enter_async_context
        operator = await enter(connect_as_operator(broker.address))
        await enter(syncline.connect(broker.address))
        await enter(connect_as_operator(broker.address))
        with pytest.raises(syncline.LimitError, match="connected operators is 3"):
            await enter(connect_as_operator(broker.address))
        with pytest.raises(syncline.ProtocolError, match="carries no Open"):
            await operator.open("b", ONE)
