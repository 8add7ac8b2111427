"""The leader's decisions for one state: who its workers are, and which deltas make each version."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ....protocol.errors import ProtocolError, RefusedError, UnreachableError
from ....protocol.layout import MAX_MAGNITUDE, Layout
from ....protocol.messages import (
    EXPIRED,
    NO_VERSION,
    STALE,
    Commit,
    Counted,
    Done,
    Drop,
    Finish,
    Join,
    Leave,
    Message,
    Order,
    Push,
    Receipt,
    Role,
    Serve,
    Staged,
    Waiting,
)
from ....runtime.host import Host
from ....runtime.options import resolve
from ..peer import Peer
from .log import Log
from .rounds import Shares, listed, schedule_for

START_SECONDS = 600.0  # how long workers that have not started are waited for
ABANDONED_SECONDS = 60.0  # how long shards keep part of a delta whose sender has gone
STALE_ROUNDS = 16
_EXPLAIN_SECONDS = 10.0
_LOSSES = 200


@dataclass
class Sender:
    """One opening of a state, on one connection."""

    id: int
    peer: Peer
    role: Role
    state: "LedState"
    seat: str = ""
    finished: bool = False
    since: float = 0.0
    pushes: int = 0
    samples: float = 0.0
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=16))  # time, samples


@dataclass
class _Offer:
    """A delta on its way to a verdict. It is whole once it has its Push and all owners have staged it."""

    seq: int
    touched: float
    push: Push | None = None
    staged: dict[int, bool] = field(default_factory=dict)  # shard -> whether it replaces


class LedState:
    def __init__(
        self, key: int, log: Log, host: Host, liveness: float, changed: Callable[[int], None]
    ) -> None:
        self.key = key
        self._log = log
        self._host = host
        self._liveness = liveness
        self._changed = changed
        self.record = log.ledger.states[key]
        self.settings = resolve(self.record.definition.options)
        self.layout = Layout(self.record.definition.tensors, log.ledger.shards)
        self.schedule = schedule_for(self.settings)
        self.senders: dict[int, Sender] = {}
        self.losses: deque[tuple[int, float]] = deque(maxlen=_LOSSES)
        self.stopping = False
        self._offers: dict[int, _Offer] = {}
        self._finishing: dict[int, tuple[Finish, float]] = {}
        self._alarm = math.inf
        self._gated = True
        self._vacant: dict[tuple[str, int], float] = {}  # by run and rank: when it is no longer expected
        self._explained = self._active = host.now()  # active: of the last arrival, version or finish
        # After a restart the old members are waited for, so that the open round has the same deltas.
        self._absent = dict.fromkeys(self.record.members, host.now() + liveness)
        for sender, name in self.record.members.items():
            self.schedule.join(sender, name)

    def _tell(self, sender: int, message: Message) -> None:
        if sender in self.senders:
            self._log.then(partial(self.senders[sender].peer.channel.send, message))

    # Membership

    def attach(self, sender: Sender) -> None:
        self.senders[sender.id] = sender
        hello = sender.peer.hello
        record = self.record
        sender.since = self._host.now()
        self._active = sender.since if sender.role == "worker" else self._active
        sender.recent.append((sender.since, 0.0))
        self._absent.pop(sender.id, None)
        if sender.role == "worker" and sender.id not in record.members:
            if hello.run and hello.run != record.run:
                for left_over in list(self._absent):
                    self._leave(left_over)
            # A restarted worker takes its old seat again; a second worker of one process needs its own.
            seat = f"{hello.run}/{hello.rank}"
            if not hello.run or any(
                other.seat == seat for other in self.senders.values() if other.peer.hello.pid == hello.pid
            ):
                seat = str(sender.id)
            sender.seat = seat
            self._vacant.pop((hello.run, hello.rank), None)
            self._log.append(Join(self.key, sender.id, hello.name, hello.run, seat))
            self.schedule.join(sender.id, hello.name)
            self._changed(self.key)
            self.advance()
        elif sender.role == "publisher" and sender.id not in record.receipts:
            self._log.append(Join(self.key, sender.id, None, "", ""))

    def detach(self, sender: Sender, *, clean: bool, returning: bool = False) -> None:
        del self.senders[sender.id]
        self._finishing.pop(sender.id, None)
        if sender.id in self.record.members:
            if returning:
                self._absent[sender.id] = self._host.now() + self._liveness
                return
            hello = sender.peer.hello
            # Its launcher may restart it, or has already: the new process can arrive before this news.
            others = (other.peer.hello for other in self.senders.values() if other.role == "worker")
            if not clean and not (
                hello.run and any((o.run, o.rank) == (hello.run, hello.rank) for o in others)
            ):
                self._vacant[hello.run, hello.rank] = self._host.now() + self._liveness
            self._leave(sender.id)
        self.advance()

    def _leave(self, sender: int) -> None:
        self._absent.pop(sender, None)
        if sender in self.record.members:
            self._log.append(Leave(self.key, sender))
            self.schedule.leave(sender)
            self._changed(self.key)

    def finish(self, sender: Sender, finish: Finish) -> None:
        sender.finished = True
        self._active = self._host.now()
        self._leave(sender.id)
        if finish.peers:
            self._finishing[sender.id] = (finish, self._host.now() + START_SECONDS)
        else:
            self._tell(sender.id, Done(finish.request))
        self.advance()

    @property
    def has_creator(self) -> bool:
        return any(sender.role != "observer" for sender in self.senders.values())

    @property
    def _vacant_until(self) -> float:
        return max(self._vacant.values(), default=0.0)

    @property
    def ended(self) -> bool:
        quiet = not self.record.members and self._host.now() >= self._vacant_until
        return quiet and bool(self.record.seats) and not self._shortfall()

    def _shortfall(self, peers: int = 0) -> int:
        """How many workers have yet to start."""
        wanted = max(peers, self.settings.workers if self.record.version < 1 else 0)
        return 0 if self.stopping else max(0, wanted - len(self.record.seats))

    # Deltas

    def push(self, sender: Sender, push: Push) -> None:
        record = self.record
        if sender.role == "observer" or not all(owner in self.layout.spans for owner in push.owners):
            raise ProtocolError("A push came from an observer, or named a shard that has no share.")
        if push.replace and set(push.owners) != set(self.layout.spans):
            raise ProtocolError("New values must go to every shard.")
        if record.settled(push.sender, push.seq):
            self._answer(push, record.receipts[push.sender])
            if serves := self._serves(push) if not record.receipts[push.sender].error else []:
                self._log.order(Order(None, serves))
            return
        if (offer := self._offer(push.sender, push.seq)) is None:
            return
        offer.push = push
        if push.sender in self.schedule.held:
            return
        lag = STALE_ROUNDS * (max(1, len(record.members)) if self.settings.mode == "async" else 1)
        if not 0 <= push.weight <= MAX_MAGNITUDE:
            text = f"A delta's weight must be from 0 to {MAX_MAGNITUDE:g}, not {push.weight}."
            self._refuse(push.sender, RefusedError.__name__, text)
        elif record.version == NO_VERSION and not push.replace:
            self._refuse(push.sender, RefusedError.__name__, "The state has no values yet to add a delta to.")
        elif push.computed_at != NO_VERSION and record.version - push.computed_at > lag:
            self._refuse(push.sender, STALE, f"{record.version - push.computed_at} versions behind")
        else:
            self._consider(push.sender)

    def staged(self, shard: int, staged: Staged) -> None:
        if self.record.settled(staged.sender, staged.seq):
            return
        if (offer := self._offer(staged.sender, staged.seq)) is None or staged.sender in self.schedule.held:
            return
        if staged.error:
            return self._refuse(staged.sender, staged.error, staged.text)
        offer.staged[shard] = staged.replace
        self._consider(staged.sender)

    def _offer(self, sender: int, seq: int) -> _Offer | None:
        offer = self._offers.setdefault(sender, _Offer(seq, self._host.now()))
        return offer if offer.seq == seq else None

    def skip(self, sender: int) -> None:
        self.schedule.excuse(sender, self._host.now())
        self.advance()

    def _consider(self, sender: int) -> None:
        offer = self._offers[sender]
        if (push := offer.push) is None or any(owner not in offer.staged for owner in push.owners):
            return
        if any(offer.staged[owner] != push.replace for owner in push.owners):
            self._refuse(sender, ProtocolError.__name__, "A push and its parts disagree.")
        elif push.replace:
            publisher = sender in self.senders and self.senders[sender].role == "publisher"
            first = 0 if self.record.version == NO_VERSION and not publisher else 1
            self._commit([{sender: 1.0}], max(first, self.record.version + 1))
        else:
            self.schedule.offer(sender, push.weight, self._host.now())
            self.advance()

    def _refuse(self, sender: int, error: str, text: str) -> None:
        receipt = Receipt(sender, self._offers.pop(sender).seq, NO_VERSION, error, text)
        self._log.append(Drop(self.key, receipt))
        self._tell(sender, receipt)
        if error != EXPIRED:
            self.skip(sender)

    def _serves(self, push: Push) -> list[Serve]:
        sender = self.senders.get(push.sender)
        return [Serve(sender.peer.hello.client, self.key, push.fetch)] if sender and push.fetch else []

    def _answer(self, push: Push, receipt: Receipt) -> None:
        # A Begin in answer to the push's fetch is proof of the commit, and saves a message.
        if receipt.error or not push.fetch:
            self._tell(push.sender, receipt)

    def _commit(self, versions: list[Shares], version: int) -> None:
        serves: list[Serve] = []
        for shares in versions:
            pushes = [push for sender in shares if (push := self._offers.pop(sender).push)]
            deltas = [Counted(push.sender, push.seq, shares[push.sender], push.owners) for push in pushes]
            weight = self.record.weight + math.fsum(push.weight for push in pushes)
            serves += [serve for push in pushes for serve in self._serves(push)]
            commit = Commit(self.key, version, weight, pushes[0].replace, deltas)
            self._log.append(commit, serves if shares is versions[-1] else None)
            for push in pushes:
                self._answer(push, Receipt(push.sender, push.seq, version))
            self._tally(pushes, version)
            version += 1
        self._active = self._host.now()
        self._changed(self.key)

    def _tally(self, pushes: list[Push], version: int) -> None:
        losses = 0.0
        weights = 0.0
        for push in pushes:
            if not push.replace and (sender := self.senders.get(push.sender)):
                sender.pushes += 1
                sender.samples += push.weight
                sender.recent.append((self._host.now(), sender.samples))
            if push.loss is not None and math.isfinite(push.loss * push.weight):
                losses = losses + push.loss * push.weight
                weights = weights + push.weight
        if weights and math.isfinite(losses / weights):
            self.losses.append((version, losses / weights))

    # Time

    def advance(self) -> None:
        """Commit what is due, release those who have finished, and set the next alarm."""
        now = self._host.now()
        if not self._shortfall():
            if self._gated:
                self._gated = False
                self.schedule.restart_grace(now)
            if versions := self.schedule.due(now):
                self._commit(versions, self.record.version + 1)
            if (deadline := self.schedule.deadline()) < self._alarm:
                self._alarm = deadline
                self._host.call_at(deadline, self._ring)
        if self._finishing and now >= self._vacant_until and self._others_are_done(now):
            for sender, (finish, deadline) in list(self._finishing.items()):
                if not self._shortfall(finish.peers) or now >= deadline:
                    del self._finishing[sender]
                    self._tell(sender, Done(finish.request))

    def _others_are_done(self, now: float) -> bool:
        """Workers that answer but no longer push are given up on, as in a round."""
        stuck = not self._offers and now >= self._active + max(self.settings.grace, self._liveness)
        return stuck or not self.record.members

    def _ring(self) -> None:
        self._alarm = math.inf
        self.advance()

    def beat(self) -> None:
        now = self._host.now()
        self._vacant = {seat: until for seat, until in self._vacant.items() if now < until}
        for sender, deadline in list(self._absent.items()):
            if now >= deadline:
                self._leave(sender)
        for sender, offer in list(self._offers.items()):
            if (held := self.schedule.held.get(sender)) is None:
                offer.touched = now if sender in self.senders else offer.touched
                if now - offer.touched > ABANDONED_SECONDS:
                    self._refuse(sender, EXPIRED, "")
            elif self._shortfall() and now - held.since >= START_SECONDS:
                text = (
                    f"State {self.record.name!r} needs {self.settings.workers} workers for version 1, but "
                    f"only {len(self.record.seats)} joined in {START_SECONDS:.0f} s. Start the other "
                    f"{self._shortfall()}, or create the state with a lower `workers`."
                )
                self.schedule.withdraw(sender)
                self._refuse(sender, UnreachableError.__name__, text)
        self.advance()
        if now - self._explained >= _EXPLAIN_SECONDS:
            self._explain(now)

    def _explain(self, now: float) -> None:
        waits = {sender: offer.touched for sender, offer in self._offers.items()}
        waits |= {sender: held.since for sender, held in self.schedule.held.items()}
        waits |= {sender: deadline - START_SECONDS for sender, (_, deadline) in self._finishing.items()}
        if long := [sender for sender, since in waits.items() if now - since >= _EXPLAIN_SECONDS]:
            self._explained = now
            blocker = self.blocker()
            names = sorted(self.record.members.values())
            others = (
                f"waiting for {listed(names)} to finish"
                if names
                else "waiting for workers that have not started"
            )
            for sender in long:
                if text := others if sender in self._finishing else blocker:
                    self._tell(sender, Waiting(f"State {self.record.name!r} is {text}."))

    def blocker(self) -> str | None:
        if shortfall := self._shortfall():
            return f"waiting for {shortfall} more of its first {self.settings.workers} workers to join"
        if absent := self._log.absent_shards():
            return f"waiting for {listed(absent)} to come back"
        return self.schedule.blocker(self._host.now())
