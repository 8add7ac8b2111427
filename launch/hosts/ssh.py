"""Commands for the system's ssh, so that ~/.ssh/config, jump hosts and agents work."""

import asyncio
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import Error, UnreachableError
from ..agent.probe import LOOPBACK
from .hostfile import HostEntry
from .pipe import AGENT, HELLO_SECONDS, PipedProcess, last_line

RETRY_SECONDS = 2.0

_SETTINGS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    "RemoteCommand=none",  # an alias may start tmux, and ssh then refuses any other command
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
)
_NO_PYTHON = "syncline found no Python"
_OWN_PYTHON = "give the host python=PATH in a hostfile"


def _ssh(host: HostEntry, config: str | None, *options: str) -> list[str]:
    settings = [f"-o{setting}" for setting in _SETTINGS]
    return ["ssh", "-T", *(["-F", config] if config else []), *settings, *options, "--", host.name]


def here_and_at_home(path: str) -> list[str]:
    """Where a host may have what this machine has at `path`."""
    if Path(path).is_relative_to(Path.home()):
        return [path, f"~/{Path(path).relative_to(Path.home())}"]
    return [path]


def agent_command(host: HostEntry, config: str | None) -> list[str]:
    """Only the Python's path passes through the remote shell. All else goes over the agent's stdin."""
    pythons = [host.python] if host.python else [*here_and_at_home(sys.executable), "python3"]
    words = [f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path) for path in pythons]
    script = (
        f'for python in {" ".join(words)}; do command -v "$python" >/dev/null && '
        f'exec "$python" {" ".join(AGENT)} --leased; done; echo {_NO_PYTHON} >&2'
    )
    # The login shell may be csh or fish.
    return [*_ssh(host, config), f"exec /bin/sh -c {shlex.quote(script)}"]


def explain(host: HostEntry, stderr: str) -> str:
    """Why an agent did not start. A banner may come before the line that matters."""
    line = last_line(stderr)
    if _NO_PYTHON in line:
        missing = host.python or "python3 on the PATH that ssh gives"
        return f"there is no {missing}. Install it, or {_OWN_PYTHON}."
    if "Unknown option: -P" in stderr:
        return f"{host.python or 'python3'} is older than Python 3.11. Install a newer one, or {_OWN_PYTHON}."
    if "No module named 'syncline" in line or "No module named syncline" in line:
        return f"syncline is not installed for {line.partition(':')[0]}. Install it, or {_OWN_PYTHON}."
    if "Host key verification failed" in line:
        return f"ssh does not trust its host key. Run `ssh {host.name}` once to see it."
    if "Permission denied (" in line:
        return f"ssh cannot log in without a password. Run `ssh-copy-id {host.name}`. ({line})"
    return line


async def real_name(host: HostEntry, config: str | None) -> str:
    """The name behind an alias."""
    process = await asyncio.create_subprocess_exec(
        *_ssh(host, config, "-G"), stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
    )
    settings = dict(
        line.partition(" ")[::2] for line in os.fsdecode((await process.communicate())[0]).split("\n")
    )
    return settings.get("hostname", host.machine)


class Tunnel:
    """A loopback port at one end of an ssh connection that leads to one at the other. It mends itself."""

    def __init__(
        self, host: HostEntry, config: str | None, *, from_host: bool, entrance: int, target: int
    ) -> None:
        forward = ["-R" if from_host else "-L", f"{LOOPBACK}:{entrance}:{LOOPBACK}:{target}"]
        # cat ends with its stdin, so the tunnel cannot outlive the launcher.
        self._argv = [*_ssh(host, config, "-oExitOnForwardFailure=yes", *forward), "exec cat"]
        self._piped: PipedProcess | None = None
        self._reconnecting: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._connect()
        self._reconnecting = asyncio.create_task(self._keep())

    async def close(self) -> None:
        if self._reconnecting:
            self._reconnecting.cancel()
        await self._end()

    async def _end(self) -> str:
        piped = self._piped
        self._piped = None
        return await piped.end(0) if piped else ""

    async def _connect(self) -> None:
        piped = PipedProcess()
        await piped.start(self._argv)
        self._piped = piped
        piped.stdin.write(b"tunnel is open\n")
        try:
            await asyncio.wait_for(piped.stdout.readuntil(b"tunnel is open\n"), HELLO_SECONDS)
        except (EOFError, TimeoutError):
            raise UnreachableError(f"ssh cannot open a tunnel. {last_line(await self._end())}") from None

    async def _keep(self) -> None:
        while True:
            if self._piped:
                await self._piped.stdout.read()
                await self._end()
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(Error):
                await self._connect()
