"""Whom each version had to wait for, worked out from the log alone."""

from dataclasses import dataclass, field

from syncline.protocol import messages as m

from .history import require

ENDLESS_GRACE = 1000.0  # longer than any run


@dataclass
class _Roll:
    options: m.Options
    pushes: dict = field(default_factory=dict)  # by member
    excused: set = field(default_factory=set)  # whose delta was refused in this round


class Attendance:
    def __init__(self):
        self._rolls = {}
        self._epoch = None
        self._lags = {}  # of each member whose last delta was dropped as stale

    def follow(self, logged):
        if logged.epoch != self._epoch:  # a leader that restarts counts pushes afresh
            self._epoch = logged.epoch
            self._lags.clear()
            for roll in self._rolls.values():
                roll.pushes = dict.fromkeys(roll.pushes, 0)
        entry = logged.entry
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
            _count(roll, {delta.sender for delta in entry.deltas})

    def _require_no_starving(self, entry):
        """A worker that stays about as far behind as it was is slow, not away."""
        if isinstance(entry, m.Drop) and entry.receipt.error == m.STALE:
            lag = int(entry.receipt.text.split()[0])
            require(lag > 2 * self._lags.get(entry.receipt.sender, 0), "a slow worker is being starved")
            self._lags[entry.receipt.sender] = lag
        elif isinstance(entry, m.Leave):
            self._lags.pop(entry.sender, None)
        elif isinstance(entry, m.Commit):
            for delta in entry.deltas:
                self._lags.pop(delta.sender, None)


def _count(roll, senders):
    if roll.options.mode == "rounds":
        require(roll.pushes.keys() <= senders | roll.excused, "a round closed without a live worker")
        roll.excused.clear()
    elif roll.options.staleness is not None:
        for sender in senders & roll.pushes.keys():
            # In lock-step a step's deltas still become versions one by one.
            lead = roll.pushes[sender] + 1 - min(roll.pushes.values())
            require(
                lead <= max(1, roll.options.staleness), "a worker ran further ahead than `staleness` allows"
            )
            roll.pushes[sender] += 1
