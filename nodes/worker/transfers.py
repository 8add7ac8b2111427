"""The steps that a state's calls share: sending a delta, awaiting its verdict, and receiving a version."""

import logging

from ...protocol import messages as m
from ...protocol.errors import UnreachableError, error_named
from ...protocol.frames import Allocate, Fill
from ...protocol.layout import Array, Layout
from ...runtime.lane import Lane
from ...runtime.loan import SetAside, in_memory
from ...runtime.options import Settings
from ...runtime.rules import influence
from .calls import Condition, Steps
from .delta import Delta
from .download import Download
from .footprint import is_large
from .inflight import InFlight
from .links import Links
from .pieces import Pieces
from .remainders import Influence
from .replica import Mirror, Replica

logger = logging.getLogger("syncline")


class Transfers:
    """Owns the state's lane. When a step returns or raises, no job of it still uses the caller's arrays."""

    def __init__(self, links: Links, inflight: InFlight, layout: Layout, settings: Settings) -> None:
        self.lane = Lane(links.host)
        self.inflight = inflight
        self.calls = links.calls
        self.now = links.host.now
        self.allocate_pages = links.host.allocate_pages
        self._links = links
        self._layout = layout
        self._codec = settings.codec
        self._rule = settings.rule

    def place_aside(self) -> SetAside:
        """For what is about as large as the state, and seldom read."""
        return self._links.host.overflow() if is_large(self._layout.nbytes) else in_memory

    def until(self, condition: Condition) -> Steps[None]:
        return self._links.until(condition, self.inflight)

    # Sending

    def send(self, delta: Delta, pieces: Pieces, fill: Fill, allocate: Allocate | None = None) -> Steps[None]:
        """It cannot be interrupted: once begun, the delta is in flight and is read whole."""
        links = self._links
        inflight = self.inflight
        plain = self._codec.lossless and not delta.push.remainder
        delta.encode(
            inflight.state,
            pieces,
            fill,
            plain,
            self.lane,
            allocate or links.host.allocate,
            links.first_shard,
            inflight.flush,
        )
        inflight.delta = delta
        inflight.flush()
        yield from self.calls.drain(self.lane)

    def verdict(self, delta: Delta) -> Steps[m.Receipt]:
        data = self._links.data

        def delivered() -> bool:
            return all(shard in data and data[shard].delivered for shard in delta.long_uploads)

        try:
            if delta.long_uploads:
                self.calls.enter("send")
                yield from self.until(lambda: delta.receipt or delivered())
            self.calls.enter("wait")
            yield from self.until(lambda: delta.receipt)
        except UnreachableError as error:
            raise UnreachableError(
                f"{error} This client still holds the delta, so do not push it again."
            ) from None
        assert delta.receipt
        return delta.receipt

    def committed(self, delta: Delta) -> Steps[int]:
        receipt = yield from self.verdict(delta)
        if receipt.error == m.STALE:
            logger.warning("This worker's delta was %s, so it was dropped.", receipt.text)
            return self.inflight.seen
        if receipt.error:
            raise error_named(receipt.error, receipt.text)
        return receipt.version

    def influence(self, receipt: m.Receipt) -> Influence:
        return influence(self._rule, receipt.share, max(1, receipt.count))

    # Receiving

    def replica(self, arrays: list[Array] | None = None, version: int = m.NO_VERSION) -> Replica:
        self._links.host.load_kernels(self._layout.traffic, self._layout.float_sizes)
        return Replica(self._layout, self._codec, self.lane, self.place_aside, arrays, version)

    def catch_up(self, replica: Replica) -> Steps[None]:
        replica.resume(None)
        self.inflight.fetch(replica)
        try:
            yield from self.receive(replica, None)
        finally:
            self.inflight.abandon(replica)

    def receive(self, replica: Replica, mirror: Mirror | None, whole: bool = True) -> Steps[bool]:
        """Apply the answer to a fetch that has been asked for.

        False if all must be fetched again, and the mirror is not `whole`. That answer is then set aside.
        """
        replica.resume(mirror)
        try:
            while True:
                yield from self.arrival(replica)
                yield from self.calls.drain(self.lane)
                if not replica.damaged:
                    break
                logger.warning(
                    "This worker's copy of state %r differs from the broker's, so it is fetched again. "
                    "A library that flushes denormal floats to zero can cause that.",
                    self.inflight.name,
                )
                replica.damaged = False
                replica.forget()
                self.inflight.fetch(replica)
                if not whole:
                    replica.pause()
                    return False
        except Exception:
            replica.pause()
            yield from self.calls.drain(self.lane)
            raise
        assert replica.answer
        replica.lacks = None
        replica.weight = replica.answer.weight
        replica.rollback = replica.answer.rollback
        replica.whole_version = replica.answer.version
        replica.resume(None)
        return True

    def arrival(self, download: Download) -> Steps[None]:
        yield from self.until(lambda: download.answer)
        self.calls.enter("apply")
        yield from self.until(lambda: download.complete)
