"""Finds a delta that is far larger than its peers' and the recent ones. docs/training.md has the rules."""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from statistics import median_high
from typing import NamedTuple

from ....protocol.fragments import MOST_FRAGMENTS
from ....protocol.messages import Fragment, Push
from ....protocol.status import OutsizedStatus
from ..ledger import StateRecord

logger = logging.getLogger("syncline")

# A delta is outsized only beyond all of its kind's bounds. Against its peers:
_TIMES_PEERS = 10
_TIMES_LARGEST = 2  # a schedule that restarts, or a hard batch, goes back to what the run has had
_TIMES_WEIGHT = 0.25  # a warm-up grows by any factor, while it is too small to do harm
# Where most workers agree with it, or there is no other:
_AGREED_TIMES_LARGEST = 100
_AGREED_TIMES_WEIGHT = 10
_AGREED_REFUSALS = 3  # after which the growth is believed, unless the loss has grown too
_TIMES_LOSS = 10

_RECENT_CYCLES = 8
_SETTLING_CYCLES = 4
_MOST_PEERS = 16
_LEAD = 2  # how far beyond its peers one worker can raise what counts as usual
_UNCOUNTED = 1e-10  # samples. Below it a weight says nothing of the steps
_STUCK_SECONDS = 600.0
_STUCK_REFUSALS = 8
_LISTED = 8

_REMEDY = "Check its learning rate and its data."


class Stride(NamedTuple):
    """How far a delta moves the weight that it moves most, and the training behind that."""

    peak: float
    samples: float
    steps: float  # 0 if that is not known
    fragment: Fragment | None

    @classmethod
    def of(cls, push: Push, peak: float) -> "Stride":
        samples = push.weight if push.weight > _UNCOUNTED else 0.0
        steps = samples / push.pace.samples if push.pace and push.pace.samples > _UNCOUNTED else 0.0
        return cls(peak, samples, steps, push.fragment)

    def times_longer(self, other: "Stride") -> float:
        pairs = ((self.samples, other.samples), (self.steps, other.steps))
        return max([1.0, *(own / theirs for own, theirs in pairs if theirs)])


class Sanction(Enum):
    NAME = auto()  # it counts all the same
    RELOAD = auto()
    FAIL = auto()


class Verdict(NamedTuple):
    sanction: Sanction
    text: str  # for the worker; empty if it has been told often enough


@dataclass
class _Streak:
    """A sender's outsized deltas in a row."""

    count: int = 0
    against_peers: bool = False


class Guard:
    """Owns what is usual for a state's deltas. Only the largest so far is logged, and outlives the leader.

    Sizes come from the shards, which look for each delta's largest change anyway.
    """

    def __init__(self, record: StateRecord, typical_weight: Callable[[], float]) -> None:
        self.found: dict[str, OutsizedStatus] = {}  # by worker, the newest last
        self._record = record
        self._typical_weight = typical_weight
        self.start_anew()

    def start_anew(self) -> None:
        """The state has new values, or this leader is new."""
        self._latest: dict[int, Stride] = {}  # of each worker, refused or not; the newest last
        self._recent: deque[Stride] = deque(maxlen=_RECENT_CYCLES * MOST_FRAGMENTS)  # one for each version
        self._streaks: dict[int, _Streak] = {}
        self._has_a_past = bool(self._record.largest_change)
        self._stuck_since = math.inf

    def hear(self, sender: int, stride: Stride) -> None:
        self._latest.pop(sender, None)
        if stride.peak:
            self._latest[sender] = stride
        members = self._record.members
        if len(self._latest) > 2 * len(members):
            self._latest = {sender: each for sender, each in self._latest.items() if sender in members}
            self._streaks = {sender: each for sender, each in self._streaks.items() if sender in members}

    def note_version(self, strides: dict[int, Stride], cycle: int) -> float:
        """Returns its largest change if that is a new record, and otherwise 0."""
        self._stuck_since = math.inf
        sender = max(strides, key=lambda sender: strides[sender].peak, default=None)
        if sender is None or not (stride := strides[sender]).peak:
            return 0.0
        largest = self._record.largest_change
        if stride.peak > largest and (peers := self._peers(sender, stride, cycle)):
            # Or a worker that diverges by degrees would carry the bounds along.
            stride = stride._replace(peak=min(stride.peak, max(largest, _LEAD * peers)))
        self._recent.append(stride)
        return stride.peak if stride.peak > largest else 0.0

    # Judging

    def judge(self, push: Push, stride: Stride, name: str, cycle: int, now: float) -> Verdict | None:
        """When its round is due, so that its peers' deltas have been heard."""
        streak = self._streaks.pop(push.sender, None) or _Streak()
        if not streak.against_peers and stride.peak <= _TIMES_LARGEST * self._record.largest_change:
            return None
        times = self._times_peers(push.sender, stride, cycle, streak)
        streak.against_peers = bool(times)
        if not (times := times or self._times_largest(stride, cycle)):
            return None
        streak.count += 1
        self._streaks[push.sender] = streak
        is_believed = streak.count > _AGREED_REFUSALS and not (streak.against_peers or self._diverges(push))
        refused = push.pace is not None and not is_believed
        than = "its peers' and the recent ones" if streak.against_peers else "any earlier one"
        size = f"{times:,.0f}" if times < 1e6 else f"{times:.1e}"
        size += f" times as large as {than}"
        self._list(name, times, refused)
        if refused:
            return self._refusal(name, size, streak, now)
        why = (
            "It counts, since such deltas keep coming"
            if push.pace
            else "It counts; auto=True would refuse it"
        )
        if push.pace is None and streak.count.bit_count() > 1:
            return Verdict(Sanction.NAME, "")
        logger.warning("A delta of %r for state %r is %s. %s.", name, self._record.name, size, why)
        return Verdict(Sanction.NAME, f"This worker's delta is {size}. {why}. {_REMEDY}")

    def _refusal(self, name: str, size: str, streak: _Streak, now: float) -> Verdict:
        state = self._record.name
        if streak.count.bit_count() == 1:
            in_a_row = f", {streak.count} in a row" if streak.count > 1 else ""
            logger.warning("Refused a delta of %r for state %r%s: it is %s.", name, state, in_a_row, size)
        self._stuck_since = min(self._stuck_since, now)
        if now - self._stuck_since < _STUCK_SECONDS or streak.count < _STUCK_REFUSALS:
            return Verdict(Sanction.RELOAD, size)
        text = (
            f"For {_STUCK_SECONDS / 60:.0f} minutes every delta for state {state!r} has been refused, and "
            f"this one is {size}. Version {self._record.version} is unharmed. Lower the learning rate, or if "
            "such steps are meant, leave out auto=True."
        )
        return Verdict(Sanction.FAIL, text)

    def _times_peers(self, sender: int, stride: Stride, cycle: int, streak: _Streak) -> float:
        """0 if it is in line. A worker that is out of line stays so until it is like the others again."""
        if streak.against_peers:
            usual = self._peers(sender, stride, cycle, power=1) or self._usual(stride, cycle)
        else:
            peers = self._peers(sender, stride, cycle)
            usual = peers and max(peers, self._usual(stride, cycle))
        if not usual or stride.peak <= _TIMES_PEERS * usual:
            return 0.0
        is_harmful = streak.against_peers or stride.peak > _TIMES_WEIGHT * self._typical_weight()
        return stride.peak / usual if is_harmful else 0.0

    def _times_largest(self, stride: Stride, cycle: int) -> float:
        usual = max(self._record.largest_change, self._usual(stride, cycle))
        if not self._is_settled(cycle) or stride.peak <= _AGREED_TIMES_LARGEST * usual:
            return 0.0
        return stride.peak / usual if stride.peak > _AGREED_TIMES_WEIGHT * self._typical_weight() else 0.0

    def _is_settled(self, cycle: int) -> bool:
        """Whether every tensor has had a few deltas."""
        return self._has_a_past or len(self._recent) >= _SETTLING_CYCLES * cycle

    def _usual(self, stride: Stride, cycle: int) -> float:
        """The largest recent change of any fragment, had it as much training behind it."""
        recent = islice(reversed(self._recent), _RECENT_CYCLES * cycle)
        return max((each.peak * stride.times_longer(each) for each in recent), default=0.0)

    def _peers(self, sender: int, stride: Stride, cycle: int, power: int = 2) -> float:
        """Their median, or 0. A worker with n times the steps may also be n times as far into a warm-up."""
        is_settled = self._is_settled(cycle)
        peaks = (
            each.peak * stride.times_longer(each) ** power
            for other, each in reversed(self._latest.items())
            if other != sender
            and other in self._record.members
            and (is_settled or each.fragment in (None, stride.fragment))
        )
        return median_high(list(islice(peaks, _MOST_PEERS)) or [0.0])

    def _diverges(self, push: Push) -> bool:
        """A loss that is not finite does not arrive."""
        if not (recent := self._record.history.newest_losses(_RECENT_CYCLES)):
            return False
        worst = max(loss for _, loss in recent)
        return push.loss is None or not push.loss <= worst + _TIMES_LOSS * abs(worst)

    def _list(self, name: str, times: float, refused: bool) -> None:
        earlier = self.found.pop(name, None)
        count = 1 + (earlier.count if earlier else 0)
        self.found[name] = OutsizedStatus(name, self._record.version, times, refused, count)
        if len(self.found) > _LISTED:
            del self.found[next(iter(self.found))]
