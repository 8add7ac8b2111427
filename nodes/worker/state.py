"""The calls on one opened state. They are pure: the client's thread and the simulator both drive them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...protocol import messages as m
from ...protocol.errors import Error, UnreachableError, UsageError, error_named
from ...protocol.frames import Fill
from ...protocol.layout import Array, Layout
from ...protocol.rows import checked_indices
from ...runtime.lane import Lane
from ...runtime.options import resolve
from ..snapshot import Snapshot, snapshot_of
from .calls import Condition, Steps, Turns
from .delta import Delta
from .download import Download
from .inflight import InFlight
from .links import Links
from .push import Pieces, Pushed, Replacement, tensor_named
from .replica import FetchedRows, Replica
from .sync import Local, Synced

logger = logging.getLogger("syncline")


@dataclass
class _Travelling:
    """A sync whose patch has not all reached the caller's arrays."""

    delta: Delta
    synced: Synced


class OpenState:
    def __init__(self, links: Links, name: str, sender: int, role: m.Role, opened: m.Opened) -> None:
        assert links.welcome
        self._links = links
        self._calls = links.calls
        self.name = name
        self.inflight = InFlight(links, name, sender, role, opened)
        self.settings = resolve(opened.definition.options)
        self.layout = Layout(opened.definition.tensors, len(links.welcome.shards))
        self._aliases = opened.definition.aliases
        self._opened_at = opened.version
        self._lane = Lane(links.host)
        self._writers = Turns()
        self._readers = Turns()
        self._local = Local(name, self.layout, self._aliases)
        self._remainders: dict[int, Array] = {}  # of pushes
        self._base: Replica | None = None
        self._travelling: _Travelling | None = None
        self._base_moving = False
        self._pulled: Replica | None = None
        self.loaded = opened.version, opened.weight  # the base's version and weight

    # The base

    def _replica(self, arrays: list[Array] | None = None, version: int = m.NO_VERSION) -> Replica:
        self._links.host.load_kernels(self.layout.elements, self.layout.float_sizes)
        return Replica(self.layout, self.settings.codec, self._lane, arrays, version)

    def adopt(self, init: Mapping[str, Array], version: int) -> Steps[None]:
        """Take values that are known to be `version` as the base."""

        def copy() -> list[Array]:
            return [np.array(init[t.name], t.master, order="C").reshape(-1) for t in self.layout.tensors]

        arrays = yield from self._calls.compute(self._lane, copy, self.layout.elements)
        yield from self._set_base(self._replica(arrays, version))

    def download_base(self) -> Steps[None]:
        yield from self._catch_up(base := self._replica())
        yield from self._set_base(base)

    def _set_base(self, base: Replica) -> Steps[None]:
        self._base = base
        self.loaded = (base.version, base.weight)
        if any(tensor.narrow for tensor in self.layout.tensors):
            yield from self._calls.compute(
                self._lane, partial(self._local.rebase, list(base.arrays)), self.layout.elements
            )

    def _require_base(self) -> Steps[Replica]:
        """A large table is downloaded only for a worker that turns out to need all of it."""
        if self._base is None:
            yield from self._catch_up(base := self._replica())
            if self._base is None and base.version != self._opened_at:
                raise UsageError(
                    f"sync has no base: state {self.name!r} was opened without `init` at version "
                    f"{self._opened_at}, and has moved on. Start from `await state.load_base(arrays)`."
                )
            if self._base is None:
                yield from self._set_base(base)
        assert self._base
        return self._base

    # Sending

    def _until(self, condition: Condition) -> Steps[None]:
        return self._links.until(condition, self.inflight)

    def _take_turn(self, my_turn: Condition) -> Steps[None]:
        """Wait for earlier calls, and for the verdict on a delta that one of them left in flight."""
        self._links.check(self.inflight)
        if self.inflight.role == "observer":
            raise UsageError(f"State {self.name!r} is only observed here. Use client.open() to change it.")
        yield from self._until(my_turn)
        if earlier := self.inflight.delta:
            yield from self._until(lambda: earlier.receipt)
            if earlier.receipt and earlier.receipt.error not in ("", m.STALE) and not self._travelling:
                logger.warning("A delta that was no longer awaited was refused: %s", earlier.receipt.text)
        self._links.check(self.inflight)

    def _skip(self) -> None:
        self._links.control.send(m.Skip(self.inflight.sender))

    def _send(self, delta: Delta, pieces: Pieces, fill: Fill) -> Steps[None]:
        """Once this returns, the caller's arrays have been read."""
        plain = self.settings.codec.lossless
        first = self._links.first_shard
        delta.encode(
            self.inflight.state,
            pieces,
            fill,
            plain,
            self._lane,
            self._links.host.allocate,
            first,
            self.inflight.flush,
        )
        self.inflight.delta = delta
        self.inflight.flush()
        yield from self._calls.drain(self._lane)

    def _verdict(self, delta: Delta) -> Steps[m.Receipt]:
        links = self._links.data

        def delivered() -> bool:
            return all(shard in links and links[shard].delivered for shard in delta.long_uploads)

        try:
            if delta.long_uploads:
                self._calls.enter("send")
                yield from self._until(lambda: delta.receipt or delivered())
            self._calls.enter("wait")
            yield from self._until(lambda: delta.receipt)
        except UnreachableError as error:
            raise UnreachableError(
                f"{error} This client still holds the delta, so do not push it again."
            ) from None
        assert delta.receipt
        return delta.receipt

    def _committed(self, delta: Delta) -> Steps[int]:
        receipt = yield from self._verdict(delta)
        if receipt.error:
            raise error_named(receipt.error, receipt.text)
        return receipt.version

    def push(self, values: Mapping[str, Any], weight: Any = 1, loss: Any = None) -> Steps[int]:
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            self._calls.enter("encode")
            try:
                weight, loss = _numbers(weight, loss)
                pushed = Pushed(self.name, self.layout, self.settings, self._remainders, values)
            except UsageError:
                self._skip()
                raise
            self._links.host.load_kernels(pushed.elements, self.layout.float_sizes)
            delta = Delta(self.inflight.next_push(weight))
            delta.push.loss = loss
            delta.on_commit = pushed.commit
            yield from self._send(delta, pushed.pieces, pushed.fill)
            return (yield from self._committed(delta))

    def replace(self, arrays: Mapping[str, Array]) -> Steps[int]:
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            self._calls.enter("encode")
            replacement = Replacement(self.layout, self.settings, arrays)
            delta = Delta(self.inflight.next_push(0.0))
            delta.push.replace = True
            yield from self._send(delta, replacement.pieces, replacement.fill)
            return (yield from self._committed(delta))

    # Syncing

    def sync(
        self,
        arrays: Mapping[str, Array],
        weight: Any = 1,
        loss: Any = None,
        *,
        overlap: bool = False,
        drop_if_stale: bool = False,
    ) -> Steps[int]:
        """With `overlap`, returns once the delta is encoded; `land` does the rest."""
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            try:
                try:
                    weight, loss = _numbers(weight, loss)
                    self._local.bind(arrays)
                    base = yield from self._require_base()
                except UsageError:
                    self._skip()
                    raise
                if refusal := (yield from self._land()):
                    logger.warning("A delta that was no longer awaited was refused: %s", refusal)
                self._links.check(self.inflight)
                self._calls.enter("encode")
                synced = Synced(self.layout, self.settings, self._local, list(base.arrays))
                delta = Delta(self.inflight.next_push(weight), base)
                delta.push.loss = loss
                delta.push.computed_at = base.version if drop_if_stale else m.NO_VERSION
                if overlap and self.settings.codec.lossless and any(t.narrow for t in self.layout.tensors):
                    work = synced.fold_into_remainders
                    delta.on_commit = partial(self._lane.add, None, work, self.layout.elements)
                base.pause()
                base.restart()
                self._travelling = _Travelling(delta, synced)
                self._base_moving = True
                yield from self._send(delta, synced.pieces, synced.fill)
                synced.encoded()
                if not overlap and (refusal := (yield from self._land())):
                    raise refusal
                return self.loaded[0]
            finally:
                self._let_go()

    def land(self, arrays: Mapping[str, Array]) -> Steps[None]:
        with self._writers.queued() as my_turn:
            yield from self._until(my_turn)
            self._local.bind(arrays)
            try:
                if refusal := (yield from self._land()):
                    raise refusal
            finally:
                self._let_go()

    @property
    def arrived(self) -> bool:
        """Whether `land` would not have to wait for the network."""
        travelling = self._travelling
        base = self._base
        receipt = travelling.delta.receipt if travelling else None
        return bool(self.inflight.failure or (receipt and (receipt.error or (base and base.complete))))

    def _let_go(self) -> None:
        self._local.release()
        if self._travelling:
            self._travelling.synced.untouched = False

    def _land(self) -> Steps[Error | None]:
        """Finish the travelling sync, if there is one. Returns its refusal."""
        if (travelling := self._travelling) is None:
            return None
        assert self._base
        receipt = yield from self._verdict(travelling.delta)
        if receipt.error == m.STALE:
            yield from self._load_newest(self._base)
            logger.warning(
                "This worker's delta was %s, so it was dropped, and version %d was loaded.",
                receipt.text,
                self.loaded[0],
            )
        elif not receipt.error:
            yield from self._receive(self._base, travelling.synced)
            self.loaded = self._base.version, self._base.weight
        self._travelling = None
        self._base_moving = False
        return error_named(receipt.error, receipt.text) if receipt.error not in ("", m.STALE) else None

    def _load_newest(self, base: Replica) -> Steps[None]:
        self._base_moving = True
        yield from self._catch_up(base)
        yield from self._load(base)
        self._base_moving = False

    def _load(self, base: Replica) -> Steps[None]:
        self._calls.enter("apply")
        yield from self._calls.compute(
            self._lane, partial(self._local.load, list(base.arrays)), self.layout.elements
        )
        self.loaded = base.version, base.weight

    def load_base(self, arrays: Mapping[str, Array]) -> Steps[int]:
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            self._local.bind(arrays)
            try:
                if self._base is None:
                    yield from self.download_base()
                yield from self._land()
                assert self._base
                yield from self._load(self._base)
                return self.loaded[0]
            finally:
                self._let_go()

    def finish(self, arrays: Mapping[str, Array], peers: int) -> Steps[None]:
        """Leave the rounds, wait until `peers` workers have come and gone, and load the last version."""
        with self._writers.queued() as my_turn:
            yield from self._take_turn(my_turn)
            self._local.bind(arrays)
            try:
                base = yield from self._require_base()
                yield from self._land()
                self._calls.enter("wait")
                finish = m.Finish(next(self._links.ids), self.inflight.sender, peers)
                yield from self._links.request(finish, m.Done, self.inflight)
                self.inflight.role = "observer"
                yield from self._load_newest(base)
            finally:
                self._let_go()

    # Receiving

    def _catch_up(self, replica: Replica) -> Steps[None]:
        replica.resume(None)
        self.inflight.fetch(replica)
        try:
            yield from self._receive(replica, None)
        finally:
            self.inflight.abandon(replica)

    def _receive(self, replica: Replica, synced: Synced | None) -> Steps[None]:
        replica.resume(synced)
        try:
            while True:
                yield from self._arrival(replica)
                yield from self._calls.drain(self._lane)
                if not replica.damaged:
                    break
                logger.warning(
                    "This worker's copy of state %r differs from the broker's, so it is fetched again. "
                    "A library that flushes denormal floats to zero can cause that.",
                    self.name,
                )
                replica.damaged = False
                replica.forget()
                self.inflight.fetch(replica)
        except Exception:
            replica.pause()
            yield from self._calls.drain(self._lane)
            raise
        assert replica.answer
        replica.weight = replica.answer.weight
        replica.resume(None)

    def _arrival(self, download: Download) -> Steps[None]:
        yield from self._until(lambda: download.answer)
        self._calls.enter("apply")
        yield from self._until(lambda: download.complete)

    def pull(self) -> Steps[Snapshot]:
        with self._readers.queued() as my_turn:
            self._links.check(self.inflight)
            yield from self._until(my_turn)
            base = self._base
            replica = self._pulled
            if base and not self._base_moving and (replica is None or replica.version < base.version):
                replica = base.fork()
            self._pulled = replica = replica or self._replica()
            yield from self._catch_up(replica)
            if self._base is None and self.inflight.role == "worker":
                yield from self._set_base(replica.fork())
            build = partial(
                snapshot_of,
                self.layout,
                self._aliases,
                list(replica.share()),
                replica.version,
                replica.weight,
            )
            casts = sum(tensor.size for tensor in self.layout.tensors if tensor.narrow)
            return (yield from self._calls.compute(self._lane, build, casts))

    def pull_rows(self, wanted: Mapping[str, Any]) -> Steps[Snapshot]:
        self._links.check(self.inflight)
        if not isinstance(wanted, Mapping):
            raise UsageError(f"rows is a dict such as {{'w': indices}}, not a {type(wanted).__name__}.")
        tensors = {tensor_named(self.name, self.layout, name): indices for name, indices in wanted.items()}
        fetched = FetchedRows(self.layout, {t: checked_indices(t, indices) for t, indices in tensors.items()})
        self._links.framed(m.Fetch(0, self.inflight.sender, 0, fetched.rows))
        self.inflight.fetch(fetched)
        try:
            yield from self._arrival(fetched)
        finally:
            self.inflight.abandon(fetched)
        assert fetched.answer
        return Snapshot(fetched.arrays(), fetched.version, fetched.answer.weight)

    def next_after(self, version: int) -> Steps[Snapshot | None]:
        """The newest version once it is above `version`, or None when no other will come."""
        links = self._links
        try:
            while True:
                hints = links.hints
                look = m.Look(next(links.ids), self.name)
                found = yield from links.request(look, m.Versions, self.inflight)
                if found.versions.get(self.name, m.NO_VERSION) > version:
                    return (yield from self.pull())
                if found.ended:
                    return None
                yield from links.news(hints, self.inflight)
        except Error as error:
            if links.stopped or isinstance(error, UsageError):  # the state or the client was closed
                return None
            raise

    # Leaving

    def leave(self) -> m.Close:
        self.inflight.end(UsageError(f"State {self.name!r} was closed. Open it again to use it."))
        self._pulled = None
        return m.Close(next(self._links.ids), self.inflight.sender)


def _numbers(weight: Any, loss: Any) -> tuple[float, float | None]:
    try:
        if isinstance(weight, str | bytes):
            raise TypeError
        return float(weight), None if loss is None else float(loss)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(
            f"weight and loss must each be one number, not {weight!r:.40} and {loss!r:.40}."
        ) from None
