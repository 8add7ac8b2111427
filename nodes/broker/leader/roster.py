"""Who a state's workers are: who has come, who may come back, and who waits for the others to finish."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ....protocol.messages import Done, Finish, Hello, Join, Leave, Message, Role, RolledBack
from ....runtime.host import Host
from ....runtime.options import Settings
from ..peer import Peer
from .log import Log
from .rounds import Schedule

if TYPE_CHECKING:
    from .state import LedState

START_SECONDS = 600.0  # how long workers that have not started are waited for
RESUME_SECONDS = 30.0  # the same, for the first version of a run that is resumed
_HEIRS_REVISION = 3
_ROLLBACKS_REVISION = 4


@dataclass
class Sender:
    """One opening of a state, on one connection."""

    id: int
    peer: Peer
    role: Role
    state: "LedState"
    peers: int = 1  # how many workers it was started with
    seat: str = ""
    finished: bool = False
    since: float = 0.0
    pushes: int = 0
    samples: float = 0.0
    namesake: int | None = None  # given when a status first lists it
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=16))  # time, samples
    upload_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    sketch: list[float] = field(default_factory=list)
    is_downloading: bool = False  # as a late joiner, so that rounds do not wait for it
    was_told_of_same_deltas: bool = False
    is_outdated: bool = False  # it knows an earlier codec or layout, so it can follow no patch

    @property
    def knows_heirs(self) -> bool:
        return self.peer.hello.revision >= _HEIRS_REVISION and not self.is_outdated


class Finishing(NamedTuple):
    request: Finish
    since: float


class Gathering(NamedTuple):
    """The workers of a resumed run, of which the first has come."""

    wanted: int
    until: float
    seats: set[str]


class Roster:
    """Owns the senders of one state, and writes its Join and Leave entries.

    The schedule's members are always the ledger's. Each is either connected, in `senders`, or absent and
    due to leave at a deadline.
    """

    def __init__(
        self,
        key: int,
        log: Log,
        host: Host,
        liveness: float,
        returns_end: float,
        settings: Settings,
        schedule: Schedule,
        changed: Callable[[], None],
    ) -> None:
        self.senders: dict[int, Sender] = {}
        self.finishing: dict[int, Finishing] = {}
        self.passed_over: set[int] = set()  # members that cannot finish before the others have
        self.stopping = False
        self.active = host.now()  # of the last arrival, version or finish
        self._key = key
        self._log = log
        self._host = host
        self._liveness = liveness
        self._settings = settings
        self._schedule = schedule
        self._changed = changed
        self._record = log.ledger.states[key]
        self._vacant: dict[tuple[str, int], float] = {}  # by run and rank: when it is no longer expected
        self._gathering = Gathering(0, 0.0, set())
        self._has_had_a_worker = False  # since this leader began
        # After a restart the old members are waited for, so that the open round has the same deltas.
        self._returns_end = returns_end
        self._absent = dict.fromkeys(self._record.members, returns_end)
        for sender, name in self._record.members.items():
            schedule.join(sender, name)

    def tell(self, sender: int, message: Message) -> None:
        """Once the log so far is durable."""
        if sender in self.senders:
            self._log.then(partial(self.senders[sender].peer.channel.send, message))

    def tell_of_rollback(self, sender: Sender) -> None:
        if (rollback := self._record.kept.rollback) and sender.peer.hello.revision >= _ROLLBACKS_REVISION:
            self.tell(sender.id, RolledBack(sender.id, rollback))

    def attach(self, sender: Sender) -> None:
        self.senders[sender.id] = sender
        sender.since = self._host.now()
        sender.recent.append((sender.since, sender.samples))
        self._absent.pop(sender.id, None)
        if sender.role == "worker":
            self.active = sender.since
            if sender.id not in self._record.members:
                self._join(sender)
            self._has_had_a_worker = True
        elif sender.role == "publisher" and sender.id not in self._record.receipts:
            self._log.append(Join(self._key, sender.id, None, "", ""))

    def _join(self, sender: Sender) -> None:
        hello = sender.peer.hello
        if hello.run and hello.run != self._record.run:
            for left_over in list(self._absent):
                self._leave(left_over)
        is_new_run = hello.run != self._record.run if hello.run else not self._has_had_a_worker
        if is_new_run and self._record.version > 0 and not self._record.members:
            self._gathering = Gathering(sender.peers, self._host.now() + RESUME_SECONDS, set())
        # A restarted worker takes its old seat again; a second worker of one process needs its own.
        seat = f"{hello.run}/{hello.rank}"
        own = (other for other in self.senders.values() if other.peer.hello.pid == hello.pid)
        sender.seat = seat if hello.run and all(other.seat != seat for other in own) else str(sender.id)
        self._vacant.pop((hello.run, hello.rank), None)
        if self.latecomers():
            self._gathering.seats.add(sender.seat)
        self._log.append(Join(self._key, sender.id, hello.name, hello.run, sender.seat))
        self._schedule.join(sender.id, hello.name)
        self._changed()

    def detach(self, sender: Sender, *, clean: bool, returning: bool) -> None:
        del self.senders[sender.id]
        self.finishing.pop(sender.id, None)
        if sender.id not in self._record.members:
            return
        if returning:
            self._absent[sender.id] = self._host.now() + self._liveness
            return
        # Its launcher may restart it, or has already: the new process can arrive before this news.
        hello = sender.peer.hello
        others = (other.peer.hello for other in self.senders.values() if other.role == "worker")
        if not clean and not (hello.run and any((o.run, o.rank) == (hello.run, hello.rank) for o in others)):
            self._vacant[hello.run, hello.rank] = self._host.now() + self._liveness
        self._leave(sender.id)

    def _leave(self, sender: int) -> None:
        self._absent.pop(sender, None)
        self.passed_over.discard(sender)
        if sender in self._record.members:
            self._log.append(Leave(self._key, sender))
            self._schedule.leave(sender)
            self._changed()

    def expire(self, now: float) -> None:
        self._vacant = {seat: until for seat, until in self._vacant.items() if now < until}
        for sender, deadline in list(self._absent.items()):
            if now >= deadline:
                self._leave(sender)

    @property
    def has_creator(self) -> bool:
        return any(sender.role != "observer" for sender in self.senders.values())

    @property
    def workers(self) -> list[Sender]:
        return [sender for sender in self.senders.values() if sender.role == "worker"]

    def is_of_this_run(self, hello: Hello) -> bool:
        """Whether its launcher has had workers on this state."""
        return bool(hello.run) and hello.run == self._record.run

    def may_have_workers_away(self, hello: Hello) -> bool:
        """Members that are not connected. To a new launcher's worker they are left over."""
        return bool(self._absent) and not hello.run

    def shortfall(self, peers: int = 0) -> int:
        """How many workers have yet to start."""
        wanted = max(peers, self._settings.workers if self._record.version < 1 else 0)
        return 0 if self.stopping else max(0, wanted - len(self._record.seats))

    def latecomers(self) -> int:
        """How many workers of a resumed run are still waited for. It may well have fewer than it says."""
        wanted, until, seats = self._gathering
        return 0 if self.stopping or self._host.now() >= until else max(0, wanted - len(seats))

    @property
    def expects_a_return(self) -> bool:
        """Of a worker that still runs. One that has finished is no member, so only time tells."""
        return bool(self._absent) or self._host.now() < self._returns_end

    def expects_a_restart(self, now: float) -> bool:
        return any(now < until for until in self._vacant.values())

    @property
    def is_deserted(self) -> bool:
        """Whether the workers have all come and gone."""
        quiet = not self._record.members and not self.expects_a_restart(self._host.now())
        return quiet and bool(self._record.seats) and not self.shortfall()

    # Finishing

    def finish(self, sender: Sender, finish: Finish) -> None:
        sender.finished = True
        self.active = self._host.now()
        self._leave(sender.id)
        self.finishing[sender.id] = Finishing(finish, self.active)

    def holds_up_the_end(self, member: int) -> bool:
        return bool(self.finishing) and member in self._record.members and member not in self.passed_over

    def waiting_for_nobody(self) -> list[int]:
        return [sender for sender, (request, _) in self.finishing.items() if not request.peers]

    def releasable(self, now: float, deltas_coming: bool) -> list[int]:
        """Who need wait no longer. Workers that answer but no longer push are given up on, as in a round."""
        if not self.finishing or self.expects_a_restart(now):
            return []
        stuck = not deltas_coming and now >= self.active + max(self._settings.grace, self._liveness)
        if not (stuck or self._record.members.keys() <= self.passed_over):
            return []
        return [
            sender
            for sender, (request, since) in self.finishing.items()
            if request.peers and (not self.shortfall(request.peers) or now >= since + START_SECONDS)
        ]

    def release(self, sender: int) -> None:
        self.tell(sender, Done(self.finishing.pop(sender).request.request))
