"""The version that a worker's arrays started from, and the one sync that moves it on."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from functools import partial
from typing import Self, TypeVar

import numpy as np

from ...protocol import messages as m
from ...protocol.errors import Error, UsageError, error_named
from ...protocol.frames import digest
from ...protocol.gaps import chunks_without
from ...protocol.layout import Array, Kind, Layout, Tensor
from ...runtime.options import Settings
from ...runtime.rules import Mean, Sum
from .aside import Aside
from .calls import Steps
from .delta import Delta
from .local import Local
from .remainders import Influence, RemainderCopy, Reweighing, weighted
from .replica import Replica
from .sync import Digests, Landing, Synced
from .transfers import Transfers

logger = logging.getLogger("syncline")

T = TypeVar("T")

QUICK_BYTES = 1 << 20  # a round may as well wait for a download of this size
_CHECK_THE_RATE = " Its optimizer starts anew. Check its learning rate and its data."
_ROLLED_BACK = (
    "State %r was rolled back to version %d. This worker has dropped what it had trained since its last "
    "sync, and loaded version %d."
)


class SyncPhase(Enum):
    """Where the base is. Only while it is RESTING is it one whole version, which `pull` may share."""

    MISSING = auto()  # not downloaded yet
    RESTING = auto()
    AWAITED = auto()  # a sync is in flight, and the caller's arrays are as they were read
    TRAVELLING = auto()  # a sync is in flight, and the caller has had its arrays back
    RELOADING = auto()  # it is catching up, and will then overwrite the caller's arrays


class Base:
    """Owns the replica, the view of the caller's arrays, and the sync in flight.

    The caller's arrays are always the base plus what the broker has not got. They are touched only inside
    `holding`. A step that is interrupted leaves its phase behind, and `land` finishes it.
    """

    def __init__(self, transfers: Transfers, layout: Layout, settings: Settings, opened: m.Opened) -> None:
        self.phase = SyncPhase.MISSING
        self.version = opened.version  # that the caller's arrays last took in
        self.weight = opened.weight
        self.rollback = opened.rollback  # the last up to that version
        self._transfers = transfers
        self._layout = layout
        self._settings = settings
        self._local = Local(transfers.inflight.name, layout, opened.definition.aliases)
        self._replica: Replica  # unless MISSING
        self._sync: tuple[Delta, Synced] | None = None  # until it has landed, or been dropped
        self.influences: dict[int, Influence] = {}  # of the remainder in each of the caller's arrays
        self.sent_at = 0.0  # when the last delta was encoded
        self._left: RemainderCopy | None = None  # of that remainder, if it is tracked
        self._digests: Digests = {}  # if it is not
        # By chunk and already weighted: what a committed sync lost with a shard, and must send again.
        self.lost: dict[tuple[int, int], Array] = {}
        self.outsized = 0  # how many of its deltas the guard has refused
        self._sends_rounding = False
        self._aside: Aside | None = None
        self.was_overwritten = False  # some of that remainder, as `owed_if_untouched` found

    def _compute(self, work: Callable[[], T]) -> Steps[T]:
        return self._transfers.calls.compute(self._transfers.lane, work, self._layout.elements)

    def _rest(self) -> None:
        self.phase = SyncPhase.RESTING
        self.version = self._replica.version
        self.weight = self._replica.weight
        self.rollback = self._replica.rollback
        self._sync = None

    def track_remainder(self) -> None:
        """Spend half a copy of the state on keeping the remainder's worth when the worker's share changes."""
        self._left = RemainderCopy(self._transfers.place_aside())

    def keep_the_bits(self) -> None:
        """For a lone worker, whose syncs then leave its arrays as they are. It doubles a raw upload."""
        self._sends_rounding = self._settings.codec.lossless and self._settings.rule in (Mean(), Sum())

    def fork(self, newer_than: int) -> Replica | None:
        """A replica that shares the base's memory, if the base is at rest and new enough."""
        usable = self.phase is SyncPhase.RESTING and self._replica.version > newer_than
        return self._replica.fork() if usable else None

    @property
    def replica(self) -> Replica | None:
        return None if self.phase is SyncPhase.MISSING else self._replica

    # Getting one

    def adopt(self, init: Mapping[str, Array], version: int) -> Steps[None]:
        """Take values that are known to be `version`."""
        yield from self.take((yield from self.replica_of(init, version)))

    def replica_of(self, init: Mapping[str, Array], version: int) -> Steps[Replica]:
        def copy() -> list[Array]:
            return [np.array(init[t.name], t.master, order="C").reshape(-1) for t in self._layout.tensors]

        return self._transfers.replica((yield from self._compute(copy)), version)

    def download(self, begun: Replica | None = None) -> Steps[None]:
        """Rounds that are under way go on meanwhile, so a second fetch ends it, and brings what they made."""
        replica = begun or self._transfers.replica()
        replica.is_joining = self.version > 0 and self._layout.nbytes > QUICK_BYTES
        yield from self._transfers.catch_up(replica)
        if replica.is_joining:
            replica.is_joining = False
            yield from self._transfers.catch_up(replica)
        yield from self.take(replica)

    def require(self) -> Steps[None]:
        """A large table is downloaded only for a worker that turns out to need all of it."""
        if self.phase is SyncPhase.MISSING:
            yield from self._transfers.catch_up(replica := self._transfers.replica())
            if self.phase is SyncPhase.MISSING and replica.version != self.version:
                raise UsageError(
                    f"sync has no base: state {self._transfers.inflight.name!r} was opened without `init` at "
                    f"version {self.version}, and has moved on. Start from `await state.load_base(arrays)`."
                )
            yield from self.take(replica)

    def take(self, replica: Replica) -> Steps[None]:
        """Of two downloads that race, the first is the base."""
        if self.phase is SyncPhase.MISSING:
            self._replica = replica
            self._transfers.inflight.has_copy = True
            self._rest()
            if self._layout.has_narrow:
                yield from self._compute(partial(self._local.rebase, list(replica.arrays)))

    # Moving it

    def holding(self, arrays: Mapping[str, Array], only: Collection[int] | None = None) -> Self:
        """Checks the arrays at once. They are the base's to touch until the `with` block ends."""
        self._local.bind(arrays, only)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._local.release()
        if self.phase is SyncPhase.AWAITED:
            self.phase = SyncPhase.TRAVELLING

    def send(self, push: m.Push, overlap: bool, codec: str) -> Steps[None]:
        """Begin a sync: send the arrays that are held, minus the base."""
        assert self.phase is SyncPhase.RESTING
        left = self._left.blank() if self._left and not self._settings.codec.lossless else None
        if hand := self._transfers.inflight.hand:
            push.batches = hand.send()
        synced = Synced(
            self._layout,
            self._settings,
            codec,
            self._local,
            list(self._replica.arrays),
            left,
            self._sends_rounding,
        )
        delta = Delta(push, self._replica)
        allocate = None
        if overlap and self._settings.codec.lossless and self._layout.has_narrow:
            lane = self._transfers.lane
            delta.on_commit = lambda _: lane.add(None, synced.fold_into_remainders, self._layout.elements)
            # The delta and the patch take turns in memory, but malloc would keep room for both.
            allocate = self._transfers.allocate_pages
        self._replica.pause(allocate)
        self._replica.restart()
        self._sync = delta, synced
        self.phase = SyncPhase.AWAITED
        yield from self._transfers.send(delta, synced.pieces, synced.fill, allocate)
        synced.encoded()
        self.sent_at = self._transfers.now()

    def give_up(self) -> None:
        """In place of a sync, for arrays that a rollback has made worthless. `land` overwrites them."""
        assert self.phase is SyncPhase.RESTING
        self.phase = SyncPhase.RELOADING

    @property
    def _crosses_a_rollback(self) -> bool:
        """Whether the newest answer has one that the caller's arrays lack."""
        rollback = self._replica.answer and self._replica.answer.rollback
        return bool(rollback and rollback.version > self.version)

    @property
    def is_moving(self) -> bool:
        return self.phase not in (SyncPhase.RESTING, SyncPhase.MISSING)

    @property
    def can_land(self) -> bool:
        """Whether `land` has work to do, and need not wait for the round or its patch."""
        if self._sync is None:
            return self.phase is SyncPhase.RELOADING
        receipt = self._sync[0].receipt
        return bool(
            self._transfers.inflight.failure or (receipt and (receipt.error or self._replica.complete))
        )

    @property
    def arrived_at(self) -> float:
        """When the last sync's patch had come; infinity while it is on its way."""
        return self._replica.completed_at if self._sync is None or self.can_land else math.inf

    def arrival(self) -> Steps[None]:
        """Wait until it `can_land`. This needs no arrays."""
        if self._sync and not (yield from self._transfers.verdict(self._sync[0])).error:
            yield from self._transfers.arrival(self._replica)

    @property
    def tensors_to_land(self) -> set[int] | None:
        """Those that `land` will touch; None for all, or if that is not known yet."""
        if self._sync is None or self.phase is SyncPhase.RELOADING:
            return None
        delta, synced = self._sync
        if not (delta.receipt and not delta.receipt.error and self._replica.complete):
            return None
        if self._crosses_a_rollback:
            return None
        return {tensor.index for tensor in synced.tensors} | self._replica.tensors_set_aside

    def land(self) -> Steps[Error | None]:
        """Bring the base to rest. Returns the refusal of the sync that was in flight, if there was one.

        If only `tensors_to_land` are held and the copy proves damaged, it must land once more.
        """
        if self._sync is None:
            if self.phase is SyncPhase.RELOADING:
                yield from self.reload()
            return None
        delta, synced = self._sync
        receipt = yield from self._transfers.verdict(delta)
        if receipt.error == m.STALE:
            before = self.rollback
            self.outsized += receipt.outsized
            yield from self.reload()
            if self.rollback == before:
                dropped = "This worker's delta was %s, so it was dropped, and version %d was loaded."
                logger.warning(dropped + _CHECK_THE_RATE * receipt.outsized, receipt.text, self.version)
            return None
        if not receipt.error:
            self._sends_rounding &= receipt.count <= 1
            overwrites = self.phase is SyncPhase.AWAITED and self._settings.codec.lossless
            landing = Landing(
                self._settings.codec,
                self._local,
                synced,
                overwrites,
                None if self._left else self._digests,
            )
            if not (yield from self._transfers.receive(self._replica, landing, self._local.is_whole)):
                return None
            if self._crosses_a_rollback:  # the remainder, and any later steps, are from before it
                self._sync = None
                yield from self.reload()
                return None
            yield from self._note_losses(synced, receipt)
            if not self._settings.codec.lossless:
                yield from self._reweigh(synced, self._transfers.influence(receipt))
        self._rest()
        return error_named(receipt.error, receipt.text) if receipt.error else None

    def _note_losses(self, synced: Synced, receipt: m.Receipt) -> Steps[None]:
        assert self._replica.answer
        if chunks := chunks_without(receipt.version, self._replica.answer.gaps):
            influence = self._transfers.influence(receipt)
            factor = 1 / max(1, receipt.count) if influence is None else influence
            self.lost = yield from self._compute(partial(synced.decoded, chunks, factor))

    def _reweigh(self, synced: Synced, influence: Influence) -> Steps[None]:
        parameters = [tensor for tensor in synced.tensors if tensor.kind is Kind.PARAMETER]
        if (left := synced.left) is None or self._left is None:
            self.influences |= {tensor.index: influence for tensor in parameters}
            return
        for tensor in parameters:
            by = Reweighing.between(self.influences.get(tensor.index, 0.0), influence)
            self.influences[tensor.index] = by.influence
            if not by.changes_nothing:
                work = partial(left.reweigh, tensor, self._left, by, self._local)
                self._transfers.lane.add(left, work, tensor.size)
        yield from self._transfers.calls.drain(self._transfers.lane)
        self._left.update(left)

    def reload(self, only_if_newer: bool = False) -> Steps[None]:
        """Overwrite the caller's arrays with the newest version."""
        self.phase = SyncPhase.RELOADING
        yield from self._transfers.catch_up(self._replica)
        if self._replica.version > self.version or not only_if_newer:
            if hand := self._transfers.inflight.hand:
                hand.discard_training()
            yield from self.load()
        if self._crosses_a_rollback and (rollback := self._replica.rollback):
            self.lost = {}
            name = self._transfers.inflight.name
            logger.warning(_ROLLED_BACK, name, rollback.to, self._replica.version)
        self._rest()

    def load(self) -> Steps[None]:
        """Overwrite the caller's arrays with the base."""
        self._transfers.calls.enter("apply")
        yield from self._compute(partial(self._local.load, list(self._replica.arrays)))
        self.influences = {}
        self._left = self._left and self._left.blank()

    # At rest, and inside `holding`

    def set_aside(self) -> Steps[None]:
        """Load the newest version into arrays that hold no training. No sync may precede `put_back`."""
        if not (self._settings.codec.lossless or self._aside):
            aside = Aside(self.influences, self._left, self.rollback)
            yield from self._compute(partial(aside.take, self._layout, self._local, self._replica.arrays))
            self._aside = aside
        yield from self.reload(only_if_newer=self._settings.codec.lossless)

    def put_back(self) -> Steps[None]:
        aside = self._aside
        self._aside = None
        if aside and aside.rollback == self.rollback:
            self.influences = aside.influences
            self._left = aside.left
            yield from self._compute(partial(aside.give, self._local))

    def has_changed(self) -> Steps[bool]:
        """Whether the caller's arrays hold more than the base and a tracked remainder."""
        left = self._left or RemainderCopy()

        def is_explained(tensor: Tensor) -> bool:
            base = self._replica.arrays[tensor.index]
            if tensor.kind is Kind.PARAMETER:
                return left.explains(tensor, self._local, base)
            return self._local.equals(tensor, base)

        return (yield from self._compute(lambda: not all(map(is_explained, self._layout.tensors))))

    def owed(self, tensor: Tensor, start: int, stop: int) -> Array:
        """The remainder in arrays that have not been trained since their sync, times its influence."""
        left = self._local.read(tensor, start, stop) - self._replica.arrays[tensor.index][start:stop]
        return weighted(left, self.influences.get(tensor.index, 0.0))

    def owed_if_untouched(self, tensor: Tensor, start: int, stop: int) -> Array | None:
        """In a chunk that the caller has changed since, the remainder cannot be told from the change."""
        as_left = self._digests.get((self._local.tied.get(tensor.index, tensor.index), start))
        if digest(self._local.read(tensor, start, stop)) == as_left:
            return self.owed(tensor, start, stop)
        self.was_overwritten = True
        return None
