"""A broker's memory is flat in its readers, and every reader still gets one whole version."""

import shutil
import weakref

import numpy as np
import pytest
from simulation.world import Broker, Worker, World

from syncline.nodes.broker.shard import outbox
from syncline.nodes.worker.core import Model
from syncline.protocol import frames, layout
from syncline.protocol.errors import StorageError
from syncline.runtime.storage.parking import Parking

SHAPE = (32, 1024)
STATE_BYTES = 4 * 32 * 1024
FRAME_BYTES = 2 * 4 * 1024 + 200
READERS = 12
# The newest patches, one copy, and the spare. A copy for each reader would be 12 states or more.
MOST_KEPT = 2.3 * STATE_BYTES
# The network keeps what it has not delivered: a few windows, and up to two frames for each link.
MOST_IN_FLIGHT = 0.5 * STATE_BYTES + 2 * READERS * FRAME_BYTES


class Scene:
    """A state that a trainer keeps moving, and the most bytes that the brokers ever held for readers."""

    def __init__(self, world, **options):
        self.world = world
        self.kept = 0
        self.most_kept = 0
        self.most_in_flight = 0
        for broker in world.start_brokers().brokers.values():
            broker.allocate = self._allocate
        self.trainer = Worker(world, "trainer")
        self.state = self.trainer.open("model", {"w": np.zeros(SHAPE, np.float32)}, **options)
        self.versions = {0: np.zeros(SHAPE, np.float32)}
        self._random = np.random.default_rng(0)

    def _allocate(self, size):
        array = np.empty(size, np.uint8)
        self._count(size)
        weakref.finalize(array, self._count, -size)
        return array.data

    def _count(self, size):
        self.kept += size
        self.most_kept = max(self.most_kept, self.kept)

    def move(self):
        delta = {"w": self._random.standard_normal(SHAPE, np.float32)}
        version = self.trainer.do(self.state.push(delta))
        self.versions[version] = self.trainer.do(self.state.pull())["w"]
        self._count_in_flight()
        return version

    def _count_in_flight(self):
        pipes = (each.down._queue for each in self.world.network.connections)
        in_flight = sum(len(frame) for pipe in pipes for frame in pipe if isinstance(frame, bytes))
        self.most_in_flight = max(self.most_in_flight, in_flight)

    def slow_down(self, reader):
        self.world.network.bytes_per_second[reader.name] = STATE_BYTES / 40

    def finish(self, calls):
        self.world.clock.run(3)
        self._count_in_flight()
        assert self.world.clock.run(600, lambda: all(call.done for call in calls))
        assert [call.error for call in calls if call.error] == []
        return [call.result for call in calls]

    def assert_flat(self):
        assert self.most_kept < MOST_KEPT
        assert self.most_in_flight < MOST_IN_FLIGHT * self.world.shards


@pytest.fixture(params=[1, 2], ids=["one shard", "two shards"])
def world(request):
    """All sizes are a few thousandths of the real ones."""
    with World(shards=request.param) as world:
        world.set(layout, "CHUNK_ELEMENTS", 2048)
        world.set(layout, "SPAN_BYTES", 4096)
        world.set(frames, "_CHUNKS_OF_WORK", 1)
        world.set(outbox, "SPARE_BYTES", STATE_BYTES // 16)
        world.set(outbox, "FLIGHT_BYTES", STATE_BYTES // 8)
        world.set(outbox, "_LEAST_FLIGHT_BYTES", 1024)
        yield world


def observers(world, count=READERS):
    readers = [Worker(world, f"reader{number}") for number in range(count)]
    return [(reader, reader.do(reader.core.observe("model"))) for reader in readers]


@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_workers_that_join_a_moving_state_take_no_copy_each(world, codec):
    scene = Scene(world, codec=codec, mode="async", staleness=None)
    joiners = [Worker(world, f"joiner{number}") for number in range(READERS)]
    calls = []
    for joiner in joiners:
        scene.slow_down(joiner)
        calls.append(joiner.start(joiner.core.open("model", Model({"w": scene.versions[0] + 1}), {}, {})))
        world.clock.run(0.4)
        scene.move()
    assert not any(call.done for call in calls)
    loaded = {}
    for joiner, state in zip(joiners, scene.finish(calls), strict=True):
        arrays = {"w": np.empty(SHAPE, np.float32)}
        loaded[joiner.do(state.load_base(arrays))] = arrays
    assert len(loaded) == READERS
    assert all(np.array_equal(arrays["w"], scene.versions[version]) for version, arrays in loaded.items())
    scene.assert_flat()


@pytest.mark.parametrize("codec", ["raw", "q4"])
@pytest.mark.parametrize("fetch", ["whole", "rows", "patches"])
def test_each_slow_reader_gets_the_version_that_it_asked_for_in_flat_memory(world, codec, fetch):
    scene = Scene(world, codec=codec)
    asked = []
    calls = []
    for reader, state in observers(world):
        if fetch == "patches":
            reader.do(state.pull())
        for _ in range(4 if (fetch, codec) == ("patches", "q4") else 1):
            version = scene.move()
        scene.slow_down(reader)
        asked.append(version)
        calls.append(reader.start(state.pull_rows({"w": np.arange(32)}) if fetch == "rows" else state.pull()))
        world.clock.run(0.2)
    assert not any(call.done for call in calls)
    snapshots = scene.finish(calls)
    assert [snapshot.version for snapshot in snapshots] == asked
    assert all(np.array_equal(snapshot["w"], scene.versions[snapshot.version]) for snapshot in snapshots)
    scene.assert_flat()


def test_a_burst_of_row_fetches_is_not_all_built_in_memory(world):
    scene = Scene(world)
    scene.move()
    [(reader, state)] = observers(world, 1)
    scene.slow_down(reader)
    calls = [reader.start(state.pull_rows({"w": np.arange(first, 32)})) for first in range(12)]
    for first, snapshot in enumerate(scene.finish(calls)):
        assert np.array_equal(snapshot["w"], scene.versions[1][first:])
    scene.assert_flat()


def test_stalled_readers_delay_nobody_and_leave_nothing_when_they_go(world):
    scene = Scene(world, codec="q4")
    *stalled, (quick, quick_state) = observers(world)
    for reader, state in stalled:
        scene.move()
        scene.slow_down(reader)
        reader.start(state.pull())
        world.clock.run(0.05)
        reader.freeze(1000)
    newest = scene.move()
    assert np.array_equal(quick.do(quick_state.pull(), seconds=1)["w"], scene.versions[newest])
    scene.assert_flat()
    world.clock.run(200)
    assert scene.kept < 1.1 * STATE_BYTES  # the newest patches
    assert not any(broker.core.shard.budget.charged_bytes for broker in world.brokers.values())


@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_readers_of_a_resting_state_share_one_copy_however_late_they_come(world, codec):
    scene = Scene(world, codec=codec)
    scene.move()
    calls = []
    for reader, state in observers(world, 8):
        scene.slow_down(reader)
        calls.append(reader.start(state.pull()))
        world.clock.run(9)
    assert all(np.array_equal(snapshot["w"], scene.versions[1]) for snapshot in scene.finish(calls))
    assert not world.clock.fired["parked frame"]
    scene.assert_flat()


@pytest.mark.parametrize("codec", ["raw", "q4"])
def test_with_a_full_disk_readers_take_turns_and_the_broker_goes_on(world, caplog, codec):
    def full(broker, frame):
        raise StorageError("The disk is full.")

    world.set(Broker, "park", full)
    scene = Scene(world, codec=codec)
    calls = []
    for reader, state in observers(world, 5):
        scene.move()
        scene.slow_down(reader)
        calls.append(reader.start(state.pull()))
        world.clock.run(0.1)
    scene.move()
    assert all(np.array_equal(each["w"], scene.versions[each.version]) for each in scene.finish(calls))
    assert "A download must start again" in caplog.text and "The disk is full" in caplog.text
    scene.assert_flat()


def test_parking_leaves_no_file_to_see_and_room_for_the_journal(tmp_path, monkeypatch):
    parking = Parking(tmp_path)
    disk = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=1000, free=100))
    assert parking.park(b"frame").read(0, 5) == b"frame"
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=1000, free=99))
    with pytest.raises(StorageError, match="nearly full"):
        parking.park(b"frame")
