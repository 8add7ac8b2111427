"""A state's latest patches on one shard, with which a reader that is behind needs no whole version."""

from collections import deque
from functools import partial

from ....runtime.lane import NEVER_INLINE, Lane
from .outbox import Outgoing, OutgoingPart, ReaderBudget

_MOST_PATCHES = 256


class Patches:
    """They are of consecutive versions up to the newest, and together no larger than the span.

    The newest is in memory, and more as far as `memory_bytes` allows. Older ones are parked, and kept only
    while a connected reader lacks them. A live patch takes no room, and goes with the next version.
    """

    def __init__(self, state: int, span_bytes: int, memory_bytes: int, budget: ReaderBudget) -> None:
        self._state = state
        self._span_bytes = span_bytes
        self._memory_bytes = memory_bytes
        self._budget = budget
        self._parked: deque[Outgoing] = deque()  # all older than the resident ones
        self._resident: deque[Outgoing] = deque()
        self._parked_bytes = 0
        self.resident_bytes = 0

    def __len__(self) -> int:
        return len(self._parked) + len(self._resident)

    def __contains__(self, patch: Outgoing) -> bool:
        return patch in self._resident

    def last(self, count: int) -> list[Outgoing] | None:
        """Oldest first. None unless all are there."""
        if not 0 <= count <= len(self):
            return None
        resident = [self._resident[-back] for back in range(min(count, len(self._resident)), 0, -1)]
        parked = [self._parked[-back] for back in range(count - len(resident), 0, -1)]
        return None if any(patch.lost for patch in parked) else parked + resident

    def add(self, patch: Outgoing, version: int, lane: Lane) -> None:
        if patch.is_live or (self._resident and self._resident[-1].is_live):
            self.clear(lane)
        self._resident.append(patch)
        self.resident_bytes += 0 if patch.is_live else patch.size
        while len(self) > 1 and (
            self._parked_bytes + self.resident_bytes > self._span_bytes or len(self) > _MOST_PATCHES
        ):
            self._drop_oldest(lane)
        if not self._parked and self.resident_bytes <= self._memory_bytes:
            return
        held = (outbox.versions.get(self._state, version) for outbox in self._budget.outboxes)
        wanted = max(1, version - min(held, default=version))
        while len(self) > wanted and (self._parked or self.resident_bytes > self._memory_bytes):
            self._drop_oldest(lane)
        while len(self._resident) > 1 and self.resident_bytes > self._memory_bytes:
            self._parked.append(oldest := self._resident.popleft())
            self.resident_bytes -= oldest.size
            self._parked_bytes += oldest.size
            lane.add(None, partial(self._park, oldest), NEVER_INLINE, partial(setattr, oldest, "parts"))

    def clear(self, lane: Lane) -> None:
        while len(self):
            self._drop_oldest(lane)

    def _drop_oldest(self, lane: Lane) -> None:
        if self._parked:
            self._parked_bytes -= self._parked.popleft().size
            return
        patch = self._resident.popleft()
        if patch.is_live:
            return
        self.resident_bytes -= patch.size
        if patch.uses and not self._budget.charge(patch):
            # By the time of the job, the readers of a patch that was only queued may all have had it.
            lane.add(
                None,
                lambda: self._park(patch) if patch.uses else [],
                NEVER_INLINE,
                partial(setattr, patch, "parts"),
            )

    def _park(self, patch: Outgoing) -> list[OutgoingPart]:
        return [self._budget.parked(part) for part in patch.parts if isinstance(part, bytes | memoryview)]
