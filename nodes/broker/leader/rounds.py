"""Membership, and the decision when deltas become a version."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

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
class _Held:
    weight: float
    since: float


class Schedule:
    """What the two modes share."""

    def __init__(self, settings: Settings) -> None:
        self._grace = settings.grace
        self.members: dict[int, Member] = {}
        self.held: dict[int, _Held] = {}  # complete deltas that are not yet a version, oldest first

    def join(self, sender: int, name: str) -> None:
        if sender not in self.members:
            self.members[sender] = Member(name, self._slowest_clock())

    def leave(self, sender: int) -> None:
        self.members.pop(sender, None)

    def offer(self, sender: int, weight: float, now: float) -> None:
        self.held[sender] = _Held(weight, now)
        if member := self.members.get(sender):
            if member.idle:
                member.clock = max(member.clock, self._slowest_clock())
            member.weight = weight
            member.idle = False

    def withdraw(self, sender: int) -> None:
        del self.held[sender]

    def excuse(self, sender: int, now: float) -> None:
        """The sender's delta was refused."""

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
    """A version closes when every live worker has pushed, or the grace has passed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._missing: set[int] = set()
        self._excused: dict[int, float] = {}  # for this round; a subset of the missing

    def join(self, sender: int, name: str) -> None:
        if sender not in self.members and sender not in self.held:
            self._missing.add(sender)
        super().join(sender, name)

    def leave(self, sender: int) -> None:
        super().leave(sender)
        self._stop_awaiting(sender)

    def offer(self, sender: int, weight: float, now: float) -> None:
        super().offer(sender, weight, now)
        self._stop_awaiting(sender)

    def withdraw(self, sender: int) -> None:
        super().withdraw(sender)
        if sender in self.members:
            self._missing.add(sender)

    def go_on_without(self, sender: int) -> None:
        super().go_on_without(sender)
        self._stop_awaiting(sender)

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
        if now < self.deadline():
            return []
        if now >= self._grace_ends():
            self._give_up_on_awaited()
        # fsum is exact, so the shares do not depend on the order of arrival.
        total = math.fsum(held.weight for held in self.held.values())
        shares = {sender: held.weight / total if total else 0.0 for sender, held in self.held.items()}
        self.held.clear()
        self._excused.clear()
        self._missing = {sender for sender, member in self.members.items() if not member.idle}
        return [shares]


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
