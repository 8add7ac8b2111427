"""Asking the leader for batches."""

from contextlib import suppress

from ....protocol.errors import Error
from ....protocol.messages import Dealt, Draw
from ...worker.calls import Steps, Turns
from ...worker.state import OpenState
from ...worker.thread import ClientThread
from ..syncer import Syncer
from .hand import Hand

_WAITING = "The sampler has no batch left, and waits until those that other workers hold have counted."


class Supply:
    """Keeps a hand stocked, by asking the leader before it is empty. One `Draw` is out at a time."""

    def __init__(
        self, thread: ClientThread, state: OpenState, syncer: Syncer, hand: Hand, reserved: int
    ) -> None:
        """Until the first round, it leaves the first `reserved` places to workers that have yet to join."""
        self._thread = thread
        self._links = thread.core.links
        self._state = state
        self._hand = hand
        self._syncer = syncer
        self._reserved = reserved
        self._turns = Turns()
        self._is_topping_up = False
        thread.block(self._introduce())

    def _introduce(self) -> Steps[None]:
        """Raises if the state has another shuffle."""
        yield from self._draw(batches=0, batch_size=1, start=0, stop=0, waits=False)
        self._state.inflight.hand = self._hand

    def top_up(self, batch_size: int, stop: int) -> None:
        """It does not wait."""
        if self._hand.runs_low and not self._is_topping_up:
            self._is_topping_up = True
            self._thread.spawn(self._topping_up(batch_size, stop))

    def _topping_up(self, batch_size: int, stop: int) -> Steps[None]:
        try:
            with suppress(Error), self._turns.queued() as my_turn:  # a call that waits meets it again
                yield from self._links.until(my_turn, self._state.inflight)
                if self._hand.runs_low:
                    yield from self._ask(batch_size, stop, waits=False)
        finally:
            self._is_topping_up = False

    def restock(self, batch_size: int, stop: int, may_sync: bool, waits: bool = True) -> bool:
        """Gets batches before `stop`. False if there are none or, if it `waits`, if there will be none."""
        self._thread.block(self._restocking(batch_size, stop, waits=False))
        if waits and not self._hand.has_stock(stop):
            if may_sync and self._hand.only_lacks_a_sync:
                self._syncer.flush()
            self._syncer.wait_for_batches(self._restocking(batch_size, stop, waits=True))
        return self._hand.has_stock(stop)

    def _restocking(self, batch_size: int, stop: int, waits: bool) -> Steps[None]:
        inflight = self._state.inflight
        with self._turns.queued() as my_turn:
            yield from self._links.until(my_turn, inflight)
            if waits:  # the batches of a delta that is refused are the first to draw
                yield from self._links.until(lambda: inflight.delta is None, inflight)
            if not self._hand.has_stock(stop):
                yield from self._ask(batch_size, stop, waits)

    def _ask(self, batch_size: int, stop: int, waits: bool) -> Steps[None]:
        start = 0 if waits or self._state.base.version > 0 else self._reserved
        return self._draw(self._hand.appetite, batch_size, start, stop, waits)

    def _draw(self, batches: int, batch_size: int, start: int, stop: int, waits: bool) -> Steps[None]:
        inflight = self._state.inflight
        request = next(self._links.ids)
        draw = Draw(request, inflight.sender, self._hand.holds(), batches, batch_size, start, stop, waits)
        dealt = yield from self._links.request(draw, Dealt, inflight, _WAITING if waits else None)
        self._hand.add(dealt.stretches)
        self._hand.note_position(dealt.version, dealt.counted, self._state.base.version)
