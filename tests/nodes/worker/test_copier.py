"""When a worker leaves a copy on its host, and that each is one whole version."""

import asyncio
import threading

import numpy as np
import pytest
from support.launching import eventually

import syncline
from syncline.nodes.copies import copies_in, parse_copy
from syncline.nodes.worker import copier
from syncline.nodes.worker.replica import Replica

SIZE = 200_000


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path / "copies"))
    return tmp_path / "copies"


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(copier.Copier, "_look", lambda self: None)


def held(folder):
    copies = [parse_copy(path.read_bytes(), path) for path in copies_in(folder)]
    return {copy.label.name: copy.snapshot() for copy in copies}


def zeros():
    return {"a": np.zeros(SIZE, np.float32), "b": np.zeros(SIZE, np.float32)}


async def step(state, arrays):
    for array in arrays.values():
        array += 1
    return await state.sync(arrays, 3)


def assert_is_version(snapshot, version):
    assert (snapshot.version, snapshot.weight) == (version, 3 * version)
    assert all(set(np.unique(array)) == {version} for array in snapshot.values())


@pytest.mark.parametrize(
    ("age", "write_seconds", "pause"), [(1, 0.5, 1), (4, 0.5, 4), (600, 0.5, 25), (600, 0.01, 10), (0, 3, 3)]
)
def test_the_pause_grows_with_a_writes_cost_but_not_beyond_the_states_age(age, write_seconds, pause):
    assert copier._Kept(since=100, seconds=write_seconds, tried_at=100 + age).pause == pause


async def test_a_worker_that_only_waits_has_its_version_copied(folder):
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await step(await client.open("model", arrays := zeros()), arrays)
        await asyncio.to_thread(eventually, lambda: list(folder.glob("*-1.copy")))
    assert_is_version(held(folder)["model"], 1)


async def test_what_workers_sync_or_pull_is_copied_at_the_end_and_nothing_else(folder, no_background):
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        synced = await client.open("synced", arrays := zeros())
        await step(synced, arrays)
        pushed = await client.open("pushed", zeros())
        await pushed.push(arrays, 3)
        await pushed.pull()
        await pushed.close()
        await client.publish("observed", arrays)
        await (await client.observe("observed")).pull()
    assert held(folder).keys() == {"synced", "pushed"}
    for snapshot in held(folder).values():
        assert_is_version(snapshot, 1)


async def test_the_copy_is_on_disk_before_a_call_gives_up_on_the_broker(folder, no_background):
    async with syncline.Broker() as broker:
        client = await syncline.connect(broker.address).__aenter__()
        await step(state := await client.open("model", arrays := zeros()), arrays)
    try:
        client._thread.core.links.outage._later_seconds = 0.1
        with pytest.raises(syncline.UnreachableError):
            await step(state, arrays)
        assert_is_version(held(folder)["model"], 1)
    finally:
        await client.__aexit__(Exception)


async def test_training_goes_on_beside_a_slow_disk_and_does_not_change_what_is_written(
    folder, no_background, monkeypatch
):
    go_on = threading.Event()
    written = []

    def write(folder, label, definition, loan, min_age):
        for array in loan:
            go_on.wait(60)
            written.append((label.version, set(np.unique(array.view(np.float32)))))

    monkeypatch.setattr(copier, "write_copy", write)
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        await step(state := await client.open("model", arrays := zeros()), arrays)
        client._thread._host.post(client._thread._copier.flush, lambda: None)
        assert [await step(state, arrays) for _ in range(2)] == [2, 3]
        assert not written
        go_on.set()
    assert written == [(1, {1}), (1, {1}), (3, {3}), (3, {3})]


async def test_a_copy_that_is_written_costs_no_memory(folder, monkeypatch):
    copied = []
    monkeypatch.setattr(Replica, "_unshare", lambda self, index: copied.append(index))
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", arrays := zeros())
        await asyncio.to_thread(eventually, lambda: copies_in(folder))
        await step(state, arrays)
    assert not copied


async def test_a_patch_that_is_half_applied_is_never_copied(folder, no_background, monkeypatch):
    accept = Replica.accept
    async with (
        syncline.Broker(shards=2) as leader,
        syncline.Broker(leader=leader.address),
        syncline.connect(leader.address) as client,
    ):
        await step(state := await client.open("model", arrays := zeros()), arrays)
        client._thread._host.post(client._thread._copier.flush, lambda: None)
        monkeypatch.setattr(Replica, "accept", lambda self, shard, patch: shard or accept(self, shard, patch))
        stuck = asyncio.create_task(step(state, arrays))
        await asyncio.to_thread(eventually, lambda: state._state.base.replica.arrays[0][0] == 2)
        stuck.cancel()
        await asyncio.wait([stuck])
    assert_is_version(held(folder)["model"], 1)


async def test_a_place_that_cannot_be_written_is_one_warning(folder, caplog):
    folder.write_text("a file")
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", arrays := zeros())
        await asyncio.to_thread(eventually, lambda: "Cannot keep a copy" in caplog.text)
        assert await step(state, arrays) == 1
    assert caplog.text.count(f"Cannot keep a copy of state 'model' in {folder}") == 1
