"""Requests to roll a state back. Every shard first proves that it can read the version."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from ....protocol import messages as m
from ....protocol.errors import Error, StorageError, UnreachableError, UsageError
from ....runtime.host import Host
from ..peer import Peer
from .log import Log
from .rounds import listed


@dataclass
class _Inquiry:
    request: m.AskRollback
    peer: Peer
    links: list[Peer | None]  # to the further shards. An order is lost with its link
    answers: dict[int, str] = field(default_factory=dict)  # by shard: its problem, if it has one


class Rollbacks:
    """Owns the one request that is being checked. Until its entry is logged, nothing has changed."""

    def __init__(
        self, key: int, log: Log, host: Host, shards: Collection[int], commit: Callable[[m.Rollback], None]
    ) -> None:
        self._key = key
        self._log = log
        self._host = host
        self._shards = shards
        self._commit = commit
        self._record = log.ledger.states[key]
        self._inquiry: _Inquiry | None = None

    @property
    def is_checking(self) -> bool:
        return self._inquiry is not None

    def ask(self, peer: Peer, request: m.AskRollback) -> None:
        record = self._record
        if done := next((each for each in record.kept.rollbacks if each.id == request.id), None):
            return self._confirm(peer, request, done)
        if self._inquiry and self._inquiry.request.id == request.id:
            self._inquiry.peer = peer
            return
        try:
            if self._inquiry:
                raise UsageError(f"Another rollback of state {record.name!r} is under way. Wait for it.")
            self._require_possible(request, self._links())
        except Error as error:
            return self._refuse(peer, request, error)
        self._inquiry = _Inquiry(request, peer, self._links())
        self._log.order(m.Order(check=m.Check(self._key, request.to, request.id)))

    def _links(self) -> list[Peer | None]:
        return [follower.fed for follower in self._log.followers.values()]

    def _require_possible(self, request: m.AskRollback, links: list[Peer | None]) -> None:
        self._record.kept.require(self._record.name, request.to)
        if not all(link and link is now for link, now in zip(links, self._links(), strict=True)):
            absent = listed(self._log.absent_shards()) or "a shard"
            raise UnreachableError(
                f"A rollback needs every shard, and {absent} is down. Nothing was changed. "
                "Try again when it is back."
            )

    def hear(self, shard: int, checked: m.Checked) -> None:
        if self._inquiry and self._inquiry.request.id == checked.id:
            self._inquiry.answers[shard] = checked.text

    def advance(self) -> None:
        if (inquiry := self._inquiry) is None:
            return
        request = inquiry.request
        record = self._record
        try:
            for shard, problem in inquiry.answers.items():
                if problem:
                    raise unreadable_error(record.name, request.to, shard, problem)
            if inquiry.links != self._links() or request.to not in (v.version for v in record.kept.versions):
                self._require_possible(request, inquiry.links)
        except Error as error:
            return self.give_up(error)
        if inquiry.answers.keys() >= set(self._shards):
            self._inquiry = None
            rollback = record.rollback_to(self._key, request.to, request.id, self._host.unix_time())
            self._commit(rollback)
            self._confirm(inquiry.peer, request, rollback)

    def give_up(self, error: Error) -> None:
        if inquiry := self._inquiry:
            self._inquiry = None
            self._refuse(inquiry.peer, inquiry.request, error)

    def _confirm(self, peer: Peer, request: m.AskRollback, rollback: m.Rollback) -> None:
        self._log.then(partial(peer.channel.send, m.RollbackDone(request.request, rollback)))

    def _refuse(self, peer: Peer, request: m.AskRollback, error: Error) -> None:
        self._log.once_synced(
            partial(peer.channel.send, m.Done(request.request, type(error).__name__, str(error)))
        )


def unreadable_error(name: str, version: int, shard: int, problem: str) -> StorageError:
    return StorageError(
        f"Shard {shard} cannot read version {version} of state {name!r}. {problem} Nothing was changed. "
        "Choose another version."
    )
