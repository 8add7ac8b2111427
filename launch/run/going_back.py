"""Rolling back a stopped run. Its stores stay on their hosts, and only the leader's is written to."""

import asyncio
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ...nodes.broker.stopped_versions import Readiness, leader_among, log_rollback, readiness
from ...protocol.errors import Error, StorageError, UsageError
from ...protocol.messages import Rollback
from ..agent import messages
from .directory import RunDirectory, StorePath
from .visits import Visits

T = TypeVar("T")


async def roll_back_run(run: RunDirectory, name: str, version: int, ssh_config: str | None) -> Rollback:
    """Launchers are kept out meanwhile."""

    async def on_its_host(
        store: StorePath,
        here: Callable[[Path, str, int], T],
        there: type[messages.AskReadiness | messages.LogRollback],
        answer: type[T],
    ) -> T:
        if not store.host:
            return await asyncio.to_thread(here, run.path_of(store), name, version)
        remote = await visits.remote(store.host)
        return await remote.pipe.ask(there(os.fsencode(store.path), name, version), answer)

    async def ask(store: StorePath) -> Readiness | Error:
        try:
            return await on_its_host(store, readiness, messages.AskReadiness, Readiness)
        except Error as error:
            return error

    with run.reading():
        record = run.read()
        if not record.shards:
            raise UsageError(f"The run in {run.path} kept no states.")
        async with Visits(ssh_config or record.ssh_config) as visits:
            found = []
            for store, answer in zip(
                record.shards, await asyncio.gather(*map(ask, record.shards)), strict=True
            ):
                if isinstance(answer, UsageError) and store is record.shards[0]:
                    raise answer
                if isinstance(answer, Error):
                    raise StorageError(
                        f"A rollback needs every shard, and the store {Path(store.path).name} on "
                        f"{store.disk or 'this machine'} cannot be used: {answer} Nothing was changed."
                    )
                found.append(answer)
            leader = record.shards[leader_among(found, name, version)]
            # What an export has fetched would hide the rollback, from the next one and from a move.
            shutil.rmtree(run.fetched / Path(leader.path).name, ignore_errors=True)
            return await on_its_host(leader, log_rollback, messages.LogRollback, Rollback)
