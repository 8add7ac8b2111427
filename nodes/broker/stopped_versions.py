"""The kept versions in a stopped broker's directories: reading one, and rolling back to one.

A rollback is one record at the end of the leader's journal. The other shards get it from there, as they do
any entry that they missed, so it happens on all of them or on none.
"""

import os
import secrets
import time
from contextlib import closing

from msgspec import Struct

from ...protocol.errors import StorageError, UsageError
from ...protocol.frames import encode
from ...protocol.messages import NO_VERSION, Logged, Rollback
from ...runtime.storage.store import Store, watching
from ..snapshot import Snapshot
from .archive import (
    Directories,
    StoreSummary,
    UnfitError,
    fit_together,
    kept_spans,
    own_resources,
    recovered,
    snapshot_from,
    summary_of,
)
from .leader.rollbacks import unreadable_error
from .ledger import Ledger
from .recovery import recover

Directory = str | os.PathLike[str]


def read_kept(directories: Directories, name: str, version: int) -> Snapshot:
    with watching(directories, must_rest=False), recovered(directories) as shards:
        key = _key_of(shards[0].ledger, name)
        record = shards[0].ledger.states[key]
        if version == record.version:
            return snapshot_from([shard.states[key].span for shard in shards], record, version, record.weight)
        weight = record.kept.require(name, version).weight
        return snapshot_from(kept_spans(shards, key, version), record, version, weight)


class Readiness(Struct):
    """Of one directory, for a rollback."""

    summary: StoreSummary
    problem: str  # with its file of that version


def readiness(directory: Directory, name: str, version: int) -> Readiness:
    """The leader's raises if the version was not kept. Another may lag behind that."""
    with watching([directory], must_rest=True), closing(Store(directory, read_only=True)) as store:
        shard, tail = recover(store, own_resources())
        problem = ""
        if shard.index == 0:
            shard.ledger.states[_key_of(shard.ledger, name)].kept.require(name, version)
        for key, state in shard.states.items():
            if state.record.name == name and state.takes_part:
                try:
                    shard.shelving.read(key, version)
                except StorageError as error:
                    problem = str(error)
        return Readiness(summary_of(shard, tail), problem)


def leader_among(found: list[Readiness], name: str, version: int) -> int:
    """Its place in the list. Raises unless these are all of one run's directories, and each is ready."""
    summaries = [each.summary for each in found]
    ids = [summary.id for summary in summaries]
    newest = max(summaries, key=lambda summary: summary.entries)
    if not fit_together(summaries) or summaries[ids.index(newest.stores[0])].entries < newest.entries:
        raise UnfitError(
            "A rollback needs every shard's directory, as they were stopped together. Nothing was changed. "
            "Give --dir once for each, or the directory of `syncline run`."
        )
    for each in found:
        if each.problem:
            raise unreadable_error(name, version, newest.stores.index(each.summary.id), each.problem)
    return ids.index(newest.stores[0])


def log_rollback(directory: Directory, name: str, version: int) -> Rollback:
    """In the leader's directory, once all are known to be ready."""
    with closing(Store(directory)) as store:
        ledger = recover(store, own_resources())[0].ledger
        key = _key_of(ledger, name)
        ledger.states[key].kept.require(name, version)
        rollback = ledger.states[key].rollback_to(key, version, _random_id(), time.time())
        store.append(encode(Logged(ledger.index + 1, _random_id(), rollback)))
        store.sync()
    return rollback


def roll_back_stopped(directories: Directories, name: str, version: int) -> Rollback:
    found = [readiness(directory, name, version) for directory in directories]
    return log_rollback(directories[leader_among(found, name, version)], name, version)


def _key_of(ledger: Ledger, name: str) -> int:
    born = {record.name: key for key, record in ledger.states.items() if record.version != NO_VERSION}
    if name not in born:
        known = ", ".join(map(repr, sorted(born)[:20])) or "none"
        raise UsageError(f"There is no state {name!r} here. The states: {known}.")
    return born[name]


def _random_id() -> int:
    return secrets.randbits(62) + 1
