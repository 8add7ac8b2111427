"""The memory that a shard needs at its peak, so that a state that cannot run is refused before it exists."""

from collections.abc import Collection
from typing import NamedTuple

from ...protocol.codecs import Q8, Codec
from ...protocol.errors import LimitError
from ...protocol.layout import Kind, Layout
from ...protocol.messages import MemoryForStates
from ...runtime.lane import MOST_THREADS
from ...runtime.limits import Limits
from ...runtime.options import Settings
from ...runtime.rules import RULES
from .shard.bands import work_bytes
from .shard.merge import arrays_for, is_banded

SMALL_BYTES = 16 << 20  # up to this size, a span's values are simply copied for readers
COPIED_BYTES = 64 << 20  # of arrays, for the head of a checkpoint. A slice's copy is of about that size too
_CACHED_SHARE = 16  # of a span under a lossy codec, as in one part of so many
_TRANSIT_BYTES = 48 << 20  # uploads beyond those staged in memory: the credit, and what waits for the disk


class Footprint(NamedTuple):
    """Of one state on one shard."""

    span_bytes: int
    array_bytes: int  # the values, the remainder and the rule's memory
    work_bytes: int  # of the threads that step bands
    cache_bytes: int  # for older patches, and again for what slow readers are owed
    patch_bytes: int  # the largest, since the newest is always in memory

    @classmethod
    def of_sizes(cls, span_bytes: int, array_bytes: int, work_bytes: int, codec: Codec) -> "Footprint":
        if codec.lossless:
            return cls(span_bytes, array_bytes, work_bytes, span_bytes, span_bytes)
        cache_bytes = min(span_bytes, max(SMALL_BYTES, span_bytes // _CACHED_SHARE))
        # `auto` may choose q8, whatever the state's own codec.
        patch_bytes = max(each.size(span_bytes // 4, "float32") for each in (codec.patch_codec, Q8()))
        return cls(span_bytes, array_bytes, work_bytes, cache_bytes, patch_bytes)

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
        return cls.of_sizes(span_bytes, array_bytes, min(bands, MOST_THREADS) * most_work, settings.codec)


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
    checkpoint = min(arrays, min(2, len(states)) * COPIED_BYTES) * durable
    patches = sum(max(state.patch_bytes, state.cache_bytes) for state in states)
    readers = sum(state.cache_bytes for state in states)
    deltas = min(limits.staged_memory_bytes + _TRANSIT_BYTES, 2 * spans)  # small states never fill either
    work = max((state.work_bytes for state in states), default=0)
    return arrays + checkpoint + patches + readers + deltas + work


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
