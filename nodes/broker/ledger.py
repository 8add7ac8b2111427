"""What the log adds up to, apart from the arrays. The leader and every shard keep the same one."""

from msgspec import Struct

from ...protocol.messages import (
    NO_VERSION,
    Commit,
    Counted,
    Create,
    Definition,
    Discard,
    Drop,
    Enrol,
    Found,
    Join,
    Leave,
    Logged,
    Receipt,
    Remainder,
)

REMEMBERED_SENDERS = 4096  # beyond the members; a sender that is forgotten must open the state anew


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

    def settled(self, sender: int, seq: int) -> bool:
        return sender in self.receipts and seq <= self.receipts[sender].seq

    def needs(self, sender: int, seq: int) -> bool:
        """Whether a later version may still take this delta in."""
        return not self.settled(sender, seq) or any(
            (d.sender, d.seq) == (sender, seq) for d in self.remainders
        )

    def _commit(self, entry: Commit) -> None:
        self.version = entry.version
        self.weight = entry.weight
        self.remainders = []
        if entry.deltas and not entry.replace:
            self.round_size = len(entry.deltas)
        self.holds_back = entry.holds_back
        for delta in entry.deltas:
            self._note(
                Receipt(delta.sender, delta.seq, entry.version, share=delta.share, count=len(entry.deltas))
            )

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
            case Enrol():
                self.stores.append(entry.store)
            case Found():
                self.cluster = entry.cluster
                self.shards = entry.shards
                self.stores = [entry.store]
