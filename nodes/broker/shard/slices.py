"""How a large span is cut into slices, which a checkpoint writes one at a time.

A cut is always a place where shards could meet. So no merge of one slice reads another, and each can be
stored as of another point of the log. Stored states rest on the cuts, so they may not change.
"""

from collections.abc import Sequence

from ....protocol.layout import Tensor
from ....runtime.storage.disk import KeptArrays
from .merge import ROUNDS

SLICE_BYTES = 16 << 20  # of values: a slice ends at the first cut past these

Bounds = dict[int, tuple[int, int]]  # by tensor: the start and stop of a span, or of a slice


def slices_of(tensors: Sequence[Tensor], span: Bounds) -> list[Bounds]:
    slices: list[Bounds] = [{}]
    size = 0
    for index, bounds in span.items():
        tensor = tensors[index]
        for start, stop in tensor.chunks(*bounds):
            if size >= SLICE_BYTES and not (tensor.tile and start % tensor.band_size):
                slices.append({})
                size = 0
            slices[-1][index] = slices[-1].get(index, (start,))[0], stop
            size += (stop - start) * tensor.master.itemsize
    return slices


def views_of(part: Bounds, tensors: Sequence[Tensor], span: Bounds, arrays: KeptArrays) -> KeptArrays:
    """One slice of a span's arrays."""
    views: KeptArrays = {}
    for index, (start, stop) in part.items():
        origin = span[index][0]
        elements = slice(start - origin, stop - origin)
        bands = tensors[index].bands(elements.start, elements.stop)
        views[index] = {
            name: array[slice(bands.start, bands.stop) if name == ROUNDS else elements]
            for name, array in arrays[index].items()
        }
    return views


def chunks_in(part: Bounds, tensors: Sequence[Tensor]) -> set[tuple[int, int]]:
    """By tensor and start."""
    return {(index, start) for index, bounds in part.items() for start, _ in tensors[index].chunks(*bounds)}
