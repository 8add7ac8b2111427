"""The processes that are one worker. Most workers are a single process."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class Together(Protocol):
    def __call__(self, call: str, work: Callable[[], T]) -> T:
        """All processes make this call. The head does the work, and all get its result, as msgpack has it."""


def _by_itself(call: str, work: Callable[[], Any]) -> Any:
    return work()


class Crew(NamedTuple):
    number: int = 0  # of this process. The head's is 0
    size: int = 1
    together: Together = _by_itself

    def share(self, places: range) -> range:
        """This process's part of a batch. All must take the step, so one that would get nothing repeats."""
        own = places[self.number * len(places) // self.size : (self.number + 1) * len(places) // self.size]
        return own or places[:1]
