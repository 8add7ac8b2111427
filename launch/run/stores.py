"""Where the shards keep their states, and moving them when a run resumes with other shards.

The record names one generation of directories. A move builds the next beside it, and switches by
rewriting the record, so a crash at any point leaves a whole generation.
"""

import asyncio
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from ...protocol.errors import Error, StorageError, UsageError
from ...runtime.storage.files import explained, flush_directory
from ..agent import messages
from ..agent.transfer import all_files, write_pieces
from ..hosts.plan import Plan
from ..hosts.remote import Remote, disconnect
from .directory import Record, RunDirectory, StorePath


def disk_of(site: Remote) -> str | None:
    """Names the file system that a shard on this site would use; None for the run directory's."""
    return site.name if site.over_ssh else None


def path_of(run: RunDirectory, shelf: StorePath) -> Path:
    return Path(shelf.path) if shelf.host else run.path / shelf.path


async def shelve(
    run: RunDirectory, record: Record, sites: list[Remote], say: Callable[[str], None]
) -> list[StorePath]:
    """A directory for a shard on each site, holding the run's states if it has any."""
    if [shelf.host.name if shelf.host else None for shelf in record.shards] == list(map(disk_of, sites)):
        for site, shelf in zip(sites, record.shards, strict=True):
            if not await site.link.ask(messages.Exists(os.fsencode(path_of(run, shelf))), bool):
                if not (run.fetched / Path(shelf.path).name).is_dir():
                    raise StorageError(
                        f"Cannot resume: {path_of(run, shelf)} is missing on {site.name}. "
                        "Restore it, or start fresh with another --dir."
                    )
                break  # the copy that an export fetched will do
        else:
            return record.shards
    generation = secrets.token_hex(3)
    shelves = [_new_shelf(record, site, f"shard-{index}-{generation}") for index, site in enumerate(sites)]
    if record.shards:
        say(f"Moving the states from {len(record.shards)} to {len(sites)} shards.")
        await _move(run, record, sites, shelves)
    return shelves


def _new_shelf(record: Record, site: Remote, name: str) -> StorePath:
    if not site.over_ssh:
        return StorePath(None, name)
    return StorePath(site.host, f"{os.fsdecode(site.directory)}/.syncline/shards-{record.id}/{name}")


async def _move(run: RunDirectory, record: Record, sites: list[Remote], shelves: list[StorePath]) -> None:
    from ...nodes.broker.archive import reshard

    old = record.shards
    _sweep(run, keep=old)
    built = [run.path / Path(shelf.path).name for shelf in shelves]
    await asyncio.to_thread(reshard, await gather(run, record, record.ssh_config), built)
    flush_directory(run.path)
    await asyncio.gather(
        *(
            site.upload(path, all_files(path), os.fsencode(shelf.path), durable=True)
            for site, shelf, path in zip(sites, shelves, built, strict=True)
            if shelf.host
        )
    )
    record.shards = shelves
    run.write(record)
    _sweep(run, keep=shelves)

    async def remove(shelf: StorePath) -> None:
        with suppress(Error):  # a host that has gone keeps its leftovers
            async with _visit(shelf, record.ssh_config) as site:
                await site.link.tell(messages.Remove(os.fsencode(shelf.path)))

    await asyncio.gather(*(remove(shelf) for shelf in old if shelf.host))


def _sweep(run: RunDirectory, keep: Iterable[StorePath]) -> None:
    kept = {path_of(run, shelf) for shelf in keep}
    for path in set(run.path.glob("shard-*")) - kept:
        shutil.rmtree(path, ignore_errors=True)


async def gather(run: RunDirectory, record: Record, ssh_config: str | None) -> list[Path]:
    """The shards' directories on this machine."""

    async def fetch(shelf: StorePath) -> Path:
        if not shelf.host:
            return path_of(run, shelf)
        copy = run.fetched / Path(shelf.path).name
        if not copy.is_dir():
            partial = copy.with_suffix(".part")
            shutil.rmtree(partial, ignore_errors=True)
            try:
                async with _visit(shelf, ssh_config) as site:
                    order = messages.Get(os.fsencode(shelf.path))
                    while pieces := await site.link.ask(order, list[messages.FilePiece]):
                        with explained("write", partial):
                            write_pieces(partial, pieces, durable=True)
            except Error as error:
                raise StorageError(f"Cannot fetch {shelf.path} from {shelf.host.name}: {error}") from None
            partial.rename(copy)
        return copy

    return await asyncio.gather(*map(fetch, record.shards))


@asynccontextmanager
async def _visit(shelf: StorePath, ssh_config: str | None) -> AsyncIterator[Remote]:
    assert shelf.host
    site = Remote(Plan(hosts=[shelf.host], ssh_config=ssh_config), shelf.host)
    try:
        await site.connect()
        yield site
    finally:
        await disconnect([site])


def store_directories(directory: Path) -> list[Path]:
    """The directories of a stopped run's shards. Those on other hosts are fetched over ssh, once."""
    run = RunDirectory(directory)
    if not run.exists():
        return [directory]
    with explained("use", run.path):
        run.lock()
    try:
        record = run.read()
        if not record.shards:
            raise UsageError(f"The run in {directory} kept no states.")
        return asyncio.run(gather(run, record, record.ssh_config))
    finally:
        run.unlock()
