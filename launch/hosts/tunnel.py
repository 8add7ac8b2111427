"""A port that is forwarded over ssh."""

import asyncio
import random
import tempfile

from ...protocol.errors import Error, UnreachableError
from ..agent.probe import LOOPBACK, PORTS
from . import borrowing
from .hostfile import HostEntry
from .pipe import HELLO_SECONDS, PipedProcess, last_line
from .ssh import LoginError, log_in
from .ssh_route import Route, control_command, find_route

RETRY_SECONDS = 2.0

_GREETING = b"tunnel is open\n"
_CAT = "exec cat"  # it ends with its stdin, so the tunnel cannot outlive the launcher


class _PortRefusedError(UnreachableError):
    """The login worked, and the forwarding did not."""


class Tunnel:
    """A loopback port at one end of an ssh connection that leads to one at the other. It mends itself.

    ssh drops the forwardings of the user's config only together with those of its command line. So the
    connection is made with none, and is then asked for this one through a master's socket.

    A host's sshd keeps the port of a connection that went silent, for hours. So an `entrance` there may move.
    """

    def __init__(
        self, host: HostEntry, config: str | None, *, from_host: bool, entrance: int, target: int
    ) -> None:
        self._host = host
        self._config = config
        self._from_host = from_host
        self._target = target
        self.entrance = entrance
        self.is_open = False
        self.problem = ""  # why the last try to mend it failed
        self._ssh: PipedProcess | None = None
        self._reconnecting: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._log_in(self.entrance)
        self._reconnecting = asyncio.create_task(self._keep())

    async def close(self) -> None:
        if self._reconnecting:
            self._reconnecting.cancel()
        await self._end()

    async def _end(self) -> str:
        ssh = self._ssh
        self._ssh = None
        self.is_open = False
        return await ssh.end(0) if ssh else ""

    async def _log_in(self, entrance: int) -> None:
        route = await find_route(self._host.name, self._config)
        try:  # TMPDIR may be too long for the path of a socket
            own = tempfile.TemporaryDirectory(prefix="syncline-", dir="/tmp")
        except OSError as error:
            raise UnreachableError(f"a tunnel needs a folder in /tmp: {error.strerror}.") from None
        forward = ["-R" if self._from_host else "-L", f"{LOOPBACK}:{entrance}:{LOOPBACK}:{self._target}"]
        with own as directory:
            await log_in(route, lambda master: self._connect(route, forward, master, f"{directory}/ssh"))
        self.entrance = entrance
        self.is_open = True
        self.problem = ""

    async def _connect(self, route: Route, forward: list[str], master: str | None, own_socket: str) -> None:
        if master:
            cancel = control_command(master, "cancel", *forward)
            argv = borrowing.watched(route.command(_CAT, master), afterwards=cancel)
        else:
            argv = route.command(_CAT, own_socket, "-M")
        ssh = PipedProcess()
        await ssh.start(argv)
        self._ssh = ssh
        ssh.stdin.write(_GREETING)
        try:
            await asyncio.wait_for(ssh.stdout.readuntil(_GREETING), HELLO_SECONDS)
        except (EOFError, TimeoutError):
            stderr = await self._end()
            raise LoginError(f"ssh cannot open a tunnel. {last_line(stderr)}", stderr) from None
        request = PipedProcess()
        await request.start(control_command(master or own_socket, "forward", *forward))
        stderr = await request.end(HELLO_SECONDS)
        if request.returncode != 0:
            await self._end()
            cause = stderr.strip().partition("\n")[0].strip()
            raise _PortRefusedError(f"ssh cannot open a tunnel. Does sshd allow TCP forwarding? ({cause})")

    async def _keep(self) -> None:
        while True:
            if self._ssh:
                await self._ssh.stdout.read()
                await self._end()
            await asyncio.sleep(RETRY_SECONDS)
            try:
                await self._reopen()
            except Error as error:
                self.problem = str(error)

    async def _reopen(self) -> None:
        try:
            await self._log_in(self.entrance)
        except _PortRefusedError:
            if not self._from_host:
                raise
            await self._log_in(random.choice(PORTS))
