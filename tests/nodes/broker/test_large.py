"""A large state is not copied for a reader, and a joiner's download holds up no round."""

import numpy as np
import pytest
from simulation.world import Worker, World

from syncline.nodes.broker import footprint
from syncline.nodes.broker.shard import outbox
from syncline.nodes.worker import base
from syncline.nodes.worker import footprint as worker_footprint
from syncline.nodes.worker.core import Model
from syncline.protocol import layout
from syncline.protocol.messages import Remainder
from syncline.runtime import loan

SIZE = 4096
STATE_BYTES = 2 * 4 * SIZE


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as world:
        world.set(layout, "CHUNK_ELEMENTS", 256)
        world.set(loan, "BLOCK_BYTES", 1024)
        world.set(footprint, "SMALL_BYTES", 0)
        world.set(outbox, "SPARE_BYTES", 0)
        world.set(outbox, "FLIGHT_BYTES", 1)
        world.set(outbox, "_LEAST_FLIGHT_BYTES", 1000)
        world.set(base, "QUICK_BYTES", 0)
        yield world.start_brokers()


def noise(seed):
    return dict(zip("ab", np.random.default_rng(seed).normal(size=(2, SIZE)).astype(np.float32), strict=True))


def bits(arrays):
    return [arrays[name].tobytes() for name in "ab"]


def trainer(world, name="first"):
    worker = Worker(world, name)
    return worker, worker.open("model", noise(0), codec="q4", rule="diloco")


def served(world):
    return next(iter(world.brokers[0].core.shard.states.values()))


def slow_joiner(world):
    late = Worker(world, "late")
    world.network.bytes_per_second["late"] = STATE_BYTES / 10
    opening = late.start(late.core.open("model", Model(noise(99)), {}, {}))
    world.clock.run(3)
    return late, opening


def test_a_joiner_holds_no_round_while_it_downloads_and_is_awaited_afterwards(world):
    first, state = trainer(world)
    first.do(state.push(noise(1)))
    late, opening = slow_joiner(world)
    assert [first.do(state.push(noise(2)), seconds=0.5) for _ in range(3)] == [2, 3, 4]
    assert not opening.done
    joined = world.wait(opening)
    assert joined.base.version == 4
    pushing = first.start(state.push(noise(3)))
    assert not world.clock.run(5, lambda: pushing.done)
    assert late.do(joined.push(noise(4))) == world.wait(pushing) == 5


def test_workers_that_start_together_wait_for_each_others_downloads(world):
    first, state = trainer(world)
    late, opening = slow_joiner(world)
    pushing = first.start(state.push(noise(1)))
    assert late.do(world.wait(opening).push(noise(2))) == world.wait(pushing) == 1


def test_a_download_takes_no_copy_and_ends_with_the_version_that_it_began_with(world, caplog):
    first, state = trainer(world)
    first.do(state.push(noise(1)))
    expected = bits(first.do(state.pull()))
    reader = Worker(world, "reader")
    observed = reader.do(reader.core.observe("model"))
    world.network.bytes_per_second["reader"] = STATE_BYTES / 10
    pulling = reader.start(observed.pull())
    world.clock.run(3)
    assert not world.clock.fired["parked frame"]
    for seed in range(4):
        first.do(state.push(noise(seed)))
        assert world.brokers[0].core.shard.held_bytes < 3.5 * STATE_BYTES
    assert bits(world.wait(pulling)) == expected
    # The patches that it lacks have waited on disk.
    began = world.clock.now
    assert bits(reader.do(observed.pull())) == bits(first.do(state.pull()))
    assert world.clock.now - began < 8 and "differs" not in caplog.text


def test_old_patches_that_nobody_lacks_are_not_kept(world):
    first, state = trainer(world)
    arrays = noise(0)
    for seed in range(5):
        arrays["a"] += noise(seed)["a"]
        first.do(state.sync(arrays))
    assert len(served(world).patches) == 1 and not world.clock.fired["parked frame"]


def test_a_remainder_that_is_handed_over_in_parts_ends_the_same(tmp_path):
    def ending(most_bytes):
        with World(shards=2) as world:
            world.set(layout, "CHUNK_ELEMENTS", 256)
            world.set(layout, "SPAN_BYTES", 1024)
            world.set(worker_footprint, "HANDOVER_BYTES", most_bytes)
            worker, state = trainer(world.start_brokers())
            log = world.brokers[0].core.leader.log
            entries = []
            append = log.append
            world.set(log, "append", lambda entry, *rest: (entries.append(entry), append(entry, *rest)))
            worker.do(state.sync(arrays := noise(1)))
            worker.do(state.finish(arrays, 1))
            return sum(isinstance(entry, Remainder) for entry in entries), bits(arrays)

    assert ending(STATE_BYTES // 4) == (4, ending(STATE_BYTES)[1])
