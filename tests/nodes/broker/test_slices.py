"""A large state's checkpoint is written a slice at a time, between rounds, and is on the disk only once."""

import shutil

import numpy as np
import pytest
from simulation.world import Worker, World

from syncline.nodes.broker import checkpointer, footprint
from syncline.nodes.broker.archive import read_states, reshard
from syncline.nodes.broker.shard import slices
from syncline.nodes.broker.stopped_versions import read_kept
from syncline.nodes.worker.core import Model
from syncline.protocol import layout
from syncline.protocol.errors import StorageError

SHAPES = {"matrix": (256, 64), "vector": (8192,)}
STATE_BYTES = 4 * 24_576


@pytest.fixture
def world(tmp_path):
    with World(tmp_path / "run", keep=(2, 1)) as world:
        world.set(layout, "CHUNK_ELEMENTS", 1024)
        world.set(layout, "TILE_SIDE", 8)
        world.set(footprint, "COPIED_BYTES", 1000)
        world.set(slices, "SLICE_BYTES", 8192)
        world.set(checkpointer, "JOURNAL_BYTES", 10_000)
        world.set(checkpointer, "MERGES_OF_EACH", 1000)  # such small jobs count as larger ones
        yield world.start_brokers()


def noise(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def bits(arrays):
    return [arrays[name].tobytes() for name in SHAPES]


class Training:
    def __init__(self, world, rule="iso"):
        self.world = world
        self.worker = Worker(world, "worker")
        self.store = world.directory / "shard0"
        model = Model(noise(0), tiled=rule == "iso")
        self.state = self.worker.do(self.worker.core.open("model", model, {"rule": rule, "codec": "q4"}, {}))
        self.version = 0

    def round(self):
        self.version = self.worker.do(self.state.push(noise(self.version + 1)))
        self.world.clock.run(0.5)
        return bits(self.worker.do(self.state.pull()))

    def until_the_middle_of_a_checkpoint(self):
        """The second, so that some slices are of the first."""
        fired = self.world.clock.fired
        while not fired["checkpoint"]:
            self.round()
        before = fired["slice"]
        while fired["slice"] < before + 4:
            self.round()
        assert fired["checkpoint"] == 1

    def crashed(self):
        copy = self.store.with_name(f"crashed-{self.version}")
        return shutil.copytree(self.store, copy, ignore=shutil.ignore_patterns("lock"))


@pytest.mark.parametrize("rule", ["iso", "fedadam"])
def test_a_crash_after_any_round_loses_nothing_and_no_round_bears_a_whole_checkpoint(world, rule):
    training = Training(world, rule)
    written = []
    for _ in range(30):
        before = world.clock.fired["slice"]
        expected = training.round()
        written.append(world.clock.fired["slice"] - before)
        assert bits(read_states([training.crashed()])["model"]) == expected
    count = len(list(training.store.glob("slice-*")))
    assert world.clock.fired["checkpoint"] >= 2 and count == 12 and max(written[1:]) <= count / 3


def test_the_directory_holds_the_arrays_once_and_an_interval_and_a_half_of_journal(world):
    training = Training(world)
    sizes = []
    for _ in range(40):
        training.round()
        sizes.append(sum(path.stat().st_size for path in training.store.glob("[!k]*")))
    assert 4 * STATE_BYTES < max(sizes) < (3 + 1.5 * 1.5 + 0.75) * STATE_BYTES


def test_a_stop_in_the_middle_of_a_checkpoint_writes_all_of_it_at_once(world):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    expected = training.round()
    done = []
    world.brokers[0].core.checkpointer.take(lambda: done.append(True))
    world.clock.run(1)
    assert done and len(list(training.store.glob("journal-*"))) == 1
    assert bits(read_states([training.crashed()])["model"]) == expected


def test_a_rollback_hurries_a_checkpoint_that_waits_for_the_next_round(world):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    training.worker.do(training.worker.core.roll_back("model", training.version - 1))
    world.clock.run(5)
    assert world.clock.fired["checkpoint"] == 2


def test_a_replay_makes_no_kept_version_from_arrays_that_lack_a_slice(world):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    store = training.crashed()
    for path in store.glob("kept-*"):
        path.unlink()
    with pytest.raises(StorageError, match="Cannot read"):
        read_kept([store], "model", training.version - 1)


def test_the_slices_of_a_state_that_is_started_afresh_go_and_are_not_missed(world):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    training.worker.do(training.worker.core.close())
    small = {"w": np.ones(3, np.float32)}
    other = Worker(world, "other")
    other.do(other.core.open("model", Model(small, fresh=True), {}, {}))
    world.clock.run(2)
    assert list(read_states([training.crashed()])["model"]) == ["w"]
    world.brokers[0].core.checkpointer.take()
    world.clock.run(1)
    assert not list(training.store.glob("slice-*"))


def test_a_state_that_is_dealt_anew_is_in_slices_from_the_start(world, tmp_path):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    expected = training.round()
    reshard([training.crashed()], stores := [tmp_path / "a", tmp_path / "b"])
    assert all((store / "checkpoint.safetensors").stat().st_size < STATE_BYTES / 10 for store in stores)
    assert bits(read_states(stores)["model"]) == expected


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (lambda path, old: path.unlink(), "is missing"),
        (lambda path, old: path.write_bytes(path.read_bytes()[:-1]), "is damaged"),
        (lambda path, old: path.write_bytes(path.read_bytes()[:-20] + bytes(20)), "fails its checksum"),
        (lambda path, old: shutil.copy(path.with_name(path.name.replace("-1.", "-2.")), path), "is damaged"),
        (lambda path, old: shutil.copy(old / path.name, path), "of another time"),
    ],
    ids=["deleted", "cut short", "changed", "its neighbour", "from an older backup"],
)
def test_a_slice_that_is_not_the_right_one_is_named(world, harm, complaint):
    training = Training(world)
    training.until_the_middle_of_a_checkpoint()
    old = training.crashed()
    while world.clock.fired["checkpoint"] < 3:
        training.round()
    (path,) = (store := training.crashed()).glob("slice-*-1.safetensors")
    harm(path, old)
    with pytest.raises(StorageError, match=f"{path.name}.*{complaint}"):
        read_states([store])
