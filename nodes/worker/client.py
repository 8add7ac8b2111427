"""The async library."""

import asyncio
import gc
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from ...protocol.errors import UsageError
from ...protocol.history import HistoryRows
from ...protocol.layout import Array
from ...protocol.messages import NO_VERSION, Rollback
from ...protocol.status import Status
from ...runtime.ranks import world_size
from ...runtime.timers import Timers
from ..snapshot import Snapshot
from .core import Model
from .logbook import ask_history
from .state import OpenState
from .thread import ClientThread, Place

_COLLECT_SECONDS = 1.0


def connect(
    address: Place | None = None, *, key: Place | None = None, timeout: float | None = None
) -> "Client":
    """A client, to be used with `async with`.

    `address` is a broker's address, an invite or a file that holds either; the default is SYNCLINE_BROKER.
    `key` is a key file (SYNCLINE_KEY). `timeout` (SYNCLINE_TIMEOUT) is how many seconds an unreachable
    broker is retried; by default 30 at first, and 600 in mid-run.
    """
    return Client(ClientThread(address, key, timeout))


def connect_as_operator(
    address: Place, *, key: Place | None = None, timeout: float | None = None
) -> "Client":
    """A client for `status`, `statuses`, `stop` and `history_from` alone. It does not count as a worker."""
    return Client(ClientThread(address, key, timeout, operator=True))


async def history_from(client: "Client", name: str | None, edition: int = 0) -> HistoryRows:
    thread = client._thread
    return await thread.call(ask_history(thread.core.links, name, edition), timed=False)


async def roll_back(client: "Client", name: str, version: int) -> Rollback:
    """An operator's client will do."""
    return await client._thread.call(client._thread.core.roll_back(name, version))


async def pull_kept(client: "Client", name: str, version: int) -> Snapshot:
    state = await client.observe(name, wait=False)
    return await client._thread.call(state._state.pull_kept(version))


class Client:
    """A connection to a broker. Made by `connect`."""

    def __init__(self, _thread: ClientThread) -> None:
        self._thread = _thread
        self._workers: weakref.WeakSet[State] = weakref.WeakSet()
        self._collection: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        started = self._thread.start()
        try:
            await asyncio.wrap_future(started)
            await self._thread.call(self._thread.core.links.connected())
        except BaseException:
            await asyncio.wrap_future(self._thread.close())
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        await asyncio.wrap_future(self._thread.close(cleanly=kind is None))

    @property
    def timers(self) -> Timers:
        return self._thread.timers

    @property
    def bytes_sent(self) -> int:
        return self._thread.core.links.traffic.sent

    @property
    def bytes_received(self) -> int:
        return self._thread.core.links.traffic.received

    @property
    def stopping(self) -> bool:
        """True once the broker has been asked to stop: push what is left, and close."""
        return self._thread.core.links.stopping

    async def open(
        self, name: str, init: Mapping[str, Any] | None = None, *, fresh: bool = False, **options: Any
    ) -> "State":
        """Become a worker on a state. The first `init` to arrive is version 0; without one, wait for it.

        The options are `rule`, `codec`, `mode`, `workers`, `grace` and `staleness`. With `fresh`, a state
        of that name that has no workers is discarded first.
        """
        if not isinstance(fresh, bool) or (fresh and init is None):
            raise UsageError("fresh is True or False, and True needs an `init` to start from.")
        model = None if init is None else Model(init, fresh=fresh)
        opening = self._thread.core.open(name, model, options, {"workers": world_size()})
        state = State(self._thread, await self._thread.call(opening))
        if any(earlier.name == name for earlier in self._workers):
            self._collect_soon()
        self._workers.add(state)
        return state

    def _collect_soon(self) -> None:
        """An earlier `State` may be held only by a cycle, and a worker that waits makes no garbage."""
        if self._collection:
            self._collection.cancel()
        self._collection = asyncio.get_running_loop().call_later(_COLLECT_SECONDS, gc.collect)

    async def observe(self, name: str, *, wait: bool = True) -> "State":
        """Open a state read-only. No round waits for an observer. Without `wait`, the state must exist."""
        return State(self._thread, await self._thread.call(self._thread.core.observe(name, bool(wait))))

    async def publish(self, name: str, arrays: Mapping[str, Any]) -> int:
        """Replace a state's values exactly, creating it if need be, and return its version."""
        return await self._thread.call(self._thread.core.publish(name, arrays))

    async def newer(self, seen: Mapping[str, int], prefix: str = "") -> dict[str, Snapshot]:
        """Every state under `prefix` whose version is above `seen.get(name, 0)`."""
        return await self._thread.call(self._thread.core.newer(seen, prefix))

    async def status(self) -> Status:
        return await self._thread.call(self._thread.core.status(), timed=False)

    async def statuses(self) -> AsyncIterator[Status]:
        """The status now, then after each change and at least every second, until the broker is stopped."""
        hints = None
        while found := await self._thread.call(self._thread.core.next_status(hints), timed=False):
            status, hints = found
            yield status

    async def stop(self) -> None:
        """Ask the workers to flush and leave, and wait until the broker has checkpointed and ended."""
        await self._thread.call(self._thread.core.stop())


class State:
    """One opening of a state. Made by `Client.open` or `Client.observe`."""

    def __init__(self, _thread: ClientThread, _state: OpenState) -> None:
        self._thread = _thread
        self._state = _state
        weakref.finalize(self, _thread.drop, _state).atexit = False

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def version(self) -> int:
        """The newest version that this opening has heard of."""
        return self._state.inflight.seen

    async def push(self, delta: Mapping[str, Any], weight: float = 1, *, loss: float | None = None) -> int:
        """Return the version that holds the delta, once it is committed. A value may be `Rows`."""
        return await self._thread.call(self._state.push(delta, weight, loss))

    async def pull(self, rows: Mapping[str, Any] | None = None) -> Snapshot:
        """The newest version, without waiting for a round. `rows={"w": indices}` fetches only those."""
        return await self._thread.call(self._state.pull() if rows is None else self._state.pull_rows(rows))

    async def sync(self, arrays: Mapping[str, Array], weight: float = 1, *, loss: float | None = None) -> int:
        """Push `arrays` minus the base, write the newest version into them, and return its number."""
        return await self._thread.call(self._state.sync(arrays, weight, loss))

    async def load_base(self, arrays: Mapping[str, Array]) -> int:
        """Overwrite `arrays` with the base, and return its version."""
        return await self._thread.call(self._state.load_base(arrays))

    async def watch(self) -> AsyncIterator[Snapshot]:
        """The current version, then always the newest, until the last worker has closed."""
        version = NO_VERSION
        while (snapshot := await self._thread.call(self._state.next_after(version), timed=False)) is not None:
            version = snapshot.version
            yield snapshot

    async def close(self) -> None:
        """Hand over what the codec held back, and stop being a worker. So does leaving the client."""
        if self._state.inflight.failure is None:
            await self._thread.call(self._thread.core.close_state(self._state))
