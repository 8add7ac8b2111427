"""Starting, reaching and stopping an embedded broker, and what it does with strangers' frames."""

import asyncio
import socket
import threading

import msgpack
import numpy as np
import pytest
import zmq

import syncline
from syncline.protocol import frames, messages

INIT = {"w": np.zeros(1, "f4")}


def answer_to(address, *parts):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(address)
        dealer.send_multipart(parts)
        return msgpack.unpackb(dealer.recv())


@pytest.mark.parametrize(
    "parts, words",
    [
        ([b"\xc1 garbage"], "not a syncline message"),
        ([b""], "not a syncline message"),
        ([b"", msgpack.packb({"type": "Hello", "protocol": 1})], "not a syncline message"),
        ([msgpack.packb({"type": "Hello", "protocol": "one"})], "not a syncline message"),
        ([msgpack.packb({"type": "Hello", "protocol": 99})], "version 1, but this peer speaks 99"),
    ],
)
async def test_a_strangers_frame_gets_one_error_and_workers_go_on(cluster, parts, words):
    (state,) = await cluster.workers(1, INIT)
    reply = answer_to(cluster.broker.address, *parts)
    assert (reply["type"], reply["error"]) == ("Bye", "ProtocolError") and words in reply["text"]
    assert await state.push(INIT) == 1


async def test_a_worker_of_another_protocol_version_is_told_so(cluster, monkeypatch):
    monkeypatch.setattr("syncline.nodes.worker.thread.PROTOCOL", 2)
    with pytest.raises(syncline.ProtocolError, match="Install the same syncline"):
        await cluster.client()


def test_a_frame_is_plain_msgpack_with_little_endian_data():
    piece = messages.Piece(0, 0, 2, messages.Form.DELTA, 8)
    frame, data = frames.reserve(messages.Upload(1, 2, 3, 0, 1, False, [piece], frames.NO_DATA))
    data.view("f4")[:] = 1, -2
    found = msgpack.unpackb(frame)
    assert (found["type"], found["data"].hex()) == ("Upload", "0000803f000000c0")


async def test_a_busy_port_is_one_clear_error(cluster, tmp_path):
    with pytest.raises(syncline.UsageError, match="already in use"):
        await cluster.enter_async_context(syncline.Broker(bind=cluster.broker.address))
    await cluster.enter_async_context(syncline.Broker(bind=f"ipc://{tmp_path}/b"))
    with pytest.raises(syncline.UsageError, match="already in use"):
        await cluster.enter_async_context(syncline.Broker(bind=f"ipc://{tmp_path}/b"))


def test_a_broker_is_not_reachable_from_other_machines_by_accident():
    with pytest.raises(syncline.UsageError, match=r"--key FILE.*--insecure"):
        syncline.Broker(bind="tcp://0.0.0.0:7700")


@pytest.mark.parametrize("listens, cause", [(False, "nothing is listening"), (True, "does not answer")])
async def test_an_unreachable_broker_is_an_error_that_names_it(listens, cause):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(syncline.UnreachableError, match=f"{address}: .*{cause}"):
            async with syncline.connect(address, timeout=1):
                pass


def test_connect_without_an_address_says_how_to_give_one():
    with pytest.raises(syncline.UsageError, match="SYNCLINE_BROKER"):
        syncline.connect()


async def test_a_client_waits_for_a_broker_that_is_starting(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_BROKER", address := f"ipc://{tmp_path}/b")

    async def work():
        async with syncline.connect() as client:
            return await client.publish("model", INIT)

    working = asyncio.create_task(work())
    await asyncio.sleep(0)
    async with syncline.Broker(bind=address):
        assert await working == 1
    assert not list(tmp_path.iterdir())


async def test_stop_tells_the_workers_and_ends_the_broker_once_they_have_left(cluster):
    client = await cluster.client()
    state = await client.open("model", INIT)
    stopping = asyncio.create_task((await cluster.client()).stop())
    async for status in client.statuses():
        if status.stopping:
            break
    assert client.stopping and await state.push(INIT) == 1
    await state.close()
    await asyncio.gather(stopping, cluster.broker.wait_stopped())


async def test_nothing_is_left_running_afterwards(tmp_path):
    before = set(threading.enumerate())
    async with syncline.Broker(tmp_path) as broker, syncline.connect(broker.address) as client:
        await client.publish("model", {"w": np.zeros(200_000)})
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("syncline"):
            thread.join(30)
            assert not thread.is_alive(), thread.name
