"""The broker's control side: answers workers' requests, and keeps the shards in step."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

import numpy as np
from msgspec import structs

from ....protocol import messages as m
from ....protocol.errors import Error, ProtocolError, UnreachableError, UsageError
from ....protocol.layout import Layout
from ....protocol.rows import INDEX
from ....protocol.status import Status
from ....runtime.host import Host
from ....runtime.limits import Limits, over_limit
from ..ledger import StateRecord
from ..peer import Peer
from .announcer import Announcer
from .catalog import Catalog
from .claims import Claims
from .deadlocks import Deadlocks
from .keeping import KeepFlags
from .log import Follower, Log, replaced_error
from .notes import history_page, take_note, take_proposal
from .roster import Sender
from .shutdown import Shutdown, ShutdownStage
from .state import LedState

logger = logging.getLogger("syncline")

OPERATORS = 32  # so many clients for `status` and `stop` are admitted, however low the limit on workers
_REMEMBERED_TOTALS = 4096
_TILED_REVISION = 2
_SUPPLY_REVISION = 5

_FromSender = m.Push | m.Fetch | m.Draw | m.Skip | m.Blocked | m.CopyHeld | m.PartDigests | m.Finish | m.Close


@dataclass
class Caller:
    peer: Peer
    senders: dict[int, Sender] = field(default_factory=dict)
    report: m.Report = field(default_factory=lambda: m.Report({}, 0, 0))


class Leader:
    """Owns the connected clients and what each has open, and hands their requests to the state concerned.

    Every answer goes through `Log.then`, so nobody hears of anything that a crash could undo. A request may
    come again on a new connection, and then has no further effect.
    """

    def __init__(
        self,
        host: Host,
        log: Log,
        greeting: m.Welcome,
        place: m.Placed,
        limits: Limits,
        announce: Callable[[m.Announce], None],
        status: Callable[[], Status],
        room: Callable[[], m.MemoryForStates | None],
        stopped: Callable[[], None],
        turn_away: Callable[[Peer, Error], None],
        return_seconds: float,
        keep: KeepFlags,
    ) -> None:
        """The workers of the last leader get `return_seconds` to come back."""
        self._turn_away = turn_away
        self._keep = keep
        self._returns_end = host.now() + (return_seconds if log.ledger.states else 0.0)
        self._had_workers = any(record.members for record in log.ledger.states.values())
        self._host = host
        self.log = log
        self._greeting = greeting
        self._place = place
        self._limits = limits
        self._status = status
        self.clients: dict[int, Caller] = {}
        self._connected = Counter[str]()  # the clients, by kind
        self._totals: dict[int, tuple[int, float, int | None]] = {}  # of senders whose connection was lost
        self._parked: dict[str, list[tuple[Caller, m.Open]]] = {}  # opens of states that do not exist yet
        self._claims = Claims()
        self._announcer = Announcer(host, log, announce, self._announced)
        self.shutdown = Shutdown(host, log, stopped)
        self._catalog = Catalog(host, log, limits, room, self._lead)
        self._deadlocks = Deadlocks(host, self._catalog.by_key)

    @property
    def states(self) -> dict[str, LedState]:
        return self._catalog.by_name

    @property
    def awaits_returns(self) -> bool:
        """Whether it is too early to tell which workers are left."""
        return self._had_workers and self._host.now() < self._returns_end

    def upload_seconds(self) -> float | None:
        """What is usual of late for the slowest sender."""
        senders = (sender for client in self.clients.values() for sender in client.senders.values())
        return max((median_low(each.upload_seconds) for each in senders if each.upload_seconds), default=None)

    def _lead(self, key: int) -> LedState:
        liveness = self._greeting.liveness
        state = LedState(
            key, self.log, self._host, liveness, self._returns_end, self._announcer.changed, self._keep
        )
        state.roster.stopping = self.shutdown.begun
        return state

    def _reply(self, peer: Peer, message: m.Message) -> None:
        self.log.then(partial(peer.channel.send, message))

    def _reply_soon(self, peer: Peer, message: m.Message) -> None:
        """For what shows no entry, and matters most while shards are down. It may overtake other replies."""
        self.log.once_synced(partial(peer.channel.send, message))

    # Connections

    def _welcome(self, *peers: Peer) -> None:
        welcome = structs.replace(
            self._greeting,
            shards=["", *(follower.address for follower in self.log.followers.values())],
            stopping=self.shutdown.begun,
        )
        for peer in peers:
            self._reply_soon(
                peer, structs.replace(welcome, claim=self._claims.by_client.get(peer.hello.client))
            )

    def add_client(self, peer: Peer) -> None:
        kind = _kind_of(peer.hello)
        allowed = max(self._limits.workers, OPERATORS) if kind == "operators" else self._limits.workers
        if self._connected[kind] >= allowed:
            raise over_limit("workers", allowed, f"The number of connected {kind}", self._connected[kind] + 1)
        self._connected[kind] += 1
        if peer.hello.claim:
            senders = (sender for client in self.clients.values() for sender in client.senders.values())
            ranks = (sender.peer.hello.rank for sender in senders if sender.role == "worker")
            self._claims.grant(peer.hello.client, peer.hello.claim, ranks)
        self.clients[peer.hello.client] = Caller(peer)
        self._welcome(peer)

    def remove_client(self, peer: Peer, returning: bool) -> None:
        client = self.clients.pop(peer.hello.client)
        self._claims.by_client.pop(peer.hello.client, None)
        self._connected[_kind_of(peer.hello)] -= 1
        for sender in list(client.senders.values()):
            if sender.role == "worker" and not sender.finished and not returning:
                logger.warning("Lost %r from state %r.", peer.hello.name, sender.state.record.name)
            self._detach(client, sender, clean=False, returning=returning)

    def add_shard(self, peer: Peer) -> None:
        hello = peer.hello
        if hello.seat is not None and not hello.index and hello.store not in self.log.ledger.stores:
            self._replace(hello, hello.seat)
        index = self.log.admit(peer, self._greeting)
        self.log.place(self._place)  # not sooner: a leader that no shard accepts must leave its log as it is
        self.log.place(m.Placed(index, hello.host, hello.address))
        follower = self.log.followers[index]
        moved = follower.address != peer.hello.address
        follower.address = peer.hello.address
        follower.room = peer.hello.room
        if moved:
            self._welcome(*(client.peer for client in self.clients.values()))
        for name in list(self._parked):
            self._unpark(name)

    def _replace(self, heir: m.Hello, shard: int) -> None:
        if evicted := self.log.replace(heir):
            self._turn_away(evicted, replaced_error(shard))
        logger.warning("Shard %d is replaced by a blank one at %s.", shard, heir.address)
        for state in self.states.values():
            state.lose_shard(shard)

    def _follower(self, peer: Peer) -> tuple[int, Follower]:
        index = self.log.ledger.stores.index(peer.hello.store)
        return index, self.log.followers[index]

    def remove_shard(self, peer: Peer) -> None:
        if peer.hello.store not in self.log.ledger.stores:
            return  # it has just been replaced
        index, follower = self._follower(peer)
        follower.peer = follower.fed = None
        if self.shutdown.stage is not ShutdownStage.OVER:
            logger.warning("Lost shard %d at %s. Its states wait until it is back.", index, follower.address)

    def from_shard(self, peer: Peer, message: m.Message) -> None:
        index, follower = self._follower(peer)
        if isinstance(message, m.ShardNews):
            self.hear(index, message)
        elif isinstance(message, m.Witnessed):
            self.log.witnessed(peer, message.index)
        elif isinstance(message, m.Report):
            self.log.witnessed(peer, message.index)
            follower.report = message
            follower.room = message.room
            self.log.trim()

    def hear(self, shard: int, report: m.ShardNews) -> None:
        if state := self._catalog.by_key.get(report.state):
            state.from_shard(shard, report)

    # Requests

    def from_client(self, peer: Peer, message: m.Message) -> None:
        client = self.clients[peer.hello.client]
        if peer.hello.operator and not isinstance(
            message, m.AskStatus | m.AskHistory | m.AskRollback | m.Stop
        ):
            raise ProtocolError(f"A link for status and stop carries no {type(message).__name__}.")
        if isinstance(message, _FromSender):
            if sender := client.senders.get(message.sender):
                self._from_sender(client, sender, message)
            elif isinstance(message, m.Close | m.Finish):
                for opens in self._parked.values():
                    opens[:] = [pair for pair in opens if pair[1].sender != message.sender]
                self._reply(peer, m.Done(message.request))
        elif isinstance(message, m.Report):
            client.report = message
        elif isinstance(message, m.Vet):
            self._vet(peer, message)
        elif isinstance(message, m.Open):
            self._open(client, message)
        elif isinstance(message, m.Resume):
            self._resume(client, message)
        elif isinstance(message, m.AskRollback):
            self._roll_back(peer, message)
        elif isinstance(message, m.Look):
            self._reply(peer, self._catalog.look(message))
        elif isinstance(message, m.AskStatus):
            self._reply_soon(peer, m.StatusReply(message.request, self._status()))
        elif isinstance(message, m.Note):
            self._reply(peer, take_note(self.log, message, self._host.unix_time()))
        elif isinstance(message, m.Propose):
            self._reply(peer, take_proposal(self.log, message))
        elif isinstance(message, m.AskHistory):
            self._reply_soon(peer, history_page(self.log.ledger, message))
        elif isinstance(message, m.Stop):
            self._begin_stop()
            self.shutdown.when_over(
                lambda: self._reply_soon(peer, _stop_reply(message, self.shutdown.absent))
            )
            self._host.call_at(self._host.now(), self._stop_if_due)
        else:
            raise ProtocolError(f"A control link carries no {type(message).__name__}.")

    def _from_sender(
        self,
        client: Caller,
        sender: Sender,
        message: _FromSender,
    ) -> None:
        state = sender.state
        if isinstance(message, m.Push):
            _check_fetch(state.layout, message.fetch)
            state.push(sender, message)
        elif isinstance(message, m.Fetch):
            _check_fetch(state.layout, message)
            message.have = m.NO_VERSION if sender.is_outdated else message.have
            self.log.order(m.Order(None, [m.Serve(client.peer.hello.client, state.key, message)]))
            state.note_fetch(sender, message)
        elif isinstance(message, m.Draw):
            if sender.id not in state.record.members:
                return self._reply(client.peer, m.Dealt(message.request))
            state.dealer.draw(message, self._host.now())
            state.advance()
        elif isinstance(message, m.Skip):
            state.skip(sender.id)
        elif isinstance(message, m.Blocked):
            self._deadlocks.note(state, message)
        elif isinstance(message, m.CopyHeld):
            state.refilling.hear(message)
            state.advance()
        elif isinstance(message, m.PartDigests):
            state.first_digests = message.digests
            self._unpark(state.record.name)
        elif isinstance(message, m.Finish):
            state.finish(sender, message)
        else:
            self._detach(client, sender, clean=True)
            self._reply(client.peer, m.Done(message.request))

    def _attach(self, client: Caller, state: LedState, sender: int, role: m.Role, peers: int = 1) -> None:
        if sender in client.senders:
            return
        if sender in state.roster.senders:
            raise ProtocolError("Two clients used one sender id.")
        client.senders[sender] = new = Sender(sender, client.peer, role, state, peers)
        new.pushes, new.samples, new.namesake = self._totals.pop(sender, (0, 0.0, None))
        state.attach(new)

    def _detach(self, client: Caller, sender: Sender, *, clean: bool, returning: bool = False) -> None:
        del client.senders[sender.id]
        self._deadlocks.forget(sender.id)
        sender.state.detach(sender, clean=clean, returning=returning)
        if not clean:  # if it comes back, its counters must not have fallen
            self._totals[sender.id] = (sender.pushes, sender.samples, sender.namesake)
            if len(self._totals) > _REMEMBERED_TOTALS:
                del self._totals[next(iter(self._totals))]
        if not returning:
            self._catalog.discard_if_abandoned(sender.state)
        self._unpark(sender.state.record.name)

    def _vet(self, peer: Peer, request: m.Vet) -> None:
        try:
            self._catalog.vet(request)
        except Error as error:
            return self._reply(peer, m.Done(request.request, type(error).__name__, str(error)))
        self._reply(peer, m.Done(request.request))

    def _roll_back(self, peer: Peer, request: m.AskRollback) -> None:
        try:
            self._catalog.require(request.name).rollbacks.ask(peer, request)
        except Error as error:
            self._reply_soon(peer, m.Done(request.request, type(error).__name__, str(error)))

    def _open(self, client: Caller, request: m.Open) -> None:
        earlier = self.states.get(request.name)
        try:
            state = self._catalog.find_or_create(request, client.peer.hello, request.sender in client.senders)
            if earlier and earlier.key not in self._catalog.by_key:
                self._dismiss(earlier)
            if state is None:
                return self._park(client, request)
            if state.record.definition.tiled and client.peer.hello.revision < _TILED_REVISION:
                raise UsageError(
                    f"State {request.name!r} uses auto, fragments or iso, which this worker's release of "
                    "syncline lacks. Upgrade it."
                )
            self._attach(client, state, request.sender, request.role, _peers_of(request))
        except Error as error:
            return self._reply(client.peer, m.Done(request.request, type(error).__name__, str(error)))
        record = state.record
        differs = request.definition is not None and request.definition.digest != record.definition.digest
        self._reply(
            client.peer,
            m.Opened(
                request.request,
                state.key,
                record.definition,
                record.version,
                record.weight,
                record.kept.rollback,
                record.retunings,
                state.first_digests if differs and record.version == 0 else {},
            ),
        )

    def _park(self, client: Caller, request: m.Open) -> None:
        """While it waits, its worker may spare the creator the way to a shard on its own machine."""
        self._parked.setdefault(request.name, []).append((client, request))
        state = self.states.get(request.name)
        if not (
            state and state.first_digests and state.record.version == m.NO_VERSION and request.definition
        ):
            return
        definition = state.record.definition
        if (
            client.peer.hello.revision >= _SUPPLY_REVISION
            and request.definition.tensors == definition.tensors
        ):
            self._reply(client.peer, m.Unborn(request.request, state.key, definition.tiled))

    def _dismiss(self, discarded: LedState) -> None:
        discarded.rollbacks.give_up(UsageError(f"State {discarded.record.name!r} was started afresh."))
        for sender in discarded.roster.senders.values():
            self._reply(sender.peer, m.Lost(sender.id, "It was started afresh"))
            del self.clients[sender.peer.hello.client].senders[sender.id]

    def _announced(self, record: StateRecord) -> None:
        if record.version != m.NO_VERSION:
            self._unpark(record.name)

    def _unpark(self, name: str) -> None:
        for client, request in self._parked.pop(name, []):
            if not client.peer.gone:
                self._open(client, request)

    def _resume(self, client: Caller, resume: m.Resume) -> None:
        state = self._catalog.by_key.get(resume.state)
        if state is None or (state.record.version == m.NO_VERSION and state.roster.has_creator):
            problem = "The broker no longer has this state"
        elif state.record.version < resume.version:
            problem = f"The broker is at version {state.record.version}, but {resume.version} has been seen"
        elif not state.record.has_shown(resume.version, resume.term):
            problem = f"Version {resume.version} was lost with the broker's leader, and is made anew"
        elif resume.role != "observer" and resume.sender not in state.record.receipts:
            problem = "This worker was away so long that the broker forgot it"
        elif resume.role == "worker" and resume.retunings != state.record.retunings:
            problem = "Its rule or codec was changed while this worker was away"
        else:
            if resume.holds:
                state.dealer.declare(resume.sender, resume.holds, self._host.now())
            self._attach(client, state, resume.sender, resume.role)
            client.senders[resume.sender].is_outdated = resume.retunings != state.record.retunings
            return self._unpark(state.record.name)
        self._reply_soon(client.peer, m.Lost(resume.sender, problem))

    # Time

    def beat(self) -> None:
        for state in list(self.states.values()):
            state.beat()
            self._catalog.discard_if_abandoned(state)
        self._parked = {
            name: live
            for name, opens in self._parked.items()
            if (live := [o for o in opens if not o[0].peer.gone])
        }
        self._stop_if_due()

    def _begin_stop(self) -> None:
        if not self.shutdown.begun:
            self.shutdown.begin()
            self._welcome(*(client.peer for client in self.clients.values()))
            for state in self.states.values():
                state.roster.stopping = True

    def _stop_if_due(self) -> None:
        if self.shutdown.begun:
            senders = (sender for client in self.clients.values() for sender in client.senders.values())
            self.shutdown.advance({sender.role for sender in senders}, self._make_exact)

    def _make_exact(self) -> bool:
        whole = [state for state in self.states.values() if not state.record.hollow]
        return all([state.ending.make_exact() for state in whole])


def _peers_of(request: m.Open) -> int:
    """As many as this opening would have a new state wait for."""
    options = [request.options, *([request.definition.options] if request.definition else [])]
    return next((each.workers for each in options if isinstance(each.workers, int)), 1)


def _stop_reply(stop: m.Stop, absent: list[str]) -> m.Done:
    if not absent:
        return m.Done(stop.request)
    text = (
        f"The broker stopped while {', '.join(absent)} was down, so steps since the last sync are lost. "
        "Its directory is needed to resume or export."
    )
    return m.Done(stop.request, UnreachableError.__name__, text)


def _kind_of(hello: m.Hello) -> str:
    """Each kind is counted apart, so that none takes another's place."""
    return "launchers" if hello.claim else "operators" if hello.operator else "workers"


def _check_fetch(layout: Layout, fetch: m.Fetch | None) -> None:
    for index, packed in ((fetch and fetch.rows) or {}).items():
        if index >= len(layout.tensors) or not layout.tensors[index].shape or len(packed) % INDEX.itemsize:
            raise ProtocolError("A fetch named rows of no table.")
        rows = np.frombuffer(packed, INDEX)
        inside = not len(rows) or (rows[0] >= 0 and rows[-1] < layout.tensors[index].shape[0])
        if not inside or not (rows[1:] > rows[:-1]).all():
            raise ProtocolError("A fetch named rows that are out of range or out of order.")
