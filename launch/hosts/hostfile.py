"""Hosts as people list them for Open MPI, Horovod and DeepSpeed."""

import logging
import os
import re
import socket
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from ...protocol.errors import UsageError
from ...runtime.net.addresses import is_ipv6
from ...runtime.text_files import UNREADABLE, read_text
from . import nodelist

logger = logging.getLogger("syncline")

MAX_WORKERS = 1024  # on one host

# No leading dash, so a name is never an option, and nothing that a ProxyCommand's shell would expand.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
# A backslash, as in DOMAIN\user, comes before a letter or a digit, where it cannot undo a quote or a space.
_USER = r"\w(?:[\w.+@-]|\\\w){0,252}"
_QUOTED = r"""'[^']*'|"(?:\\"|[^"])*+"|\\[ '"]"""
_ENTRY = re.compile(rf"(?:{_QUOTED}|\[[^][]*\]|[^,])+")
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s\ufeff'"])+|['"]""")
_MAX_SLOTS = re.compile(r"max[_-](slots|cpu|count)|(slots|cpu|count)[_-]max")
_SETTING = re.compile(r"([\w-]*slots|python|dir|address|shard)=", re.IGNORECASE)
_SSH_PORTS = (22, 222, 443, 1022)  # the usual ones that could also be slots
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
    lines = enumerate(read_text(path, f"the hostfile {path}").splitlines(), 1)
    return _parse(str(path), ((f"{path}, line {number}", line) for number, line in lines))


def parse_hosts(text: str, flag: str = "--hosts") -> list[HostEntry]:
    return _parse(flag, ((flag, entry) for line in text.splitlines() for entry in _ENTRY.findall(line)))


def check_address(text: str) -> str:
    if not re.fullmatch(_NAME, text) and not _ipv6_in(text):
        raise UsageError(f"{text!r} is not a host name or an IP address. Give it without tcp:// or a port.")
    return _ipv6_in(text) or text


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
    room = nodelist.MAX_NAMES
    for where, line in lines:
        try:
            words = list(_words(line))
            for entry in _ENTRY.findall(words[0]) if words else []:
                listed = _parse_entry(entry, words[1:], room, where)
                room -= len(listed) if len(listed) > 1 else 0
                for host in listed:
                    key = "" if host.is_here else host.name.removesuffix(host.machine) + host.machine.lower()
                    hosts[key] = _merge(hosts[key], host) if key in hosts else host
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    if not hosts:
        raise UsageError(f"{source} names no host.")
    return list(hosts.values())


def _words(line: str) -> Iterator[str]:
    """The words before a comment. A backslash stays, unless it guards a space or a quote."""
    for match in _WORD.finditer(line):
        word = match[0]
        if word.startswith("#"):
            return
        if word in "'\"":
            raise UsageError("No closing quotation.")
        if UNREADABLE in word:
            raise UsageError(f"{word!r} is not UTF-8 text. Save the file as UTF-8.")
        yield re.sub(_QUOTED, lambda quoted: _unquoted(quoted[0]), word)


def _unquoted(text: str) -> str:
    if text.startswith('"'):
        return text[1:-1].replace('\\"', '"')
    return text[1:-1] if text.startswith("'") else text[1]


def _parse_entry(entry: str, words: list[str], room: int, where: str) -> list[HostEntry]:
    """The hosts of [USER@]HOST[:SLOTS], with the settings in `words`."""
    user, at, place = entry.rpartition("@")
    pattern, colon, slots = place.rpartition(":")
    if _ipv6_in(place) or not colon:
        pattern = place
        slots = colon = ""
    address = _ipv6_in(pattern)
    is_name = re.fullmatch(_NAME, nodelist.BRACKET.sub("0", pattern))
    if not (address or is_name) or (at and not re.fullmatch(_USER, user)):
        raise UsageError(f"{entry!r} is not a host name. Write HOST, USER@HOST or HOST:SLOTS.")
    machines = [address] if address else nodelist.expand(pattern, max(room, 1))
    fields = _parse_settings([f"slots={slots}", *words] if colon else words)
    if colon and int(slots) in _SSH_PORTS:
        logger.warning(
            "%s: %s gives %s slots; this is not a port. An ssh port belongs in ~/.ssh/config. "
            "If you do mean slots, write slots=%s.",
            *(where, entry, slots, slots),
        )
    return [HostEntry(user + at + machine, **fields) for machine in machines]


def _parse_settings(words: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for setting in _joined_at_equals(words):
        field, value = _parse_setting(setting)
        if field in fields:
            raise UsageError(f"{field} is given twice.")
        fields[field] = value
    # As in Open MPI. Beside slots, it only bounds oversubscribing, which syncline never does.
    if (most := fields.pop("max_slots", None)) and "slots" not in fields:
        fields["slots"] = _slots(most)
    return fields


def _joined_at_equals(words: list[str]) -> list[str]:
    """Spaces may surround a setting's own equals sign, but it never takes the next setting as its value."""
    settings: list[str] = []
    for word in words:
        _, equals, value = settings[-1].partition("=") if settings else ("", "=", "none yet")
        if not value and (not _SETTING.match(word) if equals else word.startswith("=")):
            settings[-1] += word
        else:
            settings.append(word)
    return settings


def _parse_setting(setting: str) -> tuple[str, object]:
    key, _, value = setting.partition("=")
    is_text = value and all(unicodedata.category(character) not in ("Cc", "Cs") for character in value)
    match key.lower() if is_text else "":
        case "slots" | "cpu" | "count":
            return "slots", _slots(value)
        case name if _MAX_SLOTS.fullmatch(name):
            return "max_slots", value
        case "python":
            return "python", _path(value)
        case "dir":
            return "directory", _path(value)
        case "address":
            return "address", check_address(value)
        case "shard" if value.lower() in _YES_OR_NO:
            return "shard", _YES_OR_NO[value.lower()]
        case "port":
            raise UsageError(f"cannot read {setting!r}: an ssh port belongs in ~/.ssh/config.")
    raise UsageError(
        f"cannot read {setting!r}. A line has one host, then any of "
        "slots=N, python=PATH, dir=PATH, address=ADDRESS and shard=no."
    )


def _path(text: str) -> str:
    try:
        os.fsencode(text)
    except UnicodeError:
        raise UsageError(f"this machine's locale cannot spell {text!r}. Set PYTHONUTF8=1.") from None
    return text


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


def _ipv6_in(text: str) -> str | None:
    """With or without brackets. One with a scope, as in fe80::1%eth0, would mean nothing to other hosts."""
    address = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return address if is_ipv6(address) and "%" not in address else None
