"""What the launcher and its agent on a host say to each other: lines of JSON on the agent's stdin and stdout.

Both ends have the same version of syncline. Only `AgentHello.version` is ever read by another.
"""

from typing import Any

import msgspec
from msgspec import Struct

from ...protocol.claim import Claim
from ...protocol.copy_label import CopyLabel
from ...protocol.messages import MemoryForStates
from ...runtime.events import ProcessEvent

# Starts every line from an agent, which tells it from whatever a login script prints.
MARK = b"\x1fsyncline "
MAX_LINE_BYTES = 32 << 20
PING_SECONDS = 2.0
# A remote agent that hears nothing for this long ends its processes: the launcher's machine is gone.
LEASE_SECONDS = 60.0
# In a `Start`, stands for the agent's own Python.
PYTHON = b"python"


class FilePiece(Struct):
    """Part of a file."""

    path: bytes
    offset: int
    data: bytes
    mode: int
    last: bool


class Probe(Struct, frozen=True):
    """A port that answers with a token, and the names by which its host might be reached."""

    port: int
    token: str
    names: tuple[str, ...]
    secret: str  # unlike the token, the port never tells it


class ProbeAddress(Struct, frozen=True):
    """A probe's port, as one host reaches it."""

    address: str
    port: int
    secret: str


class Pulled(Struct):
    """In bits a second."""

    rates: list[float]  # from each source
    sent: float  # meanwhile, by all programs, on the network device that received most
    received: float


class CopiesPlace(Struct):
    """Where a worker leaves its copies."""

    folder: bytes
    is_listed: bool  # in the host's home, for a search that has no run directory


class HostCopies(Struct):
    """Each by its path."""

    labels: list[tuple[bytes, CopyLabel]] = []
    unreadable: list[tuple[bytes, str]] = []  # with the reason


class DiskRoom(Struct):
    folder: bytes
    device: int
    free: int  # bytes


class HostRoom(Struct):
    memory: MemoryForStates | None  # None where the system does not say
    disk: DiskRoom
    temporary: DiskRoom


class StateSize(Struct):
    """In bytes, over all shards."""

    values: int
    arrays: int  # with the remainder and the rule's memory
    kept: int  # one kept version
    codec: str


class AgentOrder(Struct, tag=True):
    pass


class RenewLease(AgentOrder):
    pass


class Replace(AgentOrder):
    """End the agent that had this scratch directory, and wait until its processes are gone."""

    scratch: str


class Enter(AgentOrder):
    """Work in the first of these directories that exists. Answers its absolute path."""

    directories: list[bytes]
    create: bool


class Locate(AgentOrder):
    """Answers the argv that runs a user's command here."""

    command: list[bytes]


class Listen(AgentOrder):
    """Answers a `Probe`."""

    port: int
    strict: bool  # whether no other port will do
    loopback: bool


class Unlisten(AgentOrder):
    pass


class TryProbes(AgentOrder):
    """Answers, for each probe, the IP addresses at which it answered."""

    probes: list[Probe]


class Knock(AgentOrder):
    """Answers the IP addresses at which a broker with the invite's keys answered, best first."""

    names: list[str]
    port: int
    invite: str


class OwnNumber(AgentOrder):
    """Answers this host's IP address on the route to another, or None if there is no route."""

    towards: str


class Pull(AgentOrder):
    """Answers a `Pulled`."""

    sources: list[ProbeAddress]
    least_seconds: float
    most_seconds: float


class ListRanks(AgentOrder):
    """Answers the ranks that a running broker has."""

    invite: str


class HoldClaim(AgentOrder):
    """Answers the `Claim` as a running broker granted it. It stands until the agent ends."""

    invite: str
    claim: Claim


class Put(AgentOrder):
    directory: bytes
    pieces: list[FilePiece]
    durable: bool = False


class Get(AgentOrder):
    """Answers the next pieces of a stopped broker's directory or of a copy, and none after the last."""

    directory: bytes


class EndGet(AgentOrder):
    """Let go of that directory, so that a broker can start on it."""

    directory: bytes


class HasStore(AgentOrder):
    directory: bytes


class Summarize(AgentOrder):
    """Answers a `StoreSummary`, after reading all of a stopped broker's directory."""

    directory: bytes


class ReadHistory(AgentOrder):
    """Answers a stopped broker's `HistoryRows` as msgpack, since JSON has no NaN."""

    directory: bytes
    name: str | None


class AskReadiness(AgentOrder):
    """Answers a stopped broker's `Readiness` for a rollback."""

    directory: bytes
    name: str
    version: int


class LogRollback(AgentOrder):
    """Answers the `Rollback` that it has added to a stopped leader's journal."""

    directory: bytes
    name: str
    version: int


class MeasureRoom(AgentOrder):
    """Answers the `HostRoom`, with the disk of this folder."""

    folder: bytes
    own: list[bytes]  # folders that the run has filled already


class ReadSizes(AgentOrder):
    """Answers the `StateSize` of each state in a stopped broker's directory."""

    directory: bytes


class FindCopies(AgentOrder):
    """Answers the `HostCopies` in these folders, and in any other that can be found."""

    folders: list[bytes]


class Remove(AgentOrder):
    directory: bytes


class WriteSecret(AgentOrder):
    """Answers the path of a private file with this text, in the scratch directory."""

    name: str
    text: str


class Start(AgentOrder):
    """Answers a `Death`, when the process has ended."""

    name: str
    argv: list[bytes]
    environment: dict[str, bytes]
    neighbours: int = 1  # processes that share the cores, this one included
    is_worker: bool = True
    copies: CopiesPlace | None = None


class Terminate(AgentOrder):
    name: str


class Notify(AgentOrder):
    """Pass a signal on to the workers."""

    notice: str  # its name, since the numbers differ between systems


class EndWorkers(AgentOrder):
    """Signal every worker's process group, and start no more workers."""

    signal: str  # its name, as in `Notify`


class Death(Struct, frozen=True):
    code: int  # negative for a signal
    last_line: str = ""  # of stderr


AnyOrder = (
    RenewLease | Replace | Enter | Locate | Listen | Unlisten | TryProbes | Pull | ListRanks | HoldClaim
    | Put | Get | EndGet | HasStore | Summarize | ReadHistory | FindCopies
    | Remove | WriteSecret | Start | Terminate | Notify | EndWorkers
    | Knock | OwnNumber | AskReadiness | LogRollback | MeasureRoom | ReadSizes
)  # fmt: skip


class AgentCall(Struct):
    id: int
    order: AnyOrder


class AgentHello(Struct, tag="Hello"):
    version: str
    python: str = ""
    hostname: str = ""
    scratch: str = ""  # a private directory that lives as long as the agent
    ssh_client: str = ""  # the two ends of the ssh connection, as the host sees them
    ssh_server: str = ""
    machine: str = ""  # an id


class Answer(Struct, tag=True):
    id: int
    value: Any = None
    error: tuple[str, str] | None = None  # class name and text


class Output(Struct, tag=True):
    name: str
    is_stderr: bool
    lines: list[bytes]


class Told(Struct, tag=True):
    """An event from a process. Like its output, it comes before its `Death`."""

    name: str
    event: ProcessEvent


AgentReport = AgentHello | Answer | Output | Told


def encode(message: Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"
