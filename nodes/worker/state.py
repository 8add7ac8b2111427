"""The calls on one opened state. They are pure: the client's thread and the simulator both drive them."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from ...protocol import messages as m
from ...protocol.errors import Error, UsageError
from ...protocol.fragments import Fragments
from ...protocol.layout import MAX_MAGNITUDE, Array, Tensor
from ...protocol.parts import is_compared
from ...protocol.rows import checked_indices
from ...runtime.options import resolve
from ..snapshot import Snapshot, snapshot_of, with_complex
from . import footprint
from .base import Base, SyncPhase
from .calls import Condition, Steps, Turns
from .delta import Delta
from .donor import Donor
from .inflight import InFlight
from .links import Links
from .logbook import Logbook
from .pieces import tensor_named
from .push import Pushed, Replacement
from .remainders import Handover, PushRemainders, ReadRemainder, in_parts
from .replica import FetchedRows, Replica
from .supplier import Stock, Supplier
from .transfers import Transfers

logger = logging.getLogger("syncline")

T = TypeVar("T")

_ROUNDING_REVISION = 4
_REFUSED_MEANWHILE = "A delta that was no longer awaited was refused: %s"


class OpenState:
    """Owns the order of calls: those that write take turns, and so do whole pulls.

    A call that is cancelled abandons only its wait. The next one first settles what it left in flight.
    """

    def __init__(self, links: Links, name: str, sender: int, role: m.Role, opened: m.Opened) -> None:
        assert links.welcome
        self.name = name
        self.settings = resolve(opened.definition.options)
        self.layout = opened.definition.layout(len(links.welcome.shards))
        self.fragments = Fragments(self.layout)
        self.inflight = InFlight(links, name, sender, role, opened, self.layout.spans)
        self.logbook = Logbook(links, opened.state, sender)
        self._links = links
        self._transfers = Transfers(links, self.inflight, self.layout, self.settings)
        self.base = Base(self._transfers, self.layout, self.settings, opened)
        self.definition = opened.definition
        self._writers = Turns()
        self._readers = Turns()
        self._remainders = PushRemainders()
        self._last_synced: dict[str, Array] | None = None  # the arrays that hold a sync's remainder
        self._pulled: Replica | None = None
        self._read_at: int | None = None  # the version of the last pull, until a push has followed it
        donor = Donor(
            links, self._transfers, self.layout, lambda: filter(None, [self.base.replica, self._pulled])
        )
        self.inflight.recall = donor.recall
        self._is_worker = role == "worker"  # unlike its role, even once it has finished

    @property
    def replicas(self) -> list[Replica]:
        """What a worker holds of the state."""
        return [replica for replica in (self.base.replica, self._pulled) if replica and self._is_worker]

    def keep_the_bits(self) -> None:
        """See `Base.keep_the_bits`. An older broker would refuse it."""
        if self._links.welcome and self._links.welcome.revision >= _ROUNDING_REVISION:
            self.base.keep_the_bits()

    # Starting from an `init`

    def create(self, arrays: Mapping[str, Array], supplier: Supplier) -> Steps[None]:
        """Make them version 0. Of a large state, the shards ask for what they cannot get nearer."""
        if not is_compared(self.layout):
            yield from self.base.adopt(arrays, (yield from self.replace(arrays)))
            return
        self._links.calls.enter("encode")
        delta = Delta(self.inflight.next_push(0.0))
        delta.push.replace = True
        delta.push.owners = list(self.layout.spans)
        yield from supplier.create(self.inflight.state, self.layout, delta)
        self.inflight.delta = delta
        self.inflight.flush()
        yield from self.base.adopt(arrays, (yield from self._transfers.committed(delta)))

    def start_from(self, arrays: Mapping[str, Array], digest: int, opened: m.Opened) -> Steps[None]:
        """Get the newest version, and download only what they lack of it."""
        is_first_version = digest == self.definition.digest
        lacks = None
        if opened.digests:
            compare = partial(Stock(self.layout, arrays).lacks, opened.digests)
            lacks = yield from self._links.calls.compute(self._transfers.lane, compare, self.layout.elements)
        if is_first_version and opened.version == 0:
            yield from self.base.adopt(arrays, 0)
        elif (is_first_version and is_compared(self.layout)) or lacks is not None:
            # If the shards have moved on too far for that to help, they send everything.
            replica = yield from self.base.replica_of(arrays, 0 if is_first_version else m.NO_VERSION)
            replica.lacks = lacks
            yield from self.base.download(replica)
        else:
            yield from self.base.download()

    # Writing

    def _take_turn(self, my_turn: Condition) -> Steps[None]:
        """Wait for earlier calls, and for the verdict on a delta that one of them left in flight."""
        self._links.check(self.inflight)
        if self.inflight.role == "observer":
            raise UsageError(f"State {self.name!r} is only observed here. Use client.open() to change it.")
        yield from self._transfers.until(my_turn)
        yield from self._settle()

    def _settle(self) -> Steps[None]:
        if earlier := self.inflight.delta:
            yield from self._transfers.until(lambda: earlier.receipt)
            if earlier.receipt and earlier.receipt.error not in ("", m.STALE) and not self.base.is_moving:
                logger.warning(_REFUSED_MEANWHILE, earlier.receipt.text)
        self._links.check(self.inflight)
        if self.base.lost:
            yield from self._send_again()

    def _send_again(self) -> Steps[None]:
        """What a sync lost with a shard joins no round, and the next version takes it in."""
        lost, self.base.lost = self.base.lost, {}

        def read(tensor: Tensor, start: int, stop: int) -> Array | None:
            return lost.get((tensor.index, start))

        handover = Handover(self.layout, [read])
        if any((pieces := handover.pieces()).values()):
            delta = Delta(self.inflight.next_push(0.0, self.base.version))
            delta.push.remainder = "again"
            yield from self._transfers.send(delta, pieces, handover.fill)
            yield from self._transfers.committed(delta)

    def _land(self) -> Steps[Error | None]:
        refusal = yield from self.base.land()
        if self.base.lost:
            yield from self._settle()
        return refusal

    def _skip(self) -> None:
        """The round need not wait for a delta that this worker itself refuses."""
        self._links.control.send(m.Skip(self.inflight.sender))

    def push(self, values: Mapping[str, Any], weight: Any = 1, loss: Any = None) -> Steps[int]:
        transfers = self._transfers
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            yield from self._drop_undone_remainders()
            self._links.calls.enter("encode")
            try:
                weight, loss = _numbers(weight, loss)
                pushed = Pushed(self.name, self.layout, self.settings, self._remainders, values)
            except UsageError:
                self._skip()
                raise
            self._links.host.load_kernels(pushed.elements, self.layout.float_sizes)
            delta = Delta(self.inflight.next_push(weight, _oldest(self._read_at, self._remainders.version)))
            self._read_at = None
            delta.push.loss = loss
            delta.on_commit = lambda receipt: pushed.commit(
                transfers.lane, transfers.influence(receipt), receipt.version
            )
            yield from self._transfers.send(delta, pushed.pieces, pushed.fill)
            return (yield from self._transfers.committed(delta))

    def _drop_undone_remainders(self) -> Steps[None]:
        if self._remainders.version is not None and self.inflight.is_undone(self._remainders.version):
            yield from self._links.calls.drain(self._transfers.lane)  # the last push may still be in it
            self._remainders.clear()

    def replace(self, arrays: Mapping[str, Array]) -> Steps[int]:
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            self._links.calls.enter("encode")
            replacement = Replacement(self.layout, self.settings, arrays)
            delta = Delta(self.inflight.next_push(0.0))
            delta.push.replace = True
            yield from self._transfers.send(delta, replacement.pieces, replacement.fill)
            return (yield from self._transfers.committed(delta))

    def sync(
        self,
        arrays: Mapping[str, Array],
        weight: Any = 1,
        loss: Any = None,
        *,
        overlap: bool = False,
        drop_if_stale: bool = False,
        sketch: Iterable[float] = (),
        fragment: m.Fragment | None = None,
        codec: str = "",
        samples: float | None = None,
        pace: m.Pace | None = None,
    ) -> Steps[int]:
        """With `overlap`, returns once the delta is encoded; `land` does the rest.

        A `fragment` needs `overlap`, a base at rest, and only its own arrays.
        """
        assert not fragment or (overlap and self.base.phase is SyncPhase.RESTING)
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            try:
                weight, loss = _numbers(weight, loss)
                if self.base.phase is SyncPhase.MISSING:
                    with self.base.holding(arrays):  # so that wrong arrays cost no download
                        yield from self.base.require()
                holding = self.base.holding(arrays, self.fragments.tensors(fragment) if fragment else None)
            except UsageError:
                self._skip()
                raise
            with holding:
                rollback = self.base.rollback
                if self.base.is_moving and (refusal := (yield from self._land())):
                    logger.warning(_REFUSED_MEANWHILE, refusal)
                self._links.check(self.inflight)
                if self.inflight.is_undone(self.base.version):
                    self.base.give_up()
                    if not overlap:
                        yield from self._land()
                if self.base.is_moving or self.base.rollback != rollback:
                    return self.base.version
                self._links.calls.enter("encode")
                push = self.inflight.next_push(weight, self.base.version)
                push.loss = loss
                push.sketch = list(sketch)
                push.fragment = fragment
                push.samples = samples if samples is not None and samples < weight <= MAX_MAGNITUDE else None
                push.pace = pace
                push.computed_at = self.base.version if drop_if_stale else m.NO_VERSION
                self._last_synced = None
                self.logbook.send()
                yield from self.base.send(push, overlap, codec)
                if not overlap and (refusal := (yield from self._land())):
                    raise refusal
            if not (overlap or self.settings.codec.lossless):
                self._last_synced = dict(arrays)
            return self.base.version

    def land(self, arrays: Mapping[str, Array], only: Collection[int] | None = None) -> Steps[None]:
        with self._writers.queued() as my_turn:
            yield from self._transfers.until(my_turn)
            with self.base.holding(arrays, only):
                if refusal := (yield from self._land()):
                    raise refusal

    def follow_rollback(self) -> Steps[None]:
        """If one is known, the next `land` overwrites the arrays. A sync in flight finds out by itself."""
        with self._writers.queued() as my_turn:
            yield from self._transfers.until(my_turn)
            if self.base.phase is SyncPhase.RESTING and self.inflight.is_undone(self.base.version):
                self.base.give_up()

    def load_base(self, arrays: Mapping[str, Array]) -> Steps[int]:
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            with self.base.holding(arrays):
                if self.base.phase is SyncPhase.MISSING:
                    yield from self.base.download()
                yield from self._land()
                yield from self.base.load()
            return self.base.version

    def set_aside(self, arrays: Mapping[str, Array]) -> Steps[None]:
        return self._at_rest(arrays, self.base.set_aside)

    def put_back(self, arrays: Mapping[str, Array]) -> Steps[None]:
        return self._at_rest(arrays, self.base.put_back)

    def _at_rest(self, arrays: Mapping[str, Array], steps: Callable[[], Steps[T]]) -> Steps[T]:
        """The last sync must have landed."""
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            with self.base.holding(arrays):
                return (yield from steps())

    # Ending

    def has_changed(self, arrays: Mapping[str, Array]) -> Steps[bool]:
        """Whether the arrays were changed since their last sync."""
        return self._at_rest(arrays, self.base.has_changed)

    def hand_over(self, arrays: Mapping[str, Array]) -> Steps[None]:
        """Move the remainder out of arrays that were not changed since their last sync, and into the log."""
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            with self.base.holding(arrays):
                yield from self.base.require()
                yield from self._land()
                before = self.inflight.seq
                try:
                    delta = yield from self._send_remainders(self.base.owed)
                except Exception:
                    if self.inflight.seq != before:  # a part has left, and must not go again
                        yield from self.base.load()
                    raise
                if delta:
                    yield from self.base.load()  # before the wait, which may be interrupted
                    yield from self._transfers.committed(delta)

    def _send_remainders(self, in_arrays: ReadRemainder | None) -> Steps[Delta | None]:
        """Gives the last part, whose verdict is still to come. An interruption loses the unsent parts."""
        if self.settings.codec.lossless:
            return None
        self._links.calls.enter("encode")
        yield from self._drop_undone_remainders()
        yield from self._links.calls.drain(self._transfers.lane)  # the last push may still be in it
        sources: list[ReadRemainder] = [self._remainders.owed]
        influences = list(self._remainders.influences.values())
        if in_arrays and (held := [each for each in self.base.influences.values() if each != 0]):
            sources.append(in_arrays)
            influences += held
        if not influences:
            return None
        handover = Handover(self.layout, sources)
        pieces = yield from self._links.calls.compute(
            self._transfers.lane, handover.pieces, self.layout.elements
        )
        self.inflight.begin_handover(sum(piece.size for own in pieces.values() for piece in own))
        if not any(pieces.values()):
            return None
        origin = _oldest(self._remainders.version, self.base.version if in_arrays in sources else None)
        delta = None
        try:
            for part in in_parts(pieces, footprint.HANDOVER_BYTES):
                if delta:
                    yield from self._transfers.committed(delta)
                delta = Delta(self.inflight.next_push(0.0, origin))
                delta.push.remainder = "picked" if None in influences else "added"
                yield from self._transfers.send(delta, part, handover.fill)
        except Exception:
            lost = "State %r gets only a part of what its codec held back here, since that was interrupted."
            logger.warning(lost, self.name)
            raise
        finally:
            self._remainders.clear()
            self._last_synced = None
        return delta

    def finish(self, arrays: Mapping[str, Array], peers: int) -> Steps[None]:
        """Hand over, leave the rounds, wait until `peers` workers have come and gone, and load the end.

        With no peers, there may be no version yet that holds the remainder. The arrays then keep it, so
        this must not be called again.
        """
        if peers:
            yield from self.hand_over(arrays)
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            with self.base.holding(arrays):
                yield from self.base.require()
                yield from self._land()
                if kept := (yield from self._send_remainders(self.base.owed)):
                    yield from self._transfers.committed(kept)
                yield from self._leave_rounds(peers)
                yield from self.base.reload(only_if_newer=kept is not None)

    def _leave_rounds(self, peers: int) -> Steps[None]:
        """For the last worker, this ends once the newest version is exact."""
        self._links.calls.enter("wait")
        self.logbook.send()
        finish = m.Finish(next(self._links.ids), self.inflight.sender, peers)
        yield from self._links.request(finish, m.Done, self.inflight)
        self.inflight.role = "observer"

    def wind_up(self) -> Steps[None]:
        """Before a close: hand over what can be told from training, and wait for no other worker."""
        inflight = self.inflight
        is_quiet = self._writers.is_free and inflight.delta is None and not self.base.is_moving
        if inflight.role != "worker" or inflight.failure or self.settings.codec.lossless or not is_quiet:
            return
        with self._writers.queued(), ExitStack() as held:
            in_arrays = None
            if self._last_synced:
                held.enter_context(self.base.holding(self._last_synced))
                in_arrays = self.base.owed_if_untouched
            if delta := (yield from self._send_remainders(in_arrays)):
                yield from self._transfers.committed(delta)
            if self.base.was_overwritten:
                logger.warning(
                    "The arrays of state %r were changed after their last sync, so what the codec held back "
                    "in them is left out of the final version. Sync once more, or close first.",
                    self.name,
                )
            if inflight.seq:
                yield from self._leave_rounds(0)

    # Reading

    def pull(self) -> Steps[Snapshot]:
        with self._readers.queued() as my_turn:
            self._links.check(self.inflight)
            yield from self._transfers.until(my_turn)
            held = self._pulled.version if self._pulled else m.NO_VERSION
            replica = self._pulled = self.base.fork(held) or self._pulled or self._transfers.replica()
            yield from self._transfers.catch_up(replica)
            if self.base.phase is SyncPhase.MISSING and self.inflight.role == "worker":
                yield from self.base.take(replica.fork())
            self._read_at = replica.version
            return (yield from self._snapshot_of(replica))

    def pull_kept(self, version: int) -> Steps[Snapshot]:
        """If that cannot be served, the error ends this opening."""
        replica = self._transfers.replica()
        replica.kept = version
        yield from self._transfers.catch_up(replica)
        return (yield from self._snapshot_of(replica))

    def _snapshot_of(self, replica: Replica) -> Steps[Snapshot]:
        masters = list(replica.share())
        build = partial(snapshot_of, self.layout, self.definition, masters, replica.version, replica.weight)
        casts = sum(tensor.size for tensor in self.layout.tensors if tensor.narrow)
        return (yield from self._links.calls.compute(self._transfers.lane, build, casts))

    def pull_rows(self, wanted: Mapping[str, Any]) -> Steps[Snapshot]:
        self._links.check(self.inflight)
        if not isinstance(wanted, Mapping):
            raise UsageError(f"rows is a dict such as {{'w': indices}}, not a {type(wanted).__name__}.")
        tensors = {tensor_named(self.name, self.layout, name): indices for name, indices in wanted.items()}
        fetched = FetchedRows(self.layout, {t: checked_indices(t, indices) for t, indices in tensors.items()})
        self._links.framed(m.Fetch(0, self.inflight.sender, 0, fetched.rows))
        self.inflight.fetch(fetched)
        try:
            yield from self._transfers.arrival(fetched)
        finally:
            self.inflight.abandon(fetched)
        assert fetched.answer
        self._read_at = fetched.version
        return Snapshot(
            with_complex(fetched.arrays(), self.definition), fetched.version, fetched.answer.weight
        )

    def next_after(self, version: int) -> Steps[Snapshot | None]:
        """The newest version once it is above `version`, or None when no other will come."""
        links = self._links
        key = self.inflight.state
        announced = links.announcements.latest

        def is_announced() -> bool:
            return key in announced and announced[key].version > version

        def has_news(before: m.Announce | None) -> bool:
            latest = announced.get(key)
            return is_announced() or (latest is not None and latest is not before and not latest.workers)

        try:
            while not is_announced():
                before = announced.get(key)
                found = yield from links.request(
                    m.Look(next(links.ids), self.name), m.Versions, self.inflight
                )
                if found.versions.get(self.name, m.NO_VERSION) > version:
                    break
                if found.ended:
                    return None
                yield from links.news(partial(has_news, before), self.inflight)
            return (yield from self.pull())
        except Error as error:
            if links.stopped or isinstance(error, UsageError):  # the state or the client was closed
                return None
            raise

    # Leaving

    def leave(self) -> m.Close:
        self.logbook.send()
        self.inflight.end(UsageError(f"State {self.name!r} was closed. Open it again to use it."))
        self._pulled = self._last_synced = None
        return m.Close(next(self._links.ids), self.inflight.sender)


def _oldest(*versions: int | None) -> int | None:
    return min((version for version in versions if version is not None), default=None)


def _numbers(weight: Any, loss: Any) -> tuple[float, float | None]:
    try:
        if isinstance(weight, str | bytes):
            raise TypeError
        return float(weight), None if loss is None else float(loss)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(
            f"weight and loss must each be one number, not {weight!r:.40} and {loss!r:.40}."
        ) from None
