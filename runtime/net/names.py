"""From host names to numbers. ZeroMQ's own look-up takes one address of one family, says nothing when it
fails, and holds up every other connection while it waits."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...protocol.frames import Frame
from ..host import Hangup, Progress, Wire
from .addresses import split_address, tcp_address

Dial = Callable[[str, Callable[[Frame], None], Callable[[Hangup], None]], Wire]


def look_up(host: str) -> list[str] | Hangup:
    """A host's addresses, or why there are none. IPv4 is first, as a broker may listen on it alone."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        return Hangup.NO_SUCH_HOST
    except OSError as error:
        is_certain = error.errno in (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))
        return Hangup.NO_SUCH_HOST if is_certain else Hangup.NO_NAME_SERVER
    places = sorted((place for *_, place in found), key=len)
    numbers = (f"{at[0]}%{at[3]}" if len(at) == 4 and at[3] else str(at[0]) for at in places)  # with a scope
    return list(dict.fromkeys(numbers))


def numbers_of(host: str) -> list[str]:
    found = look_up(host)
    return [] if isinstance(found, Hangup) else found


def own_number_towards(number: str) -> str | None:
    """This machine's address on the route to another's."""
    family = socket.AF_INET6 if ":" in number else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((number, 9))  # picks a route, and sends nothing
        return str(probe.getsockname()[0])
    return None


class NamedWire:
    """A connection to the first of a name's addresses that takes one.

    `answered` holds, for each name, the address that last did. That one is tried first, and if none takes
    the connection, the first one's hangup is reported: it is the one that tells what became of the broker.
    """

    def __init__(
        self,
        address: str,
        on_frame: Callable[[Frame], None],
        on_hangup: Callable[[Hangup], None],
        dial: Dial,
        post: Callable[..., None],
        answered: dict[str, str],
    ) -> None:
        self._name, self._port = split_address(address)
        self._on_frame = on_frame
        self._on_hangup = on_hangup
        self._dial = dial
        self._answered = answered
        self._numbers: list[str] = []  # the one being tried, and those after it
        self._wire: Wire | None = None
        self._greeting: list[Frame] | None = []  # what was sent, until the other end is heard
        self._first_hangup: Hangup | None = None
        self._closed = False

        def ask() -> None:
            found = look_up(self._name)
            with suppress(RuntimeError):  # the loop has closed
                post(self._start, found)

        # A daemon, so that a silent name server cannot keep the process from ending.
        threading.Thread(target=ask, name="syncline-look-up", daemon=True).start()

    def send(self, frame: Frame) -> None:
        if self._greeting is not None:
            self._greeting.append(frame)
        if self._wire:
            self._wire.send(frame)

    def progress(self) -> Progress:
        return self._wire.progress() if self._wire else Progress()

    def close(self) -> None:
        self._closed = True
        if self._wire:
            self._wire.close()

    def _start(self, found: list[str] | Hangup) -> None:
        if self._closed:
            return
        if isinstance(found, Hangup):
            return self._on_hangup(found)
        self._numbers = sorted(found, key=lambda number: number != self._answered.get(self._name))
        self._try_first()

    def _try_first(self) -> None:
        self._wire = self._dial(tcp_address(self._numbers[0], self._port), self._heard, self._hung_up)
        for frame in self._greeting or []:
            self._wire.send(frame)

    def _heard(self, frame: Frame) -> None:
        if self._greeting is not None:
            self._greeting = None
            self._answered[self._name] = self._numbers[0]
        self._on_frame(frame)

    def _hung_up(self, hangup: Hangup) -> None:
        if self._greeting is None or hangup not in (Hangup.REFUSED, Hangup.SILENT):
            return self._on_hangup(hangup)
        self._first_hangup = self._first_hangup or hangup
        if len(self._numbers) == 1:
            return self._on_hangup(self._first_hangup)
        assert self._wire
        self._wire.close()
        del self._numbers[0]
        self._try_first()
