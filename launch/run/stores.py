"""Where the shards keep their states, and moving them when a run resumes with other shards.

The record names one generation of directories. A move builds the next beside it, and switches by
rewriting the record, so a crash at any point leaves a whole generation.
"""

import asyncio
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from ...protocol.errors import Error, StorageError, UsageError
from ...runtime.storage.files import explained, flush_directory
from ..agent import messages
from ..agent.transfer import all_files, write_pieces
from ..hosts.plan import Plan
from ..hosts.remote import Remote, disconnect
from .directory import Record, RunDirectory, StorePath


def disk_of(remote: Remote) -> str | None:
    """Names the file system that a shard on this remote would use; None for the run directory's."""
    return remote.name if remote.over_ssh else None


def path_of(run: RunDirectory, store: StorePath) -> Path:
    return Path(store.path) if store.host else run.path / store.path


async def prepare_stores(
    run: RunDirectory, record: Record, remotes: list[Remote], say: Callable[[str], None]
) -> list[StorePath]:
    """A directory for a shard on each remote, holding the run's states if it has any."""
    if [store.disk for store in record.shards] == list(map(disk_of, remotes)):
        for remote, store in zip(remotes, record.shards, strict=True):
            if not await remote.pipe.ask(messages.Exists(os.fsencode(path_of(run, store))), bool):
                if not (run.fetched / Path(store.path).name).is_dir():
                    raise StorageError(
                        f"Cannot resume: {path_of(run, store)} is missing on {remote.name}. "
                        "Restore it, or start fresh with another --dir."
                    )
                break  # the copy that an export fetched will do
        else:
            return record.shards
    generation = secrets.token_hex(3)
    stores = [
        _new_store(record, remote, f"shard-{index}-{generation}") for index, remote in enumerate(remotes)
    ]
    if record.shards:
        say(f"Moving the states from {len(record.shards)} to {len(remotes)} shards.")
        await _move(run, record, remotes, stores)
    return stores


def _new_store(record: Record, remote: Remote, name: str) -> StorePath:
    if not remote.over_ssh:
        return StorePath(None, name)
    return StorePath(remote.host, f"{os.fsdecode(remote.directory)}/.syncline/shards-{record.id}/{name}")


async def _move(run: RunDirectory, record: Record, remotes: list[Remote], stores: list[StorePath]) -> None:
    from ...nodes.broker.archive import reshard

    old = record.shards
    _remove_other_stores(run, keep=old)
    built = [run.path / Path(store.path).name for store in stores]
    await asyncio.to_thread(reshard, await fetch_stores(run, record, run.fetched), built)
    flush_directory(run.path)
    await asyncio.gather(
        *(
            remote.upload(path, all_files(path), os.fsencode(store.path), durable=True)
            for remote, store, path in zip(remotes, stores, built, strict=True)
            if store.host
        )
    )
    record.shards = stores
    run.write(record)
    _remove_other_stores(run, keep=stores)

    async def remove(store: StorePath) -> None:
        with suppress(Error):  # a host that has gone keeps its leftovers
            async with _connected_to(store, record.ssh_config) as remote:
                await remote.pipe.tell(messages.Remove(os.fsencode(store.path)))

    await asyncio.gather(*(remove(store) for store in old if store.host))


def _remove_other_stores(run: RunDirectory, keep: Iterable[StorePath]) -> None:
    kept = {path_of(run, store) for store in keep}
    for path in set(run.path.glob("shard-*")) - kept:
        shutil.rmtree(path, ignore_errors=True)


async def fetch_stores(run: RunDirectory, record: Record, into: Path) -> list[Path]:
    """The shards' directories on this machine. Other hosts' go `into` a folder, whole or not at all."""

    async def local_path(store: StorePath) -> Path:
        if not store.host:
            return path_of(run, store)
        name = Path(store.path).name
        if (run.fetched / name).is_dir():
            return run.fetched / name
        try:
            await _fetch(store, record.ssh_config, into / name)
        except Error as error:
            raise StorageError(f"Cannot fetch {store.path} from {store.host.name}: {error}") from None
        return into / name

    return await asyncio.gather(*map(local_path, record.shards))


async def _fetch(store: StorePath, ssh_config: str | None, copy: Path) -> None:
    partial = copy.with_suffix(f".{secrets.token_hex(4)}.part")  # two exports may run at once
    try:
        async with _connected_to(store, ssh_config) as remote:
            order = messages.Get(os.fsencode(store.path))
            while pieces := await remote.pipe.ask(order, list[messages.FilePiece]):
                with explained("write", partial):
                    write_pieces(partial, pieces, durable=True)
        if not copy.is_dir():
            with explained("write", copy):
                partial.rename(copy)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@asynccontextmanager
async def _connected_to(store: StorePath, ssh_config: str | None) -> AsyncIterator[Remote]:
    assert store.host
    remote = Remote(Plan(hosts=[store.host], ssh_config=ssh_config), store.host)
    try:
        await remote.connect()
        yield remote
    finally:
        await disconnect([remote])


@contextmanager
def store_directories(directory: Path) -> Iterator[list[Path]]:
    """The directories of a stopped run's shards, with launchers kept out meanwhile.

    Those on other hosts are fetched over ssh: once, or each time if the run's directory is read-only.
    """
    run = RunDirectory(directory)
    if not run.exists():
        yield [directory]
        return
    with ExitStack() as stack:
        stack.enter_context(run.reading())
        record = run.read()
        if not record.shards:
            raise UsageError(f"The run in {directory} kept no states.")
        into = run.fetched
        if any(store.host for store in record.shards) and not os.access(run.path, os.W_OK):
            into = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="syncline-")))
        yield asyncio.run(fetch_stores(run, record, into))
