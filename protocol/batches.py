"""Parts of a sampler's order. Place `epoch * size + n` is the nth index of that epoch's shuffle."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Annotated

from msgspec import Meta, Struct

END = 2**62  # of every order

Place = Annotated[int, Meta(ge=0, le=END)]
Stretch = tuple[Place, Place]  # the places from a start, and before a stop
Stretches = tuple[Stretch, ...]  # as `union` gives them: in order, none empty, and no two that touch


class Shuffle(Struct, frozen=True, array_like=True):
    """What fixes the order of every epoch."""

    size: Annotated[int, Meta(ge=1, le=END)]
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]

    def after(self, start: int, batches: int, batch_size: int) -> int:
        """Where so many batches end. None crosses from one epoch into the next."""
        rest = self.size - start % self.size
        if batches * batch_size < rest:
            return start + batches * batch_size
        epochs, more = divmod(batches - _whole(rest, batch_size), _whole(self.size, batch_size))
        return start + rest + epochs * self.size + more * batch_size

    def batches_in(self, stretch: Stretch, batch_size: int) -> int:
        start, stop = stretch
        first = min(stop - start, self.size - start % self.size)
        epochs, last = divmod(stop - start - first, self.size)
        return _whole(first, batch_size) + epochs * _whole(self.size, batch_size) + _whole(last, batch_size)


class Batches(Struct, frozen=True, array_like=True):
    shuffle: Shuffle
    stretches: Stretches = ()


def _whole(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def union(*parts: Iterable[Stretch]) -> Stretches:
    merged: list[Stretch] = []
    for start, stop in sorted(stretch for part in parts for stretch in part):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def common(few: Stretches, many: Stretches) -> Stretches:
    def overlaps(start: int, stop: int) -> Iterator[Stretch]:
        index = bisect_right(many, start, key=itemgetter(1))
        while index < len(many) and many[index][0] < stop:
            yield max(start, many[index][0]), min(stop, many[index][1])
            index += 1

    return tuple(overlap for start, stop in few if start < stop for overlap in overlaps(start, stop))


def without(whole: Stretches, part: Stretches) -> Stretches:
    edges = [0, *(edge for stretch in part for edge in stretch), END]
    return common(tuple(zip(edges[::2], edges[1::2], strict=True)), whole)


def samples_in(stretches: Stretches) -> int:
    return sum(stop - start for start, stop in stretches)
