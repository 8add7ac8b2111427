"""Membership, and the decision when deltas become a version."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ....protocol.messages import Fragment
from ....runtime.options import Settings

RETRY_SECONDS = 1.0  # how long a round still waits for a worker whose delta was refused

Shares = dict[int, float]  # one version: each sender's share of it


@dataclass
class Member:
    name: str
    clock: int
    weight: float | None = None  # of its latest delta
    lag: int = 0  # how many versions behind that delta was
    idle: bool = False  # it outlasted the grace or is in a deadlock, and is not waited for until it pushes


@dataclass
class Held:
    weight: float
    since: float
    fragment: Fragment | None = None
    patience: float = math.inf  # how long its round waits for the last workers, once half have pushed
    lag: int | None = None  # versions since its base, if that makes it count for less


class Schedule:
    """What the two modes share."""

    def __init__(self, settings: Settings) -> None:
        self._grace = settings.grace
        self.members: dict[int, Member] = {}
        self.held: dict[int, Held] = {}  # complete deltas that are not yet a version, oldest first
        self.cycle = 1  # how many versions it takes to sync every tensor

    def join(self, sender: int, name: str) -> None:
        if sender not in self.members:
            self.members[sender] = Member(name, self._slowest_clock())

    def leave(self, sender: int) -> None:
        self.members.pop(sender, None)

    def offer(self, sender: int, held: Held) -> None:
        self.held[sender] = held
        if held.fragment or held.patience < math.inf:
            self.cycle = held.fragment.count if held.fragment else 1
        self.await_again(sender)
        if member := self.members.get(sender):
            member.weight = held.weight

    def withdraw(self, sender: int) -> None:
        del self.held[sender]

    def discard(self, sender: int, now: float) -> None:
        """Unlike after `withdraw`, the version that is due goes on without this sender."""
        del self.held[sender]

    def is_due(self, now: float) -> bool:
        """Whether `due` may take what is held."""
        return True

    def excuse(self, sender: int, now: float) -> None:
        """The sender's delta was refused."""

    def leave_behind(self, senders: set[int]) -> None:
        """Wait for all members but these."""

    def restart_grace(self, now: float) -> None:
        for held in self.held.values():
            held.since = now

    def due(self, now: float) -> list[Shares]:
        """Take the versions that can be committed."""
        raise NotImplementedError

    def awaited(self) -> Iterable[int]:
        """The members that hold up the oldest delta."""
        raise NotImplementedError

    def deadline(self) -> float:
        return self._grace_ends()

    def _grace_ends(self) -> float:
        return next(iter(self.held.values())).since + self._grace if self.held else math.inf

    def _slowest_clock(self) -> int:
        return 0

    def go_on_without(self, sender: int) -> None:
        self.members[sender].idle = True

    def await_again(self, sender: int) -> None:
        if (member := self.members.get(sender)) and member.idle:
            member.clock = max(member.clock, self._slowest_clock())
            member.idle = False

    def _give_up_on_awaited(self) -> None:
        for sender in list(self.awaited()):
            self.go_on_without(sender)

    def awaited_names(self) -> list[str]:
        return sorted(self.members[sender].name for sender in self.awaited()) if self.held else []

    def blocker(self, now: float) -> str | None:
        if names := self.awaited_names():
            return f"waiting up to {max(0, self._grace_ends() - now):.0f} s for {listed(names)}"
        return None


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class Rounds(Schedule):
    """A version closes when every live worker has pushed, or the grace has passed.

    A version takes one fragment, and a delta of another is held until that one's turn. So a worker that is
    out of step holds up nobody, and is in step again after its turn.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._missing: set[int] = set()
        self._excused: dict[int, float] = {}  # for this round; a subset of the missing
        self._behind: set[int] = set()
        self._turns: dict[int, int] = {}  # the fragment that comes next, for each number of them
        self._expected = 0  # deltas that are held, of workers that are not behind
        self._patience = 0.0  # the longest among all that are held
        self._hurry_ends = math.inf

    def join(self, sender: int, name: str) -> None:
        if sender not in self.members and sender not in self.held:
            self._missing.add(sender)
        super().join(sender, name)

    def leave(self, sender: int) -> None:
        super().leave(sender)
        self._stop_awaiting(sender)

    def offer(self, sender: int, held: Held) -> None:
        super().offer(sender, held)
        self._stop_awaiting(sender)
        self._count(sender, held)

    def _count(self, sender: int, held: Held) -> None:
        self._expected += sender not in self._behind
        self._patience = max(self._patience, held.patience)
        if self._patience == math.inf:
            self._hurry_ends = math.inf
        elif self._hurry_ends == math.inf and self._expected >= len(self._missing):
            self._hurry_ends = held.since + self._patience

    def leave_behind(self, senders: set[int]) -> None:
        self._behind = senders
        if self._missing - senders:
            self._missing -= senders
            self._excused = {sender: end for sender, end in self._excused.items() if sender not in senders}

    def restart_grace(self, now: float) -> None:
        super().restart_grace(now)
        self._expected = 0
        self._patience = 0.0
        self._hurry_ends = math.inf
        for sender, held in self.held.items():
            self._count(sender, held)

    def _grace_ends(self) -> float:
        return min(super()._grace_ends(), self._hurry_ends) if self.held else math.inf

    def withdraw(self, sender: int) -> None:
        super().withdraw(sender)
        if sender in self.members:
            self._missing.add(sender)

    def go_on_without(self, sender: int) -> None:
        super().go_on_without(sender)
        self._stop_awaiting(sender)

    def await_again(self, sender: int) -> None:
        super().await_again(sender)
        if sender in self.members and sender not in self.held and sender not in self._behind:
            self._missing.add(sender)

    def _stop_awaiting(self, sender: int) -> None:
        self._missing.discard(sender)
        self._excused.pop(sender, None)

    def excuse(self, sender: int, now: float) -> None:
        if sender in self._missing:
            self._excused.setdefault(sender, now + RETRY_SECONDS)

    def awaited(self) -> Iterable[int]:
        return self._missing

    def deadline(self) -> float:
        if self.held and len(self._excused) == len(self._missing):
            return min(self._grace_ends(), max(self._excused.values(), default=-math.inf))
        return self._grace_ends()

    def due(self, now: float) -> list[Shares]:
        versions = []
        while self.is_due(now):
            if now >= self._grace_ends():
                self._give_up_on_awaited()
            versions.append(self._shares(self._take_turn()))
            self._open_round(now)
        return versions

    def _open_round(self, now: float) -> None:
        self._excused.clear()
        live = {sender for sender, member in self.members.items() if not member.idle}
        self._missing = (live - self._behind or live) - self.held.keys()
        self.restart_grace(now)

    def discard(self, sender: int, now: float) -> None:
        super().discard(sender, now)
        if not self.held:
            self._open_round(now)

    def is_due(self, now: float) -> bool:
        return now >= self.deadline()

    def _take_turn(self) -> dict[int, Held]:
        """Workers that cut the state differently cannot be in step, so each way of cutting has its turn."""
        waiting = {held.fragment for held in self.held.values() if held.fragment}
        soonest_last = sorted(waiting, key=lambda f: -((f.index - self._turns.get(f.count, 0)) % f.count))
        chosen = {fragment.count: fragment for fragment in soonest_last}
        self._turns |= {count: fragment.index + 1 for count, fragment in chosen.items()}
        taken = {}
        for sender, held in list(self.held.items()):
            if held.fragment is None or held.fragment == chosen[held.fragment.count]:
                taken[sender] = self.held.pop(sender)
            elif held.lag is not None:
                held.lag += 1
        return taken

    def _shares(self, deltas: dict[int, Held]) -> Shares:
        """A late delta loses worth with each interval, and is never more of a version than its worth."""
        worth = {sender: 1 / (1 + ((held.lag or 0) / self.cycle) ** 2) for sender, held in deltas.items()}
        weights = {sender: held.weight * worth[sender] for sender, held in deltas.items()}
        total = math.fsum(weights.values())  # exact, so the shares do not depend on the order of arrival
        return {sender: min(worth[sender], weights[sender] / total) if total else 0.0 for sender in deltas}


class Asynchronous(Schedule):
    """Each delta is a version, unless it would put its sender too far ahead."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._staleness = settings.staleness

    def _slowest_clock(self) -> int:
        return min((member.clock for member in self.members.values() if not member.idle), default=0)

    def _clocks(self) -> dict[int, int]:
        # A held delta counts: with staleness 0, all are released together once all have pushed.
        members = self.members.items()
        return {sender: member.clock + (sender in self.held) for sender, member in members if not member.idle}

    def awaited(self) -> Iterable[int]:
        oldest = self.members.get(next(iter(self.held))) if self.held else None
        if oldest is None or self._staleness is None:
            return []
        needed = oldest.clock + 1 - self._staleness
        return [sender for sender, clock in self._clocks().items() if clock < needed]

    def due(self, now: float) -> list[Shares]:
        ready = list(self.held)
        if ready and self._staleness is not None:
            if now >= self._grace_ends():
                self._give_up_on_awaited()
            bound = min(self._clocks().values(), default=0) + self._staleness
            ready = [
                sender for sender in ready if sender not in self.members or self.members[sender].clock < bound
            ]
            # The slowest go first, so that no version in between shows a lead beyond the bound.
            ready.sort(key=lambda sender: self.members[sender].clock if sender in self.members else 0)
        return [{sender: self._release(sender)} for sender in ready]

    def _release(self, sender: int) -> float:
        weight = self.held.pop(sender).weight
        total = sum(weight if member.weight is None else member.weight for member in self.members.values())
        if sender in self.members:
            self.members[sender].clock += 1
        else:
            total += weight
        return min(1.0, weight / total) if total else 0.0


def schedule_for(settings: Settings) -> Schedule:
    return Rounds(settings) if settings.mode == "rounds" else Asynchronous(settings)
