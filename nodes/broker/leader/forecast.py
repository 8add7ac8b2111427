"""How long each way of syncing would take to reach a good model. docs/auto.md explains the numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache

from ....protocol.codecs import Codec, make_codec
from ....protocol.fragments import Fragments
from ....protocol.messages import Given

MOST_CHOSEN_FRAGMENTS = 8
_SYNC_SHARE = 0.03  # of a worker's time that syncs may take
_LEAST_STEPS = 10  # in an interval

# What slows learning is counted in doublings of the interval.
_DOUBLING = 0.3  # each multiplies the steps that are needed by 2 to this power
_HARMLESS_STEPS = 5
_LATENESS = 2.6  # for a patch that lands a whole interval late
CODEC_DOUBLINGS = {"n2": 0.66, "n3": 0.3, "q4": 0.12, "q8": 0.0}
_TEAMWORK = 0.85  # twice the samples a second are this many doublings of speed

_SYNC_ELEMENTS = 400_000  # a sync's fixed work on the training thread is that of so many elements


class Limit(Enum):
    COMPUTE = "the workers' own steps"
    LINKS = "the links"
    LATENCY = "the links' delay"
    MERGE = "the merge"
    SYNC_WORK = "the work of a sync on the workers"
    GIVEN = "the interval that was given"


@dataclass(frozen=True)
class Way:
    fragments: int
    codec: str
    overlap: bool


@dataclass(frozen=True)
class Speeds:
    """Of one worker, or the slowest of each kind in a team. All are in seconds."""

    step: float
    stride: float  # between two chances to sync
    sample: float
    latency: float  # of a round that carries nothing
    byte: float  # on the busiest link
    element: float  # of a sync's work on the training thread


@dataclass(frozen=True)
class Forecast:
    way: Way
    team: int  # how many workers the rounds wait for
    cost: float  # log2 of the time to a good model, less a constant
    interval: float
    steps: float  # of the fastest worker, in an interval
    pause: float  # from a patch's arrival to the next delta
    limit: Limit


class Forecaster:
    def __init__(self, fragments: Fragments, own: Codec) -> None:
        self._fragments = fragments
        self._own = own
        self._elements = float(fragments.loads(1).sum())
        self._carried = cache(self._busiest_link)

    def _busiest_link(self, count: int, workers: int) -> list[float]:
        """Elements each way, for each part. A worker sends all of it, and a shard takes its own from each."""
        return [max(load.sum(), workers * load.max()) for load in self._fragments.loads(count)]

    def bytes_of(self, way: Way, workers: int, index: int | None = None) -> float:
        """Up and then down, of one part or of the average one."""
        carried = self._carried(way.fragments, workers)
        elements = sum(carried) / len(carried) if index is None else carried[index]
        return max(1.0, elements * _both_ways(make_codec(way.codec) if way.codec else self._own))

    def work_of(self, fragments: int) -> float:
        """In elements."""
        return _SYNC_ELEMENTS + self._elements / fragments

    def ways(self, given: Given) -> Iterator[Way]:
        most = min(self._fragments.most, given.every_steps or self._fragments.most)
        counts = [min(most, given.fragments)] if given.fragments else range(1, most + 1)
        for count in counts[:MOST_CHOSEN_FRAGMENTS]:
            for overlap in (True, False) if given.overlap is None else (given.overlap,):
                # Parts are for hiding a sync, so nobody waits for one unless that was asked for.
                if overlap or count == 1 or (given.fragments and given.overlap is False):
                    yield from (
                        Way(count, codec, overlap) for codec in ([""] if given.codec else CODEC_DOUBLINGS)
                    )

    def forecast(self, way: Way, given: Given, team: Sequence[Speeds], merge: float) -> Forecast:
        """`merge` is the seconds that the busiest shard takes for the whole state."""
        step = min(worker.step for worker in team)
        stride = max(worker.stride for worker in team)
        parts = {
            Limit.LINKS: max(worker.byte for worker in team) * self.bytes_of(way, len(team)),
            Limit.LATENCY: max(worker.latency for worker in team),
            Limit.MERGE: merge / way.fragments,
        }
        transit = sum(parts.values())
        work = max(worker.element for worker in team) * self.work_of(way.fragments)
        shortest = max(stride, transit + stride / 2)  # a patch lands only between steps
        waited = 0.0 if way.overlap else transit + (stride - step) / 2
        bounds = {
            Limit.COMPUTE: max(stride, _LEAST_STEPS * step / way.fragments),
            Limit.SYNC_WORK: work / _SYNC_SHARE,
        }
        slowest_part = max(parts, key=parts.__getitem__)
        bounds[slowest_part] = shortest if way.overlap else (work + waited) / _SYNC_SHARE
        limit = max(bounds, key=bounds.__getitem__)
        if way.overlap and limit is slowest_part and transit < stride / 2:
            limit = Limit.COMPUTE
        slot = bounds[limit] if limit is not Limit.COMPUTE else max(bounds.values())
        if every := given.every_seconds or given.every_steps * max(worker.step for worker in team):
            slot = every / way.fragments
            waited = max(waited, transit - slot)
            limit = slowest_part if waited > _SYNC_SHARE * slot else Limit.GIVEN
        interval = slot * way.fragments
        late = min(1.0, shortest / interval) if way.overlap else 0.0
        doublings = math.log2(_HARMLESS_STEPS + interval / step) + _LATENESS * late**1.5
        doublings += CODEC_DOUBLINGS.get(way.codec, 0.0)
        samples = sum(1 / worker.sample for worker in team)
        cost = _DOUBLING * doublings + math.log2(1 + (work + waited) / slot) - _TEAMWORK * math.log2(samples)
        pause = max(0.0, slot - (shortest if way.overlap else stride / 2))
        return Forecast(way, len(team), cost, interval, interval / step, pause, limit)


@cache
def _both_ways(codec: Codec) -> float:
    """Bytes for each element."""
    count = 1 << 16
    return (codec.size(count, "float32") + codec.patch_codec.size(count, "float32")) / count
