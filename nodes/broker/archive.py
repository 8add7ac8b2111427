"""The directories of a stopped broker: reading their states, dealing them anew, and saving what is left.

Nothing here writes to them.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec import Struct, structs

from ...protocol.errors import StorageError
from ...protocol.history import HistoryRows
from ...protocol.layout import Array, Tensor
from ...protocol.messages import NO_VERSION, Commit, Found, Logged, Order
from ...runtime.options import resolve
from ...runtime.resources import ProcessResources
from ...runtime.stopwatch import Stopwatch
from ...runtime.storage.disk import KeptArrays, Slice
from ...runtime.storage.store import Store, watching
from ..copies import StateCopy
from ..snapshot import Snapshot, snapshot_of
from .checkpoints import head_of, in_head
from .ledger import Ledger, StateRecord, state_for_history
from .recovery import read_ledger, recover
from .shard.executor import Shard
from .shard.merge import ROUNDS, Span, arrays_for, is_banded
from .shard.slices import slices_of, views_of

logger = logging.getLogger("syncline")

Directories = Sequence[str | os.PathLike[str]]


class UnfitError(StorageError):
    """The directories are not all of one run's, at one moment."""


def read_states(directories: Directories) -> dict[str, Snapshot]:
    """The newest version of every state. Give every shard's directory, in any order."""
    with watching(directories, must_rest=False), recovered(directories) as shards:
        born = {
            key: record for key, record in shards[0].ledger.states.items() if record.version != NO_VERSION
        }
        return {record.name: _snapshot(shards, key) for key, record in born.items()}


def read_history(directory: str | os.PathLike[str], name: str | None) -> HistoryRows:
    """Any one shard's directory has it."""
    with watching([directory], must_rest=False), closing(Store(directory, read_only=True)) as store:
        record = state_for_history(read_ledger(store), name)
    return record.history.read(record.name)


def _snapshot(shards: list[Shard], key: int) -> Snapshot:
    record = shards[0].ledger.states[key]
    return snapshot_from(_spans(shards, key), record, record.version, record.weight)


def snapshot_from(spans: list[Span], record: StateRecord, version: int, weight: float) -> Snapshot:
    layout = record.definition.layout(1)
    masters = [_gather(spans, tensor, "values", (0, tensor.size)) for tensor in layout.tensors]
    return snapshot_of(layout, record.definition, masters, version, weight)


def _spans(shards: list[Shard], key: int) -> list[Span]:
    return [shard.states[key].span for shard in shards]


def kept_spans(shards: list[Shard], key: int, version: int) -> list[Span]:
    parts = (shard for shard in shards if shard.states[key].takes_part)
    return [shard.states[key].span.holding(shard.shelving.read(key, version)) for shard in parts]


def reshard(directories: Directories, new_directories: Directories) -> None:
    """Write the same states, bit for bit, as one new directory for each new shard. The old ones stay."""
    with watching(directories, must_rest=True), recovered(directories) as shards, ExitStack() as stack:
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
            states={key: _anew(record) for key, record in old.states.items()},
            terms={},
            places={},
            sealed=0,
        )
        for key, record in ledger.states.items():
            for kept in list(record.kept.versions):
                try:
                    _deal_kept(kept_spans(shards, key, kept.version), (key, kept.version), record, stores)
                except StorageError as error:
                    logger.warning("Version %d of %r is no longer kept. %s", kept.version, record.name, error)
                    record.kept.forget([kept.version])
        # It is never executed. The leader needs an entry at each shard's position, to compare their epochs.
        tail = [Logged(ledger.index, ledger.epoch, Found(ledger.cluster, len(stores), stores[0].id))]
        for index, store in enumerate(stores):
            states = {
                key: _arrays(shards, key, record.definition.layout(len(stores)).spans.get(index, {}))
                for key, record in ledger.states.items()
            }
            _write_first(store, ledger, tail if len(stores) > 1 else [], states)


def _write_first(store: Store, ledger: Ledger, tail: list[Logged], states: dict[int, KeptArrays]) -> None:
    """For a new store, which that ledger names."""
    head = head_of(ledger, tail, states)
    for key, arrays in states.items():
        if key not in head.sliced:
            head.arrays |= in_head(key, arrays)
            continue
        layout = ledger.states[key].definition.layout(ledger.shards)
        span = layout.spans[ledger.stores.index(store.id)]
        for number, part in enumerate(slices_of(layout.tensors, span)):
            store.save_slice(Slice(key, number, ledger.index), views_of(part, layout.tensors, span, arrays))
    store.save(head, store.segment)


def _deal_kept(old: list[Span], key: tuple[int, int], record: StateRecord, stores: list[Store]) -> None:
    layout = record.definition.layout(len(stores))
    names = {index: list(own) for span in old for index, own in span.arrays.items()}
    for shard, spans in layout.spans.items():
        arrays: KeptArrays = {
            index: {
                name: _gather(old, layout.tensors[index], name, span) for name in names.get(index, ["values"])
            }
            for index, span in spans.items()
        }
        stores[shard].shelf.put(key, arrays)


def _anew(record: StateRecord) -> StateRecord:
    """For other stores, which no running worker has known."""
    return structs.replace(record, members={}, gaps=[], inherited={})


def _arrays(shards: list[Shard], key: int, spans: dict[int, tuple[int, int]]) -> KeptArrays:
    """All that a shard with these spans keeps of a state, by tensor and name."""
    definition = shards[0].ledger.states[key].definition
    tensors = definition.layout(1).tensors
    settings = resolve(definition.options)
    arrays: KeptArrays = {}
    for number, span in spans.items():
        tensor = tensors[number]
        names = arrays_for(tensor, settings) + [ROUNDS] * is_banded(tensor, settings)
        arrays[number] = {name: _gather(_spans(shards, key), tensor, name, span) for name in names}
    return arrays


class StoreSummary(Struct):
    """Enough of a directory to tell, without moving it, whether it fits with others."""

    id: str
    stores: list[str]  # all of its run's
    entries: int
    levels_from: int  # the fewest entries that another may have, for this one's tail to bring it level
    has_states: bool
    is_hollow: bool = False  # a state still lacks what was lost with a shard


def summarize(directory: str | os.PathLike[str]) -> StoreSummary:
    """Raises if any of it is missing or damaged."""
    with watching([directory], must_rest=False), closing(Store(directory, read_only=True)) as store:
        return summary_of(*recover(store, own_resources()))


def summary_of(shard: Shard, tail: Sequence[Logged]) -> StoreSummary:
    ledger = shard.ledger
    levels_from = tail[0].index - 1 if tail else ledger.index
    is_hollow = any(record.hollow for record in ledger.states.values())
    return StoreSummary(shard.store, ledger.stores, ledger.index, levels_from, bool(ledger.states), is_hollow)


def fit_together(summaries: list[StoreSummary]) -> bool:
    """Whether brokers can go on from these, and find states there."""
    newest = max(summaries, key=lambda summary: (summary.entries, -summary.levels_from))
    are_level = all(summary.entries >= newest.levels_from for summary in summaries)
    return (
        newest.has_states
        and not newest.is_hollow
        and are_level
        and {summary.id for summary in summaries} == set(newest.stores)
    )


class Survivors:
    """Some of a run's directories: how far its states had come, and those that lie wholly in these."""

    def __init__(self, directories: Directories) -> None:
        found = []
        with watching(directories, must_rest=False):
            for directory in directories:
                with closing(Store(directory, read_only=True)) as store:
                    found.append(recover(store, own_resources()))
        found.sort(key=lambda pair: (-pair[0].ledger.index, -len(pair[1])))
        self._ledger = ledger = found[0][0].ledger if found else Ledger()
        self._shards: list[Shard] = []
        for shard, _ in found:
            with suppress(UnfitError):
                if shard.ledger.cluster == ledger.cluster and shard.index is not None:
                    _level(shard, *found[0])
                    self._shards.append(shard)
        self._shards.sort(key=lambda shard: shard.index or 0)
        # By name: the id, and the newest version that these know of.
        self.reached = {
            record.name: (key, record.version)
            for key, record in ledger.states.items()
            if record.version != NO_VERSION
        }

    def hold(self, name: str) -> bool:
        if name not in self.reached or not self._shards:
            return False
        key = self.reached[name][0]
        held = (shard.states[key] for shard in self._shards)
        elements = self._shards[0].ledger.states[key].definition.layout(1).elements
        return sum(state.span.elements for state in held if state.can_serve) == elements

    def snapshot(self, name: str) -> Snapshot:
        return _snapshot(self._shards, self.reached[name][0])

    def rebuild(self, directory: Path, ids: dict[str, int], copies: dict[str, StateCopy]) -> None:
        """Write one shard's directory with these states under these ids: from a copy, or else from here."""
        if self._shards:
            _take_in_remainders(self._shards)
        states = {}
        arrays: dict[int, KeptArrays] = {}
        for name, key in ids.items():
            if copy := copies.get(name):
                states[key] = StateRecord(name, copy.definition, copy.label.version, copy.label.weight)
                if name in self.reached:
                    states[key].history = self._ledger.states[self.reached[name][0]].history.until(
                        copy.label.version
                    )
                states[key].position = copy.label.position
                arrays[key] = _arrays_from_copy(copy)
            else:
                old = self.reached[name][0]
                states[key] = structs.replace(_anew(self._shards[0].ledger.states[old]), receipts={})
                states[key].kept.lose("Earlier ones went when the run was rebuilt without one of its stores.")
                arrays[key] = _arrays(self._shards, old, states[key].definition.layout(1).spans[0])
        with closing(Store(directory)) as store:
            list(store.records())
            ledger = Ledger(index=1, cluster=secrets.randbits(62) + 1, stores=[store.id], states=states)
            _write_first(store, ledger, [], arrays)


def _arrays_from_copy(copy: StateCopy) -> KeptArrays:
    """The rule starts with no memory, as after a `publish`."""
    settings = resolve(copy.definition.options)
    arrays: KeptArrays = {}
    for tensor, values in zip(copy.definition.layout(1).tensors, copy.masters, strict=True):
        blank = {name: np.zeros(tensor.size, tensor.master) for name in arrays_for(tensor, settings)}
        arrays[tensor.index] = blank | {"values": values}
        if is_banded(tensor, settings):
            arrays[tensor.index][ROUNDS] = np.zeros(len(tensor.bands(0, tensor.size)), np.int64)
    return arrays


def own_resources() -> ProcessResources:
    return ProcessResources(Stopwatch(time.monotonic, "wait"))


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
def recovered(directories: Directories) -> Iterator[list[Shard]]:
    """All shards in order, each brought level with the leader."""
    with ExitStack() as stack:
        stores = [stack.enter_context(closing(Store(directory, read_only=True))) for directory in directories]
        resources = own_resources()
        found = {store.id: recover(store, resources) for store in stores}
        leaders = [
            (shard, tail) for shard, tail in found.values() if shard.index == 0 or not shard.ledger.index
        ]
        if not leaders:
            raise UnfitError("None of these directories is the leader's. Give --dir once for every shard.")
        leader, tail = max(leaders, key=lambda pair: pair[0].ledger.index)
        if not any(shard.ledger.states for shard, _ in found.values()):
            yield [leader]
            return
        if set(found) != set(leader.ledger.stores):
            raise UnfitError(
                f"This run has {leader.ledger.shards} shard(s), and these are not their directories. "
                "Give --dir once for every shard."
            )
        shards = [found[store][0] for store in leader.ledger.stores]
        for shard in shards:
            _level(shard, leader, tail)
        for record in leader.ledger.states.values():
            if record.hollow:
                raise UnfitError(
                    f"State {record.name!r} lacks the part that was lost with shard {min(record.hollow)}, "
                    "since the run ended before a worker had sent its copy."
                )
        yield shards


def _level(shard: Shard, leader: Shard, tail: Iterable[Logged]) -> None:
    for logged in tail:
        if logged.index == shard.ledger.index + 1:
            try:
                shard.execute(Order(logged))
            except StorageError as error:
                raise UnfitError(*error.args) from None
    if (shard.ledger.index, shard.ledger.epoch) != (leader.ledger.index, leader.ledger.epoch):
        raise UnfitError(
            f"Shard {shard.index}'s history is missing entries or conflicts with the leader's. "
            "Use directories that were stopped or copied together."
        )


def _gather(spans: list[Span], tensor: Tensor, name: str, wanted: tuple[int, int]) -> Array:
    if name == ROUNDS:
        held = [span.arrays[tensor.index][ROUNDS] for span in spans if tensor.index in span.arrays]
        return np.concatenate(held)[tensor.bands(*wanted)]
    parts = []
    for span in spans:
        start, stop = span.bounds.get(tensor.index, (0, 0))
        if max(start, wanted[0]) < min(stop, wanted[1]):
            parts.append(span.arrays[tensor.index][name][max(0, wanted[0] - start) : wanted[1] - start])
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, tensor.master), *parts])
