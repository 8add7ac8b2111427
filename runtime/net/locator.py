"""Where a broker is by now. Its machine may get another address while a process still dials the first."""

import ipaddress
import os
import socket
import threading
from contextlib import suppress

from ...protocol.errors import UsageError
from .addresses import has_name, is_local, split_address, tcp_address
from .keys import Target, parse_target
from .names import numbers_of


class WatchedFile:
    """An invite or an address in a file that may be written anew. Given anything else, it has no news."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        """Make it before the address is read for use, so that no change falls in between."""
        self._path = os.fspath(source).strip()
        if os.path.isfile(self._path):
            self._path = os.path.abspath(self._path)  # a script may change its directory
        self._target = self._read()

    def news(self) -> str | None:
        """The file's address, if it has changed since the last call. Other keys mean another broker."""
        before = self._target
        if before is None or (after := self._read()) is None or after.credentials != before.credentials:
            return None
        self._target = after
        return None if after.address == before.address else after.address

    def _read(self) -> Target | None:
        with suppress(UsageError):  # it may be half written
            if os.path.isfile(self._path):  # a pipe cannot be read twice
                return parse_target(self._path)
        return None


class Locator:
    """Follows the file that named a broker, and the name that its number had at the first dial.

    A look-up runs on a thread, one at a time, and what it finds serves the next call.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._file = WatchedFile(source)
        self._names: dict[str, str | None] = {}  # by number; None if it had no name that led back to it
        self._successors: dict[str, str] = {}  # by number, where its name leads instead
        self._looking = threading.Lock()

    def locate(self, address: str) -> str:
        """The address to dial, given the last one."""
        if news := self._file.news():
            return news
        if has_name(address) or is_local(address):
            return address
        number, port = split_address(address)
        if successor := self._successors.pop(number, None):
            return tcp_address(successor, port)
        if self._names.get(number, "unasked") and self._looking.acquire(blocking=False):
            threading.Thread(
                target=self._look_up, args=[number], name="syncline-look-up", daemon=True
            ).start()
        return address

    def _look_up(self, number: str) -> None:
        try:
            if number not in self._names:
                self._names[number] = _name_of(number)
            elif name := self._names[number]:
                found = [each for each in numbers_of(name) if not ipaddress.ip_address(each).is_loopback]
                if found and number not in found:
                    self._names[found[0]] = name
                    self._successors[number] = found[0]
        finally:
            self._looking.release()


def _name_of(number: str) -> str | None:
    with suppress(OSError, UnicodeError):
        name, _ = socket.getnameinfo((number, 0), socket.NI_NAMEREQD)
        if number in numbers_of(name):
            return name
    return None
