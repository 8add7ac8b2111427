"""Where the shards keep their states, and moving or rebuilding them when a run resumes.

The record names one generation of directories. A move builds the next beside it, and switches by
rewriting the record, so a crash at any point leaves a whole generation. A rebuild deletes none of the old.
"""

import asyncio
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...protocol.copy_label import are_kin
from ...protocol.errors import Error, StorageError
from ...runtime.events import COPIES_VARIABLE
from ...runtime.storage.files import flush_directory
from ..agent import messages
from ..agent.copies import FOLDER_PREFIX
from ..agent.transfer import all_files
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from ..transcript import Transcript
from .directory import Record, RunDirectory, StorePath
from .visits import Fetched, Visits, fetch_stores, is_in_use

LINGER_SECONDS = 20.0  # for the brokers of a launcher that was killed


def disk_of(remote: Remote) -> str | None:
    """Names the file system that a shard on this remote would use; None for the run directory's."""
    return remote.name if remote.over_ssh else None


def copies_of(plan: Plan, record: Record, remote: Remote) -> StorePath | None:
    """Where the workers on this remote leave their copies, if they do."""
    chosen = os.fsdecode(plan.environment.get(COPIES_VARIABLE, b""))
    if not remote.host.slots or chosen == "off" or not (plan.durable or chosen):
        return None
    name = FOLDER_PREFIX + record.id
    if remote.over_ssh:
        start = "" if chosen.startswith("~") else os.fsdecode(remote.directory)
        return StorePath(remote.host, os.path.join(start, chosen or ".syncline", name))
    return StorePath(None, os.path.abspath(Path(os.path.expanduser(chosen), name)) if chosen else name)


async def prepare_stores(
    run: RunDirectory, record: Record, remotes: list[Remote], everyone: list[Remote], transcript: Transcript
) -> list[StorePath]:
    """A directory for a shard on each remote, holding the run's states if it has any."""
    are_in_place = [store.disk for store in record.shards] == list(map(disk_of, remotes))
    if are_in_place and await _are_fit(run, record, remotes):
        return record.shards
    generation = secrets.token_hex(3)
    stores = [
        new_store(record, remote, f"shard-{index}-{generation}") for index, remote in enumerate(remotes)
    ]
    if record.shards:
        if not are_in_place:
            transcript.say(f"Moving the states from {len(record.shards)} to {len(remotes)} shards.")
        over_ssh = [remote for remote in everyone if remote.over_ssh]
        async with Visits(record.ssh_config, over_ssh) as visits:
            move = _StoreMove(run, record, visits, partial(transcript.say, always=True))
            await move.to(remotes, stores, over_ssh)
    return stores


async def _are_fit(run: RunDirectory, record: Record, remotes: list[Remote]) -> bool:
    """A broker that is started on a blank or damaged store would only fail, or worse, begin anew."""
    from ...nodes.broker.archive import StoreSummary, fit_together

    orders = (messages.Summarize(os.fsencode(run.path_of(store))) for store in record.shards)
    asking = (remote.pipe.ask(order, StoreSummary) for remote, order in zip(remotes, orders, strict=True))
    answers = await asyncio.gather(*asking, return_exceptions=True)
    summaries = [answer for answer in answers if isinstance(answer, StoreSummary)]
    return len(summaries) == len(answers) and fit_together(summaries)


def new_store(record: Record, remote: Remote, name: str) -> StorePath:
    if not remote.over_ssh:
        return StorePath(None, name)
    return StorePath(remote.host, f"{os.fsdecode(remote.directory)}/.syncline/shards-{record.id}/{name}")


class _StoreMove:
    """From the stores that the record names, or failing that from what is left, to a new generation."""

    def __init__(self, run: RunDirectory, record: Record, visits: Visits, say: Callable[[str], None]) -> None:
        self._run = run
        self._record = record
        self._visits = visits
        self._say = say

    async def to(self, remotes: list[Remote], stores: list[StorePath], listed: list[Remote]) -> None:
        run = self._run
        record = self._record
        self._remove_other_stores()
        built = [run.path / Path(store.path).name for store in stores]
        fetched = await self._fetch()
        reasons = fetched.reasons or await _reshard(fetched.paths, built)
        ids = await self._rebuild(fetched, reasons, built, listed) if reasons else {}
        flush_directory(run.path)
        await asyncio.gather(
            *(
                remote.upload(path, all_files(path), os.fsencode(store.path), durable=True)
                for remote, store, path in zip(remotes, stores, built, strict=True)
                if store.host
            )
        )
        needless = [] if ids else record.shards
        if ids:
            aside = shlex.quote(str(run.set_aside(record).path))
            self._say(f"No old store is deleted. If all come back, `syncline export` reads --dir {aside}")
        record.shards = stores
        record.rebuilt |= ids
        run.write(record)
        self._remove_other_stores()
        await asyncio.gather(*map(self._remove, needless))

    async def _fetch(self) -> Fetched:
        deadline = time.monotonic() + LINGER_SECONDS
        while True:
            fetched = await fetch_stores(self._run, self._record, self._run.fetched, self._visits)
            if not (obstacle := fetched.obstacle()):
                return fetched
            if not is_in_use(obstacle) or time.monotonic() > deadline:
                raise obstacle
            await asyncio.sleep(1)

    async def _rebuild(
        self, fetched: Fetched, reasons: list[str], built: list[Path], listed: list[Remote]
    ) -> dict[str, int]:
        """Returns the states' new ids. There are none only if the run never had a state."""
        from ...nodes.broker.archive import reshard
        from .remains import RunRemains

        remains = RunRemains(self._record, fetched.paths, self._visits, self._say)
        await remains.look(self._run, [remote.host for remote in listed])
        survivors = remains.survivors
        is_unborn = fetched.are_all_blank and not remains.names
        for reason in [] if is_unborn else reasons:
            self._say(reason)
        ids = {}
        copies = {}
        for name in remains.names:
            if copy := await remains.copy_of(name, None, "Move away the copies of all but this run's:"):
                copies[name] = copy
                ids[name] = self._next_id(name, copy.label.state, *survivors.reached.get(name, ())[:1])
            elif survivors.hold(name):
                ids[name] = self._next_id(name, survivors.reached[name][0])
            else:
                self._say(f"{remains.loss_of(name)} A worker that opens it will create it anew.")
        if not (ids or is_unborn):
            raise StorageError(
                "Cannot resume: no state is left. Restore the stores or bring their hosts back, name more "
                "hosts that had workers, or start fresh with another --dir."
            )
        if ids and not fetched.paths:
            self._say("No store is left to list the states. Any that no worker held whole is lost.")
        whole = self._run.path / f"shard-whole-{secrets.token_hex(3)}"
        await asyncio.to_thread(survivors.rebuild, whole, ids, copies)
        del remains, survivors, copies  # the next step needs as much memory
        await asyncio.to_thread(reshard, [whole], built)
        return ids

    def _next_id(self, name: str, key: int, *others: int) -> int:
        """Versions from here on differ from those that the lost stores have, so no id may be used again."""
        known = (key, *others, self._record.rebuilt.get(name, key))
        return max(each for each in known if are_kin(each, key)) + 1

    def _remove_other_stores(self) -> None:
        run = self._run
        kept = {run.path_of(store) for store in (*self._record.shards, *run.stores_set_aside())}
        for path in set(run.path.glob("shard-*")) - kept:
            shutil.rmtree(path, ignore_errors=True)

    async def _remove(self, store: StorePath) -> None:
        if store.host:
            with suppress(Error):  # a host that has gone keeps its leftovers
                remote = await self._visits.remote(store.host)
                await remote.pipe.tell(messages.Remove(os.fsencode(store.path)))


async def _reshard(paths: list[Path], built: list[Path]) -> list[str]:
    """Returns the reason, if stores that are each whole do not fit together."""
    from ...nodes.broker.archive import UnfitError, reshard

    try:
        await asyncio.to_thread(reshard, paths, built)
    except UnfitError as error:
        return [str(error)]
    return []
