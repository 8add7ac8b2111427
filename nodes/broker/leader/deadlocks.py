"""Workers that wait for each other across states, because each has several in one thread."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from ....protocol.messages import Blocked, Done
from ....runtime.host import Host
from .state import LedState

_LOOK_SECONDS = 0.02


class _Goal(Enum):
    ROUND = auto()
    END = auto()
    BATCHES = auto()  # of a sampler, that others hold


class _Wait(NamedTuple):
    """What some workers of a state wait for."""

    state: LedState
    goal: _Goal


class Remedy(IntEnum):
    """From the least harmful."""

    FLUSH = auto()  # a closing worker first pushes what its other runs have left
    GO_ON = auto()  # a worker trains on, and lands its sync later
    SKIP = auto()  # the rounds go on without a member, until it pushes
    END_WITHOUT = auto()  # the others finish without a member
    OUTWAIT = auto()  # the dealer takes back what a silent member holds, in its own time


class _Edge(NamedTuple):
    """`wait` needs `member`, whose thread is in `behind`."""

    wait: _Wait
    member: int
    behind: _Wait
    blocked: Blocked

    @property
    def remedy(self) -> Remedy:
        if self.blocked.can_go_on and self.behind.goal is _Goal.END:
            return Remedy.FLUSH
        if self.wait.goal is _Goal.BATCHES:
            return Remedy.OUTWAIT
        if self.wait.goal is _Goal.END:
            return Remedy.END_WITHOUT
        # A second run on one state is most likely left over, and will never push.
        return Remedy.GO_ON if self.blocked.can_go_on and self.behind != self.wait else Remedy.SKIP


class Deadlocks:
    """Breaks every circle of waits, and no other wait: without a circle, rounds are what they always were."""

    def __init__(self, host: Host, states: Mapping[int, LedState]) -> None:
        self._host = host
        self._states = states
        self._blocked: dict[int, tuple[LedState, Blocked]] = {}  # by sender
        self._is_looking = False

    def note(self, state: LedState, blocked: Blocked) -> None:
        self.forget(blocked.sender)
        if blocked.holds:
            self._blocked[blocked.sender] = state, blocked
            self._look_soon()

    def forget(self, sender: int) -> None:
        self._blocked.pop(sender, None)

    def _look_soon(self) -> None:
        if self._blocked and not self._is_looking:
            self._is_looking = True
            self._host.call_at(self._host.now() + _LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._is_looking = False
        if circular := _in_circles(list(self._edges())):
            first = min(circular, key=lambda edge: edge.remedy)
            for edge in circular:
                if (edge.remedy, edge.wait) == (first.remedy, first.wait):
                    self._break(edge)
            first.wait.state.advance()
        self._look_soon()

    def _edges(self) -> Iterator[_Edge]:
        awaited: dict[int, set[int]] = {}
        for sender, (own, blocked) in self._blocked.items():
            if (goal := _goal_of(own, sender)) is None:
                continue
            behind = _Wait(own, goal)
            for key, member in blocked.holds:
                if (state := self._states.get(key)) is None:
                    continue
                if key not in awaited:
                    awaited[key] = set(state.schedule.awaited() if state.schedule.held else ())
                if member in awaited[key]:
                    yield _Edge(_Wait(state, _Goal.ROUND), member, behind, blocked)
                if state.roster.holds_up_the_end(member):
                    yield _Edge(_Wait(state, _Goal.END), member, behind, blocked)
                if state.dealer.holds_up_a_loop(member):
                    yield _Edge(_Wait(state, _Goal.BATCHES), member, behind, blocked)

    def _break(self, edge: _Edge) -> None:
        if edge.remedy is Remedy.SKIP:
            edge.wait.state.schedule.go_on_without(edge.member)
        elif edge.remedy is Remedy.END_WITHOUT:
            edge.wait.state.roster.passed_over.add(edge.member)
        elif edge.remedy is not Remedy.OUTWAIT and edge.blocked.sender in self._blocked:
            self.forget(edge.blocked.sender)
            edge.behind.state.roster.tell(edge.blocked.sender, Done(edge.blocked.request))


def _goal_of(state: LedState, sender: int) -> _Goal | None:
    if sender in state.roster.finishing:
        return _Goal.END
    if sender in state.schedule.held:
        return _Goal.ROUND
    return _Goal.BATCHES if state.dealer.is_waiting(sender) else None


def _in_circles(edges: list[_Edge]) -> list[_Edge]:
    following: dict[_Wait, set[_Wait]] = defaultdict(set)
    for edge in edges:
        following[edge.wait].add(edge.behind)
    reached = {start: _reached(start, following) for start in {edge.behind for edge in edges}}
    return [edge for edge in edges if edge.wait in reached[edge.behind]]


def _reached(start: _Wait, following: Mapping[_Wait, set[_Wait]]) -> set[_Wait]:
    reached = {start}
    frontier = [start]
    while frontier:
        new = following[frontier.pop()] - reached
        reached |= new
        frontier += new
    return reached
