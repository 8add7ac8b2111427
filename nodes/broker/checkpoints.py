"""What a checkpoint holds: a head, with the ledger and the small states, and the slices of large ones."""

from collections.abc import Iterable, Mapping

import msgspec

from ...protocol.frames import encode
from ...protocol.layout import Array
from ...protocol.messages import Logged
from ...runtime.storage.disk import Checkpoint, KeptArrays
from . import footprint
from .ledger import Ledger


class CheckpointMeta(msgspec.Struct):
    ledger: Ledger
    tail: list[Logged]  # the entries that another shard may still need


def array_name(state: int, tensor: int, name: str) -> str:
    return f"{state}/{tensor}/{name}"


def in_head(state: int, arrays: KeptArrays) -> dict[str, Array]:
    return {
        array_name(state, tensor, name): array
        for tensor, own in arrays.items()
        for name, array in own.items()
    }


def head_of(ledger: Ledger, tail: Iterable[Logged], states: Mapping[int, KeptArrays]) -> Checkpoint:
    """Still without arrays. The states that would make it too large to copy are `sliced`."""
    head = Checkpoint(encode(CheckpointMeta(ledger, list(tail))), {})
    room = footprint.COPIED_BYTES
    for key, arrays in states.items():
        size = sum(array.nbytes for own in arrays.values() for array in own.values())
        if size > room:
            head.sliced.add(key)
        else:
            room -= size
    return head
