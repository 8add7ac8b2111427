"""A worker's delta in flight: its frames are kept until the verdict, so that a retry sends the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest

import numpy as np
from msgspec import structs

from ...protocol.frames import (
    NO_DATA,
    Allocate,
    Fill,
    Frame,
    batches,
    decode,
    elements_in,
    encode,
    joined,
    reserve,
    split,
)
from ...protocol.messages import Piece, Push, Receipt, Upload
from ...runtime.lane import Lane
from .download import Download

_LONGER_FRAMES = 2  # than a patch's: nothing can be merged before the last one anyway


class Delta:
    def __init__(self, push: Push, download: Download | None = None) -> None:
        self.push = push
        self.download = download
        self.announced = False  # its Push was sent on the present links
        self.receipt: Receipt | None = None
        self.on_commit: Callable[[Receipt], None] | None = None
        self.long_uploads: list[int] = []  # shards that acknowledge the last part
        self.size = 0  # of its data
        self._first_seq = push.seq
        self._frames: dict[int, list[Frame]] = {}
        self._sent: dict[int, int] = {}

    def encode(
        self,
        state: int,
        pieces: dict[int, list[Piece]],
        fill: Fill,
        plain: bool,
        lane: Lane,
        allocate: Allocate,
        first: int,
        ready: Callable[[], None],
    ) -> None:
        """Queue the encoding of each shard's pieces. Shards take turns, so that all links start early.

        If the data is `plain` numbers, `fill` is given neighbouring chunks as one piece.
        """
        push = self.push
        self.size = sum(piece.size for own in pieces.values() for piece in own)
        uploads = []
        for shard, own in pieces.items():
            groups = batches(own, _LONGER_FRAMES) or [[]] * push.replace
            parts = [
                (shard, Upload(state, push.sender, push.seq, part, len(groups), push.replace, group, NO_DATA))
                for part, group in enumerate(groups)
            ]
            if parts:
                uploads.append(parts)
                push.owners.append(shard)
                self._frames[shard] = []
                self._sent[shard] = 0
                self.long_uploads += [shard] * (len(parts) > 1)

        def done(shard: int, frame: Frame) -> None:
            self._frames[shard].append(frame)
            ready()

        first %= max(1, len(uploads))
        for turn in zip_longest(*uploads[first:], *uploads[:first]):
            for shard, upload in filter(None, turn):
                lane.add(
                    self,
                    partial(_build, upload, fill, plain, allocate),
                    elements_in(upload.pieces),
                    partial(done, shard),
                )

    def committed(self, receipt: Receipt) -> None:
        self._frames.clear()
        if self.on_commit:
            self.on_commit(receipt)

    def unsent(self) -> Iterator[tuple[int, Frame]]:
        for shard, frames in self._frames.items():
            while self._sent[shard] < len(frames):
                frame = frames[self._sent[shard]]
                self._sent[shard] += 1
                if self.push.seq != self._first_seq:
                    frame = encode(structs.replace(decode(frame), seq=self.push.seq))
                yield shard, frame

    def sent_bytes(self) -> dict[int, int]:
        """By shard: what the present link has been given."""
        return {shard: sum(map(len, frames[: self._sent[shard]])) for shard, frames in self._frames.items()}

    def send_again(self, shards: Iterable[int] | None) -> None:
        self.announced = False
        for shard in self._sent.keys() if shards is None else self._sent.keys() & shards:
            self._sent[shard] = 0


@np.errstate(all="ignore")  # the broker refuses what is not finite, and says why
def _build(upload: Upload, fill: Fill, plain: bool, allocate: Allocate) -> Frame:
    frame, data = reserve(upload, allocate)
    for piece, own in split(joined(upload.pieces) if plain else upload.pieces, data):
        fill(piece, own)
    return frame
