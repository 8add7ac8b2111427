"""Whoever only reads a broker's directory writes nothing there, and gets a true version or a clear error."""

import asyncio
import fcntl
from contextlib import AsyncExitStack

import numpy as np
import pytest

import syncline
from syncline.launch.agent.serve import _read_store
from syncline.nodes.broker import archive, checkpointer
from syncline.nodes.broker.archive import read_states, reshard
from syncline.runtime.storage.store import Store

SIZE = 200_000
READERS = {
    "export": lambda store: read_states([store]),
    "reshard": lambda store: reshard([store], [store.parent / "new"]),
    "fetch": lambda store: list(_read_store(store)),
}


def contents(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture
def local_flock(monkeypatch):
    """As on Lustre or NFS: this node sees no other node's lock."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


@pytest.fixture
async def store(tmp_path):
    async with syncline.Broker(tmp_path / "store") as broker, syncline.connect(broker.address) as client:
        await client.publish("model", {"w": np.ones(SIZE, np.float32)})
    return tmp_path / "store"


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_reader_mends_no_tail_removes_no_unfinished_file_and_makes_no_lock(store, read):
    with max(store.glob("journal-*")).open("ab") as journal:
        journal.write(b"half a record")
    (store / "checkpoint.safetensors.unfinished").write_text("half a checkpoint")
    (store / "lock").unlink()
    before = contents(store)
    read(store)
    assert contents(store) == before


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
async def test_a_reader_that_sees_the_lock_is_told_what_to_do(store, read):
    async with syncline.Broker(store):
        with pytest.raises(syncline.StorageError, match=r"in use by another broker.*--broker"):
            read(store)


def test_readers_share_a_directory_and_keep_a_broker_out(store):
    reader = Store(store, read_only=True)
    assert read_states([store])["model"].version == 1
    with pytest.raises(syncline.StorageError, match="in use"):
        Store(store)
    reader.close()


@pytest.mark.parametrize("shards", [1, 2])
async def test_reading_beside_a_live_broker_gives_true_versions_and_harms_nothing(
    tmp_path, local_flock, monkeypatch, shards
):
    monkeypatch.setattr(checkpointer, "ENTRIES", 5)  # so that files come and go under the reader
    directories = [tmp_path / f"shard-{index}" for index in range(shards)]
    ones = {"w": np.ones(SIZE, np.float32)}

    def read():
        try:
            snapshot = read_states(directories)["model"]
        except syncline.StorageError as error:
            assert "in use by another broker" in str(error)
        else:
            assert set(np.unique(snapshot["w"])) == {1 + snapshot.version}

    async with AsyncExitStack() as stack:
        leader = await stack.enter_async_context(syncline.Broker(directories[0], shards=shards))
        for directory in directories[1:]:
            await stack.enter_async_context(syncline.Broker(directory, leader=leader.address))
        client = await stack.enter_async_context(syncline.connect(leader.address))
        state = await client.open("model", ones, rule="sum", codec="raw")
        await state.push(ones)
        for _ in range(30):
            reading = asyncio.create_task(asyncio.to_thread(read))
            while not reading.done():
                await state.push(ones)
            await reading
    snapshot = read_states(directories)["model"]
    assert (snapshot.version, set(np.unique(snapshot["w"]))) == (state.version, {1 + state.version})


async def test_a_copy_that_would_replace_a_live_directory_is_refused(store, local_flock, monkeypatch):
    loop = asyncio.get_running_loop()
    async with syncline.Broker(store) as broker, syncline.connect(broker.address) as client:

        def commit():
            published = client.publish("model", {"w": np.zeros(SIZE, np.float32)})
            asyncio.run_coroutine_threadsafe(published, loop).result()

        def fetch():
            pieces = _read_store(store)
            next(pieces)
            commit()
            list(pieces)

        head_of = archive.head_of
        monkeypatch.setattr(archive, "head_of", lambda *parts: commit() or head_of(*parts))
        for copy in (fetch, lambda: READERS["reshard"](store)):
            with pytest.raises(syncline.StorageError, match="in use by another broker"):
                await asyncio.to_thread(copy)
