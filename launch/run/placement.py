"""Which hosts hold the shards. Pure: the rates come from `links.py`."""

import statistics
from collections.abc import Collection, Mapping
from typing import TypeVar

Host = TypeVar("Host")

# A shard stays unless it would make rounds take this many times as long. Less could be noise.
MARGIN = 2.0
# In bits a second. Above this, a measurement tells more of a host's processor than of its link.
FASTEST = 2.5e9
# Added to every rate, since on the slowest links a few lost packets are much of a measurement.
SLACK = 100e3


def heir_host(loads: Mapping[Host, int], rates: Mapping[Host, float]) -> Host:
    """Of the hosts that hold so many shards each, the one whose link bears another best."""
    return min(loads, key=lambda host: (loads[host], -min(rates.get(host, FASTEST), FASTEST)))


def next_move(loads: Mapping[Host, int], takers: Collection[Host]) -> tuple[Host, Host] | None:
    """From which host to which a shard should go, if that lightens the heaviest."""
    if not takers:
        return None
    source = max(loads, key=loads.__getitem__)
    target = min(takers, key=loads.__getitem__)
    return (source, target) if loads[source] - loads[target] > 1 else None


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
