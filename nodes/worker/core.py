"""A whole worker without sockets, clock or threads: opening, publishing and asking about the broker."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

from ...protocol import messages as m
from ...protocol.errors import Error, StateLostError, UsageError
from ...protocol.layout import Array, Tensor, as_array, require_same, specs_of
from ...protocol.status import Status
from ...runtime.lane import Lane
from ...runtime.options import to_wire
from ..snapshot import Snapshot
from .calls import Steps, Turns
from .links import Connection
from .push import fingerprint
from .state import Handle

logger = logging.getLogger("syncline")

_EAGER_BYTES = 1 << 20  # a state this small is downloaded at once, even if only its rows may be needed
_GOODBYE_SECONDS = 2.0


@dataclass
class Model:
    """An `init`, and what `join` knows about it besides."""

    arrays: Mapping[str, Any]
    buffers: Iterable[str] = ()
    frozen: dict[str, str] | None = None
    aliases: dict[str, str] = field(default_factory=dict)


class WorkerCore:
    def __init__(self, connection: Connection) -> None:
        self.connection, self._calls = connection, connection.calls
        self._lane = Lane(connection.host)
        self._handles: dict[int, Handle] = {}
        self._kept: dict[tuple[str, m.Role], Handle] = {}  # for publish and newer
        self._keeping: dict[tuple[str, m.Role], Turns] = {}

    def open(
        self, name: str, model: Model | None, options: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> Steps[Handle]:
        """`defaults` count only if this call creates the state."""
        wanted, arrays, definition = to_wire(options), None, None
        if model is not None:
            arrays, definition = yield from self._describe(model, to_wire(defaults))
        while True:
            handle, opened = yield from self._open(name, "worker", wanted, definition)
            try:
                if arrays is not None and opened.version == m.NO_VERSION:
                    yield from handle.adopt(arrays, (yield from handle.replace(arrays)))
                elif (
                    arrays
                    and definition
                    and (opened.version, opened.definition.digest) == (0, definition.digest)
                ):
                    yield from handle.adopt(arrays, 0)
                elif arrays or handle.layout.nbytes <= _EAGER_BYTES or not handle.settings.rule.linear:
                    yield from handle.download_base()
                self.connection.check()
                return handle
            except Exception as error:
                self.abandon(handle)
                # While this creator was cut off, another may have taken its place.
                if not (isinstance(error, StateLostError) and opened.version == m.NO_VERSION):
                    raise

    def observe(self, name: str, wait: bool = True) -> Steps[Handle]:
        handle, _ = yield from self._open(name, "observer", m.Options(), None, wait)
        return handle

    def _describe(self, model: Model, defaults: m.Options) -> Steps[tuple[dict[str, Array], m.Definition]]:
        specs = specs_of(model.arrays, model.buffers)
        arrays = {spec.name: as_array(spec.name, model.arrays[spec.name]) for spec in specs}
        tensors = [Tensor(index, spec) for index, spec in enumerate(specs)]
        elements = sum(tensor.size for tensor in tensors)
        self.connection.framed(m.Open(0, "", 0, "worker", definition=m.Definition(specs, defaults)))
        digest = yield from self._calls.compute(self._lane, partial(fingerprint, tensors, arrays), elements)
        if isinstance(digest, Error):
            raise digest
        return arrays, m.Definition(specs, defaults, digest, model.frozen, model.aliases)

    def _open(
        self, name: str, role: m.Role, options: m.Options, definition: m.Definition | None, wait: bool = True
    ) -> Steps[tuple[Handle, m.Opened]]:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A state's name is a string such as 'model', not {name!r:.40}.")
        connection = self.connection
        yield from connection.all_shards()
        request = m.Open(
            next(connection.ids), name, connection.host.random_id(), role, options, definition, wait
        )
        explanation = f"Waiting for a worker to create state {name!r}, by opening it with `init`."
        try:
            opened = yield from connection.request(request, m.Opened, None, explanation)
        except Exception:
            connection.control.send(m.Close(next(connection.ids), request.sender))
            raise
        handle = self._handles[request.sender] = Handle(connection, name, request.sender, role, opened)
        return handle, opened

    def _keep(self, name: str, role: m.Role, definition: m.Definition | None) -> Steps[Handle]:
        with self._keeping.setdefault((str(name), role), Turns()).queued() as my_turn:
            yield from self.connection.until(my_turn)
            handle = self._kept.get((str(name), role))
            if handle is None or handle.exchange.failure:
                if handle:
                    self.abandon(handle)
                handle, _ = yield from self._open(name, role, m.Options(), definition)
                self._kept[name, role] = handle
            return handle

    def publish(self, name: str, values: Mapping[str, Any]) -> Steps[int]:
        arrays, definition = yield from self._describe(Model(values), m.Options())
        while True:
            handle = yield from self._keep(name, "publisher", definition)
            theirs = {tensor.name: tensor.spec for tensor in handle.layout.tensors}
            require_same(name, theirs, {spec.name: spec for spec in definition.tensors})
            try:
                return (yield from handle.replace(arrays))
            except StateLostError:
                if handle.exchange.seen != m.NO_VERSION:
                    raise

    def newer(self, seen: Mapping[str, int], prefix: str = "") -> Steps[dict[str, Snapshot]]:
        versions = isinstance(seen, Mapping) and all(isinstance(version, Real) for version in seen.values())
        if not versions or not isinstance(prefix, str):
            raise UsageError("newer takes a dict of name and version, such as {'a': 3}, and a prefix string.")
        look = m.Look(next(self.connection.ids), prefix, prefix=True)
        found = yield from self.connection.request(look, m.Versions)
        snapshots = {}
        for name, version in sorted(found.versions.items()):
            if version != m.NO_VERSION and version > seen.get(name, 0):
                handle = yield from self._keep(name, "observer", None)
                snapshots[name] = yield from handle.pull()
        return snapshots

    def status(self) -> Steps[Status]:
        reply = yield from self.connection.request(m.AskStatus(next(self.connection.ids)), m.StatusReply)
        return reply.status

    def next_status(self, hints: int | None) -> Steps[tuple[Status, int] | None]:
        """The status after the next announcement, with the count of them so far. None once stopped."""
        try:
            if hints is not None:
                yield from self.connection.news(hints)
            hints = self.connection.hints
            return None if self.connection.stopped else ((yield from self.status()), hints)
        except Error:
            if self.connection.stopped:
                return None
            raise

    def stop(self) -> Steps[None]:
        yield from self.connection.request(m.Stop(next(self.connection.ids)), m.Done)
        while not (yield from self.connection.within(10, lambda: not self.connection.control.up)):
            logger.warning(
                "Waiting up to two minutes for the workers to leave. `syncline status` names them."
            )

    def abandon(self, handle: Handle) -> None:
        self._handles.pop(handle.exchange.sender, None)
        self.connection.control.send(handle.leave())

    def discard(self, result: object) -> None:
        if isinstance(result, Handle):
            self.abandon(result)

    def close_state(self, handle: Handle) -> Steps[None]:
        if self._handles.pop(handle.exchange.sender, None):
            yield from self._say_goodbye([handle])

    def _say_goodbye(self, handles: list[Handle]) -> Steps[None]:
        """Leave, and wait a moment for the leader to confirm it. Otherwise it finds out by itself."""
        connection = self.connection
        closes = [handle.leave() for handle in handles]
        if closes and connection.control.up:
            for close in closes[:-1]:
                connection.control.send(close)
            with suppress(Error):
                yield from connection.request(closes[-1], m.Done, patience=_GOODBYE_SECONDS)

    def close(self) -> Steps[None]:
        handles, self._handles, self._kept = list(self._handles.values()), {}, {}
        try:
            yield from self._say_goodbye(handles)
        finally:
            self.connection.close(
                UsageError("The client was closed. Use it inside `async with syncline.connect()`.")
            )
        # Other calls may still be letting go of their arrays.
        me = self._calls.current
        yield lambda: self._calls.alone(me)
