"""Runs that share a thread. While it waits in one of them, none of the others can push."""

import threading
import weakref
from collections.abc import Callable
from itertools import count

from ...runtime.system import at_fork
from ..worker.core import HoldUp
from ..worker.state import OpenState

# A run that this thread joined, but has not alone stepped, may be another thread's, which is just slow.
_DOUBT_SECONDS = 3.0

_all: "weakref.WeakValueDictionary[int, Sibling]" = weakref.WeakValueDictionary()
_numbers = count()
at_fork(after_in_child=_all.clear)  # a child keeps the thread's id, but none of its runs


class Sibling:
    """One joined run, as the other runs of its process see it. It belongs to the thread that last used it."""

    def __init__(self, state: OpenState, hand_over: Callable[[], None]) -> None:
        self.state = state.inflight.state
        self.sender = state.inflight.sender
        self.thread = threading.get_ident()
        self.users: set[int] = set()
        self._hand_over = weakref.WeakMethod(hand_over)
        self._number = next(_numbers)
        _all[self._number] = self

    def leave(self) -> None:
        _all.pop(self._number, None)

    def note_use(self) -> None:
        self.thread = threading.get_ident()
        self.users.add(self.thread)

    def others(self) -> list["Sibling"]:
        """Oldest first."""
        living = (reference() for reference in _all.valuerefs())
        return [other for other in living if other and other is not self and other.thread == self.thread]

    def _is_surely_its_threads(self) -> bool:
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith("syncline"))
        return self.users == {self.thread} or all(thread.ident == self.thread for thread in threads)

    def hold_up(self, can_go_on: bool) -> HoldUp | None:
        if not (others := self.others()):
            return None
        # Across states a wrong guess only matters in a circle of waits. On one state it splits a round.
        sure = [other for other in others if other.state != self.state or other._is_surely_its_threads()]
        return HoldUp(_ids(sure), _ids(others), _DOUBT_SECONDS, can_go_on)

    def push_the_others(self) -> None:
        """Of several runs on one state only the newest counts: an older one was most likely abandoned."""
        newest = {other.state: other for other in self.others() if other.state != self.state}
        for other in newest.values():
            if other._is_surely_its_threads() and (hand_over := other._hand_over()):
                hand_over()


def _ids(siblings: list[Sibling]) -> list[tuple[int, int]]:
    return [(sibling.state, sibling.sender) for sibling in siblings]
