"""Runs a worker core on the process's client thread, so that transfers go on while users compute."""

import asyncio
import logging
import math
import os
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ...protocol.claim import Claim
from ...protocol.errors import Error, UnreachableError, UsageError
from ...protocol.messages import PROTOCOL, Hello
from ...runtime.events import BrokerMissed, tell_launcher
from ...runtime.loop import LoopHost, LoopThread
from ...runtime.net.keys import parse_target, require_text
from ...runtime.net.locator import Locator
from ...runtime.net.tcp import check_tuning_switch
from ...runtime.ranks import rank
from ...runtime.stopwatch import Stopwatch
from ...runtime.system import DEAF_SECONDS, at_fork, monotonic
from ...runtime.timers import Timers
from .calls import Call, Steps
from .copier import Copier, copies_folder
from .core import WorkerCore
from .links import Links
from .state import OpenState

logger = logging.getLogger("syncline")

T = TypeVar("T")
Place = str | os.PathLike[str]

_NOT_CONNECTED = "The client is not connected. Use it inside `async with syncline.connect()`."


class _SharedThread:
    """One thread serves all clients of a process, and ends with the last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def acquire(self) -> LoopThread:
        with self._lock:
            if not self._users:
                self._thread = LoopThread("syncline-client")
            self._users += 1
            return self._thread

    def release(self) -> "Future[None] | None":
        with self._lock:
            self._users -= 1
            return None if self._users else self._thread.stop()


_shared = _SharedThread()
at_fork(after_in_child=_shared.reset)


class ClientThread:
    """One client's way onto the shared thread. Its core is touched only there, through calls."""

    def __init__(
        self,
        address: Place | None,
        key: Place | None,
        timeout: float | None,
        claim: Claim | None = None,
        operator: bool = False,
    ) -> None:
        require_text(address=address, key=key)
        check_tuning_switch()
        address = address or os.environ.get("SYNCLINE_BROKER", "").strip()
        if not address:
            raise UsageError(
                "No broker is named. Pass its address, set SYNCLINE_BROKER, or use `syncline run`."
            )
        self._locate = Locator(address).locate
        self._target = parse_target(address, key or os.environ.get("SYNCLINE_KEY", "").strip())
        self._timeout = _seconds(os.environ.get("SYNCLINE_TIMEOUT") or None if timeout is None else timeout)
        machine = socket.gethostname()[:100]
        run = os.environ.get("SYNCLINE_RUN", "")[:100]
        self._hello = Hello(PROTOCOL, name=f"rank {rank()} on {machine}", rank=rank(), host=machine, run=run)
        self._hello.claim = claim
        self._hello.operator = operator
        self._stopwatch = Stopwatch(monotonic, "compute")
        self.timers = Timers(self._stopwatch)
        self._thread: LoopThread | None = None
        self._core: WorkerCore | None = None
        self._copies = None if operator or claim else copies_folder()
        self._copier: Copier | None = None
        self._lock = threading.RLock()  # so that no call is posted after `close`; the collector may re-enter
        self._finished: Future[None] = Future()

    @property
    def core(self) -> WorkerCore:
        if self._core is None:
            raise UsageError(_NOT_CONNECTED)
        return self._core

    def start(self) -> "Future[None]":
        """Once this has been called, `close` must be."""
        if self._thread or self._finished.running() or self._finished.done():
            raise UsageError("This client has been used. Call syncline.connect() again for a new one.")
        self._thread = _shared.acquire()
        self._hello.pid = os.getpid()
        self._host = LoopHost(self._thread, self._target.credentials, self._fail, self._stopwatch)
        return self._thread.submit(partial(self._connect, self._thread.loop))

    def _connect(self, loop: asyncio.AbstractEventLoop) -> None:
        self._core = WorkerCore(
            Links(self._host, self._target.address, self._hello, self._timeout, self._locate)
        )
        if self._copies:
            self._copier = Copier(self._copies, self._core, self._host, loop)
        links = self.core.links
        self._host.shards = lambda: len(links.welcome.shards) if links.welcome else 1

    def _fail(self, error: Exception) -> None:
        """A job that raised never ends, so its call cannot be left to end by itself."""
        if not isinstance(error, Error):
            logger.error("The client failed.", exc_info=error)
            error = Error(f"The client failed: {error!r}")
        self.core.links.close(error)
        self.core.links.calls.abort(error)

    def _require_running(self) -> None:
        if self._thread is None:
            raise UsageError(_NOT_CONNECTED)
        if os.getpid() != self._hello.pid:
            raise UsageError("A client cannot be used in a forked child. Call syncline.connect() there.")

    def _submit(self, call: Call) -> None:
        if self._copier:
            call.done = partial(self._copier.before_giving_up, call.done)
        with self._lock:
            self._require_running()
            self._host.post(self.core.links.calls.start, call)

    def _cancel(self, call: Call) -> None:
        with suppress(RuntimeError):  # the loop has closed, so the call has ended
            self._host.post(self.core.links.calls.cancel, call)

    async def call(self, steps: Steps[T], timed: bool = True) -> T:
        """A cancelled call returns only once no thread uses the caller's arrays."""
        loop = asyncio.get_running_loop()
        outcome: list[tuple[T, Exception | None]] = []
        ended = loop.create_future()

        def deliver(result: T, error: Exception | None) -> None:
            outcome.append((result, error))
            if not ended.done():
                ended.set_result(None)

        def done(result: T, error: Exception | None) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(deliver, result, error)

        self._submit(call := Call(steps, done, timed))
        try:
            await ended
        except asyncio.CancelledError:
            self._cancel(call)
            while not outcome:
                ended = loop.create_future()
                with suppress(asyncio.CancelledError):
                    await ended
            self._discard(outcome[0][0])
            raise
        return _unwrap(*outcome.pop())

    def block(self, steps: Steps[T]) -> T:
        """Wherever an interrupt lands, this ends only once no thread uses the caller's arrays."""
        outcome: list[tuple[T, Exception | None]] = []
        ended: SimpleQueue[None] = SimpleQueue()  # an Event has a lock that an interrupt could leave held

        def done(result: T, error: Exception | None) -> None:
            outcome.append((result, error))
            ended.put(None)

        call = Call(steps, done)
        self._require_running()
        try:
            self._submit(call)
            while not outcome:
                with suppress(Empty):
                    ended.get(timeout=DEAF_SECONDS)
        except BaseException:
            while not outcome and not self._finished.done():
                with suppress(BaseException):  # a second interrupt; cancelling takes only a moment
                    self._cancel(call)
                    ended.get(timeout=1)
            raise
        return _unwrap(*outcome.pop())

    def spawn(self, steps: Steps[None]) -> None:
        """For a call that nobody waits for."""
        self._submit(Call(steps, lambda *_: None, timed=False))

    def drop(self, state: OpenState) -> None:
        """For a finalizer, so on any thread."""
        if self._thread and os.getpid() == self._hello.pid:
            with suppress(RuntimeError):
                self._host.post(self.core.drop, state)

    def _discard(self, result: Any) -> None:
        """An open that succeeded just as it was cancelled must not hold up rounds."""
        with suppress(RuntimeError):
            self._host.post(self.core.discard, result)

    def close(self, cleanly: bool = False) -> "Future[None]":
        """`cleanly`, it first hands over what the codecs held back."""
        with self._lock:
            thread = self._thread
            self._thread = None
        if thread and os.getpid() == self._hello.pid:  # a forked child has no such thread
            self._finished.set_running_or_notify_cancel()
            thread.loop.call_soon_threadsafe(self._leave, cleanly)
        elif not self._finished.running() and not self._finished.done():
            self._finished.set_result(None)
        return self._finished

    def _leave(self, cleanly: bool) -> None:
        if self._core:
            self.core.links.calls.start(Call(self.core.close(cleanly), self._left))
        else:
            self._release()

    def _left(self, *_: object) -> None:
        if self._copier:
            self._copier.close(self._release)
        else:
            self._release()

    def _release(self) -> None:
        self._host.timers_run = False
        if ended := _shared.release():
            ended.add_done_callback(lambda _: self._finished.set_result(None))
        else:
            self._finished.set_result(None)


def _unwrap(result: T, error: Exception | None) -> T:
    if error:
        if isinstance(error, UnreachableError):
            tell_launcher(BrokerMissed())
        raise error
    return result


def _seconds(timeout: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if timeout is None or 0 < float(timeout) <= math.inf:
            return None if timeout is None else min(float(timeout), 1e9)
    raise UsageError(
        f"The timeout (or SYNCLINE_TIMEOUT) is a number of seconds above 0, not {timeout!r:.40}."
    )
