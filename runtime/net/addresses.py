"""Addresses as text: tcp://HOST:PORT and ipc://PATH. Nothing here asks the network."""

import ipaddress
import re
from contextlib import suppress

from ...protocol.errors import UsageError

_TCP = re.compile(r"(?:tcp://)?(\*|\[[0-9a-f:.]+(?:%[\w.-]+)?\]|\w[\w.-]*):(\d{1,5})/?", re.I | re.A)


def normal_address(text: str) -> str:
    if text.startswith("ipc://") and len(text) > len("ipc://"):
        return text
    match = _TCP.fullmatch(text)
    if not match or int(match[2]) > 65535:
        shown = "That" if may_hold_a_key(text) else repr(text[:200])
        host = "[HOST]" if is_ipv6(text.removeprefix("tcp://").partition("]")[0].lstrip("[")) else "HOST"
        raise UsageError(
            f"{shown} is not an address. Use tcp://{host}:PORT, ipc://PATH, an invite or its file."
        )
    return f"tcp://{match[1]}:{int(match[2])}"


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def is_ipv6(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).version == 6
    return False


def has_name(address: str) -> bool:
    """Whether a normal address needs a look-up."""
    if address.startswith(("ipc://", "tcp://*:", "tcp://[")):
        return False
    return not re.fullmatch(r"[0-9]+(\.[0-9]+){3}", split_address(address)[0])


def split_address(address: str) -> tuple[str, int]:
    """The host and port of a normal tcp:// address."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def beside(leader: str, address: str) -> str:
    """A broker writes `*` for its own host, since it cannot know by which name a worker reached it."""
    if not address.startswith("tcp://*:"):
        return address
    host = leader.rpartition(":")[0] if leader.startswith("tcp://") else "tcp://127.0.0.1"
    return host + address.removeprefix("tcp://*")


def on_one_machine(leader: str, shard: str) -> bool:
    """Whether a shard's address shows it to be on its leader's machine, or the leader's on this one."""
    if is_local(leader) or is_local(shard) or is_wildcard(shard):
        return True
    return split_address(leader)[0] in ("localhost", split_address(shard)[0])


def is_local(address: str) -> bool:
    """Whether only this machine can reach a resolved address."""
    with suppress(ValueError):
        return address.startswith("ipc://") or ipaddress.ip_address(split_address(address)[0]).is_loopback
    return False


def is_wildcard(address: str) -> bool:
    return address.startswith("tcp://") and split_address(address)[0] in ("*", "0.0.0.0", "::")


def may_hold_a_key(text: str) -> bool:
    """A key or a mangled invite may be typed where a path or an address belongs. No error repeats it."""
    return len(text) == 40 or bool(re.search(r"[@{]|[\w-]{44}", text))
