"""Real brokers are killed, and their directories damaged and filled. No version may be lost or wrong."""

import asyncio
import random
import shutil
import signal
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest
from support.cli_processes import cli, complaint
from support.daemons import OFTEN, until, until_doing
from support.needs import need_root
from support.relay import Relay

import syncline
from syncline.nodes.broker import checkpointer
from syncline.nodes.broker.archive import read_states, reshard

WIDE = 3 * 131_072  # one chunk for each of three shards
ONES = {"w": np.ones(1000, np.float32)}
ZEROS = {"w": np.zeros(1000, np.float32)}


class Pair:
    """Two workers of a diloco run, whose deltas depend on the round alone."""

    def __init__(self, clients, states, models):
        self.clients, self.states, self.models = clients, states, models

    async def step(self, worker, number):
        model = self.models[worker]
        model["w"] += np.random.default_rng([worker, number]).normal(size=WIDE).astype(np.float32)
        model["steps"] += 1
        assert await self.states[worker].sync(model, weight=1 + worker) == number

    async def rounds(self, *numbers):
        for number in numbers:
            await asyncio.gather(self.step(0, number), self.step(1, number))

    async def abandon(self, worker):
        """Close with steps that were never synced, so that nothing is handed over to any shard."""
        self.models[worker]["w"] += 1
        await self.states[worker].close()

    async def bits(self):
        """The newest version, and each worker's arrays with their remainder."""
        snapshot = await self.states[0].pull()
        return snapshot.version, snapshot.weight, *(bits(arrays) for arrays in (snapshot, *self.models))


def bits(arrays):
    return {name: (array.dtype, array.shape, hash(array.tobytes())) for name, array in arrays.items()}


@asynccontextmanager
async def pair_on(address):
    async with syncline.connect(address) as first, syncline.connect(address) as second:
        models = [{"w": np.zeros(WIDE, np.float32), "steps": np.zeros((), np.int64)} for _ in range(2)]
        states = [
            await client.open("model", model, rule="diloco", codec="q4", workers=2)
            for client, model in zip((first, second), models, strict=True)
        ]
        yield Pair((first, second), states, models)


async def left_alone(rounds):
    async with syncline.Broker() as broker, pair_on(broker.address) as pair:
        await pair.rounds(*range(1, rounds + 1))
        return await pair.bits()


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


async def test_a_diloco_run_killed_in_mid_round_ends_bit_identical(daemon, tmp_path):
    broker = daemon("--dir", tmp_path).start()
    async with pair_on(broker.address) as pair:
        await pair.rounds(1, 2)
        early = asyncio.create_task(pair.step(0, 3))
        await until_doing(pair.clients[1], "waiting", "working")
        broker.restart()
        await asyncio.gather(early, pair.step(1, 3))
        await pair.rounds(4, 5)
        assert await pair.bits() == await left_alone(5)


def killed_at(event, name):
    """A prelude: SIGKILL just before the process renames or removes such a file, once it serves."""
    return f"""{OFTEN}
import os, sys, threading
def hook(event, arguments):
    serving = threading.current_thread().name == "syncline-disk"
    if serving and event == {event!r} and {name!r} in str(arguments[0]):
        if event == "os.rename":
            os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2)  # as if still being written
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


async def test_a_diloco_run_killed_at_each_step_of_a_checkpoint_ends_bit_identical(daemon, tmp_path):
    first, *others = [
        killed_at("os.remove", "journal-0000000001"),  # the checkpoint stands, the old journal too
        killed_at("os.rename", "journal-"),
        killed_at("os.rename", "store.json"),
        killed_at("os.rename", "checkpoint"),
    ]
    broker = daemon("--dir", tmp_path).start(first)

    async def supervise():
        for prelude in [*others, OFTEN]:
            assert await broker.ended() == -signal.SIGKILL
            broker.kill()
            broker.launch(prelude)

    supervisor, number = asyncio.create_task(supervise()), 0
    async with pair_on(broker.address) as pair:
        while not supervisor.done():
            await pair.rounds(number := number + 1)
        await supervisor
        await pair.rounds(number + 1)
        assert await pair.bits() == await left_alone(number + 1)
    broker.kill()
    assert read_states([tmp_path])["model"].version == number + 2  # the last holds the remainders


@pytest.mark.parametrize("prelude", ["", OFTEN], ids=["journal", "checkpoint"])
async def test_a_delta_whose_receipt_died_with_the_broker_counts_once(daemon, tmp_path, prelude):
    broker = daemon("--dir", tmp_path, "--liveness", 3600).start(prelude)
    with Relay(broker.address) as relay:
        async with syncline.connect(relay.address) as deaf, syncline.connect(broker.address) as other:
            state = await deaf.open("model", ZEROS, rule="sum", mode="async")
            witness = await other.open("model")
            relay.freeze("down")
            push = asyncio.create_task(state.push(ONES))
            async for snapshot in witness.watch():
                if snapshot.version == 1:
                    break
            for _ in range(20):  # enough for checkpoints to trim the delta's own record
                await witness.push(ONES)
            assert not push.done()
            broker.restart()
            relay.cut()
            assert await push == 1
            assert await state.push(ONES) == 22
            assert ((await state.pull())["w"] == 22).all()


async def test_published_states_survive_a_kill_and_their_versions_go_on(daemon, tmp_path):
    broker = daemon("--dir", tmp_path).start()
    values = [
        {"w": np.random.default_rng(seed).normal(size=(3, 5)), "n": np.array(seed)} for seed in range(3)
    ]
    async with syncline.connect(broker.address) as client:
        assert [await client.publish("peer/0", arrays) for arrays in values[:2]] == [1, 2]
        broker.restart()
        found = (await client.newer({"peer/0": 1}, "peer/"))["peer/0"]
        assert (found.version, bits(found)) == (2, bits(values[1]))
        assert await client.publish("peer/0", values[2]) == 3


async def test_a_broker_without_a_directory_says_that_the_state_is_lost(daemon):
    broker = daemon().start()
    async with syncline.connect(broker.address) as client:
        state = await client.open("model", ZEROS)
        await state.push(ONES)
        broker.kill()
        with pytest.raises(
            syncline.UnreachableError, match=r"no directory, so its states are lost. Use --dir"
        ):
            await state.push(ONES)
        broker.start()
        await until(lambda: is_reachable(client))
        with pytest.raises(syncline.StateLostError, match=r"'model'.*without its directory"):
            await state.push(ONES)
        assert (await (await client.open("model", ONES)).pull()).version == 0


async def is_reachable(client):
    try:
        return await client.status()
    except syncline.UnreachableError:
        return False


async def test_a_broker_restored_from_an_older_copy_is_not_followed(daemon, tmp_path):
    broker = daemon("--dir", tmp_path / "live").start()
    async with syncline.connect(broker.address) as client:
        state = await client.open("model", ZEROS)
        await state.push(ONES)
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
        await state.push(ONES)
        broker.flags = ["--dir", tmp_path / "copy"]
        broker.restart()
        with pytest.raises(syncline.StateLostError, match="at version 1, but 2 has been seen"):
            await state.push(ONES)


async def test_a_second_broker_is_locked_out_and_the_first_goes_on(tmp_path):
    async with syncline.Broker(tmp_path) as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", ZEROS)
        second = cli("broker", "--bind", "tcp://127.0.0.1:0", "--dir", tmp_path)
        assert "in use by another broker" in complaint(second, 1)
        with pytest.raises(syncline.StorageError, match="in use by another broker"):
            read_states([tmp_path])
        assert await state.push(ONES) == 1


def size_of(directory):
    try:
        return sum(path.stat().st_size for path in directory.iterdir())
    except FileNotFoundError:  # trimmed just now
        return size_of(directory)


@pytest.fixture
def small_journal(monkeypatch):
    monkeypatch.setattr(checkpointer, "JOURNAL_BYTES", 100_000)


async def test_the_journal_is_trimmed_as_versions_grow(tmp_path, small_journal):
    async with syncline.Broker(tmp_path) as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", ZEROS, rule="sum")
        for _ in range(300):  # 1.2 MB
            await state.push(ONES)
        await until(lambda: size_of(tmp_path) < 300_000)
    assert (read_states([tmp_path])["model"]["w"] == 300).all()


async def test_a_broker_that_crashes_often_still_trims_its_journal(tmp_path, small_journal):
    for name in ("live", "crashed"):
        async with syncline.Broker(tmp_path / name) as broker, syncline.connect(broker.address) as client:
            state = await client.open("model", ZEROS, rule="sum", mode="async")
            for _ in range(20):  # less than makes a checkpoint due
                await state.push(ONES)
            if name == "live":
                shutil.copytree(tmp_path / "live", tmp_path / "crashed")
            else:
                await until((tmp_path / "crashed/checkpoint.safetensors").exists)


@pytest.fixture
async def crashed(tmp_path):
    """What a kill leaves: version 2 in a checkpoint, and 3 to 5 in the journal. Version n holds n."""
    for pushes in (2, 3):
        async with syncline.Broker(tmp_path / "live") as broker, syncline.connect(broker.address) as client:
            state = await client.open("model", ZEROS, rule="sum")
            for _ in range(pushes):
                await state.push(ONES)
            if pushes == 3:
                shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    return tmp_path / "crashed"


def version_in(directory):
    snapshot = read_states([directory])["model"]
    assert (snapshot["w"] == snapshot.version).all()
    return snapshot.version


async def test_a_torn_tail_is_cut_off_and_the_run_goes_on(crashed):
    journal = max(crashed.glob("journal-*"))
    whole, versions = journal.read_bytes(), []
    for length in [*range(56, len(whole), 397), len(whole)]:
        journal.write_bytes(whole[:length] + random.Random(length).randbytes(length % 50))
        versions.append(version_in(crashed))
    assert versions == sorted(versions) and set(versions) == {2, 3, 4, 5}
    journal.write_bytes(whole[:-2000])
    async with syncline.Broker(crashed, liveness=0.3) as broker, syncline.connect(broker.address) as client:
        assert await (await client.open("model")).push(ONES) == 5
    assert version_in(crashed) == 5


async def test_any_other_damage_is_one_clear_error_and_changes_nothing(crashed):
    chance = random.Random(0)
    for path in [crashed / "checkpoint.safetensors", *crashed.glob("journal-*")]:
        whole = path.read_bytes()
        for at in chance.sample(range(len(whole) - 24), 15):  # all but the last seal, which guards no data
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
            before = files(crashed)
            with pytest.raises(syncline.StorageError, match=f"{path.name} is damaged"):
                async with syncline.Broker(crashed):
                    pass
            assert files(crashed) == before
        path.write_bytes(whole)
    assert version_in(crashed) == 5
    path.unlink()
    result = cli("broker", "--bind", "tcp://127.0.0.1:0", "--dir", crashed)
    assert f"{path.name} is missing" in complaint(result, 1)


async def test_a_full_disk_stops_the_broker_and_the_worker_rides_it_out(daemon, tmp_path):
    need_root()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", tmp_path], check=True)
    try:
        broker = daemon("--dir", tmp_path).start()
        async with syncline.connect(broker.address) as client:
            state = await client.open("model", ZEROS, rule="sum")

            async def push_all():
                return [await state.push(ONES) for _ in range(100)]

            pushing = asyncio.create_task(push_all())
            assert await broker.ended() == 1
            (line,) = (line for line in broker.log.splitlines() if "is not kept" not in line)
            assert "the disk is full. Free some space" in line
            subprocess.run(["mount", "-o", "remount,size=2m", tmp_path], check=True)
            assert state.version <= version_in(tmp_path) <= state.version + 1 < 100
            broker.restart()
            assert await pushing == list(range(1, 101))
            assert ((await state.pull())["w"] == 100).all()
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_checkpoint_that_cannot_be_written_is_an_error_and_loses_nothing(daemon, tmp_path):
    # The journal fits the limit. The checkpoint also holds the momentum, so it does not.
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    broker = daemon("--dir", tmp_path).start(limited)
    async with syncline.connect(broker.address) as client:
        state = await client.open("model", {"w": np.ones(10_000, np.float32)}, rule="diloco", codec="q8")
        await state.push({"w": np.ones(10_000, np.float32)})
        seen = await state.pull()
    broker.process.terminate()
    assert await broker.ended() == 1
    assert "Cannot write a checkpoint" in broker.log
    assert bits(read_states([tmp_path])["model"]) == bits(seen)


def three_shards(daemon, directory, prelude=""):
    leader = daemon("--dir", directory / "0", "--shards", 3).launch(prelude)
    others = [daemon("--dir", directory / name, "--leader", leader.address).launch(prelude) for name in "12"]
    return leader, *others


async def test_a_sharded_run_ends_bit_identical_whichever_brokers_are_killed(daemon, tmp_path):
    leader, first, second = three_shards(daemon, tmp_path, OFTEN)
    async with pair_on(leader.address) as pair:
        for number, victims in enumerate([[first], [leader], [leader, first, second]]):
            await pair.rounds(2 * number + 1)
            early = asyncio.create_task(pair.step(0, 2 * number + 2))
            await until_doing(pair.clients[1], "waiting", "working")
            for victim in victims:
                victim.kill()
            late = asyncio.create_task(pair.step(1, 2 * number + 2))
            for victim in victims:
                victim.launch(OFTEN)
            await asyncio.gather(early, late)
        # This shard has staged the delta, but dies without hearing of its commit.
        early = asyncio.create_task(pair.step(0, 7))
        await until_doing(pair.clients[1], "waiting", "working")
        second.process.send_signal(signal.SIGSTOP)
        await pair.abandon(1)
        await until_doing(pair.clients[1], "working")
        second.kill()
        moved = daemon(*second.flags).launch()  # and it comes back on another port
        await early
        seen = await pair.states[0].pull()
    async with syncline.Broker() as broker, pair_on(broker.address) as pair:
        await pair.rounds(*range(1, 7))
        await pair.abandon(1)
        await pair.step(0, 7)
        assert bits(await pair.states[0].pull()) == bits(seen)
        await pair.states[0].close()
        last = await (await pair.clients[0].observe("model")).pull()
    for broker in (leader, first, moved):
        broker.kill()
    assert bits(read_states([tmp_path / name for name in "201"])["model"]) == bits(last)


@asynccontextmanager
async def embedded(directories):
    """The leader's address. Shards stop first."""
    async with AsyncExitStack() as stack:
        leader = await stack.enter_async_context(syncline.Broker(directories[0], shards=len(directories)))
        for directory in directories[1:]:
            await stack.enter_async_context(syncline.Broker(directory, leader=leader.address))
        yield leader.address


async def push_rounds(directories, seeds):
    """Each push is a new worker's, and its close makes a second version."""
    async with embedded(directories) as address, syncline.connect(address) as client:
        init = {"w": np.zeros(WIDE, np.float32), "tiny": np.zeros((3, 0)), "n": np.array([2**53 + 1])}
        for seed in seeds:
            state = await client.open("model", init, rule="fedadam", codec="q4")
            await state.push({"w": np.random.default_rng(seed).normal(size=WIDE).astype(np.float32)})
            await state.close()
        return await (await client.observe("model")).pull()


async def test_a_run_dealt_out_anew_goes_on_bit_for_bit(tmp_path):
    expected = await push_rounds([tmp_path / "alone"], range(6))
    old = [tmp_path / "first"]
    await push_rounds(old, [0, 1])
    for shards, seeds in [(3, [2, 3]), (2, [4, 5])]:
        new = [tmp_path / f"{shard}-of-{shards}" for shard in range(shards)]
        reshard(old[::-1], new)
        assert bits(read_states(new)["model"]) == bits(read_states(old)["model"])
        snapshot, old = await push_rounds(new, seeds), new
    for found in (snapshot, read_states(old)["model"]):
        assert (found.version, found.weight, bits(found)) == (12, 6, bits(expected))


async def test_directories_that_do_not_belong_together_are_refused(tmp_path):
    leader, shard = directories = [tmp_path / "leader", tmp_path / "shard"]
    await push_rounds(directories, [0])
    for directory in directories:
        shutil.copytree(directory, f"{directory}-fork")
    await push_rounds(directories, [1])
    await push_rounds([f"{leader}-fork", f"{shard}-fork"], [2])
    for given, cause in [
        ([leader], "has 2 shard"),
        ([shard], "None of these directories is the leader's"),
        ([leader, f"{shard}-fork"], "conflicts with the leader's"),
    ]:
        with pytest.raises(syncline.StorageError, match=cause):
            read_states(given)
    with pytest.raises(syncline.StorageError, match="already holds a history"):
        reshard(directories, [f"{shard}-fork"])
    async with syncline.Broker(leader, shards=2) as broker:
        for directory, cause in [
            (tmp_path / "empty", "lost for good, add --replace"),
            (f"{shard}-fork", "conflicts"),
        ]:
            with pytest.raises(syncline.StorageError, match=cause):
                async with syncline.Broker(directory, leader=broker.address) as stranger:
                    await stranger.wait_stopped()
    with pytest.raises(syncline.UsageError, match="written with --shards 2, not 1"):
        async with syncline.Broker(leader):
            pass
