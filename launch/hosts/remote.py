"""One host of a run, and the agent on it."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import Error, UnreachableError, UsageError
from ..agent import messages
from ..agent.transfer import read_pieces
from . import slurm, ssh
from .hostfile import HostEntry
from .pipe import AGENT, AgentPipe, HostLostError, last_line
from .plan import Plan


class Remote:
    def __init__(self, plan: Plan, host: HostEntry) -> None:
        self.host = host
        self.name = host.name
        self.is_local = plan.is_local(host)
        self.over_ssh = not plan.shares_files(host)
        self.pipe = AgentPipe()
        self.directory = b""
        self.argv: list[bytes] = []
        self.problems: list[Error] = []
        self._plan = plan
        self._scratch: str | None = None
        self._connected = False

    async def connect(self) -> None:
        """Start an agent, in place of any earlier one."""
        pipe = AgentPipe()
        agent = [sys.executable, *AGENT]
        if self.over_ssh:
            await ssh.start_agent(pipe, self.host, self._plan.ssh_config)
        elif self.is_local:
            await pipe.open([os.path.expanduser(self.host.python or agent[0]), *agent[1:]], last_line)
        else:
            await pipe.open(slurm.srun(self.name, [*agent, "--leased"]), last_line)
        self.pipe = pipe
        self._connected = True
        if self._scratch:
            await pipe.tell(messages.Replace(self._scratch))
        self._scratch = pipe.hello.scratch

    async def disconnect(self) -> str:
        connected = self._connected
        self._connected = False
        return await self.pipe.close() if connected else ""

    async def enter(self, run_id: str, files: list[Path] | None) -> None:
        """Go to the working directory, copy `files` into it, and find the script."""
        here = Path.cwd()
        copying = files is not None and self.over_ssh and bool(self.host.slots)
        if self.host.directory:
            directories = [self.host.directory]
        elif copying:
            directories = [f"~/.syncline/{here.name}-{run_id}"]
        else:
            directories = ssh.here_and_at_home(str(here)) + ([] if self.host.slots else ["~"])
        order = messages.Enter(list(map(os.fsencode, directories)), create=copying)
        self.directory = await self.pipe.ask(order, bytes)
        if files and copying:
            await self.upload(here, files, self.directory, durable=False)
        if self._plan.command and self.host.slots:
            self.argv = await self.pipe.ask(messages.Locate(self._plan.command), list[bytes])

    async def upload(self, root: Path, files: list[Path], directory: bytes, durable: bool) -> None:
        try:
            for pieces in read_pieces(root, files):
                await self.pipe.tell(messages.Put(directory, pieces, durable))
        except OSError as error:
            raise UsageError(f"cannot copy {error.filename}: {error.strerror}.") from None

    async def write_secret(self, name: str, text: str) -> str:
        """Returns the path of a private file that lasts as long as the agent."""
        return os.fsdecode(await self.pipe.ask(messages.WriteSecret(name, text), bytes))

    async def notify(self, notice: signal.Signals) -> None:
        with suppress(HostLostError):
            await self.pipe.tell(messages.Notify(notice.name))

    async def attempt(self, step: Awaitable[object]) -> None:
        """Note a failure instead of raising it, so that one pass finds every host's problems."""
        try:
            await step
        except Error as error:
            self.problems.append(error)


def raise_problems(remotes: Iterable[Remote]) -> None:
    problems = [(remote, problem) for remote in remotes for problem in remote.problems]
    if problems:
        lines = [f"{remote.name}: {problem}" for remote, problem in problems]
        heading = [f"Found {len(lines)} problems:"] if len(lines) > 1 else []
        misuse = all(isinstance(problem, UsageError) for _, problem in problems)
        raise (UsageError if misuse else UnreachableError)(*heading, *lines)


async def disconnect(remotes: Iterable[Remote]) -> None:
    await asyncio.gather(*(remote.disconnect() for remote in remotes))
