"""The launcher's agent on one host. It obeys its stdin, and when that closes it ends all that it started."""

import asyncio
import fcntl
import os
import queue
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import msgspec

from ...protocol.errors import Error, StorageError, UsageError
from ...protocol.status import Status
from ...runtime.net.names import own_number_towards
from . import messages
from .children import GRACE_SECONDS, Child
from .claim import ClaimHolder, machine_id
from .copies import LastCaller, find_copies
from .environment import environment_for
from .meter import pull
from .notices import NoticeRelay
from .probe import ProbeServer, try_probes
from .transfer import all_files, read_pieces, write_pieces

LIST_RANKS_SECONDS = 10.0
# The path of a Unix socket has at most 103 bytes, and the scratch directory holds the broker's.
MAX_TEMPORARY_PATH_BYTES = 50
# For the workers' last copies. The first is short, since a signal's sender may be in a hurry.
LAST_CALL_SECONDS = 2.0
ORPHANED_LAST_CALL_SECONDS = 60.0
_REPLACED = "replaced"


class Agent:
    """Owns the run's processes on this host, and a scratch directory that stays locked while any may live.

    Each order is obeyed on a thread of its own. `_starting` guards the processes, so that none starts unseen
    by what ends them.
    """

    def __init__(self) -> None:
        self._reports = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._reporting = threading.Lock()
        self._starting = threading.Lock()
        self._children: dict[str, Child] = {}
        self._workers: set[str] = set()  # the names of those that are no brokers
        self._workers_ended = threading.Event()
        self._followers: set[threading.Thread] = set()
        self._probe_servers: list[ProbeServer] = []
        self._downloads: dict[bytes, Iterator[list[messages.FilePiece]]] = {}
        self._claim = ClaimHolder()
        self._notices = NoticeRelay(self._notify)
        # A signal, or None for the end of stdin. This queue is safe in a signal handler.
        self._ending: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._closing = False
        self._heard_at = time.monotonic()
        fits = len(tempfile.gettempdirb()) <= MAX_TEMPORARY_PATH_BYTES
        self._scratch = Path(tempfile.mkdtemp(prefix="syncline-", dir=None if fits else "/tmp"))
        self._lock = os.open(self._scratch, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._last_caller = LastCaller(self._scratch)

    def serve(self, leased: bool) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._ending.put(number))
        self._notices.start()
        client, _, server, *_ = [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""]
        hostname = socket.gethostname()
        scratch = str(self._scratch)
        self._report(
            messages.AgentHello(
                version("syncline"), sys.executable, hostname, scratch, client, server, machine_id()
            )
        )
        threading.Thread(target=self._read_orders, daemon=True).start()
        while not (self._scratch / _REPLACED).exists():
            if leased and time.monotonic() - self._heard_at > messages.LEASE_SECONDS:
                break
            with suppress(queue.Empty):
                # systemd signals all of a run at once, and then the launcher decides what ends when.
                if self._ending.get(timeout=0.5) is None or not self._workers_ended.wait(1):
                    break

    def close(self) -> None:
        with self._starting:
            self._closing = True
            workers = [child for name, child in self._children.items() if name in self._workers]
            brokers = [child for child in self._children.values() if child not in workers]
            followers = list(self._followers)
        if not self._workers_ended.is_set():
            self._last_caller.ask(ORPHANED_LAST_CALL_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        _end(workers, deadline)  # first, since they may need a broker to close
        _end(brokers, max(deadline, time.monotonic() + 2))
        self._claim.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        deadline = time.monotonic() + 2
        for follower in followers:  # for the last lines, if anyone still reads them
            follower.join(max(deadline - time.monotonic(), 0))

    def _report(self, report: messages.AgentReport) -> None:
        with self._reporting, suppress(OSError):
            self._reports.write(messages.MARK + messages.encode(report))
            self._reports.flush()

    def _read_orders(self) -> None:
        try:
            for line in sys.stdin.buffer:
                self._heard_at = time.monotonic()
                call = msgspec.json.decode(line, type=messages.AgentCall)
                if not isinstance(call.order, messages.RenewLease):
                    threading.Thread(target=self._answer, args=[call], daemon=True).start()
        finally:
            self._ending.put(None)

    def _answer(self, call: messages.AgentCall) -> None:
        try:
            answer = messages.Answer(call.id, self._obey(call.order))
        except Exception as error:  # whatever it is, the launcher is waiting
            text = str(error).encode(errors="replace").decode()
            answer = messages.Answer(call.id, error=(type(error).__name__, text))
        # Processes that die with the agent are not failures of their own.
        if not self._closing:
            self._report(answer)

    def _obey(self, order: messages.AnyOrder) -> object:
        match order:
            case messages.Replace(scratch):
                _replace(Path(scratch))
            case messages.Enter(directories, create):
                return _enter([_path(directory) for directory in directories], create)
            case messages.Locate(command):
                return _locate(command)
            case messages.Listen(port, strict, loopback):
                server = ProbeServer(port, strict, loopback)
                self._probe_servers.append(server)
                return server.probe
            case messages.Unlisten():
                while self._probe_servers:
                    self._probe_servers.pop().close()
            case messages.TryProbes(probes):
                return try_probes(probes)
            case messages.Knock():
                from .knock import knock

                return knock(order)
            case messages.OwnNumber(towards):
                return own_number_towards(towards)
            case messages.Pull():
                return pull(order)
            case messages.ListRanks(invite):
                return ranks_in(asyncio.run(status_at(invite, LIST_RANKS_SECONDS)))
            case messages.HoldClaim(invite, claim):
                return self._claim.hold(invite, claim)
            case messages.Put(directory, pieces, durable):
                write_pieces(_path(directory), pieces, durable)
            case messages.Get(directory):
                # One that has ended or failed is forgotten, so that it can be tried again.
                download = self._downloads.pop(directory, None) or _read_store_or_copy(_path(directory))
                if pieces := next(download, []):
                    self._downloads[directory] = download
                return pieces
            case messages.EndGet(directory):
                self._downloads.pop(directory, None)
            case messages.HasStore(directory):
                return any(_path(directory).glob("journal-*"))
            case messages.Summarize(directory):
                from ...nodes.broker.archive import summarize

                return summarize(_path(directory))
            case messages.ReadHistory(directory, name):
                from ...nodes.broker.archive import read_history

                return msgspec.msgpack.encode(read_history(_path(directory), name))
            case messages.FindCopies(folders):
                return find_copies(list(map(_path, folders)))
            case messages.AskReadiness(directory, name, kept):
                from ...nodes.broker.stopped_versions import readiness

                return readiness(_path(directory), name, kept)
            case messages.LogRollback(directory, name, kept):
                from ...nodes.broker.stopped_versions import log_rollback

                return log_rollback(_path(directory), name, kept)
            case messages.MeasureRoom(folder, own):
                from .room import measure_room

                return measure_room(_path(folder), list(map(_path, own)))
            case messages.ReadSizes(directory):
                from .room import state_sizes

                return state_sizes(_path(directory))
            case messages.Remove(directory):
                shutil.rmtree(_path(directory), ignore_errors=True)
            case messages.WriteSecret(name, text):
                with self._starting:
                    return _write_secret(self._scratch / name, text.encode())
            case messages.EndWorkers(name):
                if not self._workers_ended.is_set():
                    self._workers_ended.set()
                    self._last_caller.ask(LAST_CALL_SECONDS)
                with self._starting:
                    for worker in self._workers & self._children.keys():
                        self._children[worker].signal(signal.Signals[name])
            case messages.Start():
                return self._run(order)
            case messages.Terminate(name) if child := self._children.get(name):
                child.signal(signal.SIGTERM)
            case messages.Notify(notice):
                self._notices.hear(signal.Signals[notice])
        return None

    def _notify(self, number: int) -> None:
        with self._starting:
            for child in self._children.values():
                child.notify(number)

    def _run(self, order: messages.Start) -> messages.Death:
        environment = environment_for(order) | self._last_caller.variables(order.copies)
        program = os.fsencode(sys.executable) if order.argv[0] == messages.PYTHON else order.argv[0]
        with self._starting:
            if self._closing:
                raise Error("The agent is ending.")
            if order.is_worker and self._workers_ended.is_set():
                return messages.Death(-signal.SIGTERM)
            fifo = self._scratch / f"events of {order.name}"
            try:
                child = Child([program, *order.argv[1:]], environment, self._lock, fifo)
            except OSError as error:
                where = "" if fifo.exists() else f" in {self._scratch}"
                return messages.Death(126, f"Cannot start {os.fsdecode(program)!r}: {error.strerror}{where}.")
            if order.is_worker:
                self._workers.add(order.name)
            self._children[order.name] = child
            self._followers.add(threading.current_thread())
        death = child.follow(
            lambda *output: self._report(messages.Output(order.name, *output)),
            lambda event: self._report(messages.Told(order.name, event)),
        )
        with self._starting:
            del self._children[order.name]
            self._followers.remove(threading.current_thread())
        return death


async def status_at(invite: str, timeout: float) -> Status:
    from ...nodes.worker.client import connect_as_operator

    async with connect_as_operator(invite, timeout=timeout) as client:
        return await client.status()


async def stop_at(invite: str, timeout: float) -> None:
    from ...nodes.worker.client import connect_as_operator

    async with asyncio.timeout(timeout), connect_as_operator(invite, timeout=timeout) as client:
        await client.stop()


def ranks_in(status: Status) -> list[int]:
    return sorted({worker.rank for state in status.states for worker in state.workers})


def _end(children: list[Child], deadline: float) -> None:
    for child in children:
        child.signal(signal.SIGTERM)
    for child in children:
        child.wait(deadline - time.monotonic())
    for child in children:
        child.signal(signal.SIGKILL)


def _write_secret(path: Path, text: bytes) -> bytes:
    """A file that is there already is left alone, so that a restart needs no room on the disk."""
    try:
        if not (path.exists() and path.read_bytes() == text):
            path.parent.mkdir(0o700, exist_ok=True)  # old temporary files may have been cleared away
            unfinished = path.with_suffix(".unfinished")  # a process may be reading the old one
            with open(unfinished, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(text)
            unfinished.replace(path)
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror}. Make room there, or set TMPDIR on that host."
        ) from None
    return os.fsencode(path)


def _path(text: bytes) -> Path:
    return Path(os.fsdecode(text)).expanduser()


def _replace(scratch: Path) -> None:
    with suppress(FileNotFoundError):
        lock = os.open(scratch, os.O_RDONLY)
        try:
            (scratch / _REPLACED).touch()
            deadline = time.monotonic() + 2 * GRACE_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return shutil.rmtree(scratch, ignore_errors=True)
                time.sleep(0.1)
            raise Error("the processes from before it was lost are still there.")
        finally:
            os.close(lock)


def _enter(directories: list[Path], create: bool) -> bytes:
    if create:
        directories[0].mkdir(0o700, parents=True, exist_ok=True)
    for directory in filter(os.path.isdir, directories):
        os.chdir(directory)
        return os.getcwdb()
    raise UsageError(
        f"there is no directory {directories[0]}. Add --copy, or give the host dir=PATH in a hostfile."
    )


def _locate(command: list[bytes]) -> list[bytes]:
    # -u, since output that sits in a buffer comes late, or never if the worker is killed.
    python = [messages.PYTHON, b"-u"]
    name = os.fsdecode(command[0])
    if name in ("python", "python3", sys.executable):
        return python + command[1:]
    if name == "-m":
        package = os.fsdecode(command[1]).partition(".")[0]
        if not (os.path.isdir(package) or os.path.isfile(f"{package}.py") or find_spec(package)):
            raise UsageError(f"{sys.executable} has no module {package}.")
        return python + command
    # ssh does not activate the environment, whose programs lie beside its Python.
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path(), os.curdir])
    if not name.endswith(".py") and (program := shutil.which(name, path=path)):
        return [os.fsencode(program), *command[1:]]
    if os.path.isfile(name):
        return [*python, b"--", *command]
    raise UsageError(f"there is no {name} in {os.getcwd()}.")


def _read_store_or_copy(path: Path) -> Iterator[list[messages.FilePiece]]:
    return read_pieces(path.parent, [path]) if path.suffix == ".copy" else _read_store(path)


def _read_store(directory: Path) -> Iterator[list[messages.FilePiece]]:
    from ...runtime.storage.store import Store, watching

    # A broker that still writes would tear the copy.
    with watching([directory], must_rest=True), closing(Store(directory, read_only=True)):
        yield from read_pieces(directory, all_files(directory))
