"""A whole worker without sockets, clock or threads: opening, publishing and asking about the broker."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from msgspec import UNSET

from ...protocol import messages as m
from ...protocol.errors import Error, LimitError, StateLostError, UnreachableError, UsageError
from ...protocol.layout import Array, Tensor, as_array, require_same, specs_of
from ...protocol.minutes import Minutes
from ...protocol.status import Status
from ...runtime.lane import Lane
from ...runtime.options import to_wire
from ..snapshot import Snapshot
from .calls import Call, Cancelled, Steps, Turns
from .links import Links
from .push import fingerprint
from .state import OpenState
from .supplier import Supplier

logger = logging.getLogger("syncline")

_EAGER_BYTES = 1 << 20  # a state this small is downloaded at once, even if only its rows may be needed
_GOODBYE_SECONDS = 2.0
_LAST_OUTAGE_SECONDS = 5.0  # a close does not wait out an outage
_VETTED_ELEMENTS = 16 << 20  # reading this many takes longer than asking whether they would be refused


@dataclass
class Model:
    """An `init`, and what `join` knows about it besides."""

    arrays: Mapping[str, Any]
    buffers: Iterable[str] = ()
    frozen: dict[str, str] | None = None
    aliases: dict[str, str] = field(default_factory=dict)
    complex: list[str] = field(default_factory=list)
    tiled: bool = False
    fresh: bool = False  # it is to replace a state of that name
    pretrained: bytes | None = None


class HoldUp(NamedTuple):
    """The other workers that a blocking call keeps from pushing, each as its state and sender."""

    surely: list[tuple[int, int]]
    perhaps: list[tuple[int, int]]  # all of them, assumed once the call has waited `doubt_seconds`
    doubt_seconds: float
    can_go_on: bool


class WorkerCore:
    """Owns a client's open states. Each is either in `_states` or has left the broker."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self._calls = links.calls
        self._lane = Lane(links.host)
        self._states: dict[int, OpenState] = {}
        self._dropped: list[OpenState] = []  # open, but out of the user's reach
        self._kept: dict[tuple[str, m.Role], OpenState] = {}  # for publish and newer
        self._keeping: dict[tuple[str, m.Role], Turns] = {}
        self.on_leave: Callable[[OpenState], None] = lambda state: None

    @property
    def states(self) -> list[OpenState]:
        return list(self._states.values())

    def open(
        self, name: str, model: Model | None, options: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> Steps[OpenState]:
        """`defaults` count only if this call creates the state."""
        wanted = to_wire(options)
        arrays: dict[str, Array] = {}
        definition = None
        if model is not None:
            arrays, definition = yield from self._describe(name, model, wanted, to_wire(defaults))
            # Now, while the state is made, and not under the first steps.
            layout = definition.layout(1)
            self.links.host.load_kernels(layout.traffic, layout.float_sizes)
        while True:
            supplier = Supplier(self.links, name, arrays)
            state, opened = yield from self._open(
                name, "worker", wanted, definition, fresh=bool(model and model.fresh), supplier=supplier
            )
            try:
                if definition and opened.version == m.NO_VERSION:
                    yield from state.create(arrays, supplier)
                elif definition:
                    yield from state.start_from(arrays, definition.digest, opened)
                elif state.layout.nbytes <= _EAGER_BYTES or not state.settings.rule.linear:
                    yield from state.base.download()
                yield from supplier.stop()
                self.links.check()
                self._close_dropped(name)
                return state
            except Exception as error:
                self.abandon(state)
                yield from supplier.stop()
                # While this creator was cut off, another may have taken its place.
                if not (isinstance(error, StateLostError) and opened.version == m.NO_VERSION):
                    raise

    def observe(self, name: str, wait: bool = True) -> Steps[OpenState]:
        state, _ = yield from self._open(name, "observer", m.Options(), None, wait)
        return state

    def _describe(
        self, name: str, model: Model, wanted: m.Options, defaults: m.Options
    ) -> Steps[tuple[dict[str, Array], m.Definition]]:
        specs = specs_of(model.arrays, model.buffers)
        arrays = {spec.name: as_array(spec.name, model.arrays[spec.name]) for spec in specs}
        tensors = [Tensor(index, spec) for index, spec in enumerate(specs)]
        elements = sum(tensor.size for tensor in tensors)
        self.links.framed(m.Open(0, "", 0, "worker", definition=m.Definition(specs, defaults)))
        if elements >= _VETTED_ELEMENTS and isinstance(name, str):
            vet = m.Vet(next(self.links.ids), name, wanted, m.Definition(specs, defaults), model.fresh)
            yield from self.links.request(vet, m.Done)
        digest = yield from self._calls.compute(self._lane, partial(fingerprint, tensors, arrays), elements)
        if isinstance(digest, Error):
            raise digest
        pretrained = model.pretrained or UNSET
        return arrays, m.Definition(
            specs, defaults, digest, model.frozen, model.aliases, model.complex, model.tiled, pretrained
        )

    def _open(
        self,
        name: str,
        role: m.Role,
        options: m.Options,
        definition: m.Definition | None,
        wait: bool = True,
        fresh: bool = False,
        supplier: Supplier | None = None,
    ) -> Steps[tuple[OpenState, m.Opened]]:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A state's name is a string such as 'model', not {name!r:.40}.")
        links = self.links
        links.want_data()
        yield from links.connected()
        request = m.Open(
            next(links.ids), name, links.host.random_id(), role, options, definition, wait, fresh
        )
        explanation = (
            f"Waiting for state {name!r}: another worker is sending its first values, or a shard is missing, "
            "or its earlier workers may yet come back."
            if definition
            else f"Waiting for a worker to create state {name!r}, by opening it with `init`."
        )
        if supplier:
            supplier.begin(request)
        try:
            opened = yield from links.request(request, m.Opened, None, explanation)
        except Exception:
            links.control.send(m.Close(next(links.ids), request.sender))
            if supplier:
                yield from supplier.stop()
            raise
        state = self._states[request.sender] = OpenState(links, name, request.sender, role, opened)
        return state, opened

    def _keep(self, name: str, role: m.Role, definition: m.Definition | None) -> Steps[OpenState]:
        with self._keeping.setdefault((str(name), role), Turns()).queued() as my_turn:
            yield from self.links.until(my_turn)
            state = self._kept.get((str(name), role))
            if state is None or state.inflight.failure:
                if state:
                    self.abandon(state)
                state, _ = yield from self._open(name, role, m.Options(), definition)
                self._kept[name, role] = state
            return state

    def publish(self, name: str, values: Mapping[str, Any]) -> Steps[int]:
        arrays, definition = yield from self._describe(name, Model(values), m.Options(), m.Options())
        while True:
            state = yield from self._keep(name, "publisher", definition)
            theirs = {tensor.name: tensor.spec for tensor in state.layout.tensors}
            require_same(name, theirs, {spec.name: spec for spec in definition.tensors})
            try:
                return (yield from state.replace(arrays))
            except LimitError:
                if state.inflight.seen == m.NO_VERSION:  # it would keep the unborn state on the broker
                    state.inflight.lose("Its first values were refused")
                    self.abandon(state)
                raise
            except StateLostError:
                if state.inflight.seen != m.NO_VERSION:
                    raise

    def overwrite(self, name: str, arrays: Mapping[str, Array]) -> Steps[int]:
        """As `publish` does, but to a state that `join` made, with its buffers and ties."""
        return (yield from (yield from self._keep(name, "publisher", None)).replace(arrays))

    def take_seat(self, name: str) -> Steps[None]:
        """Count as one more of the workers that the state waits for, and hold up no round."""
        self.abandon((yield from self._open(name, "worker", m.Options(), None))[0])

    def propose(self, state: int, minutes: Minutes) -> Steps[Minutes]:
        """Returns those that hold."""
        yield from self.links.connected()
        proposal = m.Propose(next(self.links.ids), state, minutes)
        return (yield from self.links.request(proposal, m.Agreed)).minutes

    def newer(self, seen: Mapping[str, int], prefix: str = "") -> Steps[dict[str, Snapshot]]:
        versions = isinstance(seen, Mapping) and all(isinstance(version, Real) for version in seen.values())
        if not versions or not isinstance(prefix, str):
            raise UsageError("newer takes a dict of name and version, such as {'a': 3}, and a prefix string.")
        look = m.Look(next(self.links.ids), prefix, prefix=True)
        found = yield from self.links.request(look, m.Versions)
        snapshots = {}
        for name, version in sorted(found.versions.items()):
            if version != m.NO_VERSION and version > seen.get(name, 0):
                state = yield from self._keep(name, "observer", None)
                snapshots[name] = yield from state.pull()
        return snapshots

    def round_trip(self) -> Steps[float]:
        """To the leader, in seconds."""
        asked = self.links.host.now()
        yield from self.links.request(m.Look(next(self.links.ids), ""), m.Versions)
        return self.links.host.now() - asked

    def status(self) -> Steps[Status]:
        reply = yield from self.links.request(m.AskStatus(next(self.links.ids)), m.StatusReply)
        return reply.status

    def roll_back(self, name: str, version: int) -> Steps[m.Rollback]:
        ask = m.AskRollback(next(self.links.ids), name, version, self.links.host.random_id())
        waiting = f"Waiting for the shards to read version {version}."
        return (yield from self.links.request(ask, m.RollbackDone, explanation=waiting)).rollback

    def next_status(self, hints: int | None) -> Steps[tuple[Status, int] | None]:
        """The status after the next announcement, with the count of them so far. None once stopped."""
        announcements = self.links.announcements
        try:
            if hints is not None:
                yield from self.links.news(lambda: announcements.count > hints)
            count = announcements.count
            return None if self.links.stopped else ((yield from self.status()), count)
        except Error:
            if self.links.stopped:
                return None
            raise

    def stop(self) -> Steps[None]:
        waiting = "Waiting up to two minutes for the workers to leave. `syncline status` names them."
        yield from self.links.request(m.Stop(next(self.links.ids)), m.Done, explanation=waiting)
        yield from self.links.until(lambda: not self.links.control.up)

    def holding_up(self, state: OpenState, hold_up: HoldUp, steps: Steps[None]) -> Steps[None]:
        """Run `steps`. If they `can_go_on` and are in a deadlock, they are cancelled."""
        links = self.links
        sender = state.inflight.sender
        blocked = self._calls.current

        def tell(holds: list[tuple[int, int]], seconds: float) -> Steps[None]:
            message = m.Blocked(next(links.ids), sender, holds, hold_up.can_go_on)
            with suppress(UnreachableError):
                yield from links.request(message, m.Done, state.inflight, patience=seconds)
                self._calls.cancel(blocked)

        def listen() -> Steps[None]:
            if hold_up.surely != hold_up.perhaps:
                yield from tell(hold_up.surely, hold_up.doubt_seconds)
            yield from tell(hold_up.perhaps, math.inf)

        self._calls.start(listening := Call(listen(), lambda *_: None, timed=False))
        try:
            yield from steps
        finally:
            self._calls.cancel(listening)
            links.control.send(m.Blocked(next(links.ids), sender))

    def abandon(self, state: OpenState) -> None:
        self._states.pop(state.inflight.sender, None)
        self.links.control.send(self._leave(state))

    def _leave(self, state: OpenState) -> m.Close:
        self.on_leave(state)
        return state.leave()

    def discard(self, result: object) -> None:
        if isinstance(result, OpenState):
            self.abandon(result)

    def drop(self, state: OpenState) -> None:
        """The user can no longer reach this state."""
        if state.inflight.sender not in self._states:
            return
        if state.inflight.role == "observer":
            return self.abandon(state)
        self._dropped.append(state)
        self._close_dropped(state.name)

    def _close_dropped(self, name: str) -> None:
        """A worker that opens a state again, as a notebook does, must not wait for its earlier self."""
        if self._dropped and (workers := self._workers_on(name)):
            for state in [state for state in workers[:-1] if state in self._dropped]:
                self._dropped.remove(state)
                self._calls.start(Call(self.close_state(state), lambda *_: None, timed=False))

    def _workers_on(self, name: str) -> list[OpenState]:
        return [s for s in self._states.values() if s.name == name and s.inflight.role == "worker"]

    def close_state(self, state: OpenState) -> Steps[None]:
        if state.inflight.sender in self._states:
            yield from self._wind_up(state)
        if self._states.pop(state.inflight.sender, None):
            yield from self._say_goodbye([state])

    def _wind_up(self, state: OpenState) -> Steps[None]:
        self._calls.current.outage_seconds = _LAST_OUTAGE_SECONDS
        try:
            yield from state.wind_up()
        except (Error, Cancelled) as error:
            cause = (
                "the broker or a shard cannot be reached" if isinstance(error, UnreachableError) else error
            )
            lost = "State %r was closed without what its codec had held back: %s"
            logger.warning(lost, state.name, str(cause) or "the call was cancelled")

    def _say_goodbye(self, states: list[OpenState]) -> Steps[None]:
        """Leave, and wait a moment for the leader to confirm it. Otherwise it finds out by itself."""
        links = self.links
        closes = list(map(self._leave, states))
        if closes and links.control.up:
            for close in closes[:-1]:
                links.control.send(close)
            with suppress(Error):
                yield from links.request(closes[-1], m.Done, patience=_GOODBYE_SECONDS)

    def close(self, cleanly: bool = True) -> Steps[None]:
        for state in list(self._states.values()) if cleanly else []:
            yield from self._wind_up(state)
        states = list(self._states.values())
        self._states = {}
        self._kept = {}
        try:
            yield from self._say_goodbye(states)
        finally:
            self.links.close(
                UsageError("The client was closed. Use it inside `async with syncline.connect()`.")
            )
        # Other calls may still be letting go of their arrays.
        me = self._calls.current
        yield lambda: self._calls.alone(me)
