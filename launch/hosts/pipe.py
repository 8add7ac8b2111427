"""The launcher's end of the pipes to an agent, whether they run through ssh, srun or nothing."""

import asyncio
import itertools
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar, cast

import msgspec

from ...protocol.errors import UnreachableError, UsageError, error_named
from ..agent import messages
from ..agent.children import GRACE_SECONDS

AGENT = ["-P", "-m", "syncline.launch.agent"]  # -P: a folder named syncline must not hide the package
HELLO_SECONDS = 60.0
STDERR_BYTES = 8192

T = TypeVar("T")
OnReport = Callable[[messages.Output | messages.Told], None]


class HostLostError(UnreachableError):
    """The agent is gone, and with it all that it started."""


class PipedProcess(asyncio.SubprocessProtocol):
    """A process that lives until its stdin closes, out of reach of the terminal's Ctrl-C.

    Its end is its exit, not that of its pipes, which a helper of ssh's may hold open for much longer.
    """

    async def start(self, argv: list[str]) -> None:
        self.stdout = asyncio.StreamReader(messages.MAX_LINE_BYTES)
        self._stderr = b""
        self._stderr_closed = asyncio.Event()
        self._exited = asyncio.Event()
        loop = asyncio.get_running_loop()
        try:
            self._transport, _ = await loop.subprocess_exec(lambda: self, *argv, start_new_session=True)
        except OSError as error:
            raise UsageError(f"cannot run {argv[0]}: {error.strerror}.") from None
        self.stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))

    @property
    def returncode(self) -> int | None:
        return self._transport.get_returncode()

    def forget_stderr(self) -> None:
        self._stderr = b""

    async def end(self, seconds: float) -> str:
        """Returns the end of what it wrote to stderr. Even if this is cancelled, the process is ended."""
        self.stdin.close()
        try:
            await _within(seconds, self._exited)
        finally:
            try:
                if self.returncode is None:
                    await self._terminate()
                await _within(0.1, self._stderr_closed)
            finally:
                self._transport.close()
        return self._stderr.decode(errors="replace")

    async def _terminate(self) -> None:
        pid = self._transport.get_pid()
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)  # terminate() may reap it behind asyncio's back
            await _within(5, self._exited)
            os.killpg(pid, signal.SIGTERM)  # ssh leaves a ProxyCommand behind

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self.stdout.feed_data(data)
        else:
            self._stderr = (self._stderr + data)[-STDERR_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.stdout.feed_eof()
        elif fd == 2:
            self._stderr_closed.set()

    def process_exited(self) -> None:
        self._exited.set()


async def _within(seconds: float, event: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def last_line(text: str) -> str:
    return next(filter(None, map(str.strip, reversed(text.splitlines()))), "")


class AgentPipe:
    """Owns the process that leads to one agent, and the orders that await their answers.

    Reading never waits for anything else, so no answer is held up. Once lost it stays lost, and every order
    raises `HostLostError`.
    """

    hello: messages.AgentHello

    def __init__(self) -> None:
        self._on_report: dict[str, OnReport] = {}  # by the name of a process
        self._piped = PipedProcess()
        self._ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[messages.Answer | None]] = {}
        self.is_open = False

    async def open(self, argv: list[str], explain: Callable[[str], str]) -> None:
        """`explain` turns the stderr of an agent that never greeted into a cause and a remedy."""
        await self._piped.start(argv)
        hello = None
        try:
            with suppress(TimeoutError):
                hello = await asyncio.wait_for(self._receive(), HELLO_SECONDS)
        finally:
            if not isinstance(hello, messages.AgentHello):
                stderr = await self._piped.end(0.5)
        if not isinstance(hello, messages.AgentHello):
            raise UnreachableError(explain(stderr or f"no answer from {argv[0]}"))
        if hello.version != version("syncline"):
            await self._piped.end(GRACE_SECONDS)
            raise UsageError(
                f"{hello.python} has syncline {hello.version}, but this is {version('syncline')}. "
                "Install the same version everywhere."
            )
        self._piped.forget_stderr()  # a login's banner is not why the connection is lost later
        self.hello = hello
        self.is_open = True
        self._reader = asyncio.create_task(self._read())
        self._pinger = asyncio.create_task(self._ping())

    async def ask(self, order: messages.AnyOrder, kind: type[T]) -> T:
        return msgspec.convert(await self.tell(order), kind)

    async def run(self, order: messages.Start, on_report: OnReport) -> messages.Death:
        """If this is cancelled, the process goes on, and so do its reports."""
        self._on_report[order.name] = on_report
        return await self.ask(order, messages.Death)

    async def tell(self, order: messages.AnyOrder) -> Any:
        answer = None
        if self.is_open:
            call = messages.AgentCall(next(self._ids), order)
            self._calls[call.id] = asyncio.get_running_loop().create_future()
            self._piped.stdin.write(messages.encode(call))
            try:
                answer = await self._calls[call.id]
            finally:
                del self._calls[call.id]
        if answer is None:
            raise HostLostError("the connection was lost.")
        if answer.error:
            raise error_named(*answer.error)
        return answer.value

    async def lost(self) -> None:
        await asyncio.wait([self._reader])

    async def close(self) -> str:
        """Ends everything on the host. Returns the last thing that the agent, ssh or srun complained of."""
        self.is_open = False
        self._pinger.cancel()
        try:
            return last_line(await self._piped.end(GRACE_SECONDS + 5))
        finally:
            self._reader.cancel()

    async def _receive(self) -> messages.AgentReport | None:
        with suppress(ValueError, msgspec.DecodeError):  # a line cut short, or past the limit
            while line := await self._piped.stdout.readline():
                if report := line.partition(messages.MARK)[2]:
                    return _decoder.decode(report)
        return None

    async def _read(self) -> None:
        try:
            while report := await self._receive():
                if isinstance(report, messages.Output | messages.Told):
                    self._on_report[report.name](report)
                elif isinstance(report, messages.Answer):
                    self._settle(report.id, report)
        finally:
            self.is_open = False
            for call in self._calls:
                self._settle(call, None)

    def _settle(self, call: int, answer: messages.Answer | None) -> None:
        if call in self._calls and not self._calls[call].done():
            self._calls[call].set_result(answer)

    async def _ping(self) -> None:
        while self.is_open:
            self._piped.stdin.write(messages.encode(messages.AgentCall(0, messages.RenewLease())))
            await asyncio.sleep(messages.PING_SECONDS)


_decoder: msgspec.json.Decoder[messages.AgentReport] = msgspec.json.Decoder(messages.AgentReport)
