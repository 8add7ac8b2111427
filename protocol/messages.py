"""Every message, and the log entries that also go into the journal. docs/protocol.md has the flow."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from .batches import Batches, Place, Stretches
from .claim import Claim
from .history import HistoryRows, Values
from .layout import MAX_MAGNITUDE, Count, Layout, TensorSpec
from .minutes import Minutes
from .pretrained import MOST_PRETRAINED_BYTES
from .status import Status, TransferStatus

PROTOCOL = 1
REVISION = 5  # rises when a release adds messages. A broker still serves workers of an earlier one.
NO_VERSION = -1  # a state whose first values have not arrived, or a replica that holds no whole version
SKETCH_VALUES = 16

Version = Annotated[int, Meta(ge=NO_VERSION, le=2**63 - 1)]
Label = Annotated[str, Meta(max_length=200)]
Seconds = Annotated[dict[Label, float], Meta(max_length=16)]
Amount = Annotated[float, Meta(ge=0, le=MAX_MAGNITUDE)]
Role = Literal["worker", "observer", "publisher"]


class Tagged(Struct, tag=True, omit_defaults=True):
    """Encoded as a map whose "type" is the class name. Unknown keys are ignored."""


# Links


class MemoryForStates(Struct):
    """The memory that a shard can give to states, those that it has included."""

    bytes: Count
    limit: Label  # what sets it, in words


class Hello(Tagged):
    protocol: int
    link: Literal["control", "data", "shard"] = "control"
    client: Count = 0
    attempt: Count = 0  # tells a new connection from a delayed old one
    name: Label = ""
    rank: Count = 0
    host: Label = ""
    pid: Count = 0
    run: Label = ""
    claim: Claim | None = None  # a launcher's
    operator: bool = False  # it will only ask for the status, a history or a stop
    revision: Count = 0
    # A shard's identity, and how far its log goes:
    store: Label = ""
    cluster: Count = 0
    index: Count = 0
    epoch: Count = 0
    address: Label = ""
    durable: bool = False
    room: MemoryForStates | None = None
    term: Count = 0  # it follows no leader of an earlier one
    seat: Count | None = None  # its index; from a blank store, that of the shard that it is to replace
    seat_term: Count = 0  # in which it took that, or is to. A blank store's 0 leaves it to the leader
    beside: bool = False  # on the leader's machine


class Welcome(Tagged):
    liveness: Annotated[float, Meta(gt=0)]
    frame_bytes: Count
    cluster: Count = 0
    durable: bool = False
    shards: list[str | None] = []  # "" is the leader itself; None has not been seen yet
    announce: str = ""
    stopping: bool = False
    revision: Count = 0
    claim: Claim | None = None  # the Hello's, as granted
    term: Count = 0  # the leader's. It rises when a leader is replaced
    leader: Label = ""  # from a further shard: where it reaches that leader
    home: str = ""  # the leader's own name for its address. It changes when the leader is moved
    sealing: bool = False  # from a leader's heir, which asks for a `Legacy`


class Ping(Tagged):
    sent: Count  # bytes before this ping: a receiver that counted otherwise drops the link
    received: Count
    credit: Count  # the peer may send until its own count reaches this
    ask: bool = False  # for a ping in reply


class Bye(Tagged):
    text: str = ""
    error: str = ""  # the name of an error class, if dialling again cannot help


# States


class Choice(Struct, frozen=True):
    name: Label
    settings: Annotated[dict[Label, float], Meta(max_length=16)] = {}


class Options(Struct, frozen=True):
    rule: Choice | UnsetType = UNSET
    codec: Choice | UnsetType = UNSET
    mode: Label | UnsetType = UNSET
    workers: int | UnsetType = UNSET
    grace: float | UnsetType = UNSET
    staleness: int | UnsetType | None = UNSET


class Definition(Struct):
    """What the first `init` fixes."""

    tensors: list[TensorSpec]
    options: Options  # in an Open, the defaults for what `Open.options` omits
    digest: int = 0  # of the first values, so that a worker with the same ones downloads nothing
    frozen: dict[str, str] | None = None
    aliases: dict[str, str] = {}
    complex: list[str] = []  # tensors whose last axis is the two parts of a complex number
    tiled: bool = False  # the creator may ask for it, and the leader sets it if the rule needs tiles
    # The creator's `Pretrained`, encoded. It holds paths and releases, so workers need not agree on it.
    pretrained: Annotated[bytes, Meta(max_length=MOST_PRETRAINED_BYTES)] | UnsetType = UNSET

    def layout(self, shards: int) -> Layout:
        return Layout(self.tensors, shards, self.tiled)


class Rollback(Tagged):
    """A log entry: `version` is the kept version `to` over again, with the rule's memory and no remainder."""

    state: Count
    version: Count
    to: Count
    weight: float
    id: Count  # of the request
    time: float = 0.0


class Request(Tagged):
    request: Count


class Open(Request):
    name: str
    sender: Count
    role: Role
    options: Options = Options()
    definition: Definition | None = None
    wait: bool = True
    fresh: bool = False  # a state of that name is to be discarded, unless this worker's peers have begun it


class Vet(Request):
    """Asks whether an Open would be refused, before the work of a large state's digest."""

    name: str
    options: Options
    definition: Definition
    fresh: bool = False


class Resume(Tagged):
    """Opens again, on a new connection, what an Open opened."""

    state: Count
    sender: Count
    role: Role
    version: Version  # the newest that this worker has seen
    term: Count = 0  # in which it saw that
    holds: Batches | None = None  # as in a Draw
    retunings: Count = 0  # as it was opened


class Close(Request):
    sender: Count


class Finish(Request):
    sender: Count
    peers: Count  # how many workers to wait for; 0 waits for nobody


class Blocked(Request):
    """The thread that waits for this sender's round or end has other senders, which cannot push meanwhile.

    `Done` asks it to stop waiting, since it is in a deadlock. One with no `holds` takes the last one back.
    """

    sender: Count
    holds: Annotated[list[tuple[Count, Count]], Meta(max_length=10_000)] = []  # state and sender
    can_go_on: bool = False


class Draw(Request):
    """Asks for up to so many of a sampler's batches, from the places between `start` and `stop`.

    One that `waits` gets none only when its loop is to end. Rounds go on without its sender meanwhile.
    """

    sender: Count
    holds: Batches  # all that it has and that has not counted yet. Whatever else it was dealt goes back
    batches: Count
    batch_size: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    start: Place
    stop: Place
    waits: bool = False


class Dealt(Request):
    stretches: Stretches = ()
    counted: Stretches = ()  # the first stretches of the position, for a worker's copy
    version: Version = NO_VERSION  # in which they had counted


class Look(Request):
    """Asks for the versions of one state, or of all whose names have a prefix."""

    name: str
    prefix: bool = False


class AskStatus(Request):
    pass


class Note(Request):
    """What a script has logged while its model held `version`. The sender may have left since."""

    state: Count
    sender: Count
    version: Count
    samples: float
    values: Values


class Propose(Request):
    """Minutes of a turn that is not past the state's own change nothing. The sender may have left."""

    state: Count
    minutes: Minutes


class Agreed(Request):
    minutes: Minutes


class AskHistory(Request):
    name: str | None  # None for the only state, or else the one called "model"
    edition: Count = 0  # rows that have not changed since are left out
    after: Version = NO_VERSION


class HistoryPage(Request):
    history: HistoryRows
    more: bool = False


class Stop(Request):
    pass


class AskRollback(Request):
    name: str
    to: Count
    id: Count  # random, so that a request that comes again has no further effect


class RollbackDone(Request):
    rollback: Rollback


class RolledBack(Tagged):
    """To each opening of the state, at once or when it comes back."""

    sender: Count
    rollback: Rollback


class Done(Request):
    error: str = ""
    text: str = ""


class Opened(Request):
    state: Count
    definition: Definition
    version: Version
    weight: float
    rollback: Rollback | None = None  # the state's last
    retunings: Count = 0  # how often its rule or codec has been changed
    digests: dict[Count, bytes] = {}  # of the PartDigests, at version 0, for a worker whose `init` differs


class Versions(Request):
    versions: dict[str, Version]
    ended: bool = False


class StatusReply(Request):
    status: Status


class Lost(Tagged):
    sender: Count
    text: str


class Waiting(Tagged):
    text: str


class Notice(Tagged):
    """A warning for the worker's log."""

    text: str


class Report(Tagged):
    timers: Seconds
    bytes_sent: Count
    bytes_received: Count
    index: Count = 0  # from a shard: the log is safe with it up to here
    room: MemoryForStates | None = None  # from a shard
    unreached: Annotated[
        list[Count], Meta(max_length=1024)
    ] = []  # from a worker: the shards it dials in vain
    holds: Annotated[list[Count], Meta(max_length=10_000)] = []  # from a worker: the states it has a copy of
    transfers: Annotated[list[TransferStatus], Meta(max_length=16)] = []  # from a worker: the long ones


class Announce(Tagged):
    state: Count
    version: Version
    workers: Count


# Deltas and patches


class Form(IntEnum):
    DELTA = 0  # a chunk's change: through the codec for parameters, else exact
    VALUE = 1  # a chunk's values, lossless
    ROWS = 2  # `rows` int64 indices, then elements start to stop of those rows laid end to end
    REMAINDER = 3  # what the codec held back of a chunk, lossless and already weighted
    UNCHANGED = 4  # no bytes: an exact chunk whose sender leaves it as it is
    ROUNDING = 5  # what base + DELTA lacks of the sender's values. It is added after the rule's step


class Piece(Struct, array_like=True, gc=False):
    tensor: Count
    start: Count
    stop: Count
    form: Form
    size: Count  # its bytes of the message's data; pieces follow one another
    rows: Count = 0
    codec: Label = ""  # of a parameter's DELTA, if it is not the state's. Both are lossy then


class Upload(Tagged):
    state: Count
    sender: Count
    seq: Count
    part: Count
    parts: Count
    replace: bool
    pieces: list[Piece]
    data: memoryview


class Patch(Tagged):
    state: Count
    version: Version
    part: Count
    last: bool
    pieces: list[Piece]
    data: memoryview


class Fetch(Request):
    sender: Count
    have: Version
    rows: dict[Count, bytes] | None = None  # tensor -> sorted int64 indices
    kept: Count | None = None  # the version that is wanted, if not the newest
    lacks: dict[Count, list[Count]] | None = None  # by shard: the only parts of version 0 that it needs
    joining: bool = False  # its sender cannot train before it has this, and will then fetch again


class Fragment(Struct, array_like=True, frozen=True):
    """One of the parts that `Fragments` deals a state's tensors into."""

    index: Count
    count: Count


class Given(Struct, frozen=True, omit_defaults=True):
    """What a script fixes of how it syncs. Under `auto`, the leader chooses the rest."""

    every_steps: Count = 0
    every_seconds: Amount = 0.0
    fragments: Count = 0
    overlap: bool | None = None
    codec: bool = False


class Occasion(IntEnum):
    """Why a worker syncs. Unless it was just due, the script expects the round to wait for everybody."""

    DUE = 0
    ASKED = 1
    CLOSING = 2


class Pace(Struct, array_like=True):
    """What a worker under `auto` has measured. Times are in seconds."""

    given: Given
    plan: Count  # the number of the one that it follows
    codec: Label  # of this delta, as in a Piece
    occasion: Occasion
    step: Amount
    stride: Annotated[int, Meta(ge=1, le=1000)]  # steps between two chances to sync
    samples: Amount  # in a step
    round_trip: Amount
    training: Amount  # its share of the time so far
    seq: Count  # of its last delta, which took
    transit: Amount  # from leaving until its patch had arrived,
    work: Amount  # and this long on the training thread


class SyncPlan(Tagged):
    """How a worker under `auto` is to sync from now on."""

    sender: Count
    number: Count
    fragments: Count
    codec: Label  # as in a Piece
    overlap: bool
    interval: Amount
    pause: Amount  # from a patch's arrival to the next delta
    limit: Label  # what keeps the interval from being shorter, in words
    behind: bool = False  # the rounds do not wait for this worker


class Push(Tagged):
    sender: Count
    seq: Count
    weight: float
    owners: Annotated[list[Count], Meta(max_length=1024)]  # the shards that were sent parts
    replace: bool = False
    loss: float | None = None
    fetch: Fetch | None = None  # served once the delta is committed
    computed_at: Version = NO_VERSION  # if set, the delta is dropped when this is long ago
    # A remainder joins no round, and waits in the log for the next version. The rule adds it, or picks among
    # several as it picked among the last round's deltas.
    remainder: Literal["", "added", "picked", "again"] = ""  # the last is what a delta lost with a shard
    sketch: Annotated[list[float], Meta(max_length=SKETCH_VALUES)] = []  # of its first steps; sent once
    fragment: Fragment | None = None  # it waits for that part's turn
    samples: Amount | None = None  # those of `weight` that no earlier delta counted, if not all
    pace: Pace | None = None
    batches: Batches | None = None  # of a sampler, that the steps behind `samples` trained
    origin: Version | None = None  # the oldest version that it rests on. A later rollback voids it


class Skip(Tagged):
    """A worker refused its own delta, so the round need not wait for it."""

    sender: Count


class Receipt(Tagged):
    sender: Count
    seq: Count
    version: Version = NO_VERSION
    error: str = ""  # an error class, STALE or EXPIRED
    text: str = ""
    share: float = 0.0  # the delta's share of its version,
    count: Count = 0  # which had this many deltas
    outsized: bool = False  # with STALE, which a worker of any release answers by reloading


STALE = "stale"  # computed too many versions ago, or before a rollback
EXPIRED = "expired"  # given up while its sender was away; it may be sent again under the next seq


class Gap(Struct, array_like=True, frozen=True):
    """In version `until`, a chunk went back to what it was in version `since`."""

    tensor: Count
    start: Count
    since: Version
    until: Version


class Begin(Request):
    """Answers a fetch. The patches up to `version` follow, or, if `whole`, that version's own values."""

    state: Count
    sender: Count
    version: Version
    weight: float
    whole: bool = False
    share: float = 0.0  # these three as in the sender's last receipt
    count: Count = 0
    committed: Version | None = None  # if that is not `version`
    gaps: list[Gap] = []  # that may concern the sender's last sync
    rollback: Rollback | None = None  # the last up to `version`
    error: str = ""  # for a kept version that cannot be served. Then nothing follows
    text: str = ""
    size: Count = 0  # the bytes of data that follow from this shard, unless they are few


# The first values of a large state


class PartDigests(Tagged):
    """The creator's digests of each shard's parts, for the leader."""

    sender: Count
    digests: dict[Count, bytes]


class Unborn(Tagged):
    """Says which state an Open is waiting for, so that its worker can supply a shard on its machine."""

    request: Count
    state: Count
    tiled: bool


class Stocked(Tagged):
    """The digests of a shard's parts in a worker's `init`. The creator names its delta too."""

    request: Count  # of its Open
    state: Count
    digests: bytes
    near: bool  # the shard's address may be this machine's
    sender: Count = 0
    seq: Count = 0


class Wanted(Tagged):
    """Asks a worker that sent a Stocked to upload parts of the creator's delta."""

    request: Count
    state: Count
    sender: Count
    seq: Count
    parts: list[Count]
    held_bytes: Count  # of all that the shard has so far


# Refilling a lost shard


class Recall(Tagged):
    """Asks how new a worker's copy of a shard's span is, or to `send` it there with `gift` as its sender."""

    sender: Count
    gift: Count
    shard: Count
    send: bool = False


class CopyHeld(Tagged):
    sender: Count
    gift: Count
    version: Version  # the last of which it has all of that span
    chunks: list[Version] | None = None  # once it is sent: of each chunk, since a later patch may have begun


class Refilled(Tagged):
    """An heir answers no fetch while it lacks its span. Now they can be repeated."""

    sender: Count


# The log


class Found(Tagged):
    cluster: Count
    shards: Count
    store: str


class Enrol(Tagged):
    store: str


class Placed(Tagged):
    """A shard serves on this machine from now on. It changes no version."""

    shard: Count
    host: str
    address: str


class Create(Tagged):
    state: Count
    name: str
    definition: Definition


class Discard(Tagged):
    """Removes a state whose creator left before its first version, or that is started afresh."""

    state: Count


class Join(Tagged):
    state: Count
    sender: Count
    name: str | None  # None for a publisher, which needs receipts but is no member
    run: str
    seat: str  # the same for a worker that its launcher restarts


class Leave(Tagged):
    state: Count
    sender: Count


class Counted(Struct, array_like=True):
    sender: Count
    seq: Count
    share: float
    owners: list[Count]


class Commit(Tagged):
    """It takes in every remainder that waits. One with no deltas also empties the shards' own remainders."""

    state: Count
    version: Version
    weight: float
    replace: bool
    deltas: list[Counted]
    holds_back: bool = False  # its patch is lossy
    # Senders whose deltas `iso` only adds: no training follows to mend an overshoot.
    closing: list[Count] = []
    batches: Batches | None = None  # of a sampler, that count from now on
    time: float = 0.0  # Unix time. This and the loss are for the history
    loss: float | None = None
    peak: float = 0.0  # its largest change of a weight, if no version has had a larger


class Noted(Tagged):
    state: Count
    sender: Count
    version: Count
    samples: float
    time: float
    values: Values


class Minuted(Tagged):
    state: Count
    minutes: Minutes


class Remainder(Tagged):
    state: Count
    delta: Counted  # its share is 1 if it is added, and 0 if the rule picks


class Drop(Tagged):
    state: Count
    receipt: Receipt


class Evict(Tagged):
    """A blank store takes a shard's place. Each state that had a span there is hollow until its Refill."""

    shard: Count
    store: str
    term: Count


class Refill(Tagged):
    """A version that is the one before it, with one shard's span as a worker uploaded it under `gift`."""

    state: Count
    version: Version
    shard: Count
    gift: Count
    gaps: list[Gap]
    time: float = 0.0


class Retune(Tagged):
    """Changes the rule or the codec of a state that holds nothing back. No shard's span changes."""

    state: Count
    options: Options
    tiled: bool


class Keeping(Tagged):
    """From here on, `count` are kept: the last that `every` divides, or with 0 what the leader picks."""

    state: Count
    count: Count
    every: Count


class Keep(Tagged):
    """Each shard writes its part of the newest version to a file."""

    state: Count


class Forget(Tagged):
    state: Count
    versions: list[Count]


Entry = (
    Found | Enrol | Placed | Create | Discard | Join | Leave | Commit | Remainder | Drop | Evict | Refill
    | Noted | Minuted | Keeping | Keep | Forget | Rollback | Retune
)  # fmt: skip


class Logged(Tagged):
    index: Count
    epoch: Count  # random for each start of the leader, so that histories that forked can be told apart
    entry: Entry


# Between the leader and its shards


class Serve(Struct):
    client: Count
    state: Count
    fetch: Fetch


class Check(Struct):
    """Asks whether a kept version can be read, for the rollback with that id."""

    state: Count
    version: Count
    id: Count


class Order(Tagged):
    """Apply an entry, then serve fetches: every shard serves them at the same point of the log."""

    logged: Logged | None = None
    serves: list[Serve] = []
    stop: bool = False
    inspect: Count | None = None  # a state, about which `Inspected` is wanted
    keep_from: Count = 0  # every shard has the entries before this one
    check: Check | None = None


class Witnessed(Tagged):
    index: Count  # the log is synced on this shard up to here


class Seal(Tagged):
    """Only in a journal: the shard follows no leader of an earlier term."""

    term: Count


class Legacy(Tagged):
    """A ledger and the log's tail, for an heir. It travels in parts, and is one record of the journal."""

    data: bytes
    start: Count
    size: Count


class Staged(Tagged):
    state: Count
    sender: Count
    seq: Count
    replace: bool
    error: str = ""
    text: str = ""
    remainder: bool = False
    peak: float = 0.0  # its largest change of a weight on this shard


class Inspected(Tagged):
    state: Count
    version: Version
    holds_back: bool  # whether this shard's patches up to that version have left anything out


class Shelved(Tagged):
    """A shard has the files of all kept versions up to `version`, but for those that are `missing`."""

    state: Count
    version: Count
    missing: list[Count] = []
    text: str = ""  # why its last write failed
    seconds: float = 0.0  # that it took


class Checked(Tagged):
    state: Count
    id: Count
    text: str = ""  # what is wrong


ShardNews = Staged | Inspected | Shelved | Checked

Message = (
    Hello | Welcome | Ping | Bye
    | Vet | Open | Resume | Close | Finish | Blocked | Look | AskStatus | Stop
    | Done | Opened | Versions | StatusReply | Lost | Waiting | Notice | Report | Announce
    | Upload | Patch | Fetch | Push | SyncPlan | Skip | Receipt | Begin
    | PartDigests | Unborn | Stocked | Wanted
    | Note | AskHistory | HistoryPage
    | Draw | Dealt | Propose | Agreed
    | AskRollback | RollbackDone | RolledBack | Shelved | Checked
    | Recall | CopyHeld | Refilled
    | Logged | Order | Witnessed | Seal | Legacy | Staged | Inspected
)  # fmt: skip
