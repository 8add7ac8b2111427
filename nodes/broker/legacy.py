"""What an heir inherits: the ledger, and the entries that another shard may still lack. No arrays."""

from collections.abc import Iterable

import msgspec

from ...protocol.errors import ProtocolError
from ...protocol.frames import encode
from ...protocol.messages import Legacy, Logged
from .checkpoints import CheckpointMeta
from .ledger import Ledger

PART_BYTES = 1 << 20


def bequeath(ledger: Ledger, tail: Iterable[Logged]) -> list[Legacy]:
    data = encode(CheckpointMeta(ledger, list(tail)))
    starts = range(0, len(data), PART_BYTES)
    return [Legacy(data[start : start + PART_BYTES], start, len(data)) for start in starts]


def read_legacy(whole: Legacy) -> CheckpointMeta:
    try:
        return msgspec.msgpack.decode(whole.data, type=CheckpointMeta)
    except msgspec.MsgspecError as error:
        raise ProtocolError(f"A shard sent a ledger that cannot be read: {error}.") from None


class LegacyParts:
    """Puts together what one connection brings."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, part: Legacy) -> Legacy | None:
        """The whole, once it is there. A part that is out of order is ignored, until a ping ends the link."""
        if part.start != len(self._data):
            return None
        self._data += part.data
        if len(self._data) < part.size:
            return None
        whole = Legacy(bytes(self._data), 0, part.size)
        self._data.clear()
        return whole
