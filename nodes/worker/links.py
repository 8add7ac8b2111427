"""A worker's links to the leader and the shards: requests, and sending them again after a break."""

import logging
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol, TypeVar

from msgspec import structs

from ...protocol import messages as m
from ...protocol.errors import Error, ProtocolError, StateLostError, UnreachableError, UsageError, error_named
from ...protocol.frames import encode
from ...protocol.status import TransferStatus
from ...runtime.host import WorkerHost
from ...runtime.limits import over_limit
from ...runtime.net.addresses import beside, is_local, split_address
from ...runtime.net.channel import BEATS, Traffic
from ...runtime.net.link import Link, Locate
from .announcements import Announcements
from .calls import Call, CallProgress, Calls, Cancelled, Condition, Steps
from .outage import EXPLAIN_SECONDS, Absence, Contact, Outage
from .progress import Headway, ProgressLog

logger = logging.getLogger("syncline")

R = TypeVar("R", bound=m.Request)

_POLL_SECONDS = 1.0  # bounds the delay that a lost announcement causes


class Opening(Protocol):
    """One opening of a state."""

    failure: Error | None
    plan: m.SyncPlan | None
    rollback: m.Rollback | None
    shards: Collection[int]  # those that hold a part of it
    state: int
    has_copy: bool
    recall: Callable[[m.Recall], None]

    def resumption(self) -> m.Resume: ...

    def interrupt(self, shard: int) -> None:
        """What was sent to this shard, or by it, may be lost."""

    def flush(self) -> None:
        """Send what the present links have not carried."""

    def refilled(self) -> None: ...

    def settle(self, receipt: m.Receipt) -> None: ...

    def lose(self, why: str) -> None: ...

    def begin(self, shard: int, begin: m.Begin) -> bool:
        """Whether this answers one of its fetches."""

    def accept(self, shard: int, request: int, patch: m.Patch) -> bool: ...

    def headways(self) -> Iterable[Headway]: ...


class Supplying(Protocol):
    """An `Open` whose `init` the shards may ask for."""

    def help(self, unborn: m.Unborn) -> None: ...

    def serve(self, shard: int, wanted: m.Wanted) -> None: ...

    def flush(self) -> None: ...

    def beat(self) -> None: ...

    def headways(self) -> Iterable[Headway]: ...


@dataclass
class _Asked:
    frame: bytes
    explanation: str | None
    explained: float
    reply: m.Request | None = None
    answered: Callable[[m.Request], None] | None = None  # if no call waits for the reply


class Links:
    """Owns the control link, a data link for each shard, and the requests that await an answer.

    Whatever is unanswered is sent again when its link comes back, so a caller only ever sees a longer wait,
    until `outage` gives up.
    """

    def __init__(
        self,
        host: WorkerHost,
        address: str,
        identity: m.Hello,
        timeout: float | None,
        locate: Locate | None = None,
    ) -> None:
        self.host = host
        self.address = address
        self.calls = Calls(host.stopwatch)
        self.traffic = Traffic()
        self.outage = Outage(timeout, host.now())
        self.announcements = Announcements(host, self.calls.wake)
        self.openings: dict[int, Opening] = {}  # by sender
        self.suppliers: dict[int, Supplying] = {}  # by request
        self.ids = count(1)
        self.welcome: m.Welcome | None = None
        self.term = 0  # the highest that any of this run's brokers has named
        self._led_in = 0  # that of the last leader to answer
        self.data: dict[int, Link] = {}
        # Uploads start just past the shard on this machine, so that hosts start on different links.
        self.first_shard = identity.rank
        self._identity = structs.replace(identity, client=host.random_id(), revision=m.REVISION)
        self._asked: dict[int, _Asked] = {}
        self._streams: dict[tuple[int, int], tuple[Opening, int]] = {}  # (shard, state) -> its fetch
        self._wants_data = False  # a client that only asks for the status dials no shard
        self._reported = (0, 0)
        self._progress = ProgressLog()
        self._transfers: list[TransferStatus] = []  # as last reported
        self._is_led = False  # until `link_down` has heard that the control link is no longer up
        self.control = Link(host, self, address, partial(self._hello, "control"), self.traffic, locate)
        host.call_at(host.now() + self.outage.first_seconds, self._judge_outage)
        self._plan_beat()

    def _hello(self, link: str, address: str) -> m.Hello:
        return structs.replace(self._identity, link=link, attempt=next(self.ids))

    def reaches(self, opening: Opening) -> bool:
        """A state needs only the leader and its own shards."""
        if self.outage.contact is Contact.WHOLE:
            return self._wants_data
        return self.control.up and all(shard in self.data and self.data[shard].up for shard in opening.shards)

    @property
    def stopping(self) -> bool:
        return self.welcome is not None and self.welcome.stopping

    @property
    def stopped(self) -> bool:
        return self.stopping and not self.control.up

    # Waiting

    def until(self, condition: Condition, opening: Opening | None = None) -> Steps[None]:
        """Wait for a condition, unless the call is cancelled or the broker is lost first."""
        if not condition():
            call = self.calls.current
            outage = self.outage
            if outage.error and call.progress is CallProgress.STARTED:
                outage.try_anew(self.host.now())
            yield (
                lambda: (
                    condition()
                    or call.cancelled
                    or (outage.contact is not Contact.WHOLE and self._is_cut_off(call, opening))
                    or (opening and opening.failure)
                )
            )
            if not condition():
                self.check(opening)
                raise UnreachableError(str(outage.error or f"Cannot reach {self._absence().who}."))

    def _is_cut_off(self, call: Call, opening: Opening | None) -> bool:
        overdue = self.outage.error or self.outage.seconds(self.host.now()) >= call.outage_seconds
        return bool(overdue) and not (opening and self.reaches(opening))

    def within(self, seconds: float, condition: Condition, opening: Opening | None = None) -> Steps[bool]:
        """As `until`, but False if the time runs out first."""
        deadline = self.host.now() + seconds
        if seconds < math.inf:
            self.host.call_at(deadline + 0.001, self.calls.wake)
        yield from self.until(lambda: condition() or self.host.now() >= deadline, opening)
        return bool(condition())

    def check(self, opening: Opening | None = None) -> None:
        fatal = self.outage.error if self.outage.contact is Contact.CLOSED else None
        if error := fatal or (opening.failure if opening else None):
            raise type(error)(str(error))
        if self.calls.current.cancelled:
            raise Cancelled

    def connected(self) -> Steps[None]:
        yield from self.until(lambda: self.control.up)

    def want_data(self) -> None:
        if not self._wants_data:
            self._wants_data = True
            self._dial_shards()

    def request(
        self,
        message: m.Request,
        reply: type[R],
        opening: Opening | None = None,
        explanation: str | None = None,
        patience: float = math.inf,
    ) -> Steps[R]:
        """Ask, again on each new link, until the leader answers."""
        self.check(opening)
        asked = self._asked[message.request] = _Asked(self.framed(message), explanation, self.host.now())
        self.control.send_frame(asked.frame)
        try:
            yield from self.within(patience, lambda: asked.reply, opening)
        finally:
            del self._asked[message.request]
        if asked.reply is None:
            raise UnreachableError(f"The broker at {self.address} did not answer in {patience:g} s.")
        if isinstance(asked.reply, m.Done) and asked.reply.error:
            raise error_named(asked.reply.error, asked.reply.text)
        if not isinstance(asked.reply, reply):
            raise ProtocolError(f"The broker answered {type(message).__name__} with the wrong message.")
        return asked.reply

    def request_unawaited(self, message: m.Request, answered: Callable[[m.Request], None]) -> None:
        asked = _Asked(self.framed(message), None, self.host.now(), answered=answered)
        self._asked[message.request] = asked
        self.control.send_frame(asked.frame)

    def framed(self, message: m.Tagged) -> bytes:
        """The broker would drop the connection over a frame that is too large, and say nothing."""
        try:
            frame = encode(message)
        except UnicodeError:
            raise UsageError("A name is not valid Unicode. Use another.") from None
        if self.welcome and len(frame) + 64 > self.welcome.frame_bytes:
            raise over_limit(
                "frame_bytes", self.welcome.frame_bytes, "The request's size in bytes", len(frame)
            )
        return frame

    def news(self, heard: Condition, opening: Opening | None = None) -> Steps[None]:
        """Wait until announcements make a condition true, or for a moment."""
        self.announcements.want()
        yield from self.within(_POLL_SECONDS, heard, opening)

    # Links

    def link_up(self, link: Link) -> None:
        assert link.welcome
        is_same_run = self.welcome is not None and self.welcome.cluster == link.welcome.cluster
        if is_same_run and link.welcome.term < self.term:
            return link.reset()  # it has been replaced, or follows a leader that has
        if link is not self.control and is_same_run and self._has_another_leader(link.welcome):
            return self._follow_heir(link, link.welcome)
        if link is self.control:
            self.term = self._led_in = link.welcome.term
            self._drop_shards()
            self._is_led = True
            if is_same_run:
                self._remember_shards(link.welcome)
            else:
                for opening in list(self.openings.values()):
                    opening.lose("The broker was restarted without its directory, or with another")
            self.address = link.address
            self.welcome = link.welcome
            self._plan_beat()  # the one that was planned may come too late for this broker's liveness
            for opening in self.openings.values():
                link.send(opening.resumption())
            for asked in self._asked.values():
                link.send_frame(asked.frame)
            self.announcements.come_from(
                link.welcome.announce and beside(self.address, link.welcome.announce)
            )
        self._dial_shards()
        for opening in list(self.openings.values()):
            opening.flush()
        for supplier in self.suppliers.values():
            supplier.flush()

    def _remember_shards(self, welcome: m.Welcome) -> None:
        """A leader that has restarted may never hear from them again, if they have another by now."""
        known = self.welcome.shards if self.welcome else []
        for shard, place in enumerate(known[: len(welcome.shards)]):
            if welcome.shards[shard] is None and place:
                welcome.shards[shard] = beside(self.address, place)

    def _has_another_leader(self, shard: m.Welcome) -> bool:
        """An heir has a higher term, and a leader that was moved with its store another home."""
        has_moved = self.welcome is not None and shard.home != self.welcome.home and not self.control.up
        return shard.term > self._led_in or has_moved

    def _follow_heir(self, link: Link, welcome: m.Welcome) -> None:
        """A shard has a new leader, so the old one must show nothing more."""
        self.term = welcome.term
        leader = welcome.leader or link.address
        if leader.startswith("tcp://") and is_local(leader):
            leader = beside(link.address, f"tcp://*:{split_address(leader)[1]}")
        self.control.move(leader)
        if self.control.up:
            self.control.reset()

    def link_down(self, link: Link, fatal: Error | None) -> None:
        if link is self.control:
            if self._is_led:  # what ended it has probably ended the data links too
                self._drop_shards()
            self._is_led = False
            self._dial_shards()
        else:
            self._interrupt(self._shard_of(link))
        self._review()
        if fatal:
            self.close(fatal)
        self._judge_outage()

    def link_message(self, link: Link, message: m.Message) -> None:
        if isinstance(message, m.Patch):
            shard = self._shard_of(link)
            stream = self._streams.get((shard, message.state))
            if stream and not stream[0].accept(shard, stream[1], message):
                link.reset()
        elif isinstance(message, m.Begin):
            shard = self._shard_of(link)
            self._streams.pop((shard, message.state), None)
            if (opening := self.openings.get(message.sender)) and opening.begin(shard, message):
                self._streams[shard, message.state] = opening, message.request
        elif isinstance(message, m.Receipt):
            if opening := self.openings.get(message.sender):
                opening.settle(message)
        elif isinstance(message, m.SyncPlan):
            if opening := self.openings.get(message.sender):
                opening.plan = message
        elif isinstance(message, m.RolledBack):
            if opening := self.openings.get(message.sender):
                opening.rollback = message.rollback
        elif isinstance(message, m.Recall):
            if opening := self.openings.get(message.sender):
                opening.recall(message)
        elif isinstance(message, m.Refilled):
            if opening := self.openings.get(message.sender):
                opening.refilled()
        elif isinstance(message, m.Unborn):
            if supplier := self.suppliers.get(message.request):
                supplier.help(message)
        elif isinstance(message, m.Wanted):
            if supplier := self.suppliers.get(message.request):
                supplier.serve(self._shard_of(link), message)
        elif isinstance(message, m.Request):
            if asked := self._asked.get(message.request):
                asked.reply = message
                if asked.answered:
                    del self._asked[message.request]
                    asked.answered(message)
        elif isinstance(message, m.Lost):
            if opening := self.openings.get(message.sender):
                opening.lose(message.text)
        elif isinstance(message, m.Waiting | m.Notice):
            logger.warning("%s", message.text)
        elif isinstance(message, m.Welcome) and link is self.control:
            self._remember_shards(message)
            self.welcome = message
            self._dial_shards()
        self.calls.wake()

    def forget(self, sender: int) -> None:
        opening = self.openings.pop(sender, None)
        self._streams = {key: stream for key, stream in self._streams.items() if stream[0] is not opening}

    def _shard_of(self, link: Link) -> int:
        return next(shard for shard, known in self.data.items() if known is link)

    def _dial_shards(self) -> None:
        """While the leader is away, the further shards are dialled only to hear whether it has an heir."""
        if self._wants_data and self.welcome and self.outage.contact is not Contact.CLOSED:
            for shard, place in enumerate(self.welcome.shards):
                if place is None or not (self.control.up or (place and self.welcome.durable)):
                    continue
                address = beside(self.address, place) if place else self.address
                if shard in self.data and self.data[shard].address != address:
                    self._drop_shard(shard)
                if shard not in self.data:
                    if self.host.is_here(address):
                        self.first_shard = shard + 1
                    self.data[shard] = Link(
                        self.host, self, address, partial(self._hello, "data"), self.traffic
                    )
        self._review()
        self.calls.wake()

    def _drop_shards(self) -> None:
        for shard in list(self.data):
            self._drop_shard(shard)

    def _drop_shard(self, shard: int) -> None:
        self.data.pop(shard).close()
        self._interrupt(shard)

    def _interrupt(self, shard: int) -> None:
        for opening in self.openings.values():
            opening.interrupt(shard)

    def _missing_shards(self) -> list[int]:
        shards = len(self.welcome.shards) if self.welcome and self._wants_data else 0
        return [shard for shard in range(shards) if shard not in self.data or not self.data[shard].up]

    def _review(self) -> None:
        links_up = self.control.up * sum(link.up for link in [self.control, *self.data.values()])
        self.outage.note(links_up, self.control.up and not self._missing_shards(), self.host.now())

    # Time

    def _plan_beat(self) -> None:
        self._next_beat = self.host.now() + (self.welcome.liveness / BEATS if self.welcome else 1)
        self.host.call_at(self._next_beat, partial(self._beat, self._next_beat))

    def _beat(self, planned: float) -> None:
        if self.outage.contact is Contact.CLOSED or planned != self._next_beat:
            return
        now = self.host.now()
        self._plan_beat()
        links = [self.control, *self.data.values()]
        backlogged = any(link.backlogged for link in links)
        for link in links:
            link.beat(excused=backlogged)
        if self.control.up and self._missing_shards():
            self.control.relocate()
        self._judge_outage()
        for supplier in self.suppliers.values():
            supplier.beat()
        self._report(now)
        for asked in self._asked.values():
            if asked.explanation and self.control.up and now - asked.explained >= EXPLAIN_SECONDS:
                asked.explained = now
                logger.warning("%s", asked.explanation)

    def _report(self, now: float) -> None:
        headways = [headway for opening in self.openings.values() for headway in opening.headways()]
        headways += [headway for supplier in self.suppliers.values() for headway in supplier.headways()]
        transfers = self._progress.note(headways, now)
        has_news = (
            self._reported != (self.traffic.sent, self.traffic.received) or transfers != self._transfers
        )
        if self.openings and has_news:
            report = m.Report(self.host.stopwatch.seconds, self.traffic.sent, self.traffic.received)
            report.unreached = [shard for shard, link in self.data.items() if link.is_failing]
            report.holds = [opening.state for opening in self.openings.values() if opening.has_copy]
            report.transfers = transfers
            self.control.send(report)
            self._reported = self.traffic.sent, self.traffic.received
            self._transfers = transfers

    def _absence(self) -> Absence:
        shard = self._missing_shards()[0] if self.control.up else None
        return self.outage.absence(
            shard, self.control if shard is None else self.data.get(shard), self.welcome
        )

    def _judge_outage(self) -> None:
        if self.outage.is_waiting:
            self.outage.judge(self._absence(), not self.calls.idle, self.host.now())
        self.calls.wake()

    def close(self, error: Error) -> None:
        """Every call, now or later, raises `error`."""
        if self.outage.contact is not Contact.CLOSED:
            self.outage.close(error, self.host.now())
            for link in [self.control, *self.data.values()]:
                link.close()
            self.announcements.come_from(None)
            self.calls.wake()


def state_lost(name: str, why: str) -> StateLostError:
    return StateLostError(
        f"State {name!r} cannot be continued. {why}. Open it again; a broker with --dir keeps states "
        "across a restart."
    )
