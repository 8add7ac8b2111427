"""Which versions of a state are kept, and when an old one makes way."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from ....protocol.messages import NO_VERSION, Forget, Keep, Keeping, Rollback, Shelved
from ....runtime.host import Host
from .log import Log

logger = logging.getLogger("syncline")

PAUSE_SECONDS = 60.0  # between kept versions, where the spacing is not given
REST_FACTOR = 50  # or this many times as long as the last took to write, if that is more
_BYTES_A_SECOND = 300e6  # until a write has been timed
_MOST_UNWRITTEN = 8


@dataclass(frozen=True)
class KeepFlags:
    """What is None stays as the directory has it."""

    count: int | None = None
    every: int | None = None


class Keeper:
    """Writes the state's Keeping, Keep and Forget entries.

    An old version is forgotten only once every shard has the newer ones on its disk. So a disk that is full
    costs the new version, and never an old one.
    """

    def __init__(
        self, key: int, log: Log, host: Host, shards: Collection[int], flags: KeepFlags, span_bytes: int
    ) -> None:
        self._key = key
        self._log = log
        self._host = host
        self._flags = flags
        self._record = log.ledger.states[key]
        self._kept = self._record.kept
        self._written = dict.fromkeys(shards, NO_VERSION)  # the newest that each shard has dealt with
        self._missing: dict[int, str] = {}  # by version, with the reason
        self._considered = NO_VERSION
        self._last = NO_VERSION  # that this leader has kept
        self._began = self._kept_at = host.now()
        # The version that a run resumes from is kept at once: its script may have been changed for the worse.
        self._write_seconds = span_bytes / _BYTES_A_SECOND if self._record.version == NO_VERSION else 0.0
        self.problem: str | None = None  # why the last version that was due is not kept

    @property
    def is_behind(self) -> bool:
        """Then commits wait, or those that nobody fetches would pile up behind the writes."""
        versions = self._kept.versions
        return len(versions) > _MOST_UNWRITTEN and versions[-_MOST_UNWRITTEN].version > self._newest_written

    @property
    def _newest_written(self) -> int:
        return min(self._written.values(), default=NO_VERSION)

    def consider(self) -> None:
        """Keep the newest version, if it is due."""
        version = self._record.version
        if version == self._considered or not self._log.durable or self._record.hollow:
            return
        self._considered = version
        self._follow_flags()
        kept = self._kept
        if (
            kept.count
            and self._is_due(version)
            and all(each.version != version for each in kept.versions[-1:])
        ):
            self._last = version
            self._kept_at = self._host.now()
            self._log.append(Keep(self._key))

    def _follow_flags(self) -> None:
        count = self._kept.count if self._flags.count is None else self._flags.count
        every = self._kept.every if self._flags.every is None else self._flags.every
        if (count, every) != (self._kept.count, self._kept.every):
            self._log.append(Keeping(self._key, count, every))

    def _is_due(self, version: int) -> bool:
        if self._kept.every:
            return version % self._kept.every == 0
        # Early on the pause doubles, so that a short run keeps something too.
        pause = max(min(PAUSE_SECONDS, self._kept_at - self._began), REST_FACTOR * self._write_seconds)
        is_writing = any(self._newest_written < each.version == self._last for each in self._kept.versions)
        return version > 0 and not is_writing and self._host.now() >= self._kept_at + pause

    def hear(self, shard: int, shelved: Shelved) -> None:
        if shard not in self._written:
            return
        if shelved.seconds:
            is_first = shelved.version > max(self._written.values())
            self._write_seconds = max(shelved.seconds, 0.0 if is_first else self._write_seconds)
        self._written[shard] = max(self._written[shard], shelved.version)
        for version in shelved.missing:
            self._missing[version] = shelved.text or f"Shard {shard} lacks its file."

    def tidy(self) -> None:
        """Forget what a shard lacks, and what has made way."""
        versions = [each.version for each in self._kept.versions]
        failed = [version for version in versions if version in self._missing]
        whole = [each for each in versions if each <= self._newest_written and each not in failed]
        if failed:
            self._complain(failed[-1])
        elif whole and whole[-1] == self._newest_written:
            self.problem = None
        self._missing.clear()
        spare = []
        while len(whole) > self._kept.count:
            spare.append(whole[0] if self._kept.every else least_missed(whole, self._kept.rollback))
            whole.remove(spare[-1])
        if failed or spare:
            self._log.append(Forget(self._key, failed + spare))

    def _complain(self, version: int) -> None:
        if (problem := self._missing[version]) != self.problem:
            text = "Version %d of state %r is not kept. %s Training goes on, and other kept versions stay."
            logger.warning(text, version, self._record.name, problem)
        self.problem = problem


def least_missed(versions: list[int], rollback: Rollback | None) -> int:
    """Trouble may be noticed after a minute or after a night, so the gaps are to grow with their age.

    First to go is what the last rollback left behind. The newest stays, and so does one that is at least a
    quarter of the run old.
    """
    if len(versions) == 1:
        return versions[0]
    if undone := [each for each in versions[:-1] if rollback and rollback.to < each < rollback.version]:
        return undone[-1]
    horizon = 2 * versions[-1] - versions[-2]  # about when the next is kept
    ages = [horizon - version for version in [0, *versions]]
    oldest_stays = len(versions) > 2 and ages[2] < ages[0] / 4
    return versions[min(range(oldest_stays, len(versions) - 1), key=lambda at: ages[at] / ages[at + 2])]
