"""Deals a sampler's batches to a state's workers, so that each counts once."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from ....protocol.batches import END, Batches, Shuffle, Stretch, Stretches, common, samples_in, union, without
from ....protocol.errors import MismatchError
from ....protocol.messages import Dealt, Done, Draw, Push
from ..ledger import StateRecord
from .roster import Roster
from .rounds import Schedule

_MOST_STRETCHES_TOLD = 32


@dataclass
class _KnownHand:
    heard: float
    stretches: Stretches = ()
    appetite: int = 0  # the samples that it last asked for


class BatchDealer:
    """Every place of the order is in just one of: the ledger's position, a held delta, a hand, or `_free`.

    Only the position is logged. A hand is what its worker last said that it holds, so a new leader learns
    the hands from those who return. No delta is held unless all its batches are in its sender's hand or
    free, so whatever else goes wrong, none counts twice.
    """

    def __init__(self, record: StateRecord, roster: Roster, schedule: Schedule, patience: float) -> None:
        """A worker that holds the last batches may be silent for `patience` seconds."""
        self._record = record
        self._roster = roster
        self._schedule = schedule
        self._patience = patience
        self._unheard = set(record.members)  # since this leader began
        self._draws: dict[int, tuple[Draw, float]] = {}  # unanswered, and since when
        self._hands: dict[int, _KnownHand] = {}
        self._shuffle: Shuffle | None = None
        self.start_over()

    def start_over(self) -> None:
        """From the ledger's position, with every hand void."""
        position = self._record.position
        self._shuffle = position.shuffle if position else self._shuffle
        self._free = without(((0, END),), self._counted)
        self._offered: dict[int, Stretches] = {}  # by sender, in a delta that is held
        self._ended_at = 0  # the furthest that a loop was told it had reached
        for hand in self._hands.values():
            hand.stretches = ()

    @property
    def _counted(self) -> Stretches:
        return self._record.position.stretches if self._record.position else ()

    # Hands

    def mismatch(self, shuffle: Shuffle) -> str | None:
        if not (self._record.position or self._hands or self._offered) or self._shuffle is None:
            self._shuffle = shuffle
        if shuffle == self._shuffle:
            return None
        whose = "was trained" if self._record.position else "has another worker"
        return (
            f"State {self._record.name!r} {whose} with a sampler of size {self._shuffle.size} and seed "
            f"{self._shuffle.seed}, but this one has size {shuffle.size} and seed {shuffle.seed}. Give every "
            "worker the whole data and the same seed, also after a restart. Other data needs another state: "
            "pass name= to join(), or start the run in a new --dir."
        )

    def declare(self, sender: int, holds: Batches, now: float) -> None:
        """The sender keeps these, as far as nobody else has them, and gives back the rest."""
        if not self.mismatch(holds.shuffle):
            hand = self._hands.setdefault(sender, _KnownHand(now))
            hand.heard = now
            available = union(self._free, hand.stretches)
            hand.stretches = common(union(holds.stretches), available)
            self._free = without(available, hand.stretches)

    def draw(self, draw: Draw, now: float) -> None:
        """`advance` answers it."""
        self._unpark(draw.sender)
        if text := self.mismatch(draw.holds.shuffle):
            return self._roster.tell(draw.sender, Done(draw.request, MismatchError.__name__, text))
        self.declare(draw.sender, draw.holds, now)
        self._hands[draw.sender].appetite = draw.batches * draw.batch_size
        self._draws[draw.sender] = draw, now

    # Deltas

    def admit(self, push: Push, now: float) -> bool:
        """Whether this delta may be held for a version. Its batches are then set aside."""
        if push.batches is None:
            return True
        if self.mismatch(push.batches.shuffle):
            return False
        self._take_back_offers()
        hand = self._hands.setdefault(push.sender, _KnownHand(now))
        hand.heard = now
        trained = union(push.batches.stretches)
        if unowned := without(trained, hand.stretches):
            if common(unowned, self._free) != unowned:
                return False
            self._free = without(self._free, unowned)
        hand.stretches = without(hand.stretches, trained)
        self._offered[push.sender] = trained
        return True

    def count(self, senders: Iterable[int]) -> Batches | None:
        """The batches of deltas that become a version now."""
        counted = union(*(self._offered.pop(sender, ()) for sender in senders))
        return Batches(self._shuffle, counted) if counted and self._shuffle else None

    def _take_back_offers(self) -> None:
        """Of deltas that are no longer held. They may be sent again."""
        for sender in self._offered.keys() - self._schedule.held.keys():
            if hand := self._hands.get(sender):
                hand.stretches = union(hand.stretches, self._offered.pop(sender))
            else:
                self._free = union(self._free, self._offered.pop(sender))

    # Dealing

    def advance(self, now: float, pushing: Container[int]) -> None:
        """Answer what can be answered. Rounds go on without those who are left waiting."""
        members = self._record.members.keys()
        if self._unheard:
            self._unheard = (self._unheard & members) - self._roster.senders.keys()
        if self._shuffle is None:
            return
        self._take_back_offers()
        for sender in self._hands.keys() - members:
            self._free = union(self._free, self._hands.pop(sender).stretches)
        for sender in list(self._draws):
            if sender not in self._hands or sender not in self._roster.senders:
                self._unpark(sender)
        if self._draws and not self._unheard:
            self._deal(self._shuffle)
            if self._draws and self._take_from_the_silent(now, pushing):
                self._deal(self._shuffle)
            self._end_loops()
        for sender in filter(self.is_waiting, self._draws):
            self._schedule.go_on_without(sender)

    def _deal(self, shuffle: Shuffle) -> None:
        for sender, (draw, _) in list(self._draws.items()):
            if not (free := common(((draw.start, draw.stop),), self._free)) and draw.waits:
                continue
            hand = self._hands[sender]
            wanted = min(draw.batches, self._fair_share(hand, samples_in(free)) // draw.batch_size or 1)
            dealt = []
            for start, stop in free:
                if wanted > 0:
                    dealt.append((start, min(stop, shuffle.after(start, wanted, draw.batch_size))))
                    wanted -= shuffle.batches_in(dealt[-1], draw.batch_size)
            self._free = without(self._free, tuple(dealt))
            hand.stretches = union(hand.stretches, dealt)
            self._answer(draw, tuple(dealt))

    def _fair_share(self, hand: _KnownHand, left: int) -> int:
        """Half of what it would get if all drew at their pace. So hands shrink, and run out together."""
        unknown = len(self._record.members) + self._roster.shortfall() - len(self._hands)
        appetites = sum(each.appetite or hand.appetite for each in self._hands.values())
        return left * hand.appetite // max(1, 2 * (appetites + unknown * hand.appetite))

    def _take_from_the_silent(self, now: float, pushing: Container[int]) -> bool:
        since = min(since for _, since in self._draws.values())
        stop = max(draw.stop for draw, _ in self._draws.values())
        taken: list[Stretch] = []
        for sender, hand in self._hands.items():
            if sender in self._draws or sender in pushing:
                hand.heard = now
            elif _first(hand.stretches) < stop and now >= max(since, hand.heard) + self._patience:
                taken += hand.stretches
                hand.stretches = ()
        if taken:
            self._free = union(self._free, taken)
            self._patience *= 2  # or workers whose steps take longer would rob each other for ever
        return bool(taken)

    def _end_loops(self) -> None:
        """A loop ends once all before its stop has counted, since whoever holds the rest may yet die.

        But a worker may wait with batches in its hand, which its loader has fetched ahead. Those go on as
        soon as they only wait for each other.
        """
        if not self._draws:
            return
        firsts = {sender: _first(hand.stretches) for sender, hand in self._hands.items()}
        busy = [first for sender, first in firsts.items() if sender not in self._draws]
        first_busy = min([*busy, *map(_first, self._offered.values())], default=math.inf)
        first_held = min(firsts.values())
        for sender, (draw, _) in list(self._draws.items()):
            if first_busy >= draw.stop and (firsts[sender] < draw.stop or first_held >= draw.stop):
                self._ended_at = max(self._ended_at, draw.stop)
                self._answer(draw, ())

    def _answer(self, draw: Draw, dealt: Stretches) -> None:
        self._unpark(draw.sender)
        told = self._counted[:_MOST_STRETCHES_TOLD]
        self._roster.tell(draw.sender, Dealt(draw.request, dealt, told, self._record.version))

    def _unpark(self, sender: int) -> None:
        if self.is_waiting(sender):
            self._schedule.await_again(sender)
        self._draws.pop(sender, None)

    # For others

    def is_waiting(self, sender: int) -> bool:
        return sender in self._draws and self._draws[sender][0].waits

    def holds_up_a_loop(self, member: int) -> bool:
        stop = max((draw.stop for draw, _ in self._draws.values()), default=0)
        return (
            member in self._hands
            and member not in self._draws
            and _first(self._hands[member].stretches) < stop
        )

    def uncounted(self) -> str | None:
        """A warning, if loops have ended although some of their batches never counted."""
        if not (missing := samples_in(without(((0, self._ended_at),), self._counted))):
            return None
        return (
            f"{missing} samples of the sampler of state {self._record.name!r} did not count: a worker was "
            "lost in its last steps, or no run.step() followed their batches. A resumed run draws them."
        )


def _first(stretches: Stretches) -> float:
    return stretches[0][0] if stretches else math.inf
