"""The leader's decisions for one state: which deltas make each version."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ....protocol.errors import ProtocolError, RefusedError, UnreachableError
from ....protocol.fragments import Fragments
from ....protocol.layout import MAX_MAGNITUDE
from ....protocol.messages import (
    EXPIRED,
    NO_VERSION,
    STALE,
    Checked,
    Commit,
    Counted,
    Drop,
    Fetch,
    Finish,
    Lost,
    Notice,
    Occasion,
    Order,
    Push,
    Receipt,
    Refilled,
    Remainder,
    Retune,
    Rollback,
    Serve,
    ShardNews,
    Shelved,
    Staged,
    Waiting,
)
from ....runtime.host import Host
from ....runtime.options import resolve
from ..footprint import kept_bytes
from .dealer import BatchDealer
from .ending import ExactEnding
from .guard import Guard, Sanction, Stride
from .keeping import Keeper, KeepFlags
from .log import Log
from .planner import Planner
from .refilling import Refilling
from .rollbacks import Rollbacks
from .roster import START_SECONDS, Roster, Sender
from .rounds import Held, Shares, listed, schedule_for
from .same_deltas import compare_sketches

logger = logging.getLogger("syncline")

ABANDONED_SECONDS = 60.0  # how long shards keep part of a delta whose sender has gone
STALE_ROUNDS = 16
_STALE_PACE = 4  # nor is a delta stale unless it lags this many times more than its sender's last
_EXPLAIN_SECONDS = 10.0


@dataclass
class _Offer:
    """A delta on its way to a verdict. It is whole once it has its Push and all owners have staged it."""

    seq: int
    begun: float
    touched: float
    push: Push | None = None
    whole_since: float = math.inf
    staged: dict[int, Staged] = field(default_factory=dict)  # by shard
    stride: Stride | None = None  # once it is held
    is_judged: bool = False  # by the guard


class LedState:
    """Owns the offers, and writes the state's Commit, Remainder and Drop entries.

    A sender has one offer at most, and each offer ends in exactly one such entry. Whatever may make
    something due ends with `advance`.
    """

    def __init__(
        self,
        key: int,
        log: Log,
        host: Host,
        liveness: float,
        returns_end: float,
        changed: Callable[[int], None],
        keep: KeepFlags,
    ) -> None:
        self.key = key
        self.record = log.ledger.states[key]
        self._log = log
        self._host = host
        self._read_definition()
        self.schedule = schedule_for(self.settings)
        self._changed = partial(changed, key)
        self.roster = Roster(
            key, log, host, liveness, returns_end, self.settings, self.schedule, self._changed
        )
        self.dealer = BatchDealer(self.record, self.roster, self.schedule, max(self.settings.grace, liveness))
        self.ending = ExactEnding(key, log, host, self.layout.spans, self._commit_last)
        self.refilling = Refilling(key, log, host, self.layout, self.roster, self._refilled)
        spans = self.layout.spans
        span_bytes = kept_bytes(self.layout, self.settings.rule.name) // max(1, len(spans))
        self.keeper = Keeper(key, log, host, spans, keep, span_bytes)
        self.rollbacks = Rollbacks(key, log, host, spans, self._roll_back)
        self.guard = Guard(self.record, partial(log.typical_weight, key))
        self.was_pushed = False  # since this leader began, by something other than a sync
        self._offers: dict[int, _Offer] = {}
        self._alarm = math.inf
        self._gated = True  # by workers that have yet to start
        self._explained = host.now()

    def _read_definition(self) -> None:
        definition = self.record.definition
        self.settings = resolve(definition.options)
        self.layout = definition.layout(self._log.ledger.shards)
        self._fragments = Fragments(self.layout)
        self.first_digests: dict[int, bytes] = {}  # the creator's, in this layout. A restart forgets them
        self.planner = Planner(self._fragments, self.settings, definition.tiled, self._merging)

    def retune(self, entry: Retune) -> None:
        """While it has no workers. What the old codec held back goes into a version first."""
        for sender in list(self.schedule.held):
            self.schedule.withdraw(sender)
        while self._offers:
            self._drop(next(iter(self._offers)), NO_VERSION, EXPIRED, "")
        if self.record.remainders or self.record.holds_back:
            self._commit_last()
        self._log.append(entry)
        self._read_definition()
        self.refilling = Refilling(self.key, self._log, self._host, self.layout, self.roster, self._refilled)
        for reader in self.roster.senders.values():
            reader.is_outdated = True

    def _merging(self) -> list[float]:
        """Each shard's seconds of merging so far."""
        timers = [
            self._host.stopwatch.seconds,
            *(each.report.timers for each in self._log.followers.values()),
        ]
        return [seconds.get("merge", 0.0) for seconds in timers]

    # Membership

    def attach(self, sender: Sender) -> None:
        self.roster.attach(sender)
        self.roster.tell_of_rollback(sender)
        self.advance()

    def detach(self, sender: Sender, *, clean: bool, returning: bool = False) -> None:
        self.roster.detach(sender, clean=clean, returning=returning)
        self.refilling.forget(sender.id)
        self.planner.forget(sender.id)
        self.advance()

    def note_fetch(self, sender: Sender, fetch: Fetch) -> None:
        """Workers that start together wait for each other. Rounds that are under way await no download."""
        if sender.id not in self.schedule.members:
            return
        receipts = self.record.receipts
        if fetch.joining and any(receipts[member].version > 0 for member in self.record.members):
            sender.is_downloading = True
            self.schedule.go_on_without(sender.id)
            self.advance()
        elif sender.is_downloading:
            sender.is_downloading = False
            # Under `auto` nobody is in step with a joiner anyway, so it is awaited from its first delta on.
            if plan := self.planner.plan_for_joiner(sender.id):
                self.roster.tell(sender.id, plan)
            else:
                self.schedule.await_again(sender.id)

    def finish(self, sender: Sender, finish: Finish) -> None:
        self.roster.finish(sender, finish)
        self.planner.forget(sender.id)
        self.advance()

    @property
    def ended(self) -> bool:
        return self.roster.is_deserted and self.ending.is_exact

    # A lost shard

    def lose_shard(self, shard: int) -> None:
        """What was staged there is gone. Its senders upload it to the heir."""
        for sender, offer in self._offers.items():
            if offer.staged.pop(shard, None) and sender in self.schedule.held:
                self.schedule.withdraw(sender)
        self.refilling.start_again()
        self._host.call_at(self._host.now(), self.advance)

    def _refilled(self) -> None:
        if not self.record.hollow:
            self.schedule.restart_grace(self._host.now())
            too_old = "A lost shard was replaced, which this release of syncline cannot follow"
            for key, sender in self.roster.senders.items():
                self.roster.tell(key, Refilled(key) if sender.knows_heirs else Lost(key, too_old))
        self.roster.active = self._host.now()
        self._changed()
        self._host.call_at(self._host.now(), self.advance)

    # Going back

    def _roll_back(self, rollback: Rollback) -> None:
        self._log.append(rollback)
        self.guard.start_anew()
        text = "State %r is rolled back: version %d has the values of version %d."
        logger.warning(text, self.record.name, rollback.version, rollback.to)
        self.keeper.consider()
        for sender in self.roster.senders.values():
            self.roster.tell_of_rollback(sender)
        for key, offer in list(self._offers.items()):
            if offer.push and not offer.push.replace:
                self._void(key, rollback)
        self.dealer.start_over()
        self.roster.active = self._host.now()
        self._changed()

    def _tidy(self) -> None:
        if self.key in self._log.ledger.states and not self.rollbacks.is_checking:
            self.keeper.tidy()

    def _voiding(self, push: Push) -> Rollback | None:
        """A worker of an earlier release does not say what its delta rests on, so it loses one."""
        rollback = self.record.kept.rollback
        origin = self.record.receipts[push.sender].version if push.origin is None else push.origin
        return rollback if rollback and origin < rollback.version and not push.replace else None

    def _void(self, sender: int, rollback: Rollback) -> None:
        """Unlike after a refusal, the next round waits for its sender as for any other."""
        if sender in self.schedule.held:
            self.schedule.withdraw(sender)
        self._drop(sender, self.record.version, STALE, f"from before the rollback to version {rollback.to}")

    # Deltas

    def push(self, sender: Sender, push: Push) -> None:
        record = self.record
        if sender.role == "observer" or not all(owner in self.layout.spans for owner in push.owners):
            raise ProtocolError("A push came from an observer, or named a shard that has no share.")
        if push.replace and set(push.owners) != set(self.layout.spans):
            raise ProtocolError("New values must go to every shard.")
        if (part := push.fragment) and not part.index < part.count <= self._fragments.most:
            raise ProtocolError("A push named a fragment that the state does not have.")
        if record.settled(push.sender, push.seq):
            self._answer(push, record.receipts[push.sender])
            if serves := self._serves(push) if not record.receipts[push.sender].error else []:
                self._log.order(Order(None, serves))
            return
        if (offer := self._offer(push.sender, push.seq)) is None:
            return
        if rollback := self._voiding(push):
            return self._void(push.sender, rollback)
        if notice := self.planner.hear(push):
            self.roster.tell(push.sender, Notice(notice))
        is_stale = offer.push is None and self._is_stale(push)
        offer.push = push
        if push.sketch:
            compare_sketches(self.roster, sender, push.sketch)
        if push.sender in self.schedule.held:
            return
        if not 0 <= push.weight <= MAX_MAGNITUDE:
            text = f"A delta's weight must be from 0 to {MAX_MAGNITUDE:g}, not {push.weight}."
            self._refuse(push.sender, RefusedError.__name__, text)
        elif record.version == NO_VERSION and not push.replace:
            self._refuse(push.sender, RefusedError.__name__, "The state has no values yet to add a delta to.")
        elif is_stale:
            self._refuse(push.sender, STALE, f"{record.version - push.computed_at} versions behind")
        else:
            self._consider(push.sender)

    def _is_stale(self, push: Push) -> bool:
        """A worker that was away loses a delta. One that is always this far behind is merely slow."""
        if push.computed_at == NO_VERSION or self.planner.sets_the_pace(push):  # there it only fades
            return False
        lag = self.record.version - push.computed_at
        allowed = STALE_ROUNDS * (max(1, len(self.record.members)) if self.settings.mode == "async" else 1)
        allowed *= self.schedule.cycle
        if member := self.schedule.members.get(push.sender):
            allowed = max(allowed, _STALE_PACE * member.lag)
            member.lag = lag
        return lag > allowed

    def from_shard(self, shard: int, report: ShardNews) -> None:
        if isinstance(report, Staged):
            return self._staged(shard, report)
        if isinstance(report, Shelved):
            self.keeper.hear(shard, report)
            self._host.call_at(self._host.now(), self._tidy)
        elif isinstance(report, Checked):
            self.rollbacks.hear(shard, report)
        else:
            self.ending.hear(shard, report)
            self._changed()  # watchers may be waiting for the end
        self._host.call_at(self._host.now(), self.advance)  # this may have come from inside it

    def _staged(self, shard: int, staged: Staged) -> None:
        if self.record.settled(staged.sender, staged.seq):
            return
        if self.refilling.takes(shard, staged):
            return self.advance()
        if (offer := self._offer(staged.sender, staged.seq)) is None or staged.sender in self.schedule.held:
            return
        if staged.error:
            return self._refuse(staged.sender, staged.error, staged.text)
        offer.staged[shard] = staged
        self._consider(staged.sender)

    def _offer(self, sender: int, seq: int) -> _Offer | None:
        offer = self._offers.setdefault(sender, _Offer(seq, self._host.now(), self._host.now()))
        return offer if offer.seq == seq else None

    def skip(self, sender: int) -> None:
        self.schedule.excuse(sender, self._host.now())
        self.advance()

    def _consider(self, sender: int) -> None:
        offer = self._offers[sender]
        if (push := offer.push) is None or any(owner not in offer.staged for owner in push.owners):
            return
        kinds = {(offer.staged[owner].replace, offer.staged[owner].remainder) for owner in push.owners}
        if kinds - {(push.replace, bool(push.remainder))} or (push.remainder and not kinds):
            self._refuse(sender, ProtocolError.__name__, "A push and its parts disagree.")
        elif push.remainder:
            self._keep_remainder(push)
        elif push.replace:
            publisher = sender in self.roster.senders and self.roster.senders[sender].role == "publisher"
            first = 0 if self.record.version == NO_VERSION and not publisher else 1
            was_hollow = bool(self.record.hollow)
            self._commit([{sender: 1.0}], max(first, self.record.version + 1))
            self.guard.start_anew()
            if was_hollow:
                self._refilled()
        elif not self.dealer.admit(push, self._host.now()):
            self._refuse(sender, STALE, "of batches that were dealt to another worker meanwhile")
        else:
            self._warn_if_passed_over(sender)
            offer.whole_since = now = self._host.now()
            if known := self.roster.senders.get(sender):
                known.upload_seconds.append(now - offer.begun)
            held = Held(push.weight, now, push.fragment)
            if self.planner.sets_the_pace(push):
                held.patience = self.planner.patience(push)
                held.lag = max(0, self.record.version - push.computed_at)
            offer.stride = Stride.of(push, max((each.peak for each in offer.staged.values()), default=0.0))
            self.guard.hear(sender, offer.stride)
            self.schedule.offer(sender, held)
            self.advance()

    def _judge_held(self, now: float) -> None:
        for sender in list(self.schedule.held):
            offer = self._offers[sender]
            if offer.is_judged or not (offer.push and offer.stride):
                continue
            offer.is_judged = True
            name = self.record.members.get(sender, "a worker that has left")
            if (
                verdict := self.guard.judge(offer.push, offer.stride, name, self.schedule.cycle, now)
            ) is None:
                continue
            if verdict.sanction is not Sanction.NAME:
                self.schedule.discard(sender, now)
                error = STALE if verdict.sanction is Sanction.RELOAD else RefusedError.__name__
                self._drop(sender, NO_VERSION, error, verdict.text, outsized=True)
            elif verdict.text:
                self.roster.tell(sender, Notice(verdict.text))

    def _warn_if_passed_over(self, sender: int) -> None:
        if sender in self.roster.passed_over:
            self.roster.passed_over.remove(sender)
            text = (
                f"Other workers have closed state {self.record.name!r}, so their models lack what this "
                "one trains now. They could not wait, since it was waiting for them in another run. "
                "Close runs in the same order on every worker."
            )
            self.roster.tell(sender, Waiting(text))

    def _keep_remainder(self, push: Push) -> None:
        del self._offers[push.sender]
        delta = Counted(push.sender, push.seq, float(push.remainder != "picked"), push.owners)
        self._log.append(Remainder(self.key, delta))
        self.roster.tell(push.sender, self.record.receipts[push.sender])
        self.advance()

    def _drop(self, sender: int, version: int, error: str, text: str, outsized: bool = False) -> None:
        receipt = Receipt(sender, self._offers.pop(sender).seq, version, error, text, outsized=outsized)
        self._log.append(Drop(self.key, receipt))
        self.roster.tell(sender, receipt)

    def _refuse(self, sender: int, error: str, text: str) -> None:
        self._drop(sender, NO_VERSION, error, text)
        if error != EXPIRED:
            self.skip(sender)

    def _serves(self, push: Push) -> list[Serve]:
        sender = self.roster.senders.get(push.sender)
        return [Serve(sender.peer.hello.client, self.key, push.fetch)] if sender and push.fetch else []

    def _answer(self, push: Push, receipt: Receipt) -> None:
        # A Begin in answer to the push's fetch is proof of the commit, and saves a message.
        if receipt.error or not push.fetch:
            self.roster.tell(push.sender, receipt)

    def _commit(self, versions: list[Shares], version: int) -> None:
        serves: list[Serve] = []
        for shares in versions:
            offers = [self._offers.pop(sender) for sender in shares]
            pushes = [offer.push for offer in offers if offer.push]
            self._plan(offers)
            deltas = [Counted(push.sender, push.seq, shares[push.sender], push.owners) for push in pushes]
            weight = self.record.weight + math.fsum(map(_samples, pushes))
            serves += [serve for push in pushes for serve in self._serves(push)]
            replace = any(push.replace for push in pushes)
            self.was_pushed |= version > 0 and not all(push.fetch for push in pushes)
            holds_back = bool(pushes) and not (replace or self.settings.codec.lossless)
            closing = [push.sender for push in pushes if push.pace and push.pace.occasion is Occasion.CLOSING]
            commit = Commit(self.key, version, weight, replace, deltas, holds_back, closing)
            commit.time = self._host.unix_time()
            commit.loss = _mean_loss(pushes)
            commit.batches = self.dealer.count(shares)
            strides = {offer.push.sender: offer.stride for offer in offers if offer.push and offer.stride}
            commit.peak = self.guard.note_version(strides, self.schedule.cycle)
            self._log.append(commit, serves if shares is versions[-1] else None)
            for push in pushes:
                self._answer(push, self.record.receipts[push.sender])
            self._tally(pushes)
            self.keeper.consider()
            version += 1
        self.roster.active = self._host.now()
        self._changed()

    def _plan(self, offers: list[_Offer]) -> None:
        """Before their commit, so that a new plan reaches all of a round's workers ahead of its patch."""
        now = self._host.now()
        paced = [(offer.push, now - offer.whole_since) for offer in offers if offer.push and offer.push.pace]
        if paced:
            for plan in self.planner.after_round(paced, self.record.version, self.record.weight):
                self.roster.tell(plan.sender, plan)
            self.schedule.leave_behind(self.planner.behind)

    def _commit_last(self) -> None:
        self._commit([{}], self.record.version + 1)

    def _tally(self, pushes: list[Push]) -> None:
        for push in pushes:
            if not push.replace and (sender := self.roster.senders.get(push.sender)):
                sender.pushes += 1
                sender.samples += _samples(push)
                sender.recent.append((self._host.now(), sender.samples))

    # Time

    def advance(self) -> None:
        """Commit what is due, set the next alarm, and release those who have finished."""
        if self.key not in self._log.ledger.states:
            return  # it was discarded after this call had been planned
        now = self._host.now()
        self.refilling.advance(ask=False)
        self.rollbacks.advance()
        self.dealer.advance(now, self._offers)
        if self.roster.latecomers():
            self._gated = True
        elif not (self.roster.shortfall() or self.record.hollow or self.keeper.is_behind):
            if self._gated:
                self._gated = False
                self.schedule.restart_grace(now)
            if self.schedule.is_due(now):
                self._judge_held(now)
            if versions := self.schedule.due(now):
                self._commit(versions, self.record.version + 1)
                self.dealer.advance(now, self._offers)
            if (deadline := self.schedule.deadline()) < self._alarm:
                self._alarm = deadline
                self._host.call_at(deadline, self._ring)
        if self.roster.finishing or not self.record.members:
            self._end(now)

    def _end(self, now: float) -> None:
        done = self.roster.releasable(now, deltas_coming=bool(self._offers))
        if (done or self.roster.is_deserted) and not self.ending.make_exact():
            return
        if done and not self.roster.stopping and (warning := self.dealer.uncounted()):
            self.roster.tell(done[0], Notice(warning))
        for sender in [*done, *self.roster.waiting_for_nobody()]:
            self.roster.release(sender)

    def _ring(self) -> None:
        self._alarm = math.inf
        self.advance()

    def beat(self) -> None:
        now = self._host.now()
        self.roster.expire(now)
        for sender, offer in list(self._offers.items()):
            if (held := self.schedule.held.get(sender)) is None:
                offer.touched = now if sender in self.roster.senders else offer.touched
                if now - offer.touched > ABANDONED_SECONDS:
                    self._refuse(sender, EXPIRED, "")
            elif self.roster.shortfall() and now - held.since >= START_SECONDS:
                text = (
                    f"State {self.record.name!r} needs {self.settings.workers} workers for version 1, but "
                    f"only {len(self.record.seats)} joined in {START_SECONDS:.0f} s. Start the other "
                    f"{self.roster.shortfall()}, or create the state with a lower `workers`."
                )
                self.schedule.withdraw(sender)
                self._refuse(sender, UnreachableError.__name__, text)
        if not self._log.absent_shards():
            self.keeper.consider()
            self._tidy()
        self.refilling.advance(ask=True)
        self.advance()
        if now - self._explained >= _EXPLAIN_SECONDS:
            self._explain(now)

    def _explain(self, now: float) -> None:
        waits = {sender: offer.touched for sender, offer in self._offers.items()}
        waits |= {sender: held.since for sender, held in self.schedule.held.items()}
        waits |= {sender: since for sender, (_, since) in self.roster.finishing.items()}
        if long := [sender for sender, since in waits.items() if now - since >= _EXPLAIN_SECONDS]:
            self._explained = now
            blocker = self.blocker()
            names = sorted(self.record.members.values())
            others = (
                f"waiting for {listed(names)} to finish"
                if names
                else "waiting for workers that have not started, or may be restarted"
            )
            for sender in long:
                if text := others if sender in self.roster.finishing else blocker:
                    self.roster.tell(sender, Waiting(f"State {self.record.name!r} is {text}."))

    def blocker(self) -> str | None:
        if self.record.version != NO_VERSION and (shortfall := self.roster.shortfall()):
            return f"waiting for {shortfall} more of its first {self.settings.workers} workers to join"
        if latecomers := self.roster.latecomers():
            return f"waiting briefly for {latecomers} more of the resumed run's workers to join"
        if absent := self._log.absent_shards():
            return f"waiting for {listed(absent)} to come back"
        if hollow := self.record.hollow:
            who = "a worker's copy" if self.refilling.has_donor else "a worker that has a copy"
            return f"waiting for {who} of the part that was lost with shard {min(hollow)}"
        if self.keeper.is_behind:
            return "waiting for kept versions to be written. Raise --keep-every"
        return self.schedule.blocker(self._host.now())


def _mean_loss(pushes: list[Push]) -> float | None:
    losses = 0.0
    weights = 0.0
    for push in pushes:
        if push.loss is not None and math.isfinite(push.loss * push.weight):
            losses += push.loss * push.weight
            weights += push.weight
    return losses / weights if weights and math.isfinite(losses / weights) else None


def _samples(push: Push) -> float:
    return push.weight if push.samples is None else push.samples
