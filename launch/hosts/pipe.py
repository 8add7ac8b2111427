"""The launcher's end of the pipes to an agent, whether they run through ssh, srun or nothing."""

import asyncio
import itertools
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec

from ...protocol.errors import UnreachableError, UsageError, error_named
from ..agent import messages
from ..agent.children import GRACE_SECONDS
from ..transcript import Transcript

AGENT = ["-P", "-m", "syncline.launch.agent"]  # -P: a folder named syncline must not hide the package
HELLO_SECONDS = 60.0

T = TypeVar("T")


class HostLostError(UnreachableError):
    """The agent is gone, and with it all that it started."""


class PipedProcess:
    """A process that lives until its stdin closes, out of reach of the terminal's Ctrl-C."""

    process: asyncio.subprocess.Process

    async def start(self, argv: list[str]) -> None:
        # A file, not a pipe: an ssh master that stays behind would keep a pipe open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
                limit=messages.MAX_LINE_BYTES,
            )
        except OSError as error:
            self._stderr.close()
            raise UsageError(f"cannot run {argv[0]}: {error.strerror}.") from None
        assert self.process.stdin and self.process.stdout
        self.stdin = self.process.stdin
        self.stdout = self.process.stdout

    async def end(self, seconds: float) -> str:
        """Returns the end of what it wrote to stderr."""
        self.stdin.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.process.wait(), seconds)
        finally:
            if self.process.returncode is None:
                with suppress(ProcessLookupError):  # terminate() may reap it behind asyncio's back
                    os.kill(self.process.pid, signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), 1)
        with self._stderr:
            self._stderr.seek(max(os.fstat(self._stderr.fileno()).st_size - 8192, 0))
            return self._stderr.read().decode(errors="replace")


def last_line(text: str) -> str:
    return next(filter(None, map(str.strip, reversed(text.splitlines()))), "")


class AgentPipe:
    hello: messages.AgentHello

    def __init__(self, transcript: Transcript | None) -> None:
        self._transcript = transcript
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
        self.hello = hello
        self.is_open = True
        self._reader = asyncio.create_task(self._read())
        self._pinger = asyncio.create_task(self._ping())

    async def ask(self, order: messages.AnyOrder, kind: type[T]) -> T:
        return msgspec.convert(await self.tell(order), kind)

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
            return last_line(await self._piped.end(GRACE_SECONDS + 3))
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
                if isinstance(report, messages.Output) and self._transcript:
                    await self._transcript.relay(report)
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
