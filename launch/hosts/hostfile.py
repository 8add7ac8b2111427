"""Hosts as people list them for Open MPI, Horovod and DeepSpeed."""

import ipaddress
import re
import shlex
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from ...protocol.errors import UsageError

MAX_WORKERS = 1024  # on one host
MAX_HOSTFILE_BYTES = 1 << 20

# No leading dash, so a name is never an option, and nothing that a ProxyCommand's shell would expand.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
_HOST = re.compile(rf"(?:(?P<user>{_NAME})@)?(?:(?P<name>{_NAME})|\[(?P<ipv6>[^]%]+)\])(?::(?P<slots>.*))?")
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}


class HostEntry(Struct, frozen=True, omit_defaults=True):
    name: str  # as ssh is given it
    slots: int | None = None
    python: str | None = None
    directory: str | None = None
    address: str | None = None  # where the others reach it
    shard: bool | None = None

    @property
    def machine(self) -> str:
        return self.name.rpartition("@")[2]

    @property
    def is_here(self) -> bool:
        return self.name.lower() in ("localhost", socket.gethostname().lower())

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.name.lower(), self.machine.lower())


def read_hostfile(path: Path) -> list[HostEntry]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_HOSTFILE_BYTES + 1)
        if len(data) > MAX_HOSTFILE_BYTES:
            raise UsageError(f"{path} is over {MAX_HOSTFILE_BYTES:,} bytes. Is it a hostfile?")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read the hostfile {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = enumerate(text.splitlines(), 1)
    return _parse(str(path), ((f"{path}, line {number}", line) for number, line in lines))


def parse_hosts(text: str, flag: str = "--hosts") -> list[HostEntry]:
    return _parse(flag, ((flag, entry) for entry in text.split(",")))


def check_address(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise UsageError(f"{text!r} is not a host name or an IPv4 address. Give it without tcp:// or a port.")
    return text


def deal_workers(hosts: list[HostEntry], total: int | None) -> list[HostEntry]:
    """Give each host its number of workers: its slots, or an even share of `total` within them."""
    if total is None:
        counts = [1 if host.slots is None else host.slots for host in hosts]
    else:
        room = [MAX_WORKERS if host.slots is None else host.slots for host in hosts]
        if total > sum(room):
            raise UsageError(f"-n asks for {total} workers, but there are only {sum(room)} slots.")
        turns = sorted((turn, index) for index, slots in enumerate(room) for turn in range(min(slots, total)))
        counts = [0] * len(hosts)
        for _, index in turns[:total]:
            counts[index] += 1
    if not any(counts):
        raise UsageError("Every host has 0 slots. Give at least one of them a worker.")
    return [structs.replace(host, slots=count) for host, count in zip(hosts, counts, strict=True)]


def _parse(source: str, lines: Iterable[tuple[str, str]]) -> list[HostEntry]:
    hosts: dict[str, HostEntry] = {}
    for where, line in lines:
        try:
            if host := _parse_line(line):
                key = "" if host.is_here else host.name.removesuffix(host.machine) + host.machine.lower()
                hosts[key] = _merge(hosts[key], host) if key in hosts else host
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    if not hosts:
        raise UsageError(f"{source} names no host.")
    return list(hosts.values())


def _parse_line(line: str) -> HostEntry | None:
    line = re.sub(r"(^|\s)#.*", "", line).replace("\N{NO-BREAK SPACE}", " ")
    try:
        words = shlex.split(re.sub(r"\s*=\s*", "=", line))
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    if not words:
        return None
    match = _HOST.fullmatch(f"[{words[0]}]" if _is_ipv6(words[0]) else words[0])
    if not match or (match["ipv6"] and not _is_ipv6(match["ipv6"])):
        raise UsageError(f"{words[0]!r} is not a host name. Write HOST, USER@HOST or HOST:SLOTS.")
    fields: dict[str, Any] = {} if match["slots"] is None else {"slots": _slots(match["slots"])}
    for word in words[1:]:
        if setting := _parse_word(word):
            field, value = setting
            if field in fields:
                raise UsageError(f"{field} is given twice.")
            fields[field] = value
    machine = match["name"] or match["ipv6"]
    return HostEntry(f"{match['user']}@{machine}" if match["user"] else machine, **fields)


def _parse_word(word: str) -> tuple[str, object] | None:
    key, _, value = word.partition("=")
    match key.lower() if value and value.isprintable() else None:
        case "slots" | "cpu" | "count":
            return "slots", _slots(value)
        case "max_slots" | "max-slots":  # Open MPI's bound on oversubscribing, which we never do
            return None
        case "python":
            return "python", value
        case "dir":
            return "directory", value
        case "address":
            return "address", check_address(value)
        case "shard" if value.lower() in _YES_OR_NO:
            return "shard", _YES_OR_NO[value.lower()]
    raise UsageError(
        f"cannot read {word!r}. A line has one host, then any of "
        "slots=N, python=PATH, dir=PATH, address=ADDRESS and shard=no."
    )


def _slots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) > MAX_WORKERS:
        raise UsageError(
            f"slots must be a whole number from 0 to {MAX_WORKERS}, not {text!r}. "
            "HOST:N gives slots; an ssh port belongs in ~/.ssh/config."
        )
    return int(text)


def _merge(first: HostEntry, again: HostEntry) -> HostEntry:
    """A host that is listed again gains slots, as in a PBS node file."""
    slots = sum(1 if host.slots is None else host.slots for host in (first, again))
    fields: dict[str, Any] = {"slots": _slots(str(slots))}
    for field in ("python", "directory", "address", "shard"):
        values = {getattr(first, field), getattr(again, field)} - {None}
        if len(values) > 1:
            raise UsageError(f"{again.name} is listed earlier with another {field}.")
        fields[field] = next(iter(values), None)
    return HostEntry(first.name, **fields)


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.IPv6Address(text).scope_id is None
    except ValueError:
        return False
