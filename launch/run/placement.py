"""Which hosts hold the shards, and when to think again. Pure: the rates come from `links.py`."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

Host = TypeVar("Host")

# A shard stays unless it would make rounds take this many times as long. Less could be noise.
MARGIN = 2.0
# In bits a second. Above this, a measurement tells more of a host's processor than of its link.
FASTEST = 2.5e9
# Added to every rate, since on the slowest links a few lost packets are much of a measurement.
SLACK = 100e3
# In mid-run, a link loses its shards only if it is this much slower than one that would get none.
HYSTERESIS = 1.5

QUICK_UPLOAD_SECONDS = 0.1  # quicker uploads leave nothing to gain
UPLOAD_CHANGE = 2.0
LEAST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 600.0
REST_PER_MOVE = 4.0  # times as long as it took, so that a link that keeps changing costs a fifth at most


class LinkWatch:
    """When to measure the links in mid-run. That fills them for a moment, so it needs a reason.

    The reason is that uploads take much longer or shorter than at the last measurement. Each one that finds
    nothing new doubles the pause before the next.
    """

    def __init__(self, now: float) -> None:
        self._since = now
        self._pause = LEAST_PAUSE_SECONDS
        self._rests_until = now
        self._usual = QUICK_UPLOAD_SECONDS

    def is_due(self, now: float, upload_seconds: float, any_slow: bool) -> bool:
        if now < max(self._since + self._pause, self._rests_until):
            return False
        seconds = max(upload_seconds, QUICK_UPLOAD_SECONDS)
        if not self._usual / UPLOAD_CHANGE < seconds < self._usual * UPLOAD_CHANGE:
            return True
        # Uploads show neither the link that a patch leaves by, nor a host with no worker and no shard.
        return now - self._since >= LONGEST_PAUSE_SECONDS and (any_slow or seconds > QUICK_UPLOAD_SECONDS)

    def measured(self, now: float, upload_seconds: float, has_news: bool) -> None:
        self.failed(now)
        self._usual = max(upload_seconds, QUICK_UPLOAD_SECONDS)
        if has_news:
            self._pause = LEAST_PAUSE_SECONDS

    def failed(self, now: float) -> None:
        self._since = now
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def moved(self, now: float, seconds: float) -> None:
        self._rests_until = max(self._rests_until, now) + REST_PER_MOVE * seconds


def all_seats(told: Sequence[int | None], lost: Collection[int]) -> list[int]:
    """Each broker's number in the log, given those that they have told. Empty while that is not certain.

    The leader is first. Heirs are blank, so those of lost brokers may take the untold numbers in any order.
    """
    seats = [0, *told[1:]]
    if any(seat is None and index not in lost for index, seat in enumerate(seats)):
        return []
    untold = (seat for seat in range(len(seats)) if seat not in seats)
    return [next(untold) if seat is None else seat for seat in seats]


def heir_host(loads: Mapping[Host, int], rates: Mapping[Host, float], slow: Collection[Host] = ()) -> Host:
    """Of the hosts that hold so many shards each, the one whose link bears another best."""
    return min(loads, key=lambda host: (host in slow, loads[host], -min(rates.get(host, FASTEST), FASTEST)))


def next_move(
    loads: Mapping[Host, int], takers: Collection[Host], slow: Collection[Host] = ()
) -> tuple[Host, Host] | None:
    """From which host to which a shard should go, if that empties a slow one or lightens the heaviest."""
    fast = [host for host in loads if host not in slow]
    if not (able := [host for host in fast if host in takers]):
        return None
    target = min(able, key=loads.__getitem__)
    stuck = [host for host in loads if host in slow and loads[host]]
    if stuck and len(fast) > 1:  # a log on one host alone would be lost with it
        return stuck[0], target
    source = max(fast, key=loads.__getitem__)
    return (source, target) if loads[source] - loads[target] > 1 else None


def slow_by_now(
    rates: Mapping[Host, float], workers: int, kept: Collection[Host], before: Collection[Host]
) -> list[Host]:
    """As `too_slow`, given the hosts that were so `before`. One near the bound stays on its side."""

    def is_far_too_slow(host: Host) -> bool:
        return host in too_slow({**rates, host: HYSTERESIS * rates[host]}, workers, kept)

    kept = [host for host in kept if host in rates]
    return [host for host in too_slow(rates, workers, kept) if host in before or is_far_too_slow(host)]


def too_slow(rates: Mapping[Host, float], workers: int, kept: Collection[Host] = ()) -> list[Host]:
    """The hosts that should hold no shard, slowest first. Those in `kept` hold one however slow they are.

    Each is held against the median, which a few bad measurements do not move. So at least half keep theirs.
    """

    def round_time(shards: int, rate: float) -> float:
        """A round need not wait for a slow worker, but it does for every shard."""
        deltas = 1 + max(workers - 2, 0) / shards
        return deltas / (min(rate, FASTEST) + SLACK)

    pace = min([statistics.median_high(rates.values()), *(rates[host] for host in kept)])
    slow = sorted((host for host in rates if rates[host] < pace), key=rates.__getitem__)
    while slow:
        others = len(rates) - len(slow)
        if round_time(others + 1, rates[slow[-1]]) > MARGIN * round_time(others, pace):
            break
        slow.pop()
    return slow
