"""A TCP relay on loopback that records what passes, and can fall silent without closing anything."""

import math
import socket
import threading
import time
from contextlib import suppress

from syncline.runtime.net.addresses import split_address


class _Connection:
    def __init__(self, near, far):
        self.near, self.far = near, far
        self.passes = {"up": True, "down": True}


class Relay:
    """`up` is towards the broker. Once `allowance` bytes have gone up, every connection freezes.

    `bytes_per_second` slows each connection, each way.
    """

    def __init__(self, target, record=False):
        self._target, self._record = split_address(target), record
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self.connections, self.heard = [], []
        self.allowance = math.inf
        self.bytes_per_second = math.inf
        self._threads = []

    def __enter__(self):
        self._spawn(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._server)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._server, *self._ends()):
            end.close()

    def _ends(self):
        return [end for connection in self.connections for end in (connection.near, connection.far)]

    def cut(self):
        """Close the connections that exist now. A frozen one does not pass on its peer's death by itself."""
        _hang_up(*self._ends())

    def freeze(self, *directions):
        """Stop reading from the connections that exist now, as a NAT that has forgotten them does."""
        for connection in self.connections:
            connection.passes |= dict.fromkeys(directions or ("up", "down"), False)

    def _spawn(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections.append(connection := _Connection(near, far))
                self._spawn(self._pump, connection, "up", near, far)
                self._spawn(self._pump, connection, "down", far, near)

    def _portion(self):
        return int(min(1 << 16, self.bytes_per_second / 50))

    def _pump(self, connection, direction, source, sink):
        self.heard.append(stream := bytearray())
        with suppress(OSError):
            while (data := source.recv(self._portion())) and connection.passes[direction]:
                sink.sendall(data)
                time.sleep(len(data) / self.bytes_per_second)
                stream += data * self._record
                self.allowance -= len(data) * (direction == "up")
                if self.allowance <= 0:
                    self.freeze()
        if all(connection.passes.values()):
            _hang_up(source, sink)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
