"""Whom each version had to wait for, worked out from the log and the pushes."""

from collections import Counter
from dataclasses import dataclass, field

from syncline.protocol import messages as m

from .history import require
from .shares import is_paced

ENDLESS_GRACE = 1000.0  # longer than any run


@dataclass
class _Roll:
    options: m.Options
    pushes: dict = field(default_factory=dict)  # by member
    excused: set = field(default_factory=set)  # whose delta was refused in this round
    passed_over: Counter = field(default_factory=Counter)  # by member: rounds since its last
    is_paced: bool = False  # `auto` has had a say, and its rounds need not wait
    starved: set = field(default_factory=set)  # who has waited for a sampler's batches


class Attendance:
    def __init__(self, fired):
        self._fired = fired
        self._waiting = {}  # by sender: its newest push
        self._settled = {}  # by sender: the seq of its last delta that has a verdict
        self._taken = set()  # the fragments of the last version
        self._rolls = {}
        self._epoch = None
        self._lags = {}  # of each member whose last delta was dropped as stale

    def hear(self, push):
        if push.seq > self._settled.get(push.sender, 0):
            self._waiting[push.sender] = push
        for roll in self._rolls.values():
            roll.is_paced |= push.sender in roll.pushes and is_paced(push)

    def hear_of_a_wait_for_batches(self, sender):
        for roll in self._rolls.values():
            roll.starved.add(sender)

    def _settle(self, sender, seq):
        self._settled[sender] = seq
        if sender in self._waiting and self._waiting[sender].seq <= seq:
            del self._waiting[sender]

    def follow(self, logged):
        if logged.epoch != self._epoch:  # a leader that restarts counts pushes afresh
            self._epoch = logged.epoch
            self._lags.clear()
            for roll in self._rolls.values():
                roll.pushes = dict.fromkeys(roll.pushes, 0)
                roll.passed_over.clear()
        entry = logged.entry
        if isinstance(entry, m.Commit):
            self._note_turns(entry)
        elif isinstance(entry, m.Drop):
            self._settle(entry.receipt.sender, entry.receipt.seq)
        self._require_no_starving(entry)
        if isinstance(entry, m.Create) and entry.definition.options.grace == ENDLESS_GRACE:
            self._rolls[entry.state] = _Roll(entry.definition.options)
        elif (roll := self._rolls.get(getattr(entry, "state", None))) is None:
            return
        elif isinstance(entry, m.Join) and entry.name is not None:
            roll.pushes[entry.sender] = min(roll.pushes.values(), default=0)
        elif isinstance(entry, m.Leave):
            del roll.pushes[entry.sender]
        elif isinstance(entry, m.Drop):
            roll.excused.add(entry.receipt.sender)
        elif isinstance(entry, m.Commit) and entry.deltas and not entry.replace:
            senders = {delta.sender for delta in entry.deltas}
            if roll.options.mode == "rounds":
                self._require_everybody(roll, senders)
            elif roll.options.staleness is not None and not roll.starved:
                _count(roll, senders)

    def _note_turns(self, commit):
        self._taken = {self._waiting[delta.sender].fragment for delta in commit.deltas} - {None}
        for delta in commit.deltas:
            self._settle(delta.sender, delta.seq)

    def _require_everybody(self, roll, senders):
        """But for a worker whose fragment's turn has not come. That comes once in a cycle."""
        absent = roll.pushes.keys() - senders - roll.excused - roll.starved
        roll.excused.clear()
        roll.passed_over = Counter({sender: roll.passed_over[sender] + 1 for sender in absent})
        for sender in absent:
            fragment = self._waiting[sender].fragment if sender in self._waiting else None
            if roll.is_paced:
                self._fired["round that did not wait"] += sender not in self._waiting
                continue
            ways = {taken.count for taken in self._taken - {fragment}}
            require(fragment and fragment.count in ways, "a round closed without a live worker")
            require(roll.passed_over[sender] < fragment.count, "a fragment missed its turn")
            self._fired["fragment out of turn"] += 1

    def _require_no_starving(self, entry):
        """A worker that stays about as far behind as it was is slow, not away."""
        if isinstance(entry, m.Drop) and entry.receipt.text.endswith("versions behind"):
            lag = int(entry.receipt.text.split()[0])
            require(lag > 2 * self._lags.get(entry.receipt.sender, 0), "a slow worker is being starved")
            self._lags[entry.receipt.sender] = lag
        elif isinstance(entry, m.Leave):
            self._lags.pop(entry.sender, None)
        elif isinstance(entry, m.Commit):
            for delta in entry.deltas:
                self._lags.pop(delta.sender, None)


def _count(roll, senders):
    for sender in senders & roll.pushes.keys():
        # In lock-step a step's deltas still become versions one by one.
        lead = roll.pushes[sender] + 1 - min(roll.pushes.values())
        require(lead <= max(1, roll.options.staleness), "a worker ran further ahead than `staleness` allows")
        roll.pushes[sender] += 1
