"""The directories of a stopped broker: reading their states, and dealing them out to other shards.

Neither writes to them.
"""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from msgspec import structs

from ...protocol.errors import StorageError
from ...protocol.layout import Array, Tensor
from ...protocol.messages import NO_VERSION, Commit, Logged, Order
from ...runtime.options import resolve
from ...runtime.resources import ProcessResources
from ...runtime.stopwatch import Stopwatch
from ...runtime.storage.store import Store, watching
from ..snapshot import Snapshot, snapshot_of
from .checkpoints import array_name, checkpoint_of
from .recovery import recover
from .shard.executor import Shard
from .shard.merge import ROUNDS, arrays_for, is_banded

Directories = Sequence[str | os.PathLike[str]]


def read_states(directories: Directories) -> dict[str, Snapshot]:
    """The newest version of every state. Give every shard's directory, in any order."""
    states = {}
    with watching(directories, must_rest=False), _recovered(directories) as shards:
        for key, record in shards[0].ledger.states.items():
            if record.version != NO_VERSION:
                layout = record.definition.layout(1)
                masters = [
                    _gather(shards, key, tensor, "values", (0, tensor.size)) for tensor in layout.tensors
                ]
                states[record.name] = snapshot_of(
                    layout, record.definition, masters, record.version, record.weight
                )
    return states


def reshard(directories: Directories, new_directories: Directories) -> None:
    """Write the same states, bit for bit, as one new directory for each new shard. The old ones stay."""
    with watching(directories, must_rest=True), _recovered(directories) as shards, ExitStack() as stack:
        stores = [stack.enter_context(closing(Store(directory))) for directory in new_directories]
        for store in stores:
            if store.load() is not None or list(store.records()):
                raise StorageError(f"{store.directory} already holds a history. Name a new directory.")
        _take_in_remainders(shards)
        old = shards[0].ledger
        ledger = structs.replace(
            old,
            cluster=secrets.randbits(62) + 1,
            shards=len(stores),
            stores=[store.id for store in stores],
            states={key: structs.replace(record, members={}) for key, record in old.states.items()},
        )
        for index, store in enumerate(stores):
            arrays = {}
            for key, record in ledger.states.items():
                layout = record.definition.layout(len(stores))
                settings = resolve(record.definition.options)
                for number, span in layout.spans.get(index, {}).items():
                    for name in arrays_for(tensor := layout.tensors[number], settings):
                        arrays[array_name(key, number, name)] = _gather(shards, key, tensor, name, span)
                    if is_banded(tensor, settings):
                        rounds = _gather_rounds(shards, key, tensor)[tensor.bands(*span)]
                        arrays[array_name(key, number, ROUNDS)] = rounds
            store.save(checkpoint_of(ledger, [], arrays), store.segment)


def _take_in_remainders(shards: list[Shard]) -> None:
    """New directories start with no journal, where remainders wait. So they get the version that was due."""
    ledger = shards[0].ledger
    for key, record in ledger.states.items():
        if record.remainders:
            last = Logged(
                ledger.index + 1, ledger.epoch, Commit(key, record.version + 1, record.weight, False, [])
            )
            for shard in shards:
                shard.execute(Order(last))


@contextmanager
def _recovered(directories: Directories) -> Iterator[list[Shard]]:
    """All shards in order, each brought level with the leader."""
    with ExitStack() as stack:
        stores = [stack.enter_context(closing(Store(directory, read_only=True))) for directory in directories]
        resources = ProcessResources(Stopwatch(time.monotonic, "wait"))
        found = {store.id: recover(store, resources) for store in stores}
        leaders = [
            (shard, tail) for shard, tail in found.values() if shard.index == 0 or not shard.ledger.index
        ]
        if not leaders:
            raise StorageError("None of these directories is the leader's. Give --dir once for every shard.")
        leader, tail = max(leaders, key=lambda pair: pair[0].ledger.index)
        if not leader.ledger.states:
            yield [leader]
            return
        if set(found) != set(leader.ledger.stores):
            raise StorageError(
                f"This run has {leader.ledger.shards} shard(s), and these are not their directories. "
                "Give --dir once for every shard."
            )
        shards = [found[store][0] for store in leader.ledger.stores]
        for shard in shards:
            for logged in tail:
                if logged.index == shard.ledger.index + 1:
                    shard.execute(Order(logged))
            if (shard.ledger.index, shard.ledger.epoch) != (leader.ledger.index, leader.ledger.epoch):
                raise StorageError(
                    f"Shard {shard.index}'s history is missing entries or conflicts with the leader's. "
                    "Use directories that were stopped or copied together."
                )
        yield shards


def _gather_rounds(shards: list[Shard], state: int, tensor: Tensor) -> Array:
    held = (shard.states[state].span.arrays for shard in shards)
    return np.concatenate([arrays[tensor.index][ROUNDS] for arrays in held if tensor.index in arrays])


def _gather(shards: list[Shard], state: int, tensor: Tensor, name: str, span: tuple[int, int]) -> Array:
    parts = []
    for span_of_shard in (shard.states[state].span for shard in shards):
        start, stop = span_of_shard.bounds.get(tensor.index, (0, 0))
        if max(start, span[0]) < min(stop, span[1]):
            parts.append(span_of_shard.arrays[tensor.index][name][max(0, span[0] - start) : span[1] - start])
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, tensor.master), *parts])
