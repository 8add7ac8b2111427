"""Rule `iso` through real brokers: its formula, and its bits across shards, restarts and resharding."""

import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from simulation.iso import IsoReference
from simulation.world import Worker, World

import syncline
from syncline import Iso
from syncline.nodes.broker import checkpointer
from syncline.nodes.broker.archive import read_states, reshard
from syncline.nodes.broker.shard import bands
from syncline.nodes.worker import push
from syncline.protocol import frames, layout
from syncline.protocol.errors import ProtocolError, UsageError
from syncline.protocol.layout import Layout, TensorSpec
from syncline.protocol.messages import Form, MemoryForStates, Piece
from syncline.runtime import rules

pytestmark = pytest.mark.usefixtures("single_threaded")

SMALL = {"wide": (64, 256), "tall": (256, 64), "kernel": (16, 3, 3, 3), "row": (1, 50), "column": (50, 1)}
SMALL |= {"vector": (9000,), "scalar": (), "empty": (0, 4)}
TILED = {"wide": (40, 700), "tall": (333, 20), "square": (50, 50), "vector": (9000,)}  # once tiles are shrunk
WEIGHTS = (1, 3)


def drawn(shapes, *seed, dtype=np.float32):
    """Matrices have a few strong directions, as real deltas do, so that F changes them a lot."""
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(random.normal(size=shape) + 2 * random.normal(size=shape[1:]), dtype)
        for name, shape in shapes.items()
    }


def zeros(shapes, dtype=np.float32):
    return {name: np.zeros(shape, dtype) for name, shape in shapes.items()}


class Team:
    """Two workers of one state."""

    def __init__(self, world, init, **options):
        self._world = world
        self.workers = [Worker(world, name) for name in "ab"]
        self.states = [worker.open("model", init, **{"rule": "iso"} | options) for worker in self.workers]

    def round(self, *deltas):
        own = zip(self.workers, self.states, deltas, WEIGHTS, strict=True)
        for call in [worker.start(state.push(delta, weight, None)) for worker, state, delta, weight in own]:
            self._world.wait(call)
        return self.pull()

    def pull(self):
        return self.workers[0].do(self.states[0].pull())

    def close(self):
        for worker in self.workers:
            worker.do(worker.core.close())


@contextmanager
def serving(directory=None, shards=1):
    with World(directory, shards=shards) as world:
        yield world.start_brokers()


@pytest.fixture
def small_tiles(monkeypatch):
    """Bands then have several tiles, and several chunks in several frames."""
    monkeypatch.setattr(layout, "TILE_SIDE", 32)
    monkeypatch.setattr(layout, "CHUNK_ELEMENTS", 512)
    monkeypatch.setattr(frames, "_CHUNKS_OF_WORK", 2)


def assert_near(found, wanted, bound=1e-4):
    assert np.linalg.norm(found - wanted) <= bound * np.linalg.norm(wanted)


def follow_reference(team, shapes, references, rounds, dtype=np.float32):
    """`references` has one for each tensor that the rounds hold."""
    old = team.pull()
    for number in rounds:
        deltas = [drawn({name: shapes[name] for name in references}, number, n, dtype=dtype) for n in (0, 1)]
        new = team.round(*deltas)
        for name in shapes:
            mean = (
                np.average([d[name].astype(float) for d in deltas], 0, WEIGHTS)
                if name in references
                else None
            )
            step = 0 if mean is None else references[name].step(mean)
            assert_near(new[name].astype(float) - old[name], step)
        old = new


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rule", [Iso(), Iso(0.5, 0.3), Iso(momentum=0)], ids=repr)
def test_a_small_model_follows_the_plain_formula(rule, dtype):
    references = {name: IsoReference(shape, rule.lr, rule.momentum) for name, shape in SMALL.items()}
    with serving(shards=4) as world:
        follow_reference(Team(world, zeros(SMALL, dtype), rule=rule), SMALL, references, range(10), dtype)


def test_the_check_values():
    """The first round is the mean. In the second, β = 1/4 and s = 21/16·g, and 5/14 of it is evened out."""
    delta = {"w": np.diag([3.0, 4.0]), "v": np.array([3.0, 4.0])}
    with serving() as world:
        team = Team(world, zeros({"w": (2, 2), "v": (2,)}, float))
        assert team.round(delta, delta)["w"].tolist() == [[3, 0], [0, 4]]
        found = team.round(delta, delta)
    singular = np.array([0.6, 0.8])
    for _ in range(5):
        singular = 3.4445 * singular - 4.7750 * singular**3 + 2.0315 * singular**5
    evened = singular * 5 / np.hypot(*singular)
    assert found["v"].tolist() == [3 * 37 / 16, 4 * 37 / 16]
    assert_near(np.diag(found["w"]), delta["v"] + 21 / 16 * (9 / 14 * delta["v"] + 5 / 14 * evened), 1e-6)


def test_a_large_matrix_follows_the_formula_tile_by_tile(small_tiles):
    specs = [TensorSpec(name, "float32", shape) for name, shape in TILED.items()]
    references = {t.name: IsoReference(t.shape, tile=t.tile) for t in Layout(specs, 1, tiled=True).tensors}
    with serving(shards=3) as world:
        follow_reference(Team(world, zeros(TILED)), TILED, references, range(4))


def test_each_tensor_counts_its_own_rounds_and_a_publish_starts_them_again():
    shapes = {"a": (8, 8), "b": (8, 8), "v": (8,)}
    references = {name: IsoReference(shape) for name, shape in shapes.items()}
    with serving() as world:
        team = Team(world, zeros(shapes))
        for number, names in enumerate(["a", "av", "a", "b", "abv", "bv"]):
            follow_reference(team, shapes, {name: references[name] for name in names}, [number])
        team.workers[0].do(team.workers[0].core.publish("model", zeros(shapes)))
        follow_reference(team, shapes, {name: IsoReference(shapes[name]) for name in shapes}, range(3))


@pytest.mark.parametrize("codec", ["raw", "q4", "n2"])
def test_a_row_that_no_worker_touches_does_not_move(codec):
    init = drawn({"table": (300, 128)}, 9)
    with serving() as world:
        team = Team(world, init, codec=codec)
        for number in range(5):
            delta = drawn({"table": (300, 128)}, number)
            delta["table"][10:] = 0
            found = team.round(delta, delta)["table"]
    assert (found != init["table"]).any(axis=1).tolist() == [True] * 10 + [False] * 290


def test_a_row_that_was_touched_before_rests_with_its_momentum():
    reference = IsoReference((30, 8))
    with serving() as world:
        team = Team(world, old := zeros({"table": (30, 8)}))
        for number in range(6):
            delta = drawn({"table": (30, 8)}, number)
            idle = np.arange(30) % 3 != number % 3
            delta["table"][idle] = 0
            new = team.round(delta, delta)
            assert (new["table"][idle] == old["table"][idle]).all()
            assert_near(new["table"] - old["table"], reference.step(delta["table"].astype(float)))
            old = new


@pytest.mark.parametrize("codec", ["q4", "n2", "topk"])
def test_a_run_of_one_round_ends_exactly_at_the_mean(codec, small_tiles, tmp_path):
    deltas = [drawn(TILED, n) for n in (0, 1)]
    with serving(tmp_path, shards=2) as world:
        team = Team(world, zeros(TILED), codec=codec)
        team.round(*deltas)
        team.close()
        world.clock.run(1)
    for name, found in read_states(sorted(tmp_path.iterdir()))["model"].items():
        assert_near(found, (deltas[0][name] + 3 * deltas[1][name]) / 4, 1e-6)


def train(directory, shards, codec, rounds):
    """By new workers, who end exactly. The second tensor misses a round. Returns the bits on disk."""
    with serving(directory, shards) as world:
        team = Team(world, zeros(TILED), codec=codec)
        for number in rounds:
            shapes = {name: shape for name, shape in TILED.items() if (name, number) != ("tall", 1)}
            team.round(drawn(shapes, number, 0), drawn(shapes, number, 1))
        team.close()
        world.clock.run(1)
        live = Worker(world, "reader")
        live = live.do(live.core.newer({"model": -1}))["model"]
    stored = read_states(sorted(directory.iterdir()))["model"]
    assert all(stored[name].tobytes() == live[name].tobytes() for name in TILED)
    return {name: array.tobytes() for name, array in stored.items()}


@pytest.mark.parametrize("entries", [3, 1000], ids=["from checkpoints", "from the journal"])
@pytest.mark.parametrize("codec", ["raw", "n2"])
def test_the_bits_are_the_same_on_any_shards_after_a_replay_and_after_resharding(
    codec, entries, small_tiles, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpointer, "ENTRIES", entries)
    one, four, three = (tmp_path / name for name in ("one", "four", "three"))
    assert train(one, 1, codec, range(3)) == train(four, 4, codec, range(3))
    reshard(sorted(four.iterdir()), [three / f"shard{index}" for index in range(3)])
    ends = [train(path, shards, codec, range(3, 6)) for path, shards in [(one, 1), (four, 4), (three, 3)]]
    assert ends[0] == ends[1] == ends[2]
    if codec == "raw":  # it holds nothing back, so stopping changes nothing
        shutil.rmtree(one)
        assert train(one, 1, codec, range(6)) == ends[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_most_extreme_settings_and_deltas_cannot_overflow():
    top = np.finfo(np.float32).max
    signs = np.sign(drawn({"w": (40, 90)}, 0)["w"])
    change, velocity = top * signs, np.float32(1e23) * signs  # where endless rounds would leave it
    for size in (1e18, 1e-45, 0, 1e18):
        rules.add_matrix_step(Iso(1000, 0.99999), 10**9, 90, np.float32(size) * signs, velocity, change)
        assert np.isfinite(change).all() and np.isfinite(velocity).all()


def test_async_mode_rows_and_half_a_tensor_are_refused(small_tiles, monkeypatch):
    with serving() as world:
        worker = Worker(world, "alone")
        with pytest.raises(UsageError, match="whole round of deltas"):
            worker.open("model", zeros(TILED), rule="iso", mode="async")
        state = worker.open("model", zeros(TILED), rule="iso")
        with pytest.raises(UsageError, match="Rows need rule"):
            worker.do(state.push({"tall": syncline.Rows([0], np.ones((1, 20), np.float32))}, 1, None))
        whole = push.chunk_pieces
        monkeypatch.setattr(push, "chunk_pieces", lambda *given: {0: whole(*given)[0][1:]})
        with pytest.raises(ProtocolError, match="only some chunks"):
            worker.do(state.push(drawn(TILED, 0), 1, None))


def test_a_state_whose_work_arrays_would_not_fit_is_refused():
    matrix = zeros({"w": (64, 64)})
    with serving() as world:
        worker = Worker(world, "a")
        world.rooms[0] = MemoryForStates(10 * matrix["w"].nbytes, "the limit")
        with pytest.raises(syncline.LimitError, match="the limit leaves"):
            worker.open("model", matrix, rule="iso")
        worker.open("model", matrix, rule="diloco")


def test_a_band_needs_the_memory_that_is_foreseen():
    (tensor,) = Layout([TensorSpec("w", "float32", (64, 100_000))], 1, tiled=True).tensors
    velocity, change = np.zeros((2, tensor.band_size), np.float32)
    data = drawn({"w": (tensor.band_size,)}, 0)["w"].view(np.uint8)
    chunks = []
    for start, stop in tensor.chunks(0, tensor.band_size):
        piece = Piece(0, start, stop, Form.DELTA, 4 * (stop - start))
        part = type("Part", (), {"read": lambda _, offset, size: data[offset : offset + size]})()
        chunks.append((piece, [bands.Source(piece, part, 4 * start, 1.0)]))
    tracemalloc.start()
    with ThreadPoolExecutor(1) as fresh_thread:
        arguments = Iso(), syncline.Raw(), tensor, chunks, np.array([3]), velocity, change
        fresh_thread.submit(bands.step_band, *arguments).result()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most == pytest.approx(bands.work_bytes(tensor), rel=0.1)
