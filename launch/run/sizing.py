"""For `check`: how large a run's states are, and what each surveyed host has for them."""

import asyncio
import os
from pathlib import Path

from ...nodes.broker.kept import DEFAULT_COUNT
from ...protocol.errors import Error, UsageError
from ..agent import messages
from ..agent.room import state_sizes
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from .directory import Record, RunDirectory, StorePath
from .needs import HostLoad, RoomVerdict, copies_needs, judge, shard_needs, worker_needs
from .stores import disk_of
from .survey import Survey
from .visits import Visits


async def stored_sizes(run: RunDirectory, record: Record, survey: Survey) -> list[messages.StateSize]:
    """Any one shard's store has them."""
    problem = "it has no states yet."
    reached = [remote for remote in survey.remotes if remote.over_ssh and remote.pipe.is_open]
    async with Visits(record.ssh_config, reached) as visits:
        for store in sorted(record.shards, key=lambda store: store.host is not None):
            try:
                if store.host:
                    order = messages.ReadSizes(os.fsencode(store.path))
                    sizes = await (await visits.remote(store.host)).pipe.ask(order, list[messages.StateSize])
                else:
                    sizes = await asyncio.to_thread(state_sizes, run.path_of(store))
            except Error as error:
                problem = str(error)
                continue
            if sizes:
                return sizes
    raise UsageError(f"Cannot tell the size of the run in {run.path}: {problem} Give --parameters.")


async def judge_hosts(
    plan: Plan, record: Record, survey: Survey, states: list[messages.StateSize], keep: int | None
) -> dict[Remote, RoomVerdict]:
    """Of those that were reached."""
    run = RunDirectory(Path(plan.directory or "."))
    loads: dict[Remote, HostLoad] = {}
    shards = max(1, len(survey.shards))
    keep = DEFAULT_COUNT if keep is None else keep
    shard = shard_needs(states, shards, survey.workers, keep, plan.durable)

    async def measure(remote: Remote) -> None:
        places: list[StorePath] = [*record.shards, *record.copies]
        own = [os.fsencode(run.path_of(place)) for place in places if place.disk == disk_of(remote)]
        folder = _folder_of(plan, remote) if remote.over_ssh else os.fsencode(run.path)
        room = await remote.pipe.ask(messages.MeasureRoom(folder, own), messages.HostRoom)
        load = loads[remote] = HostLoad(remote.name, remote.pipe.hello.machine, room, not remote.over_ssh)
        load.needs.add(shard, sum(each.remote is remote for each in survey.shards))
        load.needs.add(worker_needs(states), remote.host.slots or 0)
        load.needs.add(copies_needs(states), bool(remote.host.slots) and plan.durable)

    await asyncio.gather(*(each.attempt(measure(each)) for each in survey.remotes if each.pipe.is_open))
    return {remote: judge(load, list(loads.values())) for remote, load in loads.items()}


def _folder_of(plan: Plan, remote: Remote) -> bytes:
    """A check copies nothing, so it has not entered the folder that --copy would make."""
    if not plan.copy:
        return remote.directory
    return os.fsencode(next(host.directory for host in plan.hosts if host.name == remote.name) or "~")
