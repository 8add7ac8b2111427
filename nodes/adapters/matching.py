"""Which of an optimizer's tensors are copies of which weights. It is judged on samples of their values."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, product
from typing import Any

import numpy as np

from .base import Adapter
from .holdings import Holding
from .operations import Sample

SAMPLED = 64
_CHANCE = 1e-6  # that unrelated values lie as close as a copy that has drifted
_ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)  # of the pieces of a flat buffer, in elements


class Likeness(IntEnum):
    SAME = 0  # up to casting
    NEAR = 1  # as slow weights are, or any average of the weights
    BLANK = 2  # both are zero, as a moment is at first
    UNLIKE = 3


@dataclass
class Match:
    held: Holding
    name: str  # of the weight
    start: int | None  # in a flat buffer
    likeness: Likeness
    size: int
    guessed: bool = False  # another weight was as like it, so their order decided


def size_of(tensor: Any) -> int:
    return math.prod(tensor.shape)


class Matcher:
    """Compares held tensors with the model as it is now, and with `joined`, its samples after `join`."""

    def __init__(
        self, adapter: Adapter, own: Mapping[str, Any], order: list[str], joined: Mapping[str, Sample]
    ) -> None:
        self._adapter = adapter
        self._operations = adapter.operations
        self._own = own
        self._joined = joined
        self._samples: dict[str, Sample] = {}
        views = {name: self._operations.floats(tensor) for name, tensor in own.items()}
        self.floats = {name: view for name, view in views.items() if view is not None and size_of(view)}
        self._pools = self._find_pools(order)
        self._memory = self._find_memory()

    def _find_pools(self, order: list[str]) -> list[list[str]]:
        """Names that a list of copies may stand for, likeliest first. It need not skip the untrained ones."""
        adapter = self._adapter
        names = [name for name in dict.fromkeys([*order, *self._own]) if name in self.floats]
        trained = {*adapter.weights, *adapter.excluded}
        pools = (set(adapter.weights), trained, {*trained, *adapter.frozen})
        return [[name for name in names if name in pool] for pool in pools]

    def _find_memory(self) -> dict[Hashable, tuple[list[int], list[int]]]:
        """For each device, where the model's tensors start, and how far those up to each one reach."""
        extents: dict[Hashable, list[tuple[int, int]]] = {}
        for device, start, end in map(self._operations.extent, self.floats.values()):
            extents.setdefault(device, []).append((start, end))
        return {
            device: ([start for start, _ in sorted(own)], list(accumulate((e for _, e in sorted(own)), max)))
            for device, own in extents.items()
        }

    def is_view_of_the_model(self, view: Any) -> bool:
        device, start, end = self._operations.extent(view)
        starts, reaches = self._memory.get(device, ([], []))
        return (before := bisect_left(starts, end)) > 0 and reaches[before - 1] > start

    def match(self, members: list[tuple[Holding, Any]]) -> Iterator[Match]:
        """For held tensors of one role, each with its floats: the weight that each is most like."""
        by_size: dict[int, list[tuple[Holding, Any]]] = {}
        for held, view in members:
            owner = held.place.owner
            if owner is None:
                by_size.setdefault(size_of(view), []).append((held, view))
            elif owner in self.floats and _fits(view, self.floats[owner]):
                yield self._compare(held, view, self._operations.sample(view, SAMPLED), owner)
        for size, group in by_size.items():
            pools = [[name for name in pool if size_of(self.floats[name]) == size] for pool in self._pools]
            names = next((pool for pool in pools if len(pool) >= len(group)), pools[-1])
            taken: set[str] = set()
            for held, view in group:
                if best := self._likest(held, view, names, taken):
                    taken.add(best.name)
                    yield best
                elif len(view.shape) == 1:
                    yield from self._pieces(held, view)

    def _likest(self, held: Holding, view: Any, names: list[str], taken: set[str]) -> Match | None:
        names = [name for name in names if name not in held.rivals and _fits(view, self.floats[name])]
        if not names:
            return None
        values = self._operations.sample(view, SAMPLED)
        distances = np.square(np.array([self._sample(name) for name in names]) - values).sum(1)
        nearest = [
            name for name, distance in zip(names, distances, strict=True) if distance == distances.min()
        ]
        best = self._compare(
            held, view, values, next((n for n in nearest if n not in taken), (nearest or names)[0])
        )
        best.guessed = len(nearest) > 1
        spare = best.name in taken and (best.guessed or best.likeness is not Likeness.SAME)
        return None if spare or best.likeness is Likeness.UNLIKE else best

    def _pieces(self, held: Holding, flat: Any) -> list[Match]:
        """The weights that fill a flat buffer, in the optimizer's order or its reverse."""
        compared: dict[tuple[int, str], Match] = {}
        for pool, direction, alignment in product(self._pools, (1, -1), _ALIGNMENTS):
            pieces = []
            end = 0
            for name in pool[::direction]:
                start = -(-end // alignment) * alignment
                stop = start + size_of(self.floats[name])
                if stop > len(flat) or name in held.rivals:
                    continue
                if (start, name) not in compared:
                    piece = flat[start:stop]
                    values = self._operations.sample(piece, SAMPLED)
                    compared[start, name] = self._compare(held, piece, values, name, start)
                if compared[start, name].likeness is not Likeness.UNLIKE:
                    pieces.append(compared[start, name])
                    end = stop
            if not compared:
                break
            padding = len(flat) - end
            if (
                pieces
                and padding < _ALIGNMENTS[-1]
                and not self._operations.sample(flat[end:], padding).any()
            ):
                return pieces
        return []

    def _sample(self, name: str) -> Sample:
        if name not in self._samples:
            self._samples[name] = self._operations.sample(self.floats[name], SAMPLED)
        return self._samples[name]

    def _compare(
        self, held: Holding, view: Any, values: Sample, name: str, start: int | None = None
    ) -> Match:
        operations = self._operations
        weight = self._sample(name)
        distance = math.dist(values, weight)
        rounding = max(operations.epsilon(view), operations.epsilon(self.floats[name]))
        if not values.any():
            likeness = Likeness.UNLIKE if weight.any() else Likeness.BLANK
        elif distance <= rounding * math.hypot(*weight):
            likeness = Likeness.SAME
        elif _is_near(distance, weight) or np.array_equal(values, self._joined.get(name, ())):
            likeness = Likeness.NEAR
        else:
            likeness = Likeness.UNLIKE
        if likeness <= Likeness.NEAR and (gradient := operations.gradient(self._own[name])) is not None:
            to_gradient = math.dist(values, operations.sample(gradient, SAMPLED))
            likeness = Likeness.UNLIKE if to_gradient <= 2 * distance else likeness
        return Match(held, name, start, likeness, size_of(view))


def _fits(view: Any, weight: Any) -> bool:
    return tuple(view.shape) in (tuple(weight.shape), (size_of(weight),))


def _is_near(distance: float, weight: Sample) -> bool:
    """The fewer the values, the closer they must be. Their mean is no evidence: many tensors are near 1."""
    spread = math.hypot(*(weight - weight.mean()))
    return distance < spread / 2 and (distance / spread) ** (len(weight) - 1) < _CHANCE
