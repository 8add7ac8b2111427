"""One worker's part in training: counts steps, syncs when that is due, and keeps the model in step."""

import asyncio
import logging
import math
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from types import TracebackType
from typing import Any, Self

from ...protocol.errors import StateLostError, UnreachableError, UsageError
from ...protocol.messages import Given
from ...runtime.options import describe
from ...runtime.ranks import world_size
from ...runtime.system import monotonic
from ..adapters.base import Adapter
from ..adapters.optimizers import Copies
from ..adapters.pretrained import describe_pretrained
from ..worker.calls import Cancelled
from ..worker.client import connect
from ..worker.core import Model
from ..worker.links import Links
from ..worker.state import OpenState
from ..worker.thread import ClientThread
from .auto_rule import choose_rule
from .crew import Crew
from .model import JoinedModel
from .notes import Notes
from .pacer import Pacer
from .sampling.sampler import Feed, Sampler
from .saving.kept import KeptObject
from .saving.saver import Footing, Saver
from .sigterm import Sigterm
from .syncer import Syncer
from .tally import Tally

log = logging.getLogger("syncline")

_DEFAULTS = {"codec": "q4"}
_KEPT = "the state has it already"
_SAME_NAME = (
    "this thread already has an open run on state %r, so this model got the same weights and is a second "
    "worker on it. Two different models need two names: pass name= to join(). If the other run is left over, "
    "close it, or use `with`."
)


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `join` that outlast it."""

    name: str
    address: str | None
    given: Given
    auto: bool
    check_frozen: bool
    wait: bool
    options: dict[str, Any]
    optimizers: list[object]
    fresh: bool
    kept: list[KeptObject]
    exit_on_stop: bool


class RunPhase(Enum):
    ALONE = auto()  # there is no broker
    UNSHAPED = auto()  # the model gets its shapes from its first batch, and joins then
    JOINED = auto()
    CLOSED = auto()


class Run:
    """One worker's part in training. Made by `join`; use it as a context manager, or call `close`."""

    _crew = Crew()

    def __init__(self, _adapter: Adapter, _settings: RunSettings) -> None:
        self._prepare(_adapter, _settings)
        self._begin()

    def _prepare(self, adapter: Adapter, settings: RunSettings) -> None:
        self._adapter = adapter
        self._pacer = Pacer(settings.given, settings.auto, monotonic())
        self._settings = settings
        self._tally = Tally()
        self._notes = Notes(settings.address)
        self._saver = Saver(settings.optimizers, settings.kept, adapter, self._tally, self._pacer.cadence)
        self._sigterm = Sigterm(is_fatal=settings.exit_on_stop, before_dying=self._saver.save_last)
        self._was_stopped = False
        self._feed = Feed(adapter, settings.address is None, self._saver.before_batch, self._crew)
        self._process = os.getpid()
        self._phase = RunPhase.ALONE if settings.address is None else RunPhase.UNSHAPED
        self._thread: ClientThread  # while JOINED
        self._links: Links  # while JOINED
        self._state: OpenState  # while JOINED
        self._model: JoinedModel  # while JOINED
        self._syncer: Syncer  # while JOINED

    def _begin(self) -> None:
        if self._phase is RunPhase.ALONE:
            if self._adapter.has_weights():
                self._adapter.check()
            log.warning("no broker is configured, so this script trains alone; `syncline run` starts one")
        else:
            self._open_if_possible(after_first_batch=False)
        if not self._settings.exit_on_stop:
            self._sigterm.listen()

    @property
    def version(self) -> int:
        """The version that the model last loaded."""
        return self._tally.version

    @property
    def samples(self) -> float:
        """The samples of all workers, as of that version. An int, unless fractions were counted."""
        return _plain(self._tally.merged)

    @property
    def progress(self) -> float:
        """The samples of all workers, estimated up to this step, for schedules. It rises at every step."""
        return _plain(self._tally.progress.value)

    @property
    def stopping(self) -> bool:
        """True after `syncline stop` or SIGTERM. With `exit_on_stop=False`, leave the loop then."""
        # Replicas must leave at the same step, so they go by their last vote.
        return self._was_stopped or (self._is_asked_to_stop() and not self._adapter.replicated)

    def sampler(self, size: int, batch_size: int, *, epochs: int = 1, seed: int = 0) -> Sampler:
        """Lists of indices below `size`, to iterate or to give a `DataLoader` as `batch_sampler`.

        All workers together cover each epoch once, also across restarts. Call `step` after training on them.
        """
        self._require_open()
        self._refuse_forked_child()
        return self._feed.sampler(size, batch_size, epochs, seed)

    def step(self, samples: float = 1, loss: Any = None) -> bool:
        """Count one training step and sync if that is due. Returns True if it synced, or began to.

        After `syncline stop`, it closes the run and raises SystemExit(0), unless `exit_on_stop` is off.
        """
        self._require_open()
        is_last_batch = self._feed.step(self._tally.count(samples, loss))
        stopping = self._sigterm.heard
        arrived = False
        arrived_at = 0.0
        if self._phase is RunPhase.JOINED or self._join_if_shaped():
            self._sibling.note_use()
            stopping = stopping or self._links.stopping
            arrived_at = self._state.base.arrived_at
            arrived = self._state.base.is_moving and arrived_at < math.inf
            arrived = arrived or self._syncer.must_go_back
            if self._model.wants_step:
                self._model.step()
        due = self._pacer.step(monotonic(), arrived_at)
        if self._adapter.replicated:
            # Replicas that synced at different steps would wait for each other's gradients for ever.
            if not self._pacer.replicas_vote:
                return False
            due, stopping, pending = self._adapter.any_replica(due, stopping, not arrived)
            arrived = not pending
        if stopping:
            self._stop()
        if is_last_batch and self._phase is RunPhase.JOINED:
            self._syncer.flush()
            self._saver.after_sync()
            return True
        if due or arrived:
            self._refuse_forked_child()
            if self._phase is not RunPhase.JOINED:
                self._sync_alone()
            elif due := self._syncer.advance(due):
                self._saver.after_sync()
        return due

    def sync(self) -> int:
        """Sync now, waiting for the result even with `overlap`. Returns the version."""
        self._require_open()
        self._refuse_forked_child()
        self._join_if_shaped()
        if any(self._adapter.any_replica(self._is_asked_to_stop())):
            self._stop()
        if self._phase is RunPhase.JOINED:
            self._syncer.sync()
            self._saver.after_sync()
        else:
            self._sync_alone()
        return self._tally.version

    def log(self, /, **values: Any) -> None:
        """Record numbers for `syncline status` and `syncline history`, at the version that the model holds.

        It does not wait for the broker, except after `close`.
        """
        self._refuse_forked_child()
        self._notes.add(self._tally.version, self._tally.merged, values)

    def close(self, wait: bool | None = None) -> None:
        """Push the remaining steps, wait for the other workers, and load the exact final version."""
        if not self._is_open:
            return
        try:
            if self._phase is RunPhase.UNSHAPED:
                self._open_if_possible(after_first_batch=True)
            if self._phase is RunPhase.JOINED:
                self._saver.begin_last()
                # After SIGTERM, the others may well go on for days.
                self._end(self._settings.wait and not self._sigterm.heard if wait is None else wait)
            elif self._tally.steps:
                self._tally.merge_alone()
        finally:
            self._leave()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        try:
            # Any other error may have spoilt the optimizer's state.
            if not isinstance(error, Exception) or isinstance(error, UnreachableError | StateLostError):
                self._saver.begin_last()
        finally:
            self._leave()

    @property
    def _is_open(self) -> bool:
        return self._phase is not RunPhase.CLOSED and os.getpid() == self._process

    # Joining

    def _join_if_shaped(self) -> bool:
        """Returns whether the run has joined."""
        if self._phase is RunPhase.UNSHAPED and self._adapter.has_weights():
            self._open(after_first_batch=True)
        return self._phase is RunPhase.JOINED

    def _open_if_possible(self, after_first_batch: bool) -> None:
        if self._adapter.has_weights():
            self._open(after_first_batch)
            return
        if self._settings.fresh:
            return
        # A thread of its own, because this one may already be running an event loop.
        with ThreadPoolExecutor(1) as pool:
            newest = pool.submit(asyncio.run, _newest(self._settings.address, self._settings.name)).result()
        if newest is not None:
            self._adapter.load(newest)
            self._open(after_first_batch=False)

    def _open(self, after_first_batch: bool) -> None:
        self._refuse_forked_child()
        adapter = self._adapter
        settings = self._settings
        adapter.check()
        untrained = adapter.untrained() if after_first_batch else None
        arrays = untrained or adapter.read()
        frozen = adapter.fingerprints(settings.check_frozen)
        compared = {name: text for name, text in frozen.items() if text is not None}
        model = Model(
            arrays,
            adapter.buffers,
            compared if compared == frozen else None,
            dict(adapter.aliases),
            adapter.complex,
            tiled=settings.auto or settings.given.fragments > 1,
            fresh=settings.fresh,
            pretrained=describe_pretrained(adapter),
        )
        self._model = JoinedModel(adapter, settings.optimizers, arrays, frozen)
        awaited, seats = self._count_workers()
        workers = max(1, awaited // seats)
        defaults: dict[str, Any] = {"workers": awaited, **_DEFAULTS}
        reason = ""
        if settings.auto and "rule" not in settings.options and settings.options.get("mode") != "async":
            defaults["rule"], reason = choose_rule(adapter, settings.optimizers, workers)
        self._thread = thread = ClientThread(settings.address, None, None)
        try:
            thread.start().result()
            self._links = thread.core.links
            thread.block(self._links.connected())
            self._state = thread.block(thread.core.open(settings.name, model, settings.options, defaults))
            self._state.base.track_remainder()
            for _ in range(1, seats):
                thread.block(thread.core.take_seat(settings.name))
            self._restore(self._start(is_lone=workers == 1), self._model.copies)
            self._tally.version = thread.block(self._state.load_base(arrays))
            self._tally.merged = self._state.base.weight
            self._tally.progress.begin(self._tally.merged, workers)
            if (
                untrained is None or self._tally.version > 0
            ):  # otherwise the first batch is part of the first delta
                adapter.write()
            self._model.note_joined(arrays, self._tally.version)
            if settings.auto:
                self._pacer.round_trip = min(thread.block(thread.core.round_trip()) for _ in range(2))
        except BaseException:
            thread.close().result()
            raise
        self._on_drop = weakref.finalize(self, _drop, thread, settings.name, self._process)
        self._syncer = Syncer(thread, self._state, adapter, self._model, self._tally, self._pacer)
        self._sibling = self._syncer.sibling
        self._phase = RunPhase.JOINED
        self._notes.join(thread, self._state, self._tally.version, self._tally.merged)
        if any(other.state == self._sibling.state for other in self._sibling.others()):
            log.warning(_SAME_NAME, settings.name)
        free_codec = self._state.definition.tiled and not self._state.settings.codec.lossless
        self._pacer.join(self._state.fragments.most, free_codec, self._tally.version, monotonic())
        self._pacer.cadence.skip(self._saver.phase)
        if self._saver.is_on:
            self._sigterm.listen()
        codec = describe(self._state.settings.codec)
        log.info("joined state %r at version %d, with codec %s", settings.name, self._tally.version, codec)
        if reason:
            rule = self._state.settings.rule
            log.info("auto: rule %s, since %s", describe(rule), reason if rule == defaults["rule"] else _KEPT)
        self._feed.join(thread, self._state, self._syncer)

    def _count_workers(self) -> tuple[int, int]:
        """How many the run is to wait for, and how many of those this one stands for."""
        return int(self._settings.options.get("workers", world_size())), 1

    def _start(self, is_lone: bool) -> Footing:
        state = self._state
        rollback = state.inflight.rollback.version if state.inflight.rollback else 0
        return Footing(state.inflight.state, state.layout.nbytes, state.base.weight, rollback, is_lone)

    def _restore(self, start: Footing, copies: Copies) -> None:
        if start.is_lone and (self._settings.optimizers or self._settings.kept):
            self._state.keep_the_bits()
        self._saver.restore(start, copies)

    # Syncing

    def _is_asked_to_stop(self) -> bool:
        return self._sigterm.heard or (self._phase is RunPhase.JOINED and self._links.stopping)

    def _stop(self) -> None:
        self._refuse_forked_child()
        if not self._was_stopped:
            self._was_stopped = True
            self._sigterm.heard |= any(self._adapter.any_replica(self._sigterm.heard))
        if self._settings.exit_on_stop:
            self.close()
            log.warning("the run was stopped, at version %d", self._tally.version)
            raise SystemExit(0)

    def _sync_alone(self) -> None:
        self._tally.merge_alone()
        self._pacer.left(monotonic())

    # Leaving

    def _end(self, waits: bool) -> None:
        peers = self._count_workers()[0] if waits else 0
        self._model.checks.begin_closing()
        try:
            self._syncer.end(peers, can_go_on=True)
        except Cancelled:
            self._sibling.push_the_others()
            self._syncer.end(peers, can_go_on=False)
        self._model.checks.end_closing()

    def _leave(self) -> None:
        if os.getpid() != self._process:
            return
        joined = self._phase is RunPhase.JOINED
        self._was_stopped = self.stopping
        self._phase = RunPhase.CLOSED
        self._feed.close(self._closed_error())
        if joined:
            self._on_drop.detach()
            self._notes.leave(self._state)
            self._sibling.leave()
            self._adapter.close()
            self._thread.close().result()
            del (
                self._thread,
                self._state,
                self._links,
                self._model,
                self._syncer,
            )  # the base is as large as the model
        self._sigterm.leave()
        self._saver.close()

    def _is_this_threads(self) -> bool:
        return self._phase is RunPhase.JOINED and self._sibling.thread == threading.get_ident()

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                f"This run belongs to process {self._process}, not to its forked child {os.getpid()}. "
                "Call step() in the training loop, or join() anew in a spawned process."
            )

    def _require_open(self) -> None:
        if self._phase is RunPhase.CLOSED:
            raise self._closed_error()

    def _closed_error(self) -> UsageError:
        return UsageError(
            f"The run on state {self._settings.name!r} is closed. Call join() again to go on training."
        )


def _plain(samples: float) -> float:
    total = round(samples, 9)
    return int(total) if total.is_integer() else total


async def _newest(address: str | None, name: str) -> Any:
    async with connect(address) as client:
        try:
            state = await client.observe(name, wait=False)
        except UsageError:
            return None
        return await state.pull()


def _drop(thread: ClientThread, name: str, process: int) -> None:
    """Leave on behalf of a run that was garbage-collected, or still open at exit."""
    if os.getpid() != process:
        return
    log.warning("the run on state %r was never closed, so steps since its last sync were not pushed", name)
    closed = thread.close()
    # Elsewhere, the collector may be running on the client's own thread, which cannot wait for itself.
    if threading.current_thread() is threading.main_thread():
        closed.result()
