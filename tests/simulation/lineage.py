"""Which syncs each version of a state holds, element by element, now that a refill may go back in time."""

from dataclasses import dataclass

import numpy as np

from .history import near, require


@dataclass
class _Sync:
    sender: int
    version: int
    weighted: np.ndarray


class Lineage:
    """It works from the contents that refills were seen to have, and shares no code with `gaps.py`."""

    def __init__(self):
        self._syncs = []
        self._last = {}  # by sender: the number of its newest sync
        self._missing = {}  # version -> {number of a sync: where that version lacks it}
        self._newest = {}
        self._owed = {}  # by sender: the number of a sync that it must send again
        self._sent_again = set()

    def commit(self, version, syncs, replace=False):
        """`syncs` has each sender's parameters, times its influence."""
        for sender, weighted in syncs.items():
            self._last[sender] = len(self._syncs)
            self._syncs.append(_Sync(sender, version, weighted))
        if replace:
            self._syncs = [_Sync(sync.sender, sync.version, 0 * sync.weighted) for sync in self._syncs]
            self._owed.clear()
        self._missing[version] = self._newest

    def refill(self, version, ancestors, members):
        """`ancestors` has, for each element, the version whose value it takes, or -1 if it stays."""
        missing = {}
        for number, sync in enumerate(self._syncs):
            before = self._newest.get(number, np.zeros(len(ancestors), bool))
            after = before.copy()
            for ancestor in set(ancestors.tolist()) - {-1}:
                there = self._missing[ancestor].get(number, np.zeros(len(ancestors), bool))
                after[ancestors == ancestor] = (there | (ancestor < sync.version))[ancestors == ancestor]
            if after.any():
                missing[number] = after
            if sync.sender in members and sync.weighted[after & ~before].any():
                require(self._last[sync.sender] == number, "a refill lost a sync that a survivor had landed")
                self._owed[sync.sender] = number
        self._missing[version] = self._newest = missing

    def send_again(self, sender, values):
        number = self._last[sender]
        require(number not in self._sent_again, "a lost sync was sent again twice")
        self._sent_again.add(number)
        sync = self._syncs[number]
        lacks = [each[number] for each in self._missing.values() if number in each]
        is_right = any(near(values, sync.weighted * where) for where in lacks) or not sync.weighted.any()
        require(is_right, "what was sent again is not what a refill lost")
        self._owed.pop(sender, None)

    def require_paid(self, sender):
        require(sender not in self._owed, "a survivor's sync was lost with a shard")
