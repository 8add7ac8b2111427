"""A state that cannot run is refused at `open`, at once, and leaves nothing behind."""

import asyncio
import re
import resource

import numpy as np
import pytest
from simulation.world import Worker, World

import syncline
from syncline.nodes.broker.shard.merge import Span
from syncline.nodes.worker import core as worker_core
from syncline.nodes.worker.core import Model
from syncline.protocol.layout import Layout, TensorSpec
from syncline.protocol.messages import MemoryForStates, Options
from syncline.runtime import cgroups, memory
from syncline.runtime.limits import Limits
from syncline.runtime.options import resolve

MB = 1_000_000
GIB = 1 << 30


def model(megabytes):
    return {"w": np.broadcast_to(np.float32(1), int(megabytes * MB) // 4)}


def leave_spare(broker, size):
    resource.prlimit(broker.process.pid, resource.RLIMIT_AS, (broker.memory("VmSize") + size, -1))


async def test_a_state_that_would_kill_the_broker_is_refused_and_a_smaller_one_runs(daemon):
    broker = daemon().start()
    leave_spare(broker, 700 * MB)
    async with syncline.connect(broker.address) as client:
        with pytest.raises(syncline.LimitError, match=r"needs 1,113 MB.*ulimit -v.*more shards"):
            await client.open("model", model(400), codec="q4")
        state = await client.open("model", model(20), codec="q4")
        assert await state.push(model(20)) == 1
        assert np.allclose((await state.pull())["w"], 2)


async def test_the_largest_state_that_is_admitted_runs_through_a_late_reader_and_a_restart(daemon, tmp_path):
    broker = daemon("--dir", tmp_path).start()
    leave_spare(broker, 300 * MB)
    async with syncline.connect(broker.address) as one, syncline.connect(broker.address) as other:
        for megabytes in range(30, 0, -1):
            try:
                states = [await one.open("model", model(megabytes), rule="diloco", codec="q4")]
                break
            except syncline.LimitError:
                pass
        assert 20 < megabytes < 30
        states.append(await other.open("model"))
        for _ in range(2):
            await asyncio.gather(*(state.push(model(megabytes)) for state in states))
            assert (await (await one.observe("model")).pull()).version == states[0].version
    broker.process.terminate()  # which takes a checkpoint
    assert await broker.ended() == 0
    size = "int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()"
    broker.restart(
        "import resource, syncline.launch.cli, syncline.nodes.broker.service\n"
        f"resource.setrlimit(resource.RLIMIT_AS, ({size} + {400 * MB}, -1))"
    )
    async with syncline.connect(broker.address) as client:
        assert (await (await client.observe("model")).pull()).version == 2


@pytest.mark.parametrize(
    ("options", "durable", "copies"),
    [
        ({}, False, 5),  # values, patches, the readers' copy, and two deltas
        ({"codec": "q4"}, False, 6),
        ({"codec": "q4", "rule": "diloco"}, False, 7),
        ({"codec": "q4", "rule": "fedadam"}, False, 8),
        ({"codec": "q4", "rule": "diloco"}, True, 10),
    ],
)
def test_the_remainder_the_rules_memory_and_a_checkpoint_all_count(tmp_path, options, durable, copies):
    with World(tmp_path if durable else None) as world:
        worker = Worker(world.start_brokers(), "a")
        world.rooms[0] = MemoryForStates(copies * 4000 - 1, "the limit")
        with pytest.raises(syncline.LimitError, match="on the broker, but the limit leaves"):
            worker.open("model", model(0.004), **options)
        world.rooms[0] = MemoryForStates(copies * 4000, "the limit")
        worker.open("model", model(0.004), **options)


def test_other_states_count_and_one_that_exists_can_always_be_opened():
    with World() as world:
        world.rooms[0] = MemoryForStates(12 * MB, "the limit")
        worker = Worker(world.start_brokers(), "a")
        for name in "ab":
            worker.open(name, model(1))
        with pytest.raises(
            syncline.LimitError, match=r"needs 5 MB.* leaves 2 MB beside the 10 MB that other"
        ):
            worker.do(worker.core.publish("c", model(1)))
        world.rooms[0] = MemoryForStates(0, "the limit")
        Worker(world, "b").open("a", model(1))


def test_a_further_shard_is_judged_by_its_own_memory_and_its_own_span():
    with World(shards=2) as world:
        world.rooms[1] = MemoryForStates(8 * MB, "its limit")
        worker = Worker(world.start_brokers(), "a")
        with pytest.raises(syncline.LimitError, match="on shard 1 at tcp://shard1:7700, but its limit"):
            worker.open("model", model(4))
        worker.open("model", model(2))
        world.rooms[1] = MemoryForStates(0, "its limit")
        world.clock.run(2)
        with pytest.raises(syncline.LimitError, match="on shard 1"):
            worker.open("second", model(1))
        worker.open("wholly on the leader", model(0.1))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files of /proc and /sys/fs/cgroup: a machine of 8 GiB, of which this process has one."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_HIERARCHIES", tmp_path / "sys")
    write({"meminfo": "MemTotal: 8388608 kB\nSwapTotal: 0 kB", "self/status": "RssAnon:\t1048576 kB"})
    return write


SWAP = {"meminfo": "MemTotal: 8388608 kB\nSwapTotal: 2097152 kB"}
SECOND = {"cgroup": "0::/job/step", "sys/job/step/memory.max": "max", "sys/job/memory.max": 4 * GIB}
SECOND |= {"sys/job/memory.stat": f"anon {2 * GIB}\nfile {GIB}"}
FIRST = {"cgroup": "3:cpu:/\n4:memory:/job", "sys/memory/job/memory.limit_in_bytes": 3 * GIB}
FIRST |= {"sys/memory/job/memory.stat": f"total_rss {GIB}", "sys/memory/memory.limit_in_bytes": 2**63 - 4096}
STRICT = {"meminfo": "MemTotal: 8388608 kB\nCommitLimit: 4194304 kB\nCommitted_AS: 3145728 kB"}


@pytest.mark.parametrize(
    ("files", "gibibytes", "limit"),
    [
        ({}, 7, "machine's memory"),
        (SWAP, 9, "machine's memory"),
        (SECOND, 2, "cgroup"),
        (SECOND | SWAP, 4, "cgroup"),
        (SECOND | SWAP | {"sys/job/memory.swap.max": 0}, 2, "cgroup"),
        (FIRST, 2, "cgroup"),
        (FIRST | SWAP | {"sys/memory/job/memory.memsw.limit_in_bytes": 4 * GIB}, 3, "cgroup"),
        (STRICT, 7, "machine's memory"),
        (STRICT | {"sys/vm/overcommit_memory": 2}, 1, "commit limit"),
    ],
)
def test_the_tightest_limit_sets_the_room(machine, files, gibibytes, limit):
    machine(files)
    room = memory.room_for_states(held=0)
    assert room.bytes == gibibytes * GIB and limit in room.limit
    assert memory.room_for_states(held=GIB // 2).bytes == room.bytes + GIB // 2


def test_a_system_that_does_not_say_refuses_nothing(machine):
    machine({"meminfo": "", "self/status": ""})
    assert memory.room_for_states(held=0) is None


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr(worker_core, "fingerprint", lambda *_: pytest.fail("the values were read"))


@pytest.mark.parametrize(
    ("megabytes", "limits", "cause"),
    [
        (80_000, {}, "--max-state-bytes"),
        (100, {"state_bytes": 99 * MB}, "--max-state-bytes"),
        (60_000, {}, "memory"),
    ],
)
async def test_a_huge_view_is_refused_before_it_is_read(machine, unread, megabytes, limits, cause):
    async with syncline.Broker(limits=Limits(**limits)) as broker, syncline.connect(broker.address) as client:
        for make in (client.open, client.publish):
            with pytest.raises(syncline.LimitError, match=cause):
                await make("model", model(megabytes))
        writable = np.lib.stride_tricks.as_strided(np.ones(1, np.float32), (megabytes * MB // 4,), (0,))
        with pytest.raises(syncline.LimitError, match=cause):
            await asyncio.to_thread(syncline.join, {"w": writable}, broker=broker.address)


async def test_a_huge_view_of_the_wrong_shape_is_refused_before_it_is_read(request):
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await client.publish("model", model(1))
        request.getfixturevalue("unread")
        for make in (client.open, client.publish):
            with pytest.raises(syncline.MismatchError):
                await make("model", model(80_000))


def assert_no_state_is_left(world):
    world.clock.run(1)
    for broker in world.brokers.values():
        shard = broker.core.shard
        assert not shard.ledger.states and not shard.states and not shard.held_bytes


@pytest.mark.parametrize("how", ["open", "publish"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_refused_state_does_not_count_and_leaves_nothing(tmp_path, how, shards):
    with World(tmp_path, shards=shards, limits=Limits(states=1, staged_bytes=MB)) as world:
        worker = Worker(world.start_brokers(), "a")
        for name in "abc":
            with pytest.raises(syncline.LimitError, match="--max-staged-bytes"):
                worker.open(name, model(3)) if how == "open" else worker.do(
                    worker.core.publish(name, model(3))
                )
        assert_no_state_is_left(world)
        world.kill_brokers()
        assert_no_state_is_left(world.start_brokers())
        assert worker.do(worker.core.publish("a", model(0.1))) == 1


@pytest.mark.parametrize("end", ["cancel", "kill", "kill with the leader"])
def test_a_state_whose_creator_gives_up_does_not_count_and_leaves_nothing(tmp_path, end):
    with World(tmp_path, shards=2, limits=Limits(states=1)) as world:
        creator = Worker(world.start_brokers(), "creator")
        world.network.bytes_per_second["creator"] = 100_000
        opening = creator.start(creator.core.open("abandoned", Model(model(1)), {}, {}))
        world.clock.run(2)
        assert all(broker.core.shard.states for broker in world.brokers.values())
        if end == "cancel":
            creator.cancel(opening)
        else:
            world.network.partition("creator", None, 1000)  # or what it has sent would still arrive
            creator.kill(power_cut=True)
        if "leader" in end:
            world.brokers[0].kill()
            world.start_broker(0)
        world.clock.run(2 * world.liveness)
        assert_no_state_is_left(world)
        Worker(world, "other").open("model", model(0.1))


def test_creating_a_state_of_many_tensors_clears_no_memory_on_the_spot():
    """malloc would do that for each array of a few megabytes, on the broker's loop."""

    def resident():
        with open("/proc/self/status") as status:
            return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status.read())[1])

    specs = [TensorSpec(f"w{number}", "float32", (MB,)) for number in range(100)]
    before = resident()
    span = Span(0, Layout(specs, 1), 0, resolve(Options()), None)
    assert span.nbytes == 400 * MB and resident() - before < 40 * MB
    # Whether malloc clears a small array depends on the heap's past. It never clears one block of this size.
    block = span.arrays[0]["values"].base
    assert block is not None and all(arrays["values"].base is block for arrays in span.arrays.values())
