"""A link is judged by whether it moves: a dead one is replaced within the liveness, and a slow one never."""

import asyncio
import time

import numpy as np
import pytest
from simulation.network import Pipe
from simulation.world import Worker, World
from support.relay import Relay

import syncline
from syncline.protocol import layout

SIZE = 300_000  # elements: 1.2 MB, in one frame


def filled(value, size=SIZE):
    return {"w": np.full(size, value, np.float32)}


@pytest.fixture
def world():
    with World() as world:
        yield world.start_brokers()


def member(world, name="a"):
    worker = Worker(world, name)
    worker.state = worker.open("model", filled(0), rule="sum", grace=10_000)
    return worker


def seconds_until(world, condition):
    started = world.clock.now
    assert world.clock.run(5000, condition)
    return world.clock.now - started


def assert_syncs_on_the_same_connections(world, worker):
    connections = world.network.connections_of(worker)
    model = filled(1)
    synced = worker.start(worker.state.sync(model))
    assert seconds_until(world, lambda: synced.done) > 3 * world.liveness
    assert synced.result == 1
    assert (model["w"] == 1).all()
    assert world.network.connections_of(worker) == connections


@pytest.mark.parametrize("bytes_per_second", [1000, 8000])
def test_a_link_that_takes_minutes_over_a_frame_finishes(world, bytes_per_second):
    worker = member(world)
    world.network.bytes_per_second["a"] = bytes_per_second
    assert_syncs_on_the_same_connections(world, worker)


@pytest.mark.parametrize("chunk_elements", [layout.CHUNK_ELEMENTS, 500], ids=["large frames", "small frames"])
def test_pings_that_wait_behind_data_in_a_tunnel_cost_no_link(world, chunk_elements):
    world.set(layout, "CHUNK_ELEMENTS", chunk_elements)
    worker = member(world)
    world.network.bytes_per_second["a"] = 8000
    world.network.tunnelled.add("a")
    assert_syncs_on_the_same_connections(world, worker)


@pytest.mark.parametrize(("held", "after_seconds"), [("down", 0), ("up", 160)])
def test_pings_that_are_held_up_while_data_leaves_cost_no_link(world, held, after_seconds):
    """As when their acknowledgements wait in a router's queue, behind that data."""
    worker = member(world)
    world.network.bytes_per_second["a"] = 8000

    def hold():
        for connection in world.network.connections_of(worker):
            getattr(connection, held).stalled_until = world.clock.now + 60

    world.clock.at(world.clock.now + after_seconds, hold)
    assert_syncs_on_the_same_connections(world, worker)


def test_a_silent_data_link_is_given_up_although_its_pings_leave(world):
    worker = member(world)
    _, data = world.network.connections_of(worker)
    data.down.swallows = True
    assert seconds_until(world, lambda: data not in world.network.connections) <= 18


def test_a_wire_that_counts_no_bytes_gets_eight_timeouts_for_a_frame(world):
    world.set(Pipe, "arrived_bytes", lambda pipe: 0)
    worker = member(world)
    world.network.bytes_per_second["a"] = 12_000
    assert_syncs_on_the_same_connections(world, worker)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_data_link_that_stops_in_mid_frame_is_replaced_within_the_liveness(world, direction):
    worker = member(world)
    world.network.bytes_per_second["a"] = 20_000
    control, data = world.network.connections_of(worker)
    model = filled(1)
    synced = worker.start(worker.state.sync(model))
    world.clock.run(30 if direction == "up" else 90)
    getattr(data, direction).stalled_until = 1e9
    assert 15 <= seconds_until(world, lambda: data not in world.network.connections) <= 20
    assert world.wait(synced, 130) == 1
    assert (model["w"] == 1).all()
    assert control in world.network.connections


def test_a_slow_worker_that_is_cut_off_in_mid_upload_holds_a_round_for_the_liveness(world):
    fast, slow = member(world, "fast"), member(world, "slow")
    world.network.bytes_per_second["slow"] = 8000
    pushed, _ = (worker.start(worker.state.push(filled(1))) for worker in (fast, slow))
    assert not world.clock.run(60, lambda: pushed.done)
    world.network.partition("slow", None, 1000)
    assert 15 <= seconds_until(world, lambda: pushed.done) <= 19


def test_one_workers_slow_upload_does_not_excuse_anothers_silence(world):
    slow, frozen = member(world, "slow"), member(world, "frozen")
    world.network.bytes_per_second["slow"] = 8000
    slow.start(slow.state.push(filled(1)))
    frozen.freeze(1000)
    world.clock.run(17)
    assert [worker.name for worker in world.brokers[0].core.status().states[0].workers] == ["slow"]


def test_steady_syncs_on_the_data_link_do_not_hide_a_dead_control_link(world):
    worker = member(world)
    control, _ = world.network.connections_of(worker)

    def train():
        while True:
            yield worker.state.sync(filled(1))
            yield 0.5

    worker.follow(train())
    control.down.swallows = True
    assert seconds_until(world, lambda: control not in world.network.connections) <= 17


async def test_a_frame_that_takes_ten_timeouts_crosses_a_real_relay(tmp_path):
    liveness, size, key = 0.5, 100_000, tmp_path / "key"
    async with syncline.Broker(liveness=liveness, key=key) as broker:
        with Relay(broker.address) as relay:
            async with syncline.connect(relay.address, key=key) as client:
                model = filled(0, size)
                state = await client.open("model", model, rule="sum")
                relay.bytes_per_second = 4 * size / (10 * liveness)
                model["w"] += 1
                assert await asyncio.wait_for(state.sync(model), 60) == 1
                assert (model["w"] == 1).all()


async def test_a_real_data_link_that_is_half_open_is_replaced_well_before_eight_timeouts():
    liveness = 2
    async with syncline.Broker(liveness=liveness) as broker:
        with Relay(broker.address) as relay:
            async with syncline.connect(relay.address) as client:
                state = await client.open("model", filled(0, 10_000), rule="sum")
                relay.connections[-1].passes = {"up": False, "down": False}
                started = time.monotonic()
                assert await state.push(filled(1, 10_000)) == 1
                assert time.monotonic() - started < 6 * liveness
                assert ((await state.pull())["w"] == 1).all()
