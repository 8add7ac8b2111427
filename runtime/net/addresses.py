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
        raise UsageError(
            f"{shown} is not an address. Use tcp://HOST:PORT, ipc://PATH, an invite or its file."
        )
    return f"tcp://{match[1]}:{int(match[2])}"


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
