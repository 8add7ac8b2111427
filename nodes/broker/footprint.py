"""The memory that a shard needs at its peak, so that a state that cannot run is refused before it exists."""

from collections.abc import Collection
from typing import NamedTuple

from ...protocol.errors import LimitError
from ...protocol.layout import Kind, Layout
from ...protocol.messages import MemoryForStates
from ...runtime.lane import MOST_THREADS
from ...runtime.limits import Limits
from ...runtime.options import Settings
from ...runtime.rules import RULES
from .shard.bands import work_bytes
from .shard.merge import arrays_for, is_banded

_TRANSIT_BYTES = 48 << 20  # uploads beyond those staged in memory: the credit, and what waits for the disk


class Footprint(NamedTuple):
    """Of one state on one shard."""

    span_bytes: int
    array_bytes: int  # the values, the remainder and the rule's memory
    work_bytes: int  # of the threads that step bands

    @classmethod
    def of(cls, layout: Layout, shard: int, settings: Settings) -> "Footprint":
        span_bytes = 0
        array_bytes = 0
        bands = 0
        most_work = 0
        for index, (start, stop) in layout.spans.get(shard, {}).items():
            tensor = layout.tensors[index]
            nbytes = (stop - start) * tensor.master.itemsize
            span_bytes += nbytes
            array_bytes += nbytes * len(arrays_for(tensor, settings))
            if tensor.tile and is_banded(tensor, settings):
                bands += len(tensor.bands(start, stop))
                most_work = max(most_work, work_bytes(tensor))
        return cls(span_bytes, array_bytes, min(bands, MOST_THREADS) * most_work)


def kept_bytes(layout: Layout, rule: str) -> int:
    """On all shards' disks, for one kept version: the values and the rule's memory."""
    slots = RULES[rule].slots
    sizes = (
        (tensor.size * tensor.master.itemsize, tensor.kind is Kind.PARAMETER) for tensor in layout.tensors
    )
    return sum(size * (1 + slots * is_parameter) for size, is_parameter in sizes)


def peak_bytes(states: Collection[Footprint], limits: Limits, durable: bool) -> int:
    spans = sum(state.span_bytes for state in states)
    arrays = sum(state.array_bytes for state in states)
    checkpoint = arrays * durable
    patches = spans
    readers_copy = spans
    deltas = min(limits.staged_memory_bytes + _TRANSIT_BYTES, 2 * spans)  # small states never fill either
    work = max((state.work_bytes for state in states), default=0)
    return arrays + checkpoint + patches + readers_copy + deltas + work


def require_room(
    name: str,
    new: Footprint,
    others: list[Footprint],
    room: MemoryForStates,
    limits: Limits,
    durable: bool,
    shard: str,
) -> None:
    before = peak_bytes(others, limits, durable)
    needed = peak_bytes([*others, new], limits, durable) - before
    if new.span_bytes and before + needed > room.bytes:
        beside = f" beside the {_megabytes(before)} that other states need" if others else ""
        raise LimitError(
            f"State {name!r} needs {_megabytes(needed)} of memory on {shard}, but {room.limit} leaves "
            f"{_megabytes(max(0, room.bytes - before))}{beside}. Give it more memory, or use more shards. "
            "The codec 'raw' and the rule 'mean' need the least."
        )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
