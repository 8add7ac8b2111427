"""Train one model on many machines over ordinary networks."""

from syncline import learners
from syncline.nodes.broker import Broker
from syncline.nodes.client import Client, State, connect
from syncline.nodes.join import Run, join
from syncline.nodes.snapshot import Snapshot
from syncline.protocol.codecs import BF16, F16, Q2, Q4, Q8, Q16, Raw, TopK
from syncline.protocol.errors import (
    AuthenticationError,
    Error,
    LimitError,
    MismatchError,
    ProtocolError,
    RefusedError,
    StateLostError,
    StorageError,
    UnreachableError,
    UsageError,
)
from syncline.protocol.rows import Rows
from syncline.runtime.identity import local_rank, rank, world_size
from syncline.runtime.limits import Limits
from syncline.runtime.rules import DiLoCo, FedAdam, Mean, Median, Sum, TrimmedMean
from syncline.runtime.timers import Timers

__all__ = [
    "BF16",
    "F16",
    "Q2",
    "Q4",
    "Q8",
    "Q16",
    "AuthenticationError",
    "Broker",
    "Client",
    "DiLoCo",
    "Error",
    "FedAdam",
    "LimitError",
    "Limits",
    "Mean",
    "Median",
    "MismatchError",
    "ProtocolError",
    "Raw",
    "RefusedError",
    "Rows",
    "Run",
    "Snapshot",
    "State",
    "StateLostError",
    "StorageError",
    "Sum",
    "Timers",
    "TopK",
    "TrimmedMean",
    "UnreachableError",
    "UsageError",
    "connect",
    "join",
    "learners",
    "local_rank",
    "rank",
    "world_size",
]
