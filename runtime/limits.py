"""What a broker refuses."""

from dataclasses import dataclass, fields
from typing import Any

from ..protocol.errors import LimitError, UsageError

_LEAST_FRAME_BYTES = 2 << 20  # a full chunk and its header


@dataclass(frozen=True, kw_only=True)
class Limits:
    frame_bytes: int = 16 << 20
    tensors: int = 20_000  # in one state
    name_length: int = 1_000  # of a state or a tensor
    states: int = 10_000
    workers: int = 10_000  # clients connected at once
    state_bytes: int = 64 << 30  # one state, over all shards
    staged_bytes: int = 256 << 30  # uncommitted deltas on one shard
    staged_memory_bytes: int = 128 << 20  # the part of those kept in memory; the rest is read from disk

    def __post_init__(self) -> None:
        for field in fields(self):
            value: Any = getattr(self, field.name)
            least = {"frame_bytes": _LEAST_FRAME_BYTES, "staged_memory_bytes": 0}.get(field.name, 1)
            if not isinstance(value, int) or not least <= value < 2**63:
                raise UsageError(
                    f"The limit {field.name} must be a whole number from {least} up, not {value!r}."
                )


def over_limit(limit: str, allowed: int, what: str, amount: int) -> LimitError:
    return LimitError(
        f"{what} is {amount:,}, over the broker's limit of {allowed:,}. If that is intended, "
        f"raise it with --max-{limit.replace('_', '-')} or Limits({limit}=...)."
    )


def enforce(limits: Limits, limit: str, what: str, amount: int) -> None:
    if amount > getattr(limits, limit):
        raise over_limit(limit, getattr(limits, limit), what, amount)
