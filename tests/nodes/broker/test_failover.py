"""What a lost disk costs, on the real cores with a hand-set clock; and an operator's commands, for real."""

import asyncio
import shutil

import numpy as np
import pytest
from simulation.world import Broker, Place, Worker, World
from support.daemons import until

import syncline
from syncline.nodes.broker.archive import Survivors, UnfitError, read_states
from syncline.nodes.broker.uplink import Heir
from syncline.protocol import layout
from syncline.protocol.errors import StateLostError
from syncline.protocol.frames import decode
from syncline.protocol.gaps import chunks_without
from syncline.protocol.messages import Gap, Patch


@pytest.fixture
def world(tmp_path):
    with World(tmp_path, shards=3) as world:
        world.set(layout, "CHUNK_ELEMENTS", 2)
        world.set(layout, "SPAN_BYTES", 4)
        yield world.start_brokers()


class Member(Worker):
    def __init__(self, world, name, size=6):
        super().__init__(world, name)
        self.arrays = {"w": np.zeros(size, np.float32)}
        self.state = self.open("model", self.arrays, rule="sum")

    def step(self, amount):
        self.arrays["w"] += amount
        return self.start(self.state.sync(self.arrays))


def index_of(world, seat):
    return next(index for index, broker in world.brokers.items() if broker.core.shard.index == seat)


def replace(world, seat, host="new", term=0):
    index = index_of(world, seat)
    world.lost.append(world.brokers[index])
    world.places[index] = Place(host, 7800 + len(world.lost), Heir(seat, term))
    heir = world.start_broker(index)
    for other in world.brokers.values() if seat == 0 else ():
        if other.core.uplink and other.alive:
            other.core.uplink.follow(world.leader)
    return heir


def rounds(world, *steps):
    for pending in steps:
        world.wait(pending)


def drop_patches_of(world, broker):
    def tap(pipe, frame):
        return [] if pipe.connection.server is broker and isinstance(decode(frame), Patch) else [frame]

    world.network.tap = tap


@pytest.mark.parametrize("seat", [0, 2], ids=["leader", "shard"])
def test_a_patch_that_nobody_got_costs_only_the_dead_workers_part_of_one_span(world, seat, caplog):
    a, b, c = (Member(world, name) for name in "abc")
    rounds(world, a.step(1), b.step(10), c.step(100))
    drop_patches_of(world, lost := world.brokers[index_of(world, seat)])
    steps = a.step(1), b.step(10), c.step(100)
    assert world.clock.run(1, lambda: a.state.inflight.seen == b.state.inflight.seen == 2)
    lost.kill()
    c.kill()
    began = world.clock.now
    replace(world, seat, term=1)
    world.clock.run(1.5)
    rounds(world, *steps[:2])
    rounds(world, a.step(1), b.step(10))
    assert world.clock.now - began < 5
    expected = np.full(6, 233)
    expected[2 * seat : 2 * seat + 2] = 133
    assert a.arrays["w"].tolist() == b.arrays["w"].tolist() == expected.tolist()
    assert "from a worker's copy of version 1. There it lacks what came up to version 2" in caplog.text


def test_a_cut_off_leader_shows_nothing_new_and_its_worker_finds_the_heir_with_its_step(world):
    a, b = Member(world, "a", size=1), Member(world, "b", size=1)  # wholly on the leader
    rounds(world, a.step(1), b.step(10))
    for near in ("shard0", "b"):
        for far in ("shard1", "shard2", "a", "new"):
            world.network.partition(near, far, 60)
    stranded = b.step(10)
    old = world.brokers[0]
    replace(world, 0)
    rounds(world, a.step(1))
    world.clock.run(50)
    assert old.core.leader.log.ledger.index > old.core.shard.ledger.index
    assert (stranded.done, b.state.inflight.seen) == (False, 1)
    world.clock.run(20)
    rounds(world, a.step(1), stranded)
    assert a.arrays["w"].tolist() == b.arrays["w"].tolist() == [23]


def test_a_worker_that_saw_what_two_hosts_took_with_them_is_told_so(world):
    a, b = Member(world, "a", size=1), Member(world, "b", size=1)
    rounds(world, a.step(1), b.step(10))
    b.do(b.state.finish(b.arrays, 0))
    world.clock.run(1)
    world.network.partition("shard2", None, 5)
    seats = [world.brokers[index].core.shard.index for index in (0, 1)]
    rounds(world, a.step(1))
    a.freeze(20)
    for index in (0, 1):
        world.brokers[index].kill(power_cut=True)
    for connection in list(world.network.connections_of(world.brokers[2])):
        connection.up.swallows = connection.down.swallows = True
        connection.down._queue.clear()
    for seat in seats:
        replace(world, seat)
    world.clock.run(19)
    assert world.brokers[0].core.status().states[0].version == 2  # another version 2 than the one that a has
    with pytest.raises(StateLostError, match="Version 2 was lost with the broker's leader"):
        world.wait(a.step(1))


def test_a_shard_that_is_up_is_replaced_only_under_a_higher_term_and_cannot_come_back(world):
    a = Member(world, "a")
    old = world.brokers[index := index_of(world, 1)]
    refused = Broker(world, index, Place("typo", 1, Heir(1)), world.leader)
    world.clock.run(1)
    assert "Shard 1 is up" in str(refused.error)
    replace(world, 1, term=5)
    rounds(world, a.step(1))
    late = Broker(world, index, Place("late", 1, Heir(1, 4)), world.leader)
    world.clock.run(1)
    assert "has been replaced" in str(old.error) and "has been replaced" in str(late.error)
    rounds(world, a.step(1))
    assert a.arrays["w"].tolist() == [2] * 6


def test_a_span_that_nobody_holds_is_neither_served_nor_exported_until_it_is_published(world):
    a = Member(world, "a")
    rounds(world, a.step(1))
    a.kill()
    world.brokers[index_of(world, 1)].kill()
    world.clock.run(2)
    replace(world, 1)
    reader = Worker(world, "reader")
    pulled = reader.start(reader.do(reader.core.observe("model")).pull())
    world.clock.run(60)
    assert not pulled.done and world.brokers[0].core.custody().is_stranded
    assert "a worker that has a copy" in world.brokers[0].core.status().states[0].blocker
    copies = [
        shutil.copytree(world.directory / p.folder, world.directory / f"copy{i}")
        for i, p in world.places.items()
    ]
    with pytest.raises(UnfitError, match="lacks the part that was lost with shard 1"):
        read_states(copies)
    assert not Survivors(copies).hold("model")
    reader.do(reader.core.publish("model", {"w": np.full(6, 7, np.float32)}))
    assert world.wait(pulled)["w"].tolist() == [7] * 6


def test_a_leader_that_is_moved_with_its_store_is_followed_and_the_log_has_every_place(world):
    def places():
        return [(shard.host, shard.address, shard.up) for shard in world.brokers[0].core.status().shards]

    a, b = (Member(world, name) for name in "ab")
    rounds(world, a.step(1), b.step(10))
    before = places()
    steps = [a.step(1), b.step(10)]
    world.kill_brokers()
    (world.directory / "shard0").rename(world.directory / "new")
    world.places[0] = Place("new")
    world.start_broker(0)
    assert places()[1:] == [(host, address, False) for host, address, _ in before[1:]]
    world.start_broker(1)
    world.start_broker(2)
    rounds(world, *steps)  # nobody has told the workers
    assert a.arrays["w"].tolist() == b.arrays["w"].tolist() == [22] * 6
    assert places() == [("new", "tcp://new:7700", True), *before[1:]]
    assert sorted(host for host, _, _ in before) == ["shard0", "shard1", "shard2"]
    assert all(broker.core.shard.ledger.places[0].host == "new" for broker in world.brokers.values())


def test_a_chunk_lacks_a_version_only_if_it_does_not_descend_from_it():
    first = Gap(0, 0, since=3, until=6)
    assert [bool(chunks_without(version, [first])) for version in range(3, 8)] == [0, 1, 1, 0, 0]
    # The second refill has a copy that the first would have needed, or else one that came from the first.
    assert not chunks_without(5, [first, Gap(0, 0, since=5, until=9)])
    assert chunks_without(5, [first, Gap(0, 0, since=6, until=9)]) == {(0, 0)}


async def test_an_operator_replaces_a_shard_and_then_the_leader_at_another_address(daemon, tmp_path):
    leader = daemon("--dir", tmp_path / "a", "--shards", 2, "--liveness", 2).start()
    shard = daemon("--dir", tmp_path / "b", "--leader", leader.address).start()
    arrays = {"w": np.zeros(400_000, np.float32)}
    async with syncline.connect(leader.address) as client:
        state = await client.open("model", arrays, rule="sum")

        async def step():
            arrays["w"] += 1
            await asyncio.wait_for(state.sync(arrays), 60)

        async def is_down():
            return not (await client.status()).shards[1].up

        await step()
        shard.kill()
        await until(is_down)
        shard = daemon("--dir", tmp_path / "c", "--leader", leader.address, "--replace", 1).start()
        await step()
        leader.kill()
        leader = daemon("--dir", tmp_path / "d", "--shards", 2, "--replace", 0).start()
        shard.flags = ["--dir", tmp_path / "c", "--leader", leader.address]
        shard.restart()
        await step()
        await state.close()
        await client.stop()
    assert (await leader.ended(), await shard.ended()) == (0, 0)
    assert (read_states([tmp_path / "c", tmp_path / "d"])["model"]["w"] == 3).all()
