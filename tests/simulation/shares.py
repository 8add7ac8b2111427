"""Which deltas may make up one round, and what each must count for."""

from itertools import product

import numpy as np

from .history import require


class Shares:
    """Of one state."""

    def __init__(self, fired):
        self._fired = fired
        self._tensors = {}  # by fragment
        self._cycles = {1}  # the numbers of fragments that were pushed
        self._publishes = []
        self._is_timed = False  # some worker has kept an interval of its own

    def hear(self, push):
        if not (push.replace or push.remainder):
            self._cycles.add(push.fragment.count if push.fragment else 1)
            self._is_timed |= not is_paced(push)

    def publish(self, version):
        self._publishes.append(version)

    def require_dealt_alike(self, fragment, tensors, everything):
        known = self._tensors
        require(known.setdefault(fragment, tensors) == tensors, "two workers dealt a fragment differently")
        parts = [names for other, names in known.items() if other.count == fragment.count]
        dealt = set().union(*parts)
        require(len(dealt) == sum(map(len, parts)), "a tensor is in two fragments")
        require((dealt == everything) == (len(parts) == fragment.count), "the fragments are not the state")

    def of_round(self, commit, pushes, weights):
        fragments = {push.fragment for push in pushes}
        ways = {fragment and fragment.count for fragment in fragments}
        require(len(ways) == len(fragments), "a round took two fragments of one way of cutting")
        self._fired["round of several cuts"] += len(ways) > 1
        given = [counted.share for counted in commit.deltas]
        for worths in self._worths(commit.version, pushes):
            counts = np.multiply(weights, worths)
            shares = np.minimum(worths, counts / counts.sum())
            if np.allclose(given, shares, rtol=1e-9, atol=0):
                self._fired["late delta"] += min(worths) < 1
                self._fired["shares below 1"] += shares.sum() < 0.999
                return shares
        return require(False, "a round's shares are not its deltas' weights, less what is late")

    def _worths(self, version, pushes):
        """Each way in which the leader may have seen the round: it knows who is there, and forgets."""
        lags = [self._lags(version, push) for push in pushes]
        for cycle, chosen in product(self._cycles, product(*lags)):
            yield [1 / (1 + (lag / cycle) ** 2) for lag in chosen]

    def _lags(self, version, push):
        if not is_paced(push):
            return {0}
        lag = version - 1 - push.computed_at
        # A publish does not make a delta later that was already waiting.
        published = sum(push.computed_at < other for other in self._publishes)
        return set(range(lag - published, lag + 1)) | ({0} if self._is_timed else set())


def is_paced(push):
    """Whether its worker leaves the interval to `auto`."""
    return bool(push.pace) and not (push.pace.given.every_steps or push.pace.given.every_seconds)
