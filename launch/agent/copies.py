"""The copies that workers leave on this host: where they go, asking for a last one, and finding them."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import StorageError
from ...runtime.events import COPIES_VARIABLE, LAST_CALL_VARIABLE, LastCall
from ...runtime.storage.files import write_atomically
from .messages import CopiesPlace, HostCopies

HEARING_SECONDS = 2.0  # a worker that says nothing for this long is frozen
FOLDER_PREFIX = "copies-"
_POINTER = ".path"


def _listing() -> Path:
    """The one place that a search can know with no word from the run."""
    return Path(os.path.expanduser("~/.syncline"))


class LastCaller:
    """Owns the socket on which workers wait to be asked. Without room for it, nobody is asked."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / "last call"
        self._server = socket.socket(socket.AF_UNIX)
        self._workers: list[socket.socket] = []
        self._asking = threading.Lock()
        with suppress(OSError):
            self._server.bind(os.fsencode(self._path))
            self._server.listen(socket.SOMAXCONN)
            threading.Thread(target=self._accept, daemon=True).start()

    def variables(self, place: CopiesPlace | None) -> dict[bytes, bytes]:
        """For a worker that is about to start."""
        if place is None:
            return {}
        variables = {COPIES_VARIABLE: _make_folder(place), LAST_CALL_VARIABLE: self._path}
        return {os.fsencode(name): os.fsencode(path) for name, path in variables.items()}

    def ask(self, seconds: float) -> None:
        """Returns once every worker has written what it holds, or after that long."""
        with self._asking:
            began = time.monotonic()
            waiting = self._workers
            for worker in waiting:
                with suppress(OSError):
                    while _ready(worker):  # the late answer to an earlier call
                        pass
                    worker.send(LastCall.ASKED)
            for answer, limit in [
                (LastCall.HEARD, min(seconds, HEARING_SECONDS)),
                (LastCall.WRITTEN, seconds),
            ]:
                waiting = [worker for worker in waiting if _says(worker, answer, began + limit)]

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                worker, _ = self._server.accept()
                with self._asking:
                    self._workers = [*filter(_stays, self._workers), worker]


def _ready(worker: socket.socket) -> bytes | None:
    """Empty if it has hung up, and None if it has said nothing."""
    worker.setblocking(False)
    try:
        return worker.recv(64)
    except OSError as error:
        return None if isinstance(error, BlockingIOError) else b""


def _stays(worker: socket.socket) -> bool:
    if has_left := _ready(worker) == b"":
        worker.close()
    return not has_left


def _says(worker: socket.socket, answer: bytes, deadline: float) -> bool:
    with suppress(OSError):
        worker.settimeout(max(deadline - time.monotonic(), 0))
        while heard := worker.recv(1):
            if heard == answer:
                return True
    return False


def _make_folder(place: CopiesPlace) -> Path:
    """A worker starts whatever becomes of this, and warns if it cannot write."""
    folder = Path(os.path.abspath(os.path.expanduser(os.fsdecode(place.folder))))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:  # as in a working directory that is read-only
        return _listing() / folder.name
    pointer = _listing() / (folder.name + _POINTER)
    if place.is_listed and folder.parent != _listing() and folder not in (known := _pointed_at(pointer)):
        with suppress(OSError):
            pointer.parent.mkdir(0o700, exist_ok=True)
            write_atomically(pointer, [b"\0".join(map(os.fsencode, [*known, folder]))])
    return folder


def _pointed_at(pointer: Path) -> list[Path]:
    """Hosts that share a home may each have their own folder."""
    try:
        return [Path(os.fsdecode(path)) for path in pointer.read_bytes().split(b"\0") if path]
    except OSError:
        return []


def _folders() -> Iterator[Path]:
    for pattern in (f"{FOLDER_PREFIX}*", f"*/{FOLDER_PREFIX}*"):
        yield from Path(".syncline").glob(pattern)
    for path in _listing().glob(f"{FOLDER_PREFIX}*"):
        yield from _pointed_at(path) if path.suffix == _POINTER else [path]


def find_copies(folders: list[Path], everywhere: bool = True) -> HostCopies:
    """Those in the folders, and `everywhere` also those of any other run that can be found."""
    from ...nodes.copies import copies_in, read_label

    found = HostCopies()
    for folder in dict.fromkeys(map(os.path.realpath, [*folders, *(_folders() if everywhere else [])])):
        seen: set[Path] = set()
        # A worker may replace a file between the listing and the reading.
        while paths := [path for path in copies_in(Path(folder)) if path not in seen]:
            seen.update(paths)
            for path in paths:
                try:
                    found.labels.append((os.fsencode(path), read_label(path)))
                except FileNotFoundError:
                    continue
                except (OSError, StorageError) as error:
                    found.unreadable.append((os.fsencode(path), str(error).encode(errors="replace").decode()))
    return found
