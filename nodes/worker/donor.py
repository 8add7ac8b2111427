"""A worker's copy of a lost shard's span: how new it is, and sending it to that shard's heir."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ...protocol import messages as m
from ...protocol.codecs import Raw
from ...protocol.layout import Array, Layout
from .delta import Delta
from .links import Links
from .pieces import chunk_pieces
from .replica import Replica, SpanCopy
from .transfers import Transfers


class Donor:
    """Answers the leader whatever the caller is doing, since it never needs the caller's arrays."""

    def __init__(
        self, links: Links, transfers: Transfers, layout: Layout, replicas: Callable[[], Iterable[Replica]]
    ) -> None:
        self._links = links
        self._lane = transfers.lane
        self._inflight = transfers.inflight
        self._layout = layout
        self._replicas = replicas

    def recall(self, recall: m.Recall) -> None:
        if not self._layout.spans.get(recall.shard):
            return
        replica = max(self._replicas(), key=lambda each: each.version_in(recall.shard), default=None)
        held = m.CopyHeld(
            recall.sender, recall.gift, replica.version_in(recall.shard) if replica else m.NO_VERSION
        )
        if not recall.send:
            self._links.control.send(held)
        elif replica is None:
            self._send(recall, held, None)
        else:
            held.chunks = replica.chunk_versions(recall.shard)
            replica.copy_span(recall.shard, partial(self._send, recall, held))

    def _send(self, recall: m.Recall, held: m.CopyHeld, copy: SpanCopy | None) -> None:
        def fill(piece: m.Piece, data: Array) -> None:
            assert copy is not None
            origin = self._layout.spans[recall.shard][piece.tensor][0]
            data[:] = copy[piece.tensor][piece.start - origin : piece.stop - origin].view(np.uint8)

        inflight = self._inflight
        self._links.control.send(
            m.CopyHeld(recall.sender, recall.gift, m.NO_VERSION, []) if copy is None else held
        )
        if copy is not None and not inflight.failure:
            forms = dict.fromkeys(self._layout.spans[recall.shard], m.Form.VALUE)
            pieces = {recall.shard: chunk_pieces(self._layout, forms, Raw())[recall.shard]}
            inflight.gift = gift = Delta(m.Push(recall.gift, 1, 0.0, [], replace=True))
            allocate = self._links.host.allocate
            gift.encode(inflight.state, pieces, fill, True, self._lane, allocate, 0, inflight.flush)
