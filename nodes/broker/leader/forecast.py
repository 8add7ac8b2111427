"""How long each way of syncing would take to reach a good model. docs/choosing.md explains the numbers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from enum import Enum
from functools import cache
from operator import attrgetter, itemgetter

from ....protocol.codecs import Codec, make_codec
from ....protocol.fragments import Fragments
from ....protocol.messages import Given

MOST_CHOSEN_FRAGMENTS = 8
_LEAST_STEPS = 10  # in an interval; fewer gain nothing
_SYNC_SHARES = 0.03, 0.06, 0.12, 0.24  # of a worker's time that syncs may take
_WORTH_MORE_SYNCING = 0.15  # in log2 of the time. Time lost is certain, and steps saved are only forecast

# A run needs steps in proportion to a harmless interval plus its own, which lateness and rounding lengthen.
_HARMLESS_STEPS = 30
_HARMLESS_SHARE = 0.02  # of the steps so far: the longer a run, the less an interval matters
_LATENESS = 2.6  # doublings of the interval, for a patch that lands a whole interval late
CODEC_DOUBLINGS = {"n2": 0.45, "n3": 0.2, "q4": 0.08, "q8": 0.0}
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
    """Of one worker. All are in seconds."""

    step: float
    stride: float  # between two chances to sync
    sample: float
    latency: float  # of a round that carries nothing
    byte: float  # on the busiest link
    element: float  # of a sync's work on the training thread


class Team:
    """The workers that rounds would wait for. The slowest of each kind sets the pace."""

    def __init__(self, workers: Sequence[Speeds], samples_so_far: float) -> None:
        self.size = len(workers)
        self.fastest_step = min(worker.step for worker in workers)
        self.slowest = Speeds(*map(max, zip(*map(astuple, workers), strict=True)))
        self.samples_a_second = sum(1 / worker.sample for worker in workers)
        self.steps_so_far = samples_so_far / self.samples_a_second / self.fastest_step


@dataclass(frozen=True)
class Forecast:
    way: Way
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
        return [float(max(load.sum(), workers * load.max())) for load in self._fragments.loads(count)]

    def bytes_of(self, way: Way, workers: int, index: int | None = None, missed: int = 0) -> float:
        """Up and then down, of one part or of the average one.

        A worker that has `missed` versions downloads their patches too, or the state if that is smaller.
        """
        carried = self._carried(way.fragments, workers)
        elements = sum(carried) / len(carried) if index is None else carried[index]
        width = _both_ways(make_codec(way.codec) if way.codec else self._own)
        return max(1.0, elements * (width + min(missed * width / 2, 4 * way.fragments)))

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

    def forecast(self, way: Way, given: Given, team: Team, merge: float) -> Forecast:
        """At the best interval. `merge` is the seconds that the busiest shard takes for the whole state."""
        slowest = team.slowest
        parts = {
            Limit.LINKS: slowest.byte * self.bytes_of(way, team.size),
            Limit.LATENCY: slowest.latency,
            Limit.MERGE: merge / way.fragments,
        }
        slowest_part = max(parts, key=parts.__getitem__)
        transit = sum(parts.values())
        work = slowest.element * self.work_of(way.fragments)
        # A delta leaves, and a patch lands, only between steps.
        flight = max(slowest.stride, transit + slowest.stride / 2)
        waited = 0.0 if way.overlap else transit + (slowest.stride - team.fastest_step) / 2

        def at(slot: float, limit: Limit, waited: float) -> Forecast:
            interval = slot * way.fragments
            steps = interval / team.fastest_step
            late = min(1.0, flight / interval) if way.overlap else 0.0
            felt = steps * 2 ** (_LATENESS * late**1.5 + CODEC_DOUBLINGS.get(way.codec, 0.0))
            needed = _HARMLESS_STEPS + _HARMLESS_SHARE * team.steps_so_far + felt
            lost = (work + waited) / slot
            cost = math.log2(needed * (1 + lost)) - _TEAMWORK * math.log2(team.samples_a_second)
            cost += _WORTH_MORE_SYNCING * math.log2(max(1.0, lost / _SYNC_SHARES[0]))
            pause = max(0.0, slot - (flight if way.overlap else slowest.stride / 2))
            return Forecast(way, cost, interval, steps, pause, limit)

        if every := given.every_seconds or given.every_steps * slowest.step:
            slot = every / way.fragments
            waited = max(waited, transit - slot)
            return at(slot, slowest_part if waited > _SYNC_SHARES[0] * slot else Limit.GIVEN, waited)

        def spending(share: float) -> Forecast:
            bounds = [
                (max(slowest.stride, _LEAST_STEPS * team.fastest_step / way.fragments), Limit.COMPUTE),
                (flight if way.overlap else 0.0, slowest_part),
                ((work + waited) / share, Limit.SYNC_WORK if work > waited else slowest_part),
            ]
            return at(*max(bounds, key=itemgetter(0)), waited)

        return min(map(spending, _SYNC_SHARES), key=attrgetter("cost"))


@cache
def _both_ways(codec: Codec) -> float:
    """Bytes for each element."""
    count = 1 << 16
    return (codec.size(count, "float32") + codec.patch_codec.size(count, "float32")) / count
