"""A worker's remainder, kept out of its arrays while those show a version exactly."""

from collections.abc import Sequence

from ...protocol.layout import Array, Kind, Layout, Tensor
from ...protocol.messages import Rollback
from .local import Local
from .remainders import Influence, RemainderCopy


class Aside:
    def __init__(
        self, influences: dict[int, Influence], left: RemainderCopy | None, rollback: Rollback | None
    ) -> None:
        self.influences = influences
        self.left = left
        self.rollback = rollback  # a later one voids it
        self._chunks: list[tuple[Tensor, int, Array]] = []

    def take(self, layout: Layout, local: Local, base: Sequence[Array]) -> None:
        for tensor in layout.tensors:
            if tensor.kind is Kind.PARAMETER and tensor.index not in local.tied:
                for start, stop in tensor.chunks():
                    remainder = local.read(tensor, start, stop) - base[tensor.index][start:stop]
                    self._chunks.append((tensor, start, remainder))

    def give(self, local: Local) -> None:
        while self._chunks:
            tensor, start, remainder = self._chunks.pop()
            values = local.read(tensor, start, start + len(remainder))
            values += remainder
            local.write_back(tensor, start, values)
