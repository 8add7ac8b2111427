"""Where `syncline export` finds a state when no broker answers."""

import asyncio
import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ...nodes.broker.archive import UnfitError, read_states
from ...nodes.broker.stopped_versions import read_kept
from ...nodes.snapshot import Snapshot
from ...protocol.errors import Error, StorageError, UsageError
from ...protocol.text import printable
from ..hosts.hostfile import HostEntry
from .directory import Record, RunDirectory
from .remains import CopySearch, RunRemains, one_model
from .visits import Visits, fetch_stores, is_in_use, is_loss

_CHOOSE = "Choose one with --id:"


class Query(NamedTuple):
    name: str
    hosts: list[HostEntry]  # to search, besides those that a run knows
    ssh_config: str | None
    model_id: str | None
    version: int | None = None  # a kept one, which only whole stores have


def _warn(text: str) -> None:
    logging.getLogger("syncline").warning("%s", printable(text))


def _listed(names: set[str] | list[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:20])) or "none"


def state_in(states: dict[str, Snapshot], name: str, place: Path) -> Snapshot:
    if name not in states:
        raise UsageError(f"{place} has no state {name!r}. Its states: {_listed(set(states))}.")
    return states[name]


def read_stores(stores: list[Path], query: Query, place: Path) -> Snapshot:
    if query.version is not None:
        return read_kept(stores, query.name, query.version)
    return state_in(read_states(stores), query.name, place)


async def read_stopped_run(run: RunDirectory, query: Query) -> Snapshot:
    """Launchers are kept out. Stores are fetched once, or each time if the directory is read-only."""
    with ExitStack() as stack:
        stack.enter_context(run.reading())
        record = run.read()
        if not record.shards and not record.copies:
            raise UsageError(f"The run in {run.path} kept no states.")
        into = run.fetched
        if any(store.host for store in record.shards) and not os.access(run.path, os.W_OK):
            into = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="syncline-")))
        async with Visits(query.ssh_config or record.ssh_config) as visits:
            fetched = await fetch_stores(run, record, into, visits)
            errors = fetched.errors.values()
            # Where a store is lost anyway, nothing is gained by waiting for a broker that lingers.
            is_futile = any(map(is_loss, errors)) and all(is_loss(each) or is_in_use(each) for each in errors)
            if (obstacle := fetched.obstacle()) and not is_futile:
                raise obstacle
            reasons = fetched.reasons
            if fetched.paths and not reasons:
                try:
                    return read_stores(fetched.paths, query, run.path)
                except UnfitError as error:
                    reasons = [str(error)]
            remains = await _remains(run, record, fetched.paths, visits, query)
            if fetched.are_all_blank and not remains.names:
                return state_in({}, query.name, run.path)
            return await _best(remains, query, reasons)


async def read_live_run(run: RunDirectory, query: Query, error: Error) -> Snapshot:
    """Its brokers do not answer, and still have their stores."""
    record = run.read()
    async with Visits(query.ssh_config or record.ssh_config) as visits:
        remains = await _remains(run, record, [], visits, query)
        if query.name not in remains.names:
            raise error
        return await _best(remains, query, [str(error)])


async def _remains(
    run: RunDirectory, record: Record, stores: list[Path], visits: Visits, query: Query
) -> RunRemains:
    remains = RunRemains(record, stores, visits, _warn)
    await remains.look(run, query.hosts)
    return remains


async def _best(remains: RunRemains, query: Query, reasons: list[str]) -> Snapshot:
    name = query.name
    for reason in reasons:
        _warn(reason)
    if copy := await remains.copy_of(name, query.model_id, _CHOOSE):
        return copy.snapshot()
    if remains.survivors.hold(name):
        return remains.survivors.snapshot(name)
    if name in remains.names:
        raise StorageError(f"{remains.loss_of(name)} Bring its host back, or name more hosts with --hosts.")
    raise StorageError(f"What is left of this run has no state {name!r}. It has: {_listed(remains.names)}.")


async def read_copies(folders: list[Path], query: Query) -> Snapshot:
    """With no run to ask: from folders and hosts, or given neither from anywhere on this machine."""
    is_told_where = bool(folders or query.hosts)
    async with Visits(query.ssh_config) as visits:
        search = CopySearch(visits, _warn)
        search.look_here(folders, everywhere=not is_told_where)
        await asyncio.gather(*map(search.look_on, query.hosts))
        named = [found for found in search.found if found.label.name == query.name]
        if best := await search.newest(one_model(named, query.model_id, _CHOOSE)):
            found, copy = best
            _warn(f"Found {query.name!r} in a copy of {found.describe()}. The run may have got further.")
            return copy.snapshot()
    if not is_told_where and not named:
        raise UsageError("No run was started from here. Give --broker with an address, --dir, or --hosts.")
    others = _listed({found.label.name for found in search.found} - {query.name})
    raise StorageError(
        f"Found no whole copy of {query.name!r}. Other states with copies: {others}. Name more of the run's "
        "hosts, or give --dir the directory of every shard."
    )
