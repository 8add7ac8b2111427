"""One opening of a state, as the links see it: the delta and the fetches in flight, resent as needed."""

from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from msgspec import structs

from ...protocol import messages as m
from ...protocol.batches import Batches
from ...protocol.errors import Error, error_named
from .delta import Delta
from .download import Download
from .links import Links, state_lost
from .progress import Headway

_TINY_BYTES = 8192
_HANDED_OVER = ("added", "picked")


class BatchHolder(Protocol):
    """A sampler's batches, which share the fate of the steps that trained them."""

    def holds(self) -> Batches: ...

    def send(self) -> Batches | None: ...

    def settle(self, committed: bool) -> None: ...

    def discard_training(self) -> None: ...

    def position_at(self, version: int, rollback: m.Rollback | None) -> Batches | None: ...


class InFlight:
    """Owns one delta at most, and the fetches. All are sent again on a new link, until they are answered."""

    def __init__(
        self, links: Links, name: str, sender: int, role: m.Role, opened: m.Opened, shards: Collection[int]
    ) -> None:
        self._links = links
        self.name = name
        self.sender = sender
        self.state = opened.state
        self.role: m.Role = role
        self.shards = shards
        self.seen = opened.version
        self._seen_in = links.term
        self._retunings = opened.retunings
        self.seq = 0
        self.failure: Error | None = None
        self.delta: Delta | None = None
        self.gift: Delta | None = None  # a span on its way to an heir
        self.recall: Callable[[m.Recall], None] = lambda recall: None
        self.has_copy = False
        self.plan: m.SyncPlan | None = None
        self.hand: BatchHolder | None = None
        self.rollback = opened.rollback  # the last that it has heard of
        self._downloads: list[Download] = []
        self._handover: Headway | None = None  # of the pushes of remainders that are settled
        self._round_request: int | None = None  # of the last fetch that came with a push
        links.openings[sender] = self

    def resumption(self) -> m.Resume:
        holds = self.hand.holds() if self.hand else None
        return m.Resume(self.state, self.sender, self.role, self.seen, self._seen_in, holds, self._retunings)

    def _see(self, version: int) -> None:
        if version > self.seen:
            self.seen = version
            self._seen_in = self._links.term

    def is_undone(self, version: int) -> bool:
        """Whether a rollback is known to have come after that version."""
        return self.rollback is not None and version < self.rollback.version

    def next_push(self, weight: float, origin: int | None = None) -> m.Push:
        """Without an `origin`, the delta rests on no version, and only a rollback under way voids it."""
        assert self.delta is None, "one delta is in flight at a time"
        self.seq += 1
        if origin is None:
            origin = max(self.seen, self.rollback.version if self.rollback else m.NO_VERSION)
        return m.Push(self.sender, self.seq, weight, [], origin=origin)

    def fetch(self, download: Download) -> None:
        download.restart()
        if download not in self._downloads:
            self._downloads.append(download)
        self.flush()

    def abandon(self, download: Download) -> None:
        if download in self._downloads:
            self._downloads.remove(download)

    def interrupt(self, shard: int) -> None:
        if shard not in self.shards:
            return
        if self.gift:
            self.gift.send_again([shard])
        self._repeat([shard])

    def refilled(self) -> None:
        self.gift = None
        self._repeat([])
        self.flush()

    def _repeat(self, uploads_to: list[int]) -> None:
        if self.delta:
            self.delta.send_again(uploads_to)
        for download in self._downloads:
            download.restart()

    def flush(self) -> None:
        links = self._links
        if not links.reaches(self) or self.failure:
            return
        for shard, frame in self.gift.unsent() if self.gift else ():
            links.data[shard].send_frame(frame)
        if delta := self.delta:
            for shard, frame in delta.unsent():
                # A tiny delta shares a packet with its push.
                tiny = shard == 0 and len(frame) <= _TINY_BYTES and shard not in delta.long_uploads
                (links.control if tiny else links.data[shard]).send_frame(frame)
            if not delta.announced:
                delta.announced = True
                if delta.download:
                    delta.download.restart()
                    delta.push.fetch = delta.download.fetch(next(links.ids), self.sender)
                links.control.send(delta.push)
        for download in self._downloads:
            if download.request is None:
                links.control.send(download.fetch(next(links.ids), self.sender))

    def settle(self, receipt: m.Receipt) -> None:
        if (delta := self.delta) is None or receipt.seq != delta.push.seq:
            return
        if receipt.error == m.EXPIRED:
            self.seq += 1
            delta.push = structs.replace(delta.push, seq=self.seq)
            delta.send_again(None)
            return self.flush()
        self.delta = None
        delta.receipt = receipt
        if self._handover and delta.push.remainder in _HANDED_OVER:
            self._handover = self._handover._replace(bytes=self._handover.bytes + delta.size)
        self._see(receipt.version)
        if self.hand:
            self.hand.settle(not receipt.error)
            if receipt.error == m.STALE:  # the reload may come only after the loop has ended
                self.hand.discard_training()
        if not receipt.error:
            delta.committed(receipt)

    def begin(self, shard: int, begin: m.Begin) -> bool:
        delta = self.delta
        if delta and delta.download and delta.announced and delta.download.request == begin.request:
            # A push's fetch is served only once the delta is committed.
            self._downloads.append(delta.download)
            self._round_request = begin.request
            version = begin.version if begin.committed is None else begin.committed
            self.settle(m.Receipt(self.sender, delta.push.seq, version, share=begin.share, count=begin.count))
        if download := self._download(begin.request):
            if begin.error:
                self.end(error_named(begin.error, begin.text))
                return False
            self._see(begin.version)
            download.begin(shard, begin)
            self._retire(download)
        return download is not None

    def accept(self, shard: int, request: int, patch: m.Patch) -> bool:
        if (download := self._download(request)) is None:
            return True
        in_order = download.accept(shard, patch)
        self._retire(download)
        return in_order

    def _download(self, request: int) -> Download | None:
        return next((download for download in self._downloads if download.request == request), None)

    def _retire(self, download: Download) -> None:
        if download.complete:
            download.completed_at = self._links.host.now()
            self._downloads.remove(download)

    def begin_handover(self, size: int) -> None:
        """Remainders of so many bytes are about to leave, as one transfer however many pushes it takes."""
        self._handover = Headway(object(), self.name, "sending what its codec held back", 0, size)

    def headways(self) -> Iterator[Headway]:
        if self.gift:
            yield self._headway_of(self.gift, "refilling a lost shard", is_routine=False)
        if (delta := self.delta) and delta.push.remainder in _HANDED_OVER and (whole := self._handover):
            yield whole._replace(bytes=whole.bytes + self._arrived_bytes(delta))
        elif delta and delta.push.remainder:
            yield self._headway_of(delta, "sending again what a shard lost", is_routine=False)
        elif delta and delta.push.replace:
            yield self._headway_of(delta, "sending new values", is_routine=False)
        elif delta:
            yield self._headway_of(delta, "sending a delta", is_routine=True)
        for each in self._downloads:
            is_routine = each.request == self._round_request
            yield Headway(
                (each, each.request), self.name, "downloading", each.arrived_bytes, each.size, is_routine
            )

    def _headway_of(self, delta: Delta, activity: str, is_routine: bool) -> Headway:
        return Headway(delta, self.name, activity, self._arrived_bytes(delta), delta.size, is_routine)

    def _arrived_bytes(self, delta: Delta) -> int:
        data = self._links.data
        sent = delta.sent_bytes()
        return sum(max(0, sent[shard] - data[shard].undelivered_bytes) for shard in sent.keys() & data.keys())

    def lose(self, why: str) -> None:
        self.end(state_lost(self.name, why))

    def end(self, failure: Error) -> None:
        self.failure = self.failure or failure
        self.delta = self.gift = None
        self._downloads = []
        self._links.forget(self.sender)
