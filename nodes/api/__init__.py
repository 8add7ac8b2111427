"""Train one model on many machines over ordinary networks."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from syncline import learners
    from syncline.nodes.adapters.custom import ModelAdapter
    from syncline.nodes.adapters.detect import register_adapter
    from syncline.nodes.adapters.tree import Tree
    from syncline.nodes.broker.service import Broker
    from syncline.nodes.snapshot import Snapshot
    from syncline.nodes.trainers.attach import attach
    from syncline.nodes.training.join import join
    from syncline.nodes.training.run import Run
    from syncline.nodes.worker.client import Client, State, connect
    from syncline.protocol.codecs import BF16, F16, N2, N3, Q2, Q4, Q8, Q16, Raw, TopK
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
    from syncline.runtime.limits import Limits
    from syncline.runtime.ranks import local_rank, rank, world_size
    from syncline.runtime.rules import DiLoCo, FedAdam, Iso, Mean, Median, Sum, TrimmedMean
    from syncline.runtime.timers import Timers

__all__ = [
    "BF16",
    "F16",
    "N2",
    "N3",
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
    "Iso",
    "LimitError",
    "Limits",
    "Mean",
    "Median",
    "MismatchError",
    "ModelAdapter",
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
    "Tree",
    "TrimmedMean",
    "UnreachableError",
    "UsageError",
    "attach",
    "connect",
    "join",
    "learners",
    "local_rank",
    "rank",
    "register_adapter",
    "world_size",
]

# Searched in this order, lightest first. Nothing loads before its first use, so that the command line and a
# launcher's agents start without numpy.
_HOMES = (
    "protocol.errors",
    "runtime.ranks",
    "runtime.limits",
    "runtime.timers",
    "protocol.rows",
    "protocol.codecs",
    "runtime.rules",
    "nodes.adapters.detect",
    "nodes.worker.client",
    "nodes.training.join",
    "nodes.trainers.attach",
    "nodes.broker.service",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "learners":
            return _import_module("syncline.learners")
        for home in _HOMES if name in __all__ else ():
            if found := getattr(_import_module(f"syncline.{home}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'syncline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
