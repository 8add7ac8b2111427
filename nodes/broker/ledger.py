"""What the log adds up to, apart from the arrays. The leader and every shard keep the same one."""

from msgspec import Struct, field, structs

from ...protocol.batches import Batches, union
from ...protocol.errors import UsageError
from ...protocol.messages import (
    NO_VERSION,
    Commit,
    Counted,
    Create,
    Definition,
    Discard,
    Drop,
    Enrol,
    Evict,
    Forget,
    Found,
    Gap,
    Join,
    Keep,
    Keeping,
    Leave,
    Logged,
    Minuted,
    Noted,
    Placed,
    Receipt,
    Refill,
    Remainder,
    Retune,
    Rollback,
)
from ...protocol.minutes import Minutes
from ...runtime.options import resolve
from .history import StateHistory
from .kept import KeptVersion, KeptVersions

REMEMBERED_SENDERS = 4096  # beyond the members; a sender that is forgotten must open the state anew
_REMEMBERED_REFILLS = 32  # of those that left gaps


class StateRecord(Struct):
    name: str
    definition: Definition
    version: int = NO_VERSION
    weight: float = 0.0
    # A sender has one delta in flight, so its last receipt is all that a retry can need.
    receipts: dict[int, Receipt] = {}
    members: dict[int, str] = {}
    run: str = ""
    seats: list[str] = []  # who has joined since `run` began
    remainders: list[Counted] = []  # that wait for the next version
    round_size: int = 0  # the deltas of the last round; a publish is none
    holds_back: bool = False  # the shards may have remainders
    hollow: dict[int, int] = {}  # the shards that lack their span, and the version that each had when lost
    gaps: list[Gap] = []
    inherited: dict[int, int] = {}  # by term: the version with which its leader began
    largest_change: float = 0.0  # of a weight in one delta, since the values were set
    history: StateHistory = field(default_factory=StateHistory)
    position: Batches | None = None  # of the sampler: all that has counted
    kept: KeptVersions = field(default_factory=KeptVersions)
    retunings: int = 0
    minutes: Minutes = field(default_factory=Minutes)

    def settled(self, sender: int, seq: int) -> bool:
        return sender in self.receipts and seq <= self.receipts[sender].seq

    def needs(self, sender: int, seq: int) -> bool:
        """Whether a later version may still take this delta in."""
        return not self.settled(sender, seq) or any(
            (d.sender, d.seq) == (sender, seq) for d in self.remainders
        )

    def has_span(self, shard: int, shards: int) -> bool:
        return self.version != NO_VERSION and bool(self.definition.layout(shards).spans.get(shard))

    def _commit(self, entry: Commit) -> None:
        self.version = entry.version
        self.weight = entry.weight
        self.remainders = []
        if entry.deltas and not entry.replace:
            self.round_size = len(entry.deltas)
        if entry.replace:
            self.hollow = {}
            self.gaps = []
        self.largest_change = 0.0 if entry.replace else max(self.largest_change, entry.peak)
        self.holds_back = entry.holds_back
        self.history.add(entry.version, entry.weight, entry.time, entry.loss)
        if entry.batches:
            earlier = self.position.stretches if self.position else ()
            self.position = Batches(entry.batches.shuffle, union(earlier, entry.batches.stretches))
        for delta in entry.deltas:
            self._note(
                Receipt(delta.sender, delta.seq, entry.version, share=delta.share, count=len(entry.deltas))
            )

    def _lose(self, entry: Evict, shards: int) -> None:
        if entry.shard == 0:
            self.inherited[entry.term] = self.version
        if self.has_span(entry.shard, shards):
            self.hollow.setdefault(entry.shard, self.version)
            self.kept.lose(
                f"Those up to version {self.version} were lost with shard {entry.shard}, since the workers "
                "that refill a shard hold only the newest."
            )
        self.remainders = [
            structs.replace(delta, owners=[owner for owner in delta.owners if owner != entry.shard])
            for delta in self.remainders
        ]

    def _refill(self, entry: Refill) -> None:
        self.version = entry.version
        del self.hollow[entry.shard]
        self.history.add(entry.version, self.weight, entry.time, event=f"refill of shard {entry.shard}")
        gaps = self.gaps + entry.gaps
        kept = sorted({gap.until for gap in gaps})[-_REMEMBERED_REFILLS:]
        self.gaps = [gap for gap in gaps if gap.until >= kept[0]]
        self._note(Receipt(entry.gift, 1, entry.version))

    def _keep(self) -> None:
        rule = resolve(self.definition.options).rule.name
        self.kept.versions.append(
            KeptVersion(self.version, self.weight, rule, self.round_size, self.position, self.largest_change)
        )

    def rollback_to(self, key: int, version: int, request: int, time: float) -> Rollback:
        return Rollback(key, self.version + 1, version, self.kept.get(version).weight, request, time)

    def _roll_back(self, entry: Rollback) -> None:
        kept = self.kept.get(entry.to)
        self.kept.note(entry)
        self.version = entry.version
        self.weight = entry.weight
        self.round_size = kept.round_size
        self.position = kept.position
        self.minutes = self.minutes.rolled_back()
        self.largest_change = kept.largest_change
        self.remainders = []
        self.holds_back = False
        self.history.add(entry.version, entry.weight, entry.time, event=f"rollback to version {entry.to}")
        self.gaps = []

    def _retune(self, entry: Retune) -> None:
        self.definition = structs.replace(self.definition, options=entry.options, tiled=entry.tiled)
        self.retunings += 1
        self.gaps = []

    def has_shown(self, version: int, term: int) -> bool:
        """Whether a version that was seen in that term is part of this history."""
        return version <= min([self.version, *(at for later, at in self.inherited.items() if later > term)])

    def _note(self, receipt: Receipt) -> None:
        self.receipts.pop(receipt.sender, None)
        self.receipts[receipt.sender] = receipt
        if len(self.receipts) > len(self.members) + REMEMBERED_SENDERS:
            del self.receipts[next(sender for sender in self.receipts if sender not in self.members)]

    def _join(self, entry: Join) -> None:
        if entry.name is not None:
            self.members[entry.sender] = entry.name
            if entry.run and entry.run != self.run and self.version > 0:
                self.seats = []
            self.run = entry.run or self.run
            if entry.seat not in self.seats:
                self.seats.append(entry.seat)
                del self.seats[: -len(self.members) - REMEMBERED_SENDERS]
        self._note(self.receipts.get(entry.sender) or Receipt(entry.sender, 0))


class Ledger(Struct):
    index: int = 0
    epoch: int = 0
    cluster: int = 0
    shards: int = 1
    stores: list[str] = []  # each shard's identity, by index
    states: dict[int, StateRecord] = {}
    terms: dict[int, int] = {}  # of each shard that has been replaced, by index
    places: dict[int, Placed] = {}  # where each shard last was, by index. A lone shard has none
    sealed: int = 0  # the one field that is not the log's: this store follows no leader of an earlier term

    @property
    def term(self) -> int:
        return self.terms.get(0, 0)

    def apply(self, logged: Logged) -> None:
        assert logged.index == self.index + 1, "entries are applied once, in order"
        self.index = logged.index
        self.epoch = logged.epoch
        match entry := logged.entry:
            case Commit():
                self.states[entry.state]._commit(entry)
            case Remainder():
                state = self.states[entry.state]
                state.remainders.append(entry.delta)
                state._note(Receipt(entry.delta.sender, entry.delta.seq, state.version))
            case Drop():
                self.states[entry.state]._note(entry.receipt)
            case Noted():
                self.states[entry.state].history.note(entry)
            case Minuted():
                self.states[entry.state].minutes = entry.minutes
            case Join():
                self.states[entry.state]._join(entry)
            case Leave():
                self.states[entry.state].members.pop(entry.sender, None)
            case Create():
                # A state of the same name can only be one whose creator left before version 0.
                for unborn in [key for key, state in self.states.items() if state.name == entry.name]:
                    del self.states[unborn]
                self.states[entry.state] = StateRecord(entry.name, entry.definition)
            case Discard():
                del self.states[entry.state]
            case Refill():
                self.states[entry.state]._refill(entry)
            case Keeping():
                self.states[entry.state].kept.set(entry)
            case Keep():
                self.states[entry.state]._keep()
            case Forget():
                self.states[entry.state].kept.forget(entry.versions)
            case Rollback():
                self.states[entry.state]._roll_back(entry)
            case Retune():
                self.states[entry.state]._retune(entry)
            case Evict():
                self.stores[entry.shard] = entry.store
                self.terms[entry.shard] = entry.term
                self.sealed = max(self.sealed, self.term)
                for state in self.states.values():
                    state._lose(entry, self.shards)
            case Placed():
                self.places[entry.shard] = entry
            case Enrol():
                self.stores.append(entry.store)
            case Found():
                self.cluster = entry.cluster
                self.shards = entry.shards
                self.stores = [entry.store]


def state_for_history(ledger: Ledger, name: str | None) -> StateRecord:
    """Without a name: the only state, or else the one that has `join`'s default name."""
    born = {record.name: record for record in ledger.states.values() if record.version != NO_VERSION}
    chosen = name if name is not None else next(iter(born)) if len(born) == 1 else "model"
    if chosen in born:
        return born[chosen]
    if not born:
        raise UsageError("No worker has opened a state yet, so there is no history.")
    problem = "There are several states" if name is None else f"There is no state {name[:200]!r}"
    raise UsageError(f"{problem}. Name one of these: {', '.join(map(repr, sorted(born)[:20]))}.")
