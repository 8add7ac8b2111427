"""Every later syncline must open each fixtures/format-N, find the same bits in it, and continue it.

Never write those directories again. This file wrote them, and can write a later format's:
PYTHONPATH=tests python tests/nodes/broker/test_format.py DIR [replaced | rolled-back | minuted | sliced]
"""

import asyncio
import hashlib
import json
import shutil
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16
from simulation.world import Place, Worker, World
from support import ROOT

import syncline
from syncline.nodes.broker import checkpointer, footprint
from syncline.nodes.broker.archive import read_history, read_states, reshard
from syncline.nodes.broker.shard import slices
from syncline.nodes.broker.stopped_versions import read_kept
from syncline.nodes.broker.uplink import Heir
from syncline.nodes.worker.client import roll_back
from syncline.nodes.worker.core import Model
from syncline.protocol.frames import decode
from syncline.protocol.layout import Layout, TensorSpec
from syncline.protocol.messages import Patch
from syncline.protocol.minutes import OPENING, Agendum, Minutes

FIXTURES = ROOT / "tests/fixtures"
NO_MINUTES = Minutes()
FIRST_MINUTES = Minutes(Agendum(16, 2), b"in the checkpoint")
LATER_MINUTES = Minutes(Agendum(16, 3), b"in the journal")


def wave(shape, phase, dtype=np.float32):
    """Uneven values that depend on no random generator or maths library."""
    steps = np.arange(np.prod(shape)).reshape(shape)
    return (((steps * 37 + phase * 11) % 101 - 50) / 7).astype(dtype)


def model(phase):
    return {"w": wave((20, 30), phase), "half": wave(50, phase, bfloat16), "steps": np.array(2**53 + phase)}


@asynccontextmanager
async def serving(directory):
    async with syncline.Broker(directory, liveness=2) as broker, syncline.connect(broker.address) as client:
        yield client


@asynccontextmanager
async def advanced(client, phase):
    """One version more of each state, by new workers, which carry no remainder. They close afterwards."""
    workers = [await client.open("rounds", model(0), rule="diloco", codec="q4") for _ in range(2)]
    deltas = [model(phase + number) | {"steps": np.array(1 + number)} for number in range(2)]
    await asyncio.gather(*(worker.push(deltas[n], weight=1 + n) for n, worker in enumerate(workers)))
    table = await client.open("async", {"table": wave((40, 4), 0, np.float64)}, rule="sum", mode="async")
    with suppress(syncline.RefusedError):  # a refusal is a record too
        await table.push({"table": syncline.Rows([0], np.full((1, 4), np.nan))})
    await table.push({"table": syncline.Rows([phase, 39, phase], wave((3, 4), phase, np.float64))})
    await client.publish("published", model(phase) | {"mask": wave(9, phase) > 0})
    yield workers
    for state in (*workers, table):
        await state.close()


async def end_by_sync(client, rule):
    """A whole run of three workers, with a tensor that they leave unchanged."""
    workers = [await client.open(rule, model(0), rule=rule, codec="q2", workers=3) for _ in range(3)]
    arrays = [model(1 + n) | {"steps": model(0)["steps"]} for n in range(3)]
    await asyncio.gather(*(worker.sync(arrays[n], weight=1 + n) for n, worker in enumerate(workers)))
    for worker in workers:
        await worker.close()


async def address_of(client):
    return (await client.status()).shards[0].address


def tiled_model(phase):
    return {"tall": wave((600, 6), phase), "small": wave((24, 30), phase), "bias": wave(200, phase)}


def train_in_fragments(address, phase, **how):
    """Five steps of one worker of two. Under `auto` the workers' codecs differ, and closing is plain."""
    arrays = tiled_model(0)
    with syncline.join(arrays, name="tiled", broker=address, every=2, fragments=2, workers=2, **how) as run:
        for step in range(5):
            for name, values in tiled_model(phase + step).items():
                arrays[name] += values / 50
            run.step(1 + phase)


async def run_in_fragments(address, first, second):
    train = partial(asyncio.to_thread, train_in_fragments, address, rule="iso")
    await asyncio.gather(train(1, **first), train(2, **second))


def as_after_a_kill(live, copy):
    return shutil.copytree(live, copy, ignore=shutil.ignore_patterns("lock"))


def summary(directory):
    return described(read_states([directory]))


def described(snapshots):
    return {
        state: {"version": snapshot.version, "weight": snapshot.weight}
        | {name: describe(array) for name, array in snapshot.items()}
        for state, snapshot in snapshots.items()
    }


def describe(array):
    return f"{array.dtype.name}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def copy_of(number, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{number}", tmp_path / "store")  # a broker writes to it


def recorded(number, moment):
    return json.loads((FIXTURES / f"format-{number}.json").read_text())[moment]


async def continued(directory, copy):
    async with serving(directory) as client, advanced(client, 5):
        if "tiled" in await client.newer({}):
            await (await client.open("tiled", tiled_model(0))).push(tiled_model(5))
        return summary(as_after_a_kill(directory, copy))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_each_format_is_read_bit_for_bit(number, tmp_path):
    assert summary(copy_of(number, tmp_path)) == recorded(number, "opened")


@pytest.mark.parametrize("number", [1, 2, 3])
async def test_each_format_is_continued_with_its_momentum_and_remainders(number, tmp_path):
    directory = copy_of(number, tmp_path)
    assert await continued(directory, tmp_path / "copy") == recorded(number, "continued")
    assert json.loads((directory / "store.json").read_text())["format"] == 7


def wide_model(phase):
    return {"w": wave((2200, 4), phase), "bias": wave(30, phase)}  # each of two shards has a part


def two_stores(directory):
    return [directory / "leader", directory / "shard"]


@asynccontextmanager
async def serving_two(directory, **keeping):
    leader, shard = two_stores(directory)
    async with (
        syncline.Broker(leader, shards=2, liveness=1, **keeping) as broker,
        syncline.Broker(shard, leader=broker.address),
        syncline.connect(broker.address) as client,
    ):
        yield client


async def continued_by_heirs(directory):
    async with serving_two(directory) as client:
        await (await client.open("model", wide_model(0))).push(wide_model(9))
    return described(read_states(two_stores(directory)))


async def train_on_the_sampler(client, steps, **how):
    """Each step depends on its batch, so the bits show the sampler's position too."""

    def train(address):
        arrays = wide_model(0)
        with syncline.join(arrays, broker=address, every=2, **how) as run:
            for batch in islice(run.sampler(100, 4), steps):
                for name, values in wide_model(batch[0]).items():
                    arrays[name] += values / 50
                run.log(first=batch[0])
                run.step(len(batch), loss=batch[1])

    await asyncio.to_thread(train, await address_of(client))


def with_its_past(directory):
    stores = two_stores(directory)
    return {
        "newest": described(read_states(stores)),
        "kept": described({str(version): read_kept(stores, "model", version) for version in (2, 4, 6)}),
        "history": [
            [row.version, row.samples, row.loss, row.event, *row.values.values()]
            for row in read_history(stores[0], "model").rows
        ],
    }


async def continued_before_and_after_a_rollback(directory):
    async with serving_two(directory) as client:
        await train_on_the_sampler(client, 2)
        before = described(await client.newer({}))
        await roll_back(client, "model", 4)
        await train_on_the_sampler(client, 2)
        return [before, described(await client.newer({}))]


async def test_format_5_is_read_and_continued_with_its_kept_versions_history_and_sampler(tmp_path):
    directory = copy_of(5, tmp_path)
    assert with_its_past(directory) == recorded(5, "opened")
    assert await continued_before_and_after_a_rollback(directory) == recorded(5, "continued")


async def minutes_of(client, name, proposal=NO_MINUTES):
    core = client._thread.core
    key = (await client.observe(name))._state.inflight.state
    return await client._thread.call(core.propose(key, proposal))


async def test_format_6_is_read_with_its_minutes_which_a_rollback_sets_back(tmp_path):
    directory = copy_of(6, tmp_path)
    assert described(read_states(two_stores(directory))) == recorded(6, "opened")
    async with serving_two(directory) as client:
        assert await minutes_of(client, "model") == FIRST_MINUTES
        assert await minutes_of(client, "other") == LATER_MINUTES
        assert await minutes_of(client, "other", Minutes(LATER_MINUTES.turn, b"second")) == LATER_MINUTES
        assert await minutes_of(client, "other", FIRST_MINUTES) == LATER_MINUTES
        await roll_back(client, "model", 2)
        assert await minutes_of(client, "model") == Minutes(OPENING, FIRST_MINUTES.data)


def sliced_model(phase):
    return {name: wave((24, 30), phase + number) for number, name in enumerate("abcd")} | {
        "v": wave(5000, phase)
    }


def small_slices():
    """Format 7's sample would otherwise take over 64 MiB."""
    return mock.patch.object(slices, "SLICE_BYTES", 4096)


async def continued_from_slices(directory):
    async with serving(directory) as client:
        await (await client.open("model", sliced_model(0))).push(sliced_model(9))
    return summary(directory)


async def test_format_7_is_read_and_continued_from_slices_of_several_times(tmp_path):
    directory = copy_of(7, tmp_path)
    with small_slices():
        assert summary(directory) == recorded(7, "opened")
        assert await continued_from_slices(directory) == recorded(7, "continued")


def test_spans_are_cut_into_slices_as_format_7_cuts_them():
    specs = [TensorSpec("a", "float32", (3000, 3000)), TensorSpec("b", "float64", (2_200_000,))]
    cuts = [
        [slices.slices_of(layout.tensors, span) for span in layout.spans.values()]
        for layout in (Layout(specs, 1), Layout(specs, 2, tiled=True))
    ]
    assert cuts == [
        [
            [
                {0: (0, 4_194_304)},
                {0: (4_194_304, 8_388_608)},
                {0: (8_388_608, 9_000_000), 1: (0, 1_835_008)},
                {1: (1_835_008, 2_200_000)},
            ]
        ],
        [
            [{0: (0, 4_500_000)}, {1: (0, 1_114_112)}],
            [{0: (4_500_000, 9_000_000)}, {1: (1_114_112, 2_200_000)}],
        ],
    ]


async def test_format_4_is_read_and_continued_with_both_of_its_stores_replaced(tmp_path):
    directory = copy_of(4, tmp_path)
    assert described(read_states(list(directory.iterdir()))) == recorded(4, "opened")
    assert await continued_by_heirs(directory) == recorded(4, "continued")


async def test_format_1_is_continued_alike_after_it_is_dealt_anew(tmp_path):
    reshard([copy_of(1, tmp_path)], [tmp_path / "new"])
    assert await continued(tmp_path / "new", tmp_path / "copy") == recorded(1, "continued")


async def test_format_3_is_continued_alike_after_it_is_dealt_to_three_shards_and_back(tmp_path):
    reshard([copy_of(3, tmp_path)], three := [tmp_path / name for name in "abc"])
    reshard(three, [tmp_path / "new"])
    assert (await continued(tmp_path / "new", tmp_path / "copy"))["tiled"] == recorded(3, "continued")[
        "tiled"
    ]


async def test_a_broker_makes_no_version_of_its_own_in_a_format_1_directory(tmp_path):
    async with serving(directory := copy_of(1, tmp_path)) as client:
        await client.stop()
    assert summary(directory) == recorded(1, "opened")


async def test_a_remainder_that_waits_in_the_journal_survives_being_dealt_anew(tmp_path):
    reshard([directory := copy_of(2, tmp_path)], [tmp_path / "new"])
    async with serving(directory) as client:
        await client.stop()
    assert summary(tmp_path / "new") == summary(directory) != recorded(2, "opened")


def test_chunks_are_dealt_to_shards_as_format_1_deals_them():
    specs = [TensorSpec("a", "bfloat16", (300_000,)), TensorSpec("b", "float64", (200_000,))]
    assert Layout(specs, 3).spans == {
        0: {0: (0, 262_144)},
        1: {0: (262_144, 300_000), 1: (0, 131_072)},
        2: {1: (131_072, 200_000)},
    }


async def write(target, scratch):
    """Three runs are in the checkpoint, and the rest in the journal. The last remainder still waits."""
    live = scratch / "live"
    async with serving(live) as client:
        for phase in (1, 2):
            async with advanced(client, phase):
                pass
        await run_in_fragments(await address_of(client), {"codec": "n2"}, {"codec": "n2"})
    async with serving(live) as client:
        await run_in_fragments(await address_of(client), {"auto": True}, {"auto": True, "codec": "n2"})
        for rule in ("median", "fedadam", "mean"):
            await end_by_sync(client, rule)
        async with advanced(client, 3) as workers:
            await workers[0].close()
            as_after_a_kill(live, target)
            snapshots = await client.newer({})  # from the broker that made them, not from a replay
    later = await continued(as_after_a_kill(target, scratch / "again"), scratch / "copy")
    text = json.dumps({"opened": described(snapshots), "continued": later}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


def write_replaced(target, scratch):
    """Each shard is lost before anyone has its patch. The second loss is in the journals."""
    with World(scratch / "live", shards=2) as world:
        worker = Worker(world.start_brokers(), "example")
        arrays = wide_model(0)
        state = worker.do(
            worker.core.open("model", Model(arrays, tiled=True), {"rule": "iso", "codec": "q4"}, {})
        )

        def step(phase):
            for name, values in wide_model(phase).items():
                arrays[name] += values / 50
            return worker.start(state.sync(arrays))

        for term, index in enumerate([1, 0], 1):
            world.wait(step(term))
            lost = world.brokers[index]
            world.network.tap = lambda pipe, frame, lost=lost: (
                [frame] * (pipe.connection.server is not lost or not isinstance(decode(frame), Patch))
            )
            pending = step(term + 2)
            world.clock.run(0.2)
            if index == 0:
                world.brokers[1].core.checkpointer.take()
                world.clock.run(0.2)
            lost.kill()
            world.places[index] = Place(f"heir{index}", heir=Heir(index, term))
            world.start_broker(index)
            world.brokers[1].core.uplink.follow(world.leader)
            world.wait(pending)
        snapshots = worker.do(worker.core.newer({}))
        world.clock.run(1)
        for index, name in enumerate(["leader", "shard"]):
            as_after_a_kill(world.directory / world.places[index].folder, target / name)
    later = asyncio.run(continued_by_heirs(as_after_a_kill(target, scratch / "again")))
    text = json.dumps({"opened": described(snapshots), "continued": later}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


async def write_rolled_back(target, scratch):
    """One rollback is in the checkpoints. A new codec and another rollback are in the journals."""
    live = scratch / "live"
    async with serving_two(live, keep=8, keep_every=2) as client:
        await train_on_the_sampler(client, 8, rule="iso", codec="q4")
        await roll_back(client, "model", 2)
    async with serving_two(live) as client:
        await train_on_the_sampler(client, 4, codec="q8")
        await roll_back(client, "model", 6)
        await train_on_the_sampler(client, 2)
        await asyncio.sleep(1)  # for the last kept version
        as_after_a_kill(live, target)
    later = await continued_before_and_after_a_rollback(as_after_a_kill(target, scratch / "again"))
    text = json.dumps({"opened": with_its_past(live), "continued": later}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


async def write_minuted(target, scratch):
    live = scratch / "live"
    async with serving_two(live, keep=1, keep_every=2) as client:
        await train_on_the_sampler(client, 4, codec="raw")
        await minutes_of(client, "model", FIRST_MINUTES)
        await asyncio.sleep(1)  # for the kept version
    async with serving_two(live) as client:
        await client.publish("other", {"w": wave(3, 0)})
        await minutes_of(client, "other", LATER_MINUTES)
        as_after_a_kill(live, target)
    text = json.dumps({"opened": described(read_states(two_stores(live)))}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


def write_sliced(target, scratch):
    """In the middle of the second checkpoint."""
    with small_slices():
        with World(scratch / "live") as world:
            world.set(footprint, "COPIED_BYTES", 0)
            world.set(checkpointer, "ENTRIES", 8)
            worker = Worker(world.start_brokers(), "example")
            arrays = sliced_model(0)
            model = Model(arrays, tiled=True)
            state = worker.do(worker.core.open("model", model, {"rule": "iso", "codec": "q4"}, {}))
            while world.clock.fired["slice"] < 6:
                for name, values in sliced_model(state.base.version).items():
                    arrays[name] += values / 50
                worker.do(state.sync(arrays))
                world.clock.run(0.1)
            snapshots = worker.do(worker.core.newer({}))
            as_after_a_kill(world.directory / "shard0", target)
        later = asyncio.run(continued_from_slices(as_after_a_kill(target, scratch / "again")))
    text = json.dumps({"opened": described(snapshots), "continued": later}, indent=2)
    target.with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mock.patch("socket.gethostname", return_value="example"):
        places = Path(sys.argv[1]), Path(scratch)
        if sys.argv[2:] in (["replaced"], ["sliced"]):
            {"replaced": write_replaced, "sliced": write_sliced}[sys.argv[2]](*places)
        else:
            writers = {"rolled-back": write_rolled_back, "minuted": write_minuted, "": write}
            asyncio.run(writers["".join(sys.argv[2:])](*places))
