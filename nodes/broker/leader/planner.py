"""Measures a state's rounds under `auto`, and chooses how its workers sync."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median, median_low

from msgspec import structs

from ....protocol.fragments import Fragments
from ....protocol.messages import Given, Occasion, Pace, Push, SyncPlan
from ....runtime.options import Settings
from .forecast import CODEC_DOUBLINGS, Forecast, Forecaster, Limit, Speeds, Team, Way

_RECENT = 7  # rounds, whose median is believed
_ROUNDS_TO_JUDGE = 3
_WORTH_A_CHANGE = 0.05  # in log2 of the time; noise must not keep changing the plan
_MOST_TEAMS = 6  # that are tried
_LEAST_PATIENCE_SECONDS = 0.5
_FIRST_PATIENCE_STEPS = 8
_TINY_SECONDS = 1e-7

_MIXTURE = (
    "Some workers of this state leave the interval to auto=True and others keep their own, so every round "
    "waits for those. Call join() alike on every worker."
)


@dataclass
class _Committed:
    """What the leader knows of a delta. Its sender reports the rest with the next."""

    seq: int
    fragments: int
    bytes: float
    held: float  # seconds that it waited for its round


@dataclass
class _Measured:
    pace: Pace
    plan: int = 0  # the number of the last that it was sent
    last: _Committed | None = None
    byte: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    element: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))

    @property
    def speeds(self) -> Speeds:
        pace = self.pace
        step = max(pace.step, _TINY_SECONDS)
        sample = step / max(pace.samples, _TINY_SECONDS)
        # A round is four trips one way: to a shard, to the leader, and back.
        latency = 2 * pace.round_trip
        # The least work, since the first syncs also do what is done only once.
        return Speeds(step, step * pace.stride, sample, latency, median_low(self.byte), min(self.element))


class Planner:
    """Owns the measurements and the plan. Neither is logged: each delta says how it was made.

    `behind` are the workers for whom waiting would cost more than their samples give.
    """

    def __init__(
        self, fragments: Fragments, settings: Settings, free_codec: bool, merging: Callable[[], list[float]]
    ) -> None:
        self.forecast: Forecast | None = None
        self.behind: set[int] = set()
        self._forecaster = Forecaster(fragments, settings.codec)
        self._free_codec = free_codec and not settings.codec.lossless
        self._merging = merging
        self._workers: dict[int, _Measured] = {}
        self._timed: set[int] = set()  # workers that keep an interval of their own
        self._replicas: set[int] = set()  # of DDP, which must all land the same versions
        self._warned_of_a_mixture = False
        self._number = 0
        self._cycles = 0.0  # how often the whole state has been merged
        self._merged: deque[tuple[float, list[float]]] = deque(maxlen=16)  # cycles, each shard's seconds
        self._rounds_left = 1  # until the plan is judged again

    def hear(self, push: Push) -> str | None:
        """Gives a warning for the sender, if there is one."""
        if push.replace or push.remainder:
            return None
        if push.pace:
            self._measure(push.sender, push.pace)
        if push.pace is None or push.pace.given.every_steps or push.pace.given.every_seconds:
            self._timed.add(push.sender)
        if self._warned_of_a_mixture or not self._timed or self._workers.keys() <= self._timed:
            return None
        self._warned_of_a_mixture = True
        return _MIXTURE

    def _measure(self, sender: int, pace: Pace) -> None:
        worker = self._workers.setdefault(sender, _Measured(pace))
        worker.pace = pace
        if pace.stride > 1:
            self._replicas.add(sender)
        if (last := worker.last) and last.seq == pace.seq:
            fixed = 2 * pace.round_trip + self._merge_seconds / last.fragments
            transit = max(0.0, pace.transit - last.held)
            worker.byte.append(max(transit - fixed, transit / 10) / last.bytes)
            worker.element.append(pace.work / self._forecaster.work_of(last.fragments))
        worker.last = None

    def forget(self, sender: int) -> None:
        self.behind.discard(sender)
        self._timed.discard(sender)
        self._replicas.discard(sender)
        if self._workers.pop(sender, None):
            self._rounds_left = min(self._rounds_left, 1)
        if not self._workers:
            self.forecast = None

    def training_share(self, sender: int) -> float | None:
        return self._workers[sender].pace.training if sender in self._workers else None

    def sets_the_pace(self, push: Push) -> bool:
        """Whether rounds may leave slow workers behind."""
        given = push.pace.given if push.pace else None  # a sender that reconnects was forgotten
        return given is not None and not (self._waits_for_all or given.every_steps or given.every_seconds)

    @property
    def _waits_for_all(self) -> bool:
        return bool(self._timed or self._replicas)

    def patience(self, push: Push) -> float:
        """How long this delta's round waits for the last workers, once most have pushed."""
        if push.pace is None or push.pace.occasion is not Occasion.DUE:
            return math.inf
        if self.forecast is None:
            return max(_LEAST_PATIENCE_SECONDS, _FIRST_PATIENCE_STEPS * push.pace.step)
        return max(_LEAST_PATIENCE_SECONDS, self.forecast.interval / 2)

    def after_round(self, held: list[tuple[Push, float]], version: int, samples: float) -> list[SyncPlan]:
        """Takes the round's pushes with how long each waited, and the state before it. Gives the news."""
        count = 1
        for push, seconds in held:
            if push.pace and (worker := self._workers.get(push.sender)):
                index, count = structs.astuple(push.fragment) if push.fragment else (0, 1)
                codec = push.pace.codec if push.pace.codec in CODEC_DOUBLINGS else ""
                missed = max(0, version - push.computed_at)
                size = self._forecaster.bytes_of(Way(count, codec, True), len(held), index, missed)
                worker.last = _Committed(push.seq, count, size, max(0.0, seconds))
        self._cycles += 1 / count
        self._rounds_left -= 1
        if self._rounds_left <= 0:
            self._judge(samples)
        return [plan for push, _ in held if (plan := self._news_for(push))]

    def _news_for(self, push: Push) -> SyncPlan | None:
        """The plan, if this push's sender lacks it."""
        if not (push.pace and (chosen := self.forecast) and (worker := self._workers.get(push.sender))):
            return None
        # A sender that does not follow what it was sent may have lost that with its link.
        if worker.plan == self._number == push.pace.plan:
            return None
        worker.plan = self._number
        return self._plan_for(push.sender, chosen)

    def plan_for_joiner(self, sender: int) -> SyncPlan | None:
        """So that its first delta is cut like the others'. None unless the plan sets the pace."""
        return self._plan_for(sender, self.forecast) if self.forecast and not self._waits_for_all else None

    def _plan_for(self, sender: int, chosen: Forecast) -> SyncPlan:
        way = chosen.way
        return SyncPlan(
            sender,
            self._number,
            way.fragments,
            way.codec,
            way.overlap,
            chosen.interval,
            chosen.pause,
            chosen.limit.value,
            sender in self.behind,
        )

    @property
    def _merge_seconds(self) -> float:
        """For the whole state, on the busiest shard."""
        if len(self._merged) < 2:
            return 0.0
        cycles, before = self._merged[0]
        spent = max(then - first for first, then in zip(before, self._merged[-1][1], strict=True))
        return max(0.0, spent) / (self._merged[-1][0] - cycles)

    def _judge(self, samples: float) -> None:
        speeds = {sender: worker.speeds for sender, worker in self._workers.items() if worker.byte}
        if not speeds:
            return
        self._merged.append((self._cycles, self._merging()))
        given = self._given()
        merge = self._merge_seconds
        teams = [list(speeds)] if self._waits_for_all else _teams(speeds)
        options = []
        for senders in teams:
            team = Team([speeds[sender] for sender in senders], samples)
            ways = self._forecaster.ways(given)
            options += [(self._forecaster.forecast(way, given, team, merge), senders) for way in ways]

        def cost(option: tuple[Forecast, list[int]]) -> float:
            forecast, senders = option
            same_way = self.forecast is not None and forecast.way == self.forecast.way
            same_team = speeds.keys() - senders == self.behind
            return forecast.cost - _WORTH_A_CHANGE * (same_way + same_team)

        best, senders = min(options, key=cost)
        self._adopt(best, speeds.keys() - senders)
        # The least work counts, so one round can show that this limit has passed.
        is_by_work = best.limit is Limit.SYNC_WORK
        self._rounds_left = 1 if is_by_work else max(_ROUNDS_TO_JUDGE, best.way.fragments)

    def _adopt(self, best: Forecast, behind: set[int]) -> None:
        old = self.forecast
        slot = best.interval / best.way.fragments
        if (
            old is None
            or (old.way, old.limit, self.behind) != (best.way, best.limit, behind)
            or abs(old.pause - best.pause) > slot / 10
            or abs(old.interval - best.interval) > best.interval / 5
        ):
            self._number += 1
            self.forecast = best
            self.behind = behind

    def _given(self) -> Given:
        """What any worker's script fixes holds for all."""
        each = [worker.pace.given for worker in self._workers.values()]
        overlaps = [given.overlap for given in each if given.overlap is not None]
        return Given(
            max(given.every_steps for given in each),
            max(given.every_seconds for given in each),
            max(given.fragments for given in each),
            any(overlaps) if overlaps else None,
            not self._free_codec or any(given.codec for given in each),
        )


def _teams(speeds: dict[int, Speeds]) -> list[list[int]]:
    """All workers, and all but the slowest few, cut where the gaps are widest."""
    stride = median(worker.stride for worker in speeds.values())
    byte = median(worker.byte for worker in speeds.values()) or _TINY_SECONDS
    slowness = {sender: max(each.stride / stride, each.byte / byte) for sender, each in speeds.items()}
    order = sorted(speeds, key=slowness.__getitem__)
    gaps = {size: slowness[order[size]] / slowness[order[size - 1]] for size in range(1, len(order))}
    widest = sorted(gaps, key=gaps.__getitem__, reverse=True)[: _MOST_TEAMS - 1]
    return [order, *(order[:size] for size in widest if gaps[size] > 1.5)]
