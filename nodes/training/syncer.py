"""The syncs of a run that has joined: lending the model's arrays to the client's thread, and timing that."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from ...protocol.errors import Error, RefusedError, UsageError
from ...protocol.messages import Occasion
from ...runtime.system import monotonic
from ..adapters.base import Adapter, Arrays
from ..worker.calls import Cancelled, Steps
from ..worker.state import OpenState
from ..worker.thread import ClientThread
from .model import JoinedModel
from .pacer import Pacer, Turn
from .siblings import Sibling
from .tally import Tally


class Syncer:
    """Between calls, the model is the base plus what the broker has not got, and the tally counts just that.

    An interrupt may land on any line of the caller's thread, so whatever must happen together with a delta's
    leaving happens on the client's thread, in `_syncing`. If a caller `can_go_on` without the result of a
    wait, a deadlock between its runs raises `Cancelled`.
    """

    def __init__(
        self,
        thread: ClientThread,
        state: OpenState,
        adapter: Adapter,
        model: JoinedModel,
        tally: Tally,
        pacer: Pacer,
    ) -> None:
        self._thread = thread
        self._state = state
        self._adapter = adapter
        self._model = model
        self._tally = tally
        self._pacer = pacer
        self._rollback = state.base.rollback  # the last that the model and the tally have followed
        self._outsized = 0  # the refusals that they have followed
        self.sibling = Sibling(state, self._hand_over)
        self.synced_elements = 0  # in all syncs so far

    @property
    def must_go_back(self) -> bool:
        """Replicas hear of a rollback at different steps, so they follow it at their next sync."""
        return self._state.inflight.is_undone(self._state.base.version) and not self._adapter.replicated

    def advance(self, due: bool) -> bool:
        """After a step: land what is in flight, and begin the next sync if it is `due`. False if it did not.

        Either wait may be cancelled, out of a deadlock. The sync then lands at a later step.
        """
        can_go_on = not self._adapter.replicated
        with self._model.visit():
            try:
                if self._land(can_go_on):
                    return True
            except Cancelled:
                return False
            if due:
                with suppress(Cancelled):
                    self._push(can_go_on, Occasion.DUE)
        return due

    def sync(self) -> None:
        with self._model.visit():
            if not self._land(can_go_on=False):
                self._push(can_go_on=False, occasion=Occasion.ASKED)

    def flush(self) -> None:
        """A sampler's loop has no more to train, so the run may be about to close."""
        with self._model.visit():
            self._push_the_rest(can_go_on=False)

    def set_aside(self) -> None:
        """Make the model the newest version, bit for bit. Only `put_back` may follow."""
        with self._model.visit():
            self._push_the_rest(can_go_on=False)
            self._with_arrays(self._state.set_aside, can_go_on=False)
            self._land(can_go_on=False)

    def put_back(self) -> None:
        with self._model.visit():
            self._with_arrays(self._state.put_back, can_go_on=False)

    def wait_for_batches(self, call: Steps[None]) -> None:
        self._wait_for(call, can_go_on=False)

    def _land(self, can_go_on: bool) -> bool:
        """Apply the sync that is in flight, waiting for it if need be. True if training must start anew."""
        base = self._state.base
        while base.is_moving or self.must_go_back:
            if not base.is_moving:
                self._thread.block(self._state.follow_rollback())
            began = monotonic()
            try:
                if not base.can_land:
                    self._wait_for(base.arrival(), can_go_on)
                only = base.tensors_to_land
                self._with_arrays(partial(self._state.land, only=only), can_go_on, only=only)
            finally:
                self._note_time(began)
        if (base.rollback, base.outsized) == (self._rollback, self._outsized):
            return False
        self._tally.drop()
        self._model.start_anew()
        self._pacer.left(monotonic())
        self._rollback = base.rollback
        self._outsized = base.outsized
        return True

    def _push(self, can_go_on: bool, occasion: Occasion) -> None:
        began = monotonic()
        if self._adapter.replicated:
            self._pacer.pin()
        self._pacer.follow(self._state.inflight.plan, self._tally.version)
        turn = self._pacer.turn(occasion)
        only = self._state.fragments.tensors(turn.fragment) if turn.fragment else None
        syncing = partial(self._syncing, self._tally.take_loss(), turn, only)
        try:
            if turn.overlap or turn.fragment:
                self._thread.block(syncing(self._model.read(self._tally.all_steps, self._names(only))))
            else:
                self._with_arrays(syncing, can_go_on)
        finally:
            self._note_time(began)
            self._pacer.left(monotonic())
        if not turn.overlap:
            self._land(can_go_on)

    def end(self, peers: int, can_go_on: bool) -> None:
        """It can be called again after a cancellation."""
        with self._model.visit():
            self._push_the_rest(can_go_on)
            self._with_arrays(partial(self._state.finish, peers=peers), can_go_on and peers > 0, afresh=True)

    def _push_the_rest(self, can_go_on: bool) -> None:
        """A change with no step counted leaves too, and weighs what it would in `sync`."""
        self._land(can_go_on)
        if self._tally.has_unsent or self._thread.block(
            self._state.has_changed(self._model.read(self._tally.all_steps))
        ):
            self._push(can_go_on, Occasion.CLOSING)

    def _hand_over(self) -> None:
        """For a sibling that closes: other workers may end this state before this run is closed."""
        if not (self._adapter.replicated or self._adapter.is_grouped):  # they sync together or not at all
            with suppress(Error), self._model.visit():  # this run's own next call meets it again
                self._push_the_rest(can_go_on=False)
                self._with_arrays(self._state.hand_over, can_go_on=False)

    def _syncing(
        self, loss: float | None, turn: Turn, only: Collection[int] | None, arrays: Arrays
    ) -> Steps[None]:
        """A delta that has left commits even if nobody waits for it, so its samples must not go again."""
        state = self._state
        tally = self._tally
        unsent = state.inflight.seq
        everything = range(len(state.layout.tensors))
        transit = max(0.0, state.base.arrived_at - state.base.sent_at)
        try:
            yield from state.sync(
                arrays,
                tally.weight(only or everything),
                loss,
                overlap=turn.overlap or bool(turn.fragment),
                drop_if_stale=True,
                sketch=self._model.checks.take_sketch(),
                fragment=turn.fragment,
                codec=turn.codec,
                samples=tally.samples if tally.has_unsent else None,
                pace=self._pacer.pace(turn, tally.samples, unsent, transit, monotonic()),
            )
        except (RefusedError, UsageError):
            unsent = state.inflight.seq
            raise
        finally:
            if state.inflight.seq != unsent:
                self.synced_elements += sum(state.layout.tensors[index].size for index in only or everything)
                tally.clear([tensor for tensor in everything if tensor not in only] if only else [])

    def _note_time(self, began: float) -> None:
        now = monotonic()
        base = self._state.base
        self._pacer.spent(now - began, max(0.0, min(now, base.arrived_at) - max(began, base.sent_at)))

    def _names(self, tensors: Collection[int] | None) -> list[str] | None:
        return None if tensors is None else [self._state.layout.tensors[index].name for index in tensors]

    def _with_arrays(
        self,
        steps: Callable[[Arrays], Steps[object]],
        can_go_on: bool,
        afresh: bool = False,
        only: Collection[int] | None = None,
    ) -> None:
        """Lend the model's arrays to the client's thread, and put back whatever it did to them."""
        arrays = self._model.lend(self._tally.all_steps, self._names(only))
        try:
            self._wait_for(self._noting_the_version(steps(arrays)), can_go_on)
            self._model.take_back(arrays, afresh)
        except BaseException:
            # The base may have moved, or the first try been cut short.
            self._model.take_back(arrays, afresh)
            raise

    def _wait_for(self, call: Steps[None], can_go_on: bool) -> None:
        self.sibling.note_use()
        if hold_up := self.sibling.hold_up(can_go_on):
            call = self._thread.core.holding_up(self._state, hold_up, call)
        self._thread.block(call)

    def _noting_the_version(self, steps: Steps[object]) -> Steps[None]:
        try:
            yield from steps
        finally:
            self._tally.note_version(self._state.base.version, self._state.base.weight)
