"""The ssh command for a host: the user's way to it, without the settings meant for a terminal."""

import asyncio
import os
import re
import shlex
from dataclasses import dataclass

from ...protocol.errors import UsageError
from .pipe import HELLO_SECONDS, PipedProcess

MAX_JUMPS = 6

_SETTINGS = {
    "BatchMode": "yes",
    "ConnectTimeout": "10",
    "ServerAliveInterval": "3",
    "ServerAliveCountMax": "5",
    "LogLevel": "INFO",  # the cause of a failure is the last line
    "ControlMaster": "no",  # a master would outlive the run, or take others' sessions down with ours
    "ControlPersist": "no",
    "ClearAllForwardings": "yes",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",  # an alias may start tmux, and ssh then refuses any other command
    "ForkAfterAuthentication": "no",
    "SessionType": "default",
    "StdinNull": "no",
}
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.*)@)?\[?(?P<host>.*?)\]?(?::(?P<port>\d+))?")


@dataclass(frozen=True)
class Route:
    name: str
    hostname: str
    entrance: str  # the same for all routes whose first connection is to one sshd
    master: str | None  # where the user's config puts the socket of a master
    options: list[str]

    def command(self, remote_command: str, socket: str | None, *options: str) -> list[str]:
        """`socket` is a master's, to go through if it is there."""
        return [*self._ssh(socket, *options), "--", self.name, remote_command]

    def as_proxy(self) -> str:
        """ssh's own ProxyJump would pass none of our settings on to the jump host.

        A master of the user's does no harm here, since the connection inside it has our settings.
        """
        words = [_literal(word) for word in self._ssh(self.master)]
        return shlex.join([*words, "-W", "[%h]:%p", "--", _literal(self.name)])

    def _ssh(self, socket: str | None, *options: str) -> list[str]:
        return ["ssh", "-T", *options, *self.options, "-S", _literal(socket or "none")]


def control_command(socket: str, request: str, *options: str) -> list[str]:
    """A request to a master. Without a config, or ssh would add the user's forwardings to it."""
    return ["ssh", "-F", os.devnull, "-S", _literal(socket), "-O", request, *options, "master"]


async def find_route(name: str, config: str | None) -> Route:
    return await _follow(name, ["-F", config] if config else [], [], [], MAX_JUMPS)


async def _follow(name: str, config: list[str], login: list[str], jumps: list[str], room: int) -> Route:
    """`login` is a jump host's user and port, and `jumps` are those that are listed before it."""
    found = await _read_config([*config, *login, *(["-J", ",".join(jumps)] if jumps else []), "--", name])
    # ssh refuses a setting that is newer than it is, and lists all that it has.
    options = [*config, *login, *(f"-o{key}={_SETTINGS[key]}" for key in _SETTINGS if key.lower() in found)]
    hostname = found.get("hostname", "")
    entrance = found.get("proxycommand", f"{hostname} port {found.get('port')}")
    if "proxyjump" in found:
        if not room:
            raise UsageError(f"ProxyJump leads through over {MAX_JUMPS} hosts. Is there a loop at {name}?")
        *earlier, last = found["proxyjump"].split(",")
        hop = _JUMP.fullmatch(last)
        assert hop
        login = [f"-{flag}{hop[part]}" for flag, part in (("l", "user"), ("p", "port")) if hop[part]]
        jump = await _follow(hop["host"], config, login, earlier, room - 1)
        options.append(f"-oProxyCommand={jump.as_proxy()}")
        entrance = jump.entrance
    return Route(name, hostname, entrance, found.get("controlpath"), options)


async def _read_config(arguments: list[str]) -> dict[str, str]:
    ssh = PipedProcess()
    await ssh.start(["ssh", "-G", *arguments])
    ssh.stdin.close()
    try:
        listing = os.fsdecode(await asyncio.wait_for(ssh.stdout.read(), HELLO_SECONDS))
    except TimeoutError:
        listing = ""
    finally:
        stderr = await ssh.end(1)
    if not listing:
        raise UsageError(f"ssh cannot read its config. {' '.join(stderr.split())}".strip())
    return dict(line.partition(" ")[::2] for line in listing.split("\n"))


def _literal(text: str) -> str:
    return text.replace("%", "%%")
