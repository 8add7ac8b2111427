"""One worker's part in training: counts steps, syncs when that is due, and keeps the model in step."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Any, Self

from ...protocol.errors import Error, RefusedError, UsageError
from ...runtime.options import describe
from ...runtime.ranks import world_size
from ..adapters.base import Adapter, Arrays
from ..worker.calls import Cancelled, Steps
from ..worker.client import connect
from ..worker.core import Model
from ..worker.links import Links
from ..worker.state import OpenState
from ..worker.thread import ClientThread
from .cadence import Cadence
from .model import JoinedModel
from .siblings import Sibling
from .tally import Tally

log = logging.getLogger("syncline")

_DEFAULTS = {"codec": "q4"}
_SAME_NAME = (
    "this thread already has an open run on state %r, so this model got the same weights and is a second "
    "worker on it. Two different models need two names: pass name= to join(). If the other run is left over, "
    "close it, or use `with`."
)
_REPLICA_STEPS = 8  # DDP replicas compare their clocks once in this many steps


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `join` that outlast it."""

    name: str
    address: str | None
    overlap: bool
    check_frozen: bool
    wait: bool
    options: dict[str, Any]
    optimizers: list[object]


class RunPhase(Enum):
    ALONE = auto()  # there is no broker
    UNSHAPED = auto()  # the model gets its shapes from its first batch, and joins then
    JOINED = auto()
    CLOSED = auto()


class Run:
    """One worker's part in training. Made by `join`; use it as a context manager, or call `close`.

    Between calls, the model is the base plus the steps that the broker has not got, and the tally counts
    just those steps. An interrupt may land on any line of the caller's thread, so whatever must happen
    together with a delta's leaving happens on the client's thread, inside `_with_arrays`.
    """

    def __init__(self, _adapter: Adapter, _cadence: Cadence, _settings: RunSettings) -> None:
        self._adapter = _adapter
        self._cadence = _cadence
        self._settings = _settings
        self._tally = Tally()
        self._process = os.getpid()
        self._phase = RunPhase.ALONE if _settings.address is None else RunPhase.UNSHAPED
        self._thread: ClientThread  # while JOINED
        self._links: Links  # while JOINED
        self._state: OpenState  # while JOINED
        self._model: JoinedModel  # while JOINED
        self._version = 0
        self._weight = 0.0
        if self._phase is RunPhase.ALONE:
            if _adapter.has_weights():
                _adapter.check()
            log.warning("no broker is configured, so this script trains alone; `syncline run` starts one")
        else:
            self._open_if_possible(after_first_batch=False)
        _cadence.restart(monotonic())

    @property
    def version(self) -> int:
        """The version that the model last loaded."""
        return self._version

    @property
    def samples(self) -> float:
        """The samples of all workers, as of that version. An int, unless fractions were counted."""
        total = round(self._weight, 9)
        return int(total) if total.is_integer() else total

    def step(self, samples: float = 1, loss: Any = None) -> bool:
        """Count one training step and sync if that is due. Returns True if it synced, or began to.

        After `syncline stop`, it closes the run cleanly and raises SystemExit(0).
        """
        if self._phase is RunPhase.CLOSED:
            raise self._closed_error()
        self._tally.count(samples, loss)
        due = self._cadence.step(monotonic())
        stopping = arrived = False
        if self._phase is RunPhase.JOINED or self._join_if_shaped():
            self._sibling.note_use()
            stopping = self._links.stopping
            arrived = self._state.base.can_land
            if self._model.wants_step:
                self._model.step()
        if self._adapter.replicated:
            # Replicas that synced at different steps would wait for each other's gradients for ever.
            if self._cadence.steps % _REPLICA_STEPS and not self._cadence.enough_steps():
                return False
            due, stopping, pending = self._adapter.any_replica(due, stopping, not arrived)
            arrived = not pending
        if due or stopping or arrived:
            self._exit_if(stopping)
            can_go_on = not self._adapter.replicated
            # Either wait may be cancelled, out of a deadlock. The sync then lands at a later step.
            try:
                self._land(can_go_on)
            except Cancelled:
                return False
            if due:
                with suppress(Cancelled):
                    self._push(self._settings.overlap, can_go_on)
        return due

    def sync(self) -> int:
        """Sync now, waiting for the result even with `overlap`. Returns the version."""
        if self._phase is RunPhase.CLOSED:
            raise self._closed_error()
        (stopping,) = self._adapter.any_replica(self._join_if_shaped() and self._links.stopping)
        self._exit_if(stopping)
        self._land(can_go_on=False)
        self._push(overlap=False, can_go_on=False)
        return self._version

    def close(self, wait: bool | None = None) -> None:
        """Push the remaining steps, wait for the other workers, and load the exact final version."""
        if self._phase is RunPhase.CLOSED or os.getpid() != self._process:
            return
        try:
            if self._phase is RunPhase.UNSHAPED:
                self._open_if_possible(after_first_batch=True)
            if self._phase is RunPhase.JOINED:
                self._model.checks.begin_closing()
            waits = self._settings.wait if wait is None else wait
            try:
                self._end(waits, can_go_on=True)
            except Cancelled:
                self._sibling.push_the_others()
                self._end(waits, can_go_on=False)
            if self._phase is RunPhase.JOINED:
                self._model.checks.end_closing()
        finally:
            self._leave()

    def __enter__(self) -> Self:
        if self._phase is RunPhase.CLOSED:
            raise self._closed_error()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._leave()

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
        )
        self._model = JoinedModel(adapter, settings.optimizers, arrays, frozen)
        defaults = {"workers": world_size(), **_DEFAULTS}
        self._thread = thread = ClientThread(settings.address, None, None)
        try:
            thread.start().result()
            self._links = thread.core.links
            thread.block(self._links.connected())
            self._state = thread.block(thread.core.open(settings.name, model, settings.options, defaults))
            self._state.base.track_remainder()
            thread.block(self._noting_the_version(self._state.load_base(arrays)))
            if untrained is None or self._version > 0:  # otherwise the first batch is part of the first delta
                adapter.write()
            self._model.note_joined(arrays, self._version)
        except BaseException:
            thread.close().result()
            raise
        self._on_drop = weakref.finalize(self, _drop, thread, settings.name, self._process)
        self._sibling = Sibling(self._state, self._hand_over)
        self._phase = RunPhase.JOINED
        if any(other.state == self._sibling.state for other in self._sibling.others()):
            log.warning(_SAME_NAME, settings.name)
        codec = describe(self._state.settings.codec)
        log.info("joined state %r at version %d, with codec %s", settings.name, self._version, codec)

    # Syncing

    def _exit_if(self, stopping: bool) -> None:
        self._refuse_forked_child()
        if stopping:
            self.close()
            log.warning("the run was stopped, at version %d", self._version)
            raise SystemExit(0)

    def _land(self, can_go_on: bool) -> None:
        """Apply the sync that is in flight, waiting for it if need be."""
        if self._phase is RunPhase.JOINED and self._state.base.is_moving:
            self._with_arrays(self._state.land, can_go_on)

    def _push(self, overlap: bool, can_go_on: bool) -> None:
        loss = self._tally.take_loss()
        try:
            if self._phase is not RunPhase.JOINED:
                self._version += 1
                self._weight += self._tally.samples
                self._tally.clear()
            elif overlap:
                self._thread.block(self._syncing(loss, True, self._model.read(self._tally.all_steps)))
            else:
                self._with_arrays(partial(self._syncing, loss, False), can_go_on)
        finally:
            self._cadence.restart(monotonic())

    def _syncing(self, loss: float | None, overlap: bool, arrays: Arrays) -> Steps[None]:
        """A delta that has left commits even if nobody waits for it, so its samples must not go again."""
        unsent = self._state.inflight.seq
        sketch = self._model.checks.take_sketch()
        try:
            yield from self._state.sync(
                arrays, self._tally.weight, loss, overlap=overlap, drop_if_stale=True, sketch=sketch
            )
        except (RefusedError, UsageError):
            unsent = self._state.inflight.seq
            raise
        finally:
            if self._state.inflight.seq != unsent:
                self._tally.clear()

    def _with_arrays(
        self, steps: Callable[[Arrays], Steps[object]], can_go_on: bool, afresh: bool = False
    ) -> None:
        """Lend the model's arrays to the client's thread, and put back whatever it did to them.

        If the caller `can_go_on` without the result, a deadlock between its runs raises `Cancelled`.
        """
        self._sibling.note_use()
        arrays = self._model.lend(self._tally.all_steps)
        call = self._noting_the_version(steps(arrays))
        if hold_up := self._sibling.hold_up(can_go_on):
            call = self._thread.core.holding_up(self._state, hold_up, call)
        try:
            self._thread.block(call)
            self._model.take_back(arrays, afresh)
        except BaseException:
            # The base may have moved, or the first try been cut short.
            self._model.take_back(arrays, afresh)
            raise

    def _noting_the_version(self, steps: Steps[object]) -> Steps[None]:
        try:
            yield from steps
        finally:
            self._version = self._state.base.version
            self._weight = self._state.base.weight

    # Leaving

    def _end(self, waits: bool, can_go_on: bool) -> None:
        """It can be called again after a cancellation."""
        self._push_the_rest(can_go_on)
        if self._phase is RunPhase.JOINED:
            peers = int(self._settings.options.get("workers", world_size())) if waits else 0
            self._with_arrays(partial(self._state.finish, peers=peers), can_go_on and waits, afresh=True)

    def _push_the_rest(self, can_go_on: bool) -> None:
        """A change with no step counted leaves too, and weighs what it would in `sync`."""
        self._land(can_go_on)
        joined = self._phase is RunPhase.JOINED
        if self._tally.steps or (
            joined and self._thread.block(self._state.has_changed(self._model.read(self._tally.all_steps)))
        ):
            self._push(overlap=False, can_go_on=can_go_on)

    def _hand_over(self) -> None:
        """For a sibling that closes: other workers may end this state before this run is closed."""
        if not self._adapter.replicated:  # replicas sync together or not at all
            with suppress(Error):  # this run's own next call meets it again
                self._push_the_rest(can_go_on=False)
                self._with_arrays(self._state.hand_over, can_go_on=False)

    def _leave(self) -> None:
        if os.getpid() != self._process:
            return
        joined = self._phase is RunPhase.JOINED
        self._phase = RunPhase.CLOSED
        if joined:
            self._on_drop.detach()
            self._sibling.leave()
            self._adapter.close()
            self._thread.close().result()
            del self._thread, self._state, self._links, self._model  # the base is as large as the model

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                f"This run belongs to process {self._process}, not to its forked child {os.getpid()}. "
                "Call step() in the training loop, or join() anew in a spawned process."
            )

    def _closed_error(self) -> UsageError:
        return UsageError(
            f"The run on state {self._settings.name!r} is closed. Call join() again to go on training."
        )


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
