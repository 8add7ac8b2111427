"""Where `syncline history` finds a history: with the leader, or in any one store of a stopped run."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...nodes.broker.archive import read_history
from ...nodes.worker.client import Client, connect_as_operator, history_from
from ...protocol.errors import Error, StorageError, UnreachableError, UsageError
from ...protocol.history import HistoryRows
from ..agent import messages
from .directory import RunDirectory, StorePath, find_broker
from .visits import Visits

logger = logging.getLogger("syncline")

POLL_SECONDS = 1.0


class HistoryQuery(NamedTuple):
    name: str | None
    follows: bool  # whether to go on with the rows that change, until the run ends
    key: Path | None
    timeout: float
    ssh_config: str | None


async def of_broker(address: str, query: HistoryQuery) -> AsyncIterator[HistoryRows]:
    async with connect_as_operator(address, key=query.key, timeout=query.timeout) as client:
        try:
            async for rows in _poll(client, query, lambda: True):
                yield rows
        except UnreachableError:
            if not (query.follows and client.stopping):
                raise


async def of_run(run: RunDirectory, query: HistoryQuery) -> AsyncIterator[HistoryRows]:
    """A live run may bring its leader back, also at another address, or end at any moment."""
    was_followed = query.follows and run.is_live()
    while address := await asyncio.to_thread(find_broker, run.path):
        try:
            async with connect_as_operator(address, key=query.key, timeout=query.timeout) as client:
                async for rows in _poll(client, query, run.is_live):
                    yield rows
            if not query.follows:
                return
        except UnreachableError:
            if not query.follows and run.is_live():
                raise
    if run.read().shards or not was_followed:
        yield await _of_stopped_run(run, query)


async def _poll(
    client: Client, query: HistoryQuery, goes_on: Callable[[], bool]
) -> AsyncIterator[HistoryRows]:
    if not query.follows:
        yield await history_from(client, query.name)
        return
    name = query.name
    edition = 0
    said = ""
    while goes_on():
        try:
            rows = await history_from(client, name, edition)
        except UsageError as error:  # workers may be starting
            if said != (said := str(error)):
                logger.info("Waiting. %s", said)
        else:
            name = rows.state
            edition = rows.edition
            yield rows
        await asyncio.sleep(POLL_SECONDS)


async def _of_stopped_run(run: RunDirectory, query: HistoryQuery) -> HistoryRows:
    """The leader's store is the furthest. Other hosts read their own, so no model travels."""
    with run.reading():
        record = run.read()
        if not record.shards:
            raise UsageError(f"The run in {run.path} kept no states, and so no history.")
        async with Visits(query.ssh_config or record.ssh_config) as visits:
            found = [await _of_store(run, record.shards[0], visits, query.name)]
            if isinstance(found[0], Error):
                found += await asyncio.gather(
                    *(_of_store(run, store, visits, query.name) for store in record.shards[1:])
                )
    errors = [each for each in found if isinstance(each, Error)]
    reasons = [
        f"Cannot use the store {Path(store.path).name} on {store.disk or 'this machine'}: {each}"
        for store, each in zip(record.shards, found, strict=False)
        if isinstance(each, Error)
    ]
    if histories := [each for each in found if isinstance(each, HistoryRows)]:
        for reason in reasons:
            logger.warning("%s", reason)
        return max(histories, key=lambda history: history.edition)
    if misuse := [error for error in errors if isinstance(error, UsageError)]:
        raise misuse[0]
    raise StorageError("The history is kept in the run's stores, and none can be read.", *reasons)


async def _of_store(
    run: RunDirectory, store: StorePath, visits: Visits, name: str | None
) -> HistoryRows | Error:
    try:
        if not store.host:
            return await asyncio.to_thread(read_history, run.path_of(store), name)
        with suppress(StorageError):  # an export may have fetched it, and its host be gone since
            return await asyncio.to_thread(read_history, run.fetched / Path(store.path).name, name)
        pipe = (await visits.remote(store.host)).pipe
        packed = await pipe.ask(messages.ReadHistory(os.fsencode(store.path), name), bytes)
        return msgspec.msgpack.decode(packed, type=HistoryRows)
    except Error as error:
        return error
