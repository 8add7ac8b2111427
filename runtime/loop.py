"""The real world of a core: an event loop on a thread of its own, with a ZeroMQ context and a pool."""

import asyncio
import ipaddress
import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import zmq

from ..protocol.frames import Frame
from .host import Hangup, Subscription, Wire
from .net.addresses import has_name, split_address, tcp_address
from .net.dialling import Dealer, Subscriber
from .net.keys import Credentials
from .net.names import NamedWire
from .pool import Pool
from .resources import ProcessResources
from .stopwatch import Stopwatch
from .system import monotonic

T = TypeVar("T")

_MOST_SOCKETS = 30_000  # a process may play a thousand workers


class _SelectorLoop(asyncio.SelectorEventLoop):
    """Windows' default loop cannot watch ZeroMQ's descriptors."""

    def time(self) -> float:
        return monotonic()


class LoopThread:
    def __init__(self, name: str) -> None:
        self.loop = _SelectorLoop()
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, min(_MOST_SOCKETS, int(self.context.get(zmq.SOCKET_LIMIT))))
        self.pool = Pool()
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self.loop.run_forever()
            self.pool.close()
            self.context.destroy()
            self.loop.close()
        finally:
            self.ended.set_result(None)

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach it

        def call() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self.loop.call_soon_threadsafe(call)
        return result

    def stop(self) -> "Future[None]":
        """The future ends once closed sockets have sent their last frames."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        return self.ended


class LoopHost(ProcessResources):
    """One core's view of a loop. An exception in any of its callbacks goes to `failed`."""

    def __init__(
        self,
        thread: LoopThread,
        credentials: Credentials | None,
        failed: Callable[[Exception], None],
        stopwatch: Stopwatch,
    ) -> None:
        super().__init__(stopwatch)
        self._thread = thread
        self._loop = thread.loop
        self._credentials = credentials
        self._failed = failed
        self._answered: dict[str, str] = {}  # for a host's name, the address at which it last did
        self.timers_run = True
        self.shards: Callable[[], int] = lambda: 1  # among which a new connection shares the link

    def guarded(self, callback: Callable[..., None], *arguments: Any) -> None:
        try:
            callback(*arguments)
        except Exception as error:
            self._failed(error)

    def now(self) -> float:
        return monotonic()

    def unix_time(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        self._loop.call_at(when, self._ring, when, callback)

    def _ring(self, when: float, callback: Callable[[], None]) -> None:
        if self.now() < when:  # asyncio may be a tick early, which on Windows is 16 ms
            self.call_at(when, callback)
        elif self.timers_run:
            self.guarded(callback)

    def post(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Call back on the loop, from any thread."""
        self._loop.call_soon_threadsafe(self.guarded, callback, *arguments)

    def random_id(self) -> int:
        return secrets.randbits(62) + 1

    def run(self, job: Callable[[], bool], wake: Callable[[], None]) -> None:
        def work() -> None:
            try:
                if job():
                    self.post(wake)
            except Exception as error:
                self.post(self._failed, error)

        self._thread.pool.submit(work)

    def dial(
        self, address: str, on_frame: Callable[[Frame], None], on_hangup: Callable[[Hangup], None]
    ) -> Wire:
        if has_name(address):
            return NamedWire(address, on_frame, on_hangup, self.dial, self.post, self._answered)
        callbacks = partial(self.guarded, on_frame), partial(self.guarded, on_hangup)
        return Dealer(self._thread.context, self._loop, address, self._credentials, *callbacks, self.shards())

    def is_here(self, address: str) -> bool:
        with suppress(OSError, ValueError):
            host = ipaddress.ip_address(split_address(address)[0])
            with socket.socket(socket.AF_INET6 if host.version == 6 else socket.AF_INET) as probe:
                probe.bind((str(host), 0))
                return True
        return False

    def last_answered(self, address: str) -> str:
        """With the number at which its name last answered, if it has. Nothing is looked up."""
        if not has_name(address):
            return address
        name, port = split_address(address)
        return tcp_address(self._answered.get(name, name), port)

    def subscribe(self, address: str, on_hint: Callable[[Frame], None]) -> Subscription:
        address = self.last_answered(address)
        return Subscriber(
            self._thread.context, self._loop, address, self._credentials, partial(self.guarded, on_hint)
        )
