"""A few hundred of the weights, and where they have been."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...adapters.base import Adapter, Arrays
from ...adapters.operations import Sample, positions

_TENSORS = 12
_VALUES = 384
_POINTS = 64

Picked = list[Any]  # a sample that may still be on a device


class WeightReader:
    """Reads the same places each time, from the arrays of a sync or from the model itself."""

    def __init__(self, adapter: Adapter, arrays: Arrays) -> None:
        self._adapter = adapter
        tensors = adapter.tensors()
        floats = adapter.operations.floats
        names = [name for name in adapter.weights if arrays[name].size and floats(tensors[name]) is not None]
        names = [names[index] for index in positions(len(names), _TENSORS)]
        self._count = _VALUES // max(1, len(names))
        self._places = {name: positions(arrays[name].size, self._count) for name in names}
        self._size = sum(map(len, self._places.values()))
        self._shapes = {name: tensors[name].shape for name in names}
        self.epsilon = max((adapter.operations.epsilon(floats(tensors[name])) for name in names), default=0.0)
        self.pick()  # so that a step finds the places on the device already

    def read(self, arrays: Arrays, earlier: Sample | None = None) -> Sample:
        """What a fragment's arrays lack is as it was `earlier`, or else comes from the model."""
        operations = self._adapter.operations
        values = np.empty(self._size) if earlier is None else earlier.copy()
        start = 0
        for name, places in self._places.items():
            own = values[start : start + len(places)]
            start += len(places)
            if name in arrays:
                np.copyto(own, arrays[name].flat[places], casting="unsafe")
            elif earlier is None:
                view = operations.floats(self._adapter.tensors()[name])
                own[:] = operations.fetch(operations.pick(view, self._count))
        return values

    def at_a_bound(self, values: Sample) -> NDArray[np.bool_]:
        """Which values clipping may have set: a tensor's least or greatest, of a size that others share."""
        ends = np.cumsum([len(places) for places in self._places.values()])
        parts = np.split(values, ends[:-1])
        extreme = np.concatenate([(part == part.min()) | (part == part.max()) for part in parts])
        _, which, counts = np.unique(abs(values), return_inverse=True, return_counts=True)
        return np.asarray(extreme & (counts[which] > 1))

    def pick(self) -> Picked | None:
        """Between syncs. It never waits for a device. None if the model is no longer the one that joined."""
        operations = self._adapter.operations
        tensors = self._adapter.tensors()
        picked = []
        for name, shape in self._shapes.items():
            view = operations.floats(tensors[name]) if name in tensors else None
            if view is None or tensors[name].shape != shape:
                return None
            picked.append(operations.pick(view, self._count))
        return picked

    def fetch(self, picked: Picked) -> Sample:
        return np.concatenate([np.empty(0), *map(self._adapter.operations.fetch, picked)])


@dataclass
class Interval:
    """What the script did to the model between two of syncline's looks."""

    start: Sample
    end: Sample
    steps: int
    change: Sample
    length: float


class History:
    """`intervals[-1].end` is where syncline last found the model, and `loaded` is where it left it."""

    def __init__(self, own: Sample) -> None:
        self.start_at(own)

    def start_at(self, own: Sample) -> None:
        self.joined = own
        self.loaded = own
        self.correction = np.zeros_like(own)  # what syncline added after the last interval
        self.intervals: deque[Interval] = deque(maxlen=8)
        self.points = [own]  # oldest first, and thinned out

    @np.errstate(all="ignore")
    def leave_at(self, loaded: Sample) -> None:
        self.loaded = loaded
        if self.intervals:
            self.correction = loaded - self.intervals[-1].end
        else:
            self.joined = loaded

    def interval_to(self, end: Sample, steps: int) -> Interval:
        change = end - self.loaded
        return Interval(self.loaded, end, steps, change, norm(change))

    def add(self, interval: Interval) -> None:
        self.intervals.append(interval)
        self.loaded = interval.end
        self.correction = np.zeros_like(interval.end)
        self.points += [interval.start, interval.end]
        if len(self.points) > _POINTS:
            del self.points[1 : _POINTS // 2 : 2]


def norm(values: Sample) -> float:
    return math.sqrt(values @ values)
