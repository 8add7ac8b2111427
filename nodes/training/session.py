"""One state behind blocking calls, for `join`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...protocol.layout import Array
from ...runtime.options import describe, to_wire
from ...runtime.ranks import world_size
from ..worker.core import Model
from ..worker.thread import ClientThread

Arrays = Mapping[str, Array]


def check_options(options: Mapping[str, Any]) -> None:
    to_wire(options)


class Session:
    """Opens the state and writes its newest version into `arrays`. A fingerprint of None is not compared."""

    def __init__(
        self,
        name: str,
        arrays: Arrays,
        *,
        address: str | None,
        buffers: Iterable[str],
        frozen: Mapping[str, str | None],
        aliases: Mapping[str, str],
        options: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        compared = {tensor: text for tensor, text in frozen.items() if text is not None}
        model = Model(arrays, buffers, compared if len(compared) == len(frozen) else None, dict(aliases))
        self._peers = int(options.get("workers", world_size()))
        self._thread = thread = ClientThread(address, None, None)
        started = thread.start()
        try:
            started.result()
            thread.block(thread.core.links.connected())
            self._state = thread.block(
                thread.core.open(name, model, options, {"workers": world_size(), **defaults})
            )
            thread.block(self._state.load_base(arrays))
        except BaseException:
            self.close()
            raise
        self._links = thread.core.links
        self.codec = describe(self._state.settings.codec)

    @property
    def version(self) -> int:
        return self._state.loaded[0]

    @property
    def weight(self) -> float:
        return self._state.loaded[1]

    @property
    def stopping(self) -> bool:
        return self._links.stopping

    @property
    def arrived(self) -> bool:
        """Whether `end` would not have to wait for the network."""
        return self._state.arrived

    def sync(self, arrays: Arrays, weight: float, loss: float | None) -> None:
        self._thread.block(self._state.sync(arrays, weight, loss, drop_if_stale=True))

    def begin(self, arrays: Arrays, weight: float, loss: float | None) -> None:
        self._thread.block(self._state.sync(arrays, weight, loss, overlap=True, drop_if_stale=True))

    def end(self, arrays: Arrays) -> None:
        self._thread.block(self._state.land(arrays))

    def finish(self, arrays: Arrays, wait: bool) -> None:
        self._thread.block(self._state.finish(arrays, self._peers if wait else 0))

    def close(self) -> None:
        self._thread.close().result()
