"""Find out, before a broker exists, at which address one host reaches another's port."""

import asyncio
import errno
import ipaddress
import random
import secrets
import socket
import threading
from contextlib import suppress

from ...protocol.errors import UsageError
from ...runtime.net.names import numbers_of, own_number_towards
from .messages import Probe
from .meter import send_zeros

LOOPBACK = "127.0.0.1"
# Below the ephemeral range, where redialling a dead port can connect a socket to itself.
PORTS = range(20_000, 32_000)
PROBE_SECONDS = 3.0
# How much longer the other addresses get once one has answered. A firewall may never answer.
LATE_ANSWER_SECONDS = 0.3
# Callers that may stay connected at once. Any more get only the token.
MAX_CALLERS = 64


class ProbeServer:
    """Holds a port, and tells a token to whoever connects. One who answers with the secret gets zeros."""

    def __init__(self, port: int, strict: bool, loopback: bool) -> None:
        self._socket = _bind(LOOPBACK if loopback else "", port, strict)
        self.probe = Probe(self._socket.getsockname()[1], secrets.token_hex(8), (), secrets.token_hex(16))
        self._room = threading.Semaphore(MAX_CALLERS)
        self._closing = False
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def _answer(self) -> None:
        with self._socket:
            self._socket.settimeout(0.02)
            while not self._closing:
                with suppress(OSError), self._socket.accept()[0] as caller:
                    caller.sendall(self.probe.token.encode())
                    if self._room.acquire(blocking=False):
                        threading.Thread(target=self._serve, args=[caller.dup()], daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        with suppress(OSError), caller:
            send_zeros(caller, self.probe.secret)
        self._room.release()

    def close(self) -> None:
        self._closing = True
        self._thread.join()


def _bind(interface: str, port: int, strict: bool) -> socket.socket:
    ports = [port] if strict else [port or random.choice(PORTS), *random.sample(PORTS, 100)]
    both = not interface and socket.has_dualstack_ipv6()  # as the broker will listen
    family = socket.AF_INET6 if both else socket.AF_INET
    for candidate in ports:
        try:
            return socket.create_server(
                (interface, candidate), family=family, backlog=1024, dualstack_ipv6=both
            )
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
    raise UsageError(f"port {ports[0]} {cause}. Choose another with --port.")


def resolve(name: str) -> list[str]:
    """Without the addresses that mean nothing to other hosts.

    Debian gives a machine's own name 127.0.1.1, and a scope, as in fe80::1%eth0, names one host's interface.
    """
    numbers = (number for number in numbers_of(name) if "%" not in number)
    return [number for number in numbers if not ipaddress.ip_address(number).is_loopback]


def own_address_towards(name: str) -> str | None:
    return next(filter(None, map(own_number_towards, resolve(name))), None)


def try_probes(probes: list[Probe]) -> list[list[str]]:
    """For each probe, the addresses at which it answered, best first. Loopback means the same machine."""

    async def try_all() -> list[list[str]]:
        return await asyncio.gather(*map(_try_probe, probes))

    # Unlike asyncio.run, this does not wait for a slow name server.
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(try_all())
    finally:
        loop.close()


async def _try_probe(probe: Probe) -> list[str]:
    async def answers(address: str) -> bool:
        with suppress(OSError, EOFError):
            reader, writer = await asyncio.open_connection(address, probe.port)
            try:
                return await reader.readexactly(len(probe.token)) == probe.token.encode()
            finally:
                writer.close()
        return False

    async def try_address(address: str) -> None:
        if await answers(address):
            answered.add(address)
            if address != LOOPBACK and not limit.expired():
                limit.reschedule(min(deadline, loop.time() + LATE_ANSWER_SECONDS))

    async def try_name(name: str) -> None:
        addresses[name] = [name] if name == LOOPBACK else await asyncio.to_thread(resolve, name)
        await asyncio.gather(*map(try_address, addresses[name]))

    loop = asyncio.get_running_loop()
    names = [*probe.names, LOOPBACK]
    addresses: dict[str, list[str]] = {}
    answered: set[str] = set()
    deadline = loop.time() + PROBE_SECONDS
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline) as limit:
            await asyncio.gather(*map(try_name, names))
    return list(dict.fromkeys(each for name in names for each in addresses.get(name, []) if each in answered))
