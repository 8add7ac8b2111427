"""Keeps syncline's sockets out of forked children, such as a data loader's.

A socket lives while any process holds it. A child would keep a closed broker's port taken, and a killed
worker's connections open, so that its peers would wait out the liveness timeout.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..system import at_fork
from .descriptors import Descriptor, describe, is_open, open_descriptors
from .sockets import Context

_WILDCARDS = ("0.0.0.0", "::")


class _Port(NamedTuple):
    """Where a broker listens. A connection with that address is one that it accepted, unless it is older."""

    address: Any
    older: set[Descriptor]

    def has(self, found: Descriptor) -> bool:
        return _covers(self.address, found.address) and found not in self.older


_known: dict[int, Descriptor] = {}  # by number; one that has been closed matches nothing
_ports: "WeakKeyDictionary[Context, list[_Port]]" = WeakKeyDictionary()
_binding = threading.Lock()  # no fork comes between a bind and its record


def withhold(descriptor: Descriptor) -> None:
    """No child will hold this socket."""
    _known[descriptor.number] = descriptor


def withhold_port(context: Context, bind: Callable[[], int]) -> None:
    """`bind` listens, and returns the descriptor. No child will hold that socket, or those it accepts."""
    older = set(open_descriptors())
    with _binding:
        if listening := describe(bind()):
            withhold(listening)
            older = {found for found in older if _covers(listening.address, found.address)}
            _ports.setdefault(context, []).append(_Port(listening.address, older))


def _covers(listening: Any, address: Any) -> bool:
    if isinstance(listening, tuple) and isinstance(address, tuple) and listening[0] in _WILDCARDS:
        return len(address) == len(listening) and address[1] == listening[1]  # the family, and the port
    return bool(address == listening)


def _let_go() -> None:
    """In the child, where no other thread can close or open anything meanwhile."""
    _binding.release()
    # Connections linger after their listener has closed, but not after its context has.
    ports = [port for context, ports in _ports.items() if not context.closed for port in ports]
    ours = [known for known in _known.values() if is_open(known)]
    if ports:
        ours += [found for found in open_descriptors() if any(port.has(found) for port in ports)]
    _known.clear()
    _ports.clear()
    # Only this process's hold ends; `shutdown` would reach the parent. The child has no thread of ZeroMQ's,
    # and pyzmq closes nothing that another process made, so nobody will use these numbers again.
    for number in {descriptor.number for descriptor in ours}:
        os.close(number)


at_fork(before=_binding.acquire, after_in_parent=_binding.release, after_in_child=_let_go)
