"""What a broker says about itself. Field names are those of `syncline status --json`."""

from msgspec import Struct

from .layout import Count
from .units import show_bytes, show_duration


class WorkerStatus(Struct):
    name: str  # "rank 1 on gpu-box"; chosen by the worker, so it is untrusted text
    rank: int
    host: str
    activity: str  # "working", "waiting" (has pushed), "idle" (not waited for) or "finished"
    pushes: int
    samples: float
    samples_per_second: float
    waiting_share: float
    bytes_sent: int
    bytes_received: int
    last_heard: float  # seconds ago
    timers: dict[str, float]  # seconds per phase; empty until the worker has reported on this connection
    namesake: int = 0  # tells apart a state's workers of one name, and stays while the worker does
    training_share: float = 0.0  # of its time, outside syncs


class PlanStatus(Struct):
    """What `auto` has chosen."""

    interval: float  # seconds
    steps: float  # in an interval, of the fastest worker
    fragments: int
    overlap: bool
    limit: str  # what keeps the interval from being shorter, in words
    behind: list[str]  # workers that rounds do not wait for


class OutsizedStatus(Struct):
    """A worker's last delta that was far larger than its peers' and the recent ones."""

    worker: str
    version: int  # the newest at that time
    times: float  # as large as those
    refused: bool
    count: int  # of this worker's, since the leader started


class StateStatus(Struct):
    name: str
    version: int
    weight: float
    loss: float | None
    losses: list[tuple[int, float]]  # (version, loss), oldest first; recent versions only
    mode: str
    rule: str
    codec: str
    bytes: int
    waiting_for: list[str]  # worker names
    blocker: str | None  # why the next version does not exist yet, in words
    workers: list[WorkerStatus]
    auto: PlanStatus | None = None
    logged: dict[str, float] = {}  # the newest value of each name; workers choose those too
    kept: list[int] = []  # the versions that `export` and `rollback` can go back to
    kept_bytes: int = 0  # that they take on all shards' disks together
    keeping_problem: str | None = None  # why the last version that was due is not kept
    outsized: list[OutsizedStatus] = []


class ShardStatus(Struct):
    index: int
    address: str
    up: bool
    timers: dict[str, float]
    bytes_sent: int
    bytes_received: int
    unreached_by: list[str] = []  # the workers that dial it in vain, although they reach the leader
    host: str = ""  # the machine on which the log places it, by its own name


class TransferStatus(Struct):
    """A long upload or download, as its worker last reported it. All of its text is that worker's."""

    state: str
    activity: str  # such as "downloading"
    bytes: Count  # that have arrived
    total_bytes: Count
    bytes_per_second: Count
    worker: str = ""

    def in_words(self) -> str:
        text = f"{self.activity}, {show_bytes(self.bytes)} of {show_bytes(self.total_bytes)}"
        if not self.bytes_per_second:
            return text
        left = max(0, self.total_bytes - self.bytes) / self.bytes_per_second
        return f"{text} at {show_bytes(self.bytes_per_second)}/s, about {show_duration(left)} left"


class Status(Struct):
    uptime: float
    durable: bool
    stopping: bool
    timers: dict[str, float]  # the leader's seconds per phase
    shards: list[ShardStatus]
    states: list[StateStatus]
    transfers: list[TransferStatus] = []
