"""Says how far long transfers have come. Short ones say nothing."""

import logging
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...protocol.status import TransferStatus

logger = logging.getLogger("syncline")

PAUSE_SECONDS = 5.0  # before the first line, and between lines
ROUTINE_SECONDS = 30.0  # before the first line of a sync, which on a slow link is under way most of the time
_RATE_BEATS = 16
_MOST_REPORTED = 16


class Headway(NamedTuple):
    key: Hashable  # the same while it is one transfer
    state: str
    activity: str
    bytes: int  # that are known to have arrived
    total_bytes: int
    is_routine: bool = False


@dataclass
class _Watched:
    speaks_at: float
    recent: deque[tuple[float, int]]  # time and bytes
    is_long: bool = False


class ProgressLog:
    """It is shown every transfer at each beat, and forgets one that is complete or is no longer shown."""

    def __init__(self) -> None:
        self._watched: dict[Hashable, _Watched] = {}

    def note(self, headways: Iterable[Headway], now: float) -> list[TransferStatus]:
        """Returns the long ones."""
        earlier = self._watched
        self._watched = {}
        long = []
        for headway in headways:
            if headway.bytes >= headway.total_bytes:
                continue
            silence = ROUTINE_SECONDS if headway.is_routine else PAUSE_SECONDS
            watched = earlier.get(headway.key) or _Watched(now + silence, deque(maxlen=_RATE_BEATS))
            self._watched[headway.key] = watched
            if watched.recent and headway.bytes < watched.recent[-1][1]:  # it began again on a new link
                watched.recent.clear()
            watched.recent.append((now, headway.bytes))
            then, before = watched.recent[0]
            rate = round((headway.bytes - before) / (now - then)) if now > then else 0
            status = TransferStatus(headway.state, headway.activity, headway.bytes, headway.total_bytes, rate)
            if now >= watched.speaks_at:
                watched.speaks_at = now + PAUSE_SECONDS
                watched.is_long = True
                logger.warning("State %r: %s.", headway.state, status.in_words())
            if watched.is_long:
                long.append(status)
        return long[:_MOST_REPORTED]
