"""Logins through the system's ssh, so that ~/.ssh/config, jump hosts and agents work."""

import asyncio
import os
import random
import re
import shlex
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from weakref import WeakValueDictionary

from ...protocol.errors import UnreachableError
from . import borrowing
from .hostfile import HostEntry
from .pipe import AGENT, AgentPipe, last_line
from .ssh_route import Route, find_route

# sshd begins to turn connections away when 10 have not logged in yet, and other people log in too.
LOGINS_AT_ONCE = 8
RETRY_SECONDS = (0.2, 0.4, 0.8, 1.6, 3.2, 3.2, 3.2, 3.2, 3.2)  # at most; each wait is drawn at random

_NO_PYTHON = "syncline found no Python"
_OWN_PYTHON = "give the host python=PATH in a hostfile"
_CLOSED = re.compile(r"Connection (closed|reset) by \S+ port \d+")
# These may come before a last line that only says that the connection closed, as when a jump host fails.
_CAUSES = re.compile(
    r"^(ssh: |channel \d+: open failed|Host key verification failed|.*(Permission|Access) denied|"
    r"Received disconnect).*",
    re.MULTILINE,
)

_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = WeakValueDictionary()


class LoginError(UnreachableError):
    """Its text is for the user, and `stderr` is what ssh and the host wrote."""

    def __init__(self, text: str, stderr: str) -> None:
        super().__init__(text)
        self.stderr = stderr


async def start_agent(pipe: AgentPipe, host: HostEntry, config: str | None) -> None:
    route = await find_route(host.name, config)

    def fail(stderr: str) -> str:
        raise LoginError(explain(host, stderr), stderr)

    async def connect(master: str | None) -> None:
        argv = route.command(_agent_command(host), master)
        await pipe.open(borrowing.watched(argv) if master else argv, fail)

    await log_in(route, connect)


async def log_in(route: Route, connect: Callable[[str | None], Awaitable[None]]) -> None:
    """Call `connect` for a connection of our own, and failing that with the socket of the user's master.

    Our own notices a lost host, and does not end with the user's terminal. But where a login needs a second
    factor, a master is the only way in.
    """
    try:
        await _in_turn(route, connect)
    except LoginError:
        if not (route.master and os.path.exists(route.master)):
            raise
        await connect(route.master)


async def _in_turn(route: Route, connect: Callable[[None], Awaitable[None]]) -> None:
    turns = _turns.setdefault((asyncio.get_running_loop(), route.entrance), asyncio.Semaphore(LOGINS_AT_ONCE))
    async with turns:
        for seconds in RETRY_SECONDS:
            try:
                return await connect(None)
            except LoginError as error:
                if not _was_turned_away(error.stderr):
                    raise
            await asyncio.sleep(random.uniform(seconds / 4, seconds))
        await connect(None)


def _was_turned_away(stderr: str) -> bool:
    """Whether sshd hung up before it said anything. A refused login is not tried again: that may lock it."""
    is_bare = bool(stderr.strip()) and not _CLOSED.sub("", stderr).strip()
    return is_bare or ("_exchange_identification: " in stderr and not _CAUSES.search(stderr))


def _cause(stderr: str) -> str:
    line = last_line(stderr)
    found = _CAUSES.search(stderr) if _CLOSED.match(line) or "_exchange_identification: " in line else None
    return found[0].strip() if found else line


def here_and_at_home(path: str) -> list[str]:
    """Where a host may have what this machine has at `path`."""
    if Path(path).is_relative_to(Path.home()):
        return [path, f"~/{Path(path).relative_to(Path.home())}"]
    return [path]


def _agent_command(host: HostEntry) -> str:
    """Only the Python's path passes through the remote shell. All else goes over the agent's stdin."""
    pythons = [host.python] if host.python else [*here_and_at_home(sys.executable), "python3"]
    words = [f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path) for path in pythons]
    script = (
        f'for python in {" ".join(words)}; do command -v "$python" >/dev/null && '
        f'exec "$python" {" ".join(AGENT)} --leased; done; echo {_NO_PYTHON} >&2'
    )
    # The login shell may be csh or fish.
    return f"exec /bin/sh -c {shlex.quote(script)}"


def explain(host: HostEntry, stderr: str) -> str:
    """Why an agent did not start. A banner may come before the line that matters."""
    line = _cause(stderr)
    if _NO_PYTHON in line:
        missing = host.python or "python3 on the PATH that ssh gives"
        return f"there is no {missing}. Install it, or {_OWN_PYTHON}."
    if "Unknown option: -P" in stderr:
        return f"{host.python or 'python3'} is older than Python 3.11. Install a newer one, or {_OWN_PYTHON}."
    if "No module named 'syncline" in line or "No module named syncline" in line:
        return f"syncline is not installed for {line.partition(':')[0]}. Install it, or {_OWN_PYTHON}."
    if "Could not resolve hostname" in line:
        return f"there is no such host. Check the name. ({line})"
    if _was_turned_away(stderr):
        return f"sshd, there or on a jump host, keeps closing the connection. See its MaxStartups. ({line})"
    if "Host key verification failed" in line:
        return f"ssh does not trust its host key. Run `ssh {shlex.quote(host.name)}` once to see it."
    if "Permission denied (" in line:
        return f"ssh cannot log in without a password. Run `ssh-copy-id {shlex.quote(host.name)}`. ({line})"
    return line


async def real_name(host: HostEntry, config: str | None) -> str:
    """The name behind an alias."""
    return (await find_route(host.name, config)).hostname or host.machine
