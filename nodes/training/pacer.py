"""Which part of the model syncs next, how, and when. It is told the time, and has no clock."""

import logging
import math
from collections import deque
from statistics import median_low
from typing import NamedTuple

from msgspec import structs

from ...protocol.layout import MAX_MAGNITUDE
from ...protocol.messages import Fragment, Given, Occasion, Pace, SyncPlan
from .cadence import Cadence

log = logging.getLogger("syncline")

REPLICA_STEPS = 8  # DDP replicas compare their clocks once in this many steps
_FIRST_STEPS = 8  # that `auto` times before its first sync
_FIRST_FRAGMENTS = 4
_FIRST_CODEC = "n2"  # the link is not known yet
_OVERDUE_INTERVALS = 2  # training on for longer without a patch does more harm than waiting

_BEHIND = (
    "This worker's steps or link are so much slower than the others' that rounds do not wait for it, and its "
    "late deltas count for little. If it has data that the others lack, pass every= to join(): rounds then "
    "wait for all."
)


class Turn(NamedTuple):
    """One sync."""

    fragment: Fragment | None
    codec: str  # "" is the state's own
    overlap: bool
    occasion: Occasion = Occasion.DUE


class Pacer:
    """Follows what the script gave, and under `auto` the leader's plan for the rest.

    Given an interval in steps, a sync that is due waits for the last one. Otherwise a fragment, or any sync
    under `auto`, is put off until the last has arrived, or is overdue.
    """

    def __init__(self, given: Given, auto: bool, now: float) -> None:
        self.given = given
        self._auto = auto
        self._is_timed = bool(given.every_steps or given.every_seconds)
        self.cadence = Cadence(
            given.every_steps or (0 if self._is_timed else _FIRST_STEPS), given.every_seconds
        )
        self._most = 1  # fragments
        self._stride = 1
        self._plan: SyncPlan | None = None
        self._count = 1
        self._index = 0
        self._syncs = 0
        self._postpones = False
        self._overdue = math.inf
        self._was_behind = False
        # What `auto` measures:
        self.round_trip = 0.0
        self._began = now
        self._slot_began = now
        self._synced_seconds = 0.0  # in all
        self._slot_synced_seconds = 0.0
        self._work = 0.0  # of those, the ones that were not a wait
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._samples = 1.0
        self.cadence.restart(now)

    def join(self, most_fragments: int, free_codec: bool, version: int, now: float) -> None:
        self.given = structs.replace(self.given, codec=self.given.codec or not free_codec)
        self._most = min(most_fragments, self.given.every_steps or most_fragments)
        self._began = self._slot_began = now
        self._cut(
            self.given.fragments or (_FIRST_FRAGMENTS if self._auto and not self._is_timed else 1), version
        )
        self.cadence.restart(now, 0, self._count if self._is_timed else 1)

    def pin(self) -> None:
        """For DDP replicas, which may hear of a plan at different steps, but must sync at the same."""
        self._stride = REPLICA_STEPS
        self.given = structs.replace(self.given, fragments=self._count)

    def _cut(self, count: int, version: int) -> None:
        """Each version takes the next fragment, so this is most likely the others' next one too."""
        self._count = max(1, min(count, self._most))
        self._index = version % self._count

    # Steps

    def step(self, now: float, arrived: float) -> bool:
        """Count a step, and say whether a sync is due. `arrived` is when the last did; inf if it has not."""
        due = self.cadence.step(now)
        if not self._postpones:
            return due
        if arrived == math.inf:
            return now >= self._overdue
        return due if self._is_timed else now >= arrived + (self._plan.pause if self._plan else 0.0)

    @property
    def replicas_vote(self) -> bool:
        return not self.cadence.steps % REPLICA_STEPS or self.cadence.enough_steps()

    def spent(self, seconds: float, waited: float) -> None:
        """In a call that synced."""
        self._synced_seconds += seconds
        self._slot_synced_seconds += seconds
        self._work += max(0.0, seconds - waited)

    # Syncs

    def follow(self, plan: SyncPlan | None, version: int) -> None:
        """Between syncs."""
        if plan is None or plan is self._plan:
            return
        old = self._plan
        self._plan = plan
        if not self.given.fragments and plan.fragments != self._count:
            self._cut(plan.fragments, version)
        if old is None or (old.fragments, old.codec, old.overlap) != (
            plan.fragments,
            plan.codec,
            plan.overlap,
        ):
            log.info(
                "auto: a sync every %.3g s, in %d fragment(s), with codec %s and %s overlap; limited by %s",
                plan.interval,
                plan.fragments,
                plan.codec or "as the state has it",
                "with" if plan.overlap else "no",
                plan.limit,
            )
        if plan.behind and not self._was_behind:
            self._was_behind = True
            log.warning(_BEHIND)

    def turn(self, occasion: Occasion) -> Turn:
        """Unless it is just due, a sync takes the whole model, and is waited for."""
        given = self.given
        plan = self._plan
        codec = "" if given.codec or not self._auto else plan.codec if plan else _FIRST_CODEC
        if occasion is not Occasion.DUE:
            return Turn(None, codec, overlap=False, occasion=occasion)
        overlap = given.overlap
        if overlap is None:
            overlap = self._count > 1 or (plan.overlap if plan else self._auto and not self._is_timed)
        return Turn(Fragment(self._index, self._count) if self._count > 1 else None, codec, overlap)

    def pace(self, turn: Turn, samples: float, seq: int, transit: float, now: float) -> Pace | None:
        """For the delta that leaves now, with `samples` new ones. The last, `seq`, took `transit`."""
        if not self._auto:
            return None
        if steps := self.cadence.steps:
            self._step_seconds.append(max(0.0, now - self._slot_began - self._slot_synced_seconds) / steps)
            self._samples = min(samples / steps, MAX_MAGNITUDE)
        work = self._work
        self._work = self._slot_synced_seconds = 0.0
        self._slot_began = now
        return Pace(
            self.given,
            self._plan.number if self._plan else 0,
            turn.codec,
            turn.occasion,
            median_low(self._step_seconds or [0.0]),
            self._stride,
            self._samples,
            self.round_trip,
            max(0.0, 1 - self._synced_seconds / max(now - self._began, 1e-9)),
            seq,
            transit,
            work,
        )

    def left(self, now: float) -> None:
        """A delta has left, or was refused."""
        self._syncs += 1
        self._index = (self._index + 1) % self._count
        self.cadence.restart(now, self._syncs, self._count if self._is_timed else 1)
        self._postpones = not self.given.every_steps and (self._auto or self._count > 1)
        first = _FIRST_STEPS * max(self._step_seconds, default=0.0)
        interval = self.given.every_seconds or (self._plan.interval if self._plan else first)
        self._overdue = now + _OVERDUE_INTERVALS * interval
