"""A run's directory: its record, lock, key, invite and logs."""

import itertools
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import msgspec
from msgspec import Struct

from ...protocol.errors import StorageError, UsageError
from ...protocol.text import printable
from ...runtime.storage.files import explained, flush_directory, write_atomically
from ...runtime.system import ASK_INSTEAD, require_posix
from ..hosts.hostfile import HostEntry

if sys.platform != "win32":
    import fcntl
RUNS = Path(".syncline")
FORMAT = 1
STARTING_SECONDS = 10.0
_LOCK = "run.lock"
_ASIDE = "before-"
_POINTER = ".path"  # a file under RUNS that holds the path of a run
_OWN_FILES = (_LOCK, ".gitignore", "failure")


class StorePath(Struct, frozen=True):
    """Where a shard keeps its states, or a host its copies."""

    host: HostEntry | None  # None if the path is relative to the run directory
    path: str

    @property
    def disk(self) -> str | None:
        """As `disk_of` names a remote's."""
        return self.host.name if self.host else None


class Record(Struct):
    id: str
    format: int = FORMAT
    command: str = ""
    ssh_config: str | None = None
    port: int = 0
    shards: list[StorePath] = []  # the leader's first; none until brokers have served from them
    term: int = 0  # rises with each shard that is replaced
    copies: list[StorePath] = []  # of every host that has had a worker
    rebuilt: dict[str, int] = {}  # the id that each state was last given, when it was rebuilt


class RunDirectory:
    """Owns the run's paths and its lock. A run is live while its launcher holds that lock."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.logs = self.path / "logs"
        self.key = self.path / "key"
        self.invite = self.path / "invite"
        self.fetched = self.path / "fetched"  # other hosts' stores, until brokers start again
        self._record = self.path / "run.json"
        self._failure = self.path / "failure"
        self._lock: int | None = None

    def exists(self) -> bool:
        return (self.path / _LOCK).is_file()

    def path_of(self, place: StorePath) -> Path:
        return Path(place.path) if place.host else self.path / place.path

    def set_aside(self, record: Record) -> "RunDirectory":
        """A directory within this one, which is the run as it stands. Its stores stay where they are."""
        places = (self.path / f"{_ASIDE}{number}" for number in itertools.count(1))
        aside = RunDirectory(next(path for path in places if not path.exists()))
        shards = [store if store.host else StorePath(None, f"../{store.path}") for store in record.shards]
        with explained("write", aside.path):
            aside.path.mkdir(0o700)
            aside.write(Record(secrets.token_hex(4), ssh_config=record.ssh_config, shards=shards))
            (aside.path / _LOCK).touch(0o600)
            if self.fetched.exists():  # it may be all that is left of a host
                self.fetched.rename(aside.fetched)
            flush_directory(aside.path)
        return aside

    def stores_set_aside(self) -> list[StorePath]:
        records = [RunDirectory(path).read() for path in self.path.glob(f"{_ASIDE}*")]
        stores = (store for record in records for store in record.shards)
        return [StorePath(store.host, store.path.removeprefix("../")) for store in stores]

    def is_live(self) -> bool:
        with suppress(OSError), (self.path / _LOCK).open() as lock:
            return _is_held(lock)
        return False

    def read(self) -> Record:
        try:
            record = msgspec.json.decode(self._record.read_bytes(), type=Record)
        except FileNotFoundError:
            if any(self.path.glob("shard-*")):
                raise StorageError(f"{self._record} is missing. Restore it from a copy.") from None
            return Record(secrets.token_hex(4))
        except (OSError, msgspec.DecodeError) as error:
            raise StorageError(f"Cannot read {self._record}: {error}. Restore it from a copy.") from None
        if record.format != FORMAT:
            raise StorageError(f"{self._record} has format {record.format}. Upgrade syncline to read it.")
        return record

    def write(self, record: Record) -> None:
        self.put(self._record, msgspec.json.format(msgspec.json.encode(record)).decode())

    def put(self, path: Path, text: str) -> None:
        with explained("write", path):
            write_atomically(path, [text.encode(), b"\n"])

    def _take_lock(self) -> None:
        self._lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(20):  # is_live holds it for an instant
            with suppress(BlockingIOError):
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        self._unlock()
        raise self._going_on()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keep launchers out, as far as the file system's locks reach. It writes nothing."""
        with explained("read", self.path):
            lock = (self.path / _LOCK).open()
        with lock:
            if _is_held(lock):
                raise self._going_on()
            yield

    def _going_on(self) -> UsageError:
        return UsageError(
            f"The run in {self.path} is going on. End it with `syncline stop --dir {self.path}`."
        )

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def claim(self) -> None:
        """Make the directory if need be, and keep other launchers out of it."""
        with explained("use", self.path):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not self.exists() and any(self.path.iterdir()):
                raise UsageError(f"{self.path} is not empty and holds no run. Give --dir a new directory.")
            self._take_lock()
            os.utime(self.path / _LOCK)
            self.invite.unlink(missing_ok=True)
            self._failure.unlink(missing_ok=True)
            self.logs.mkdir(0o700, exist_ok=True)
            (self.path / ".gitignore").write_text("*\n")  # the key is in here

    def list_here(self) -> None:
        """Let commands in this directory find a run that is kept elsewhere."""
        with suppress(OSError):
            RUNS.mkdir(exist_ok=True)
            (RUNS / ".gitignore").write_text("*\n")
            if self.path.resolve() not in map(_listed_path, RUNS.iterdir()):
                entry = new_directory()
                try:
                    entry.symlink_to(self.path)
                except OSError:  # exFAT has no links
                    entry.with_suffix(_POINTER).write_bytes(os.fsencode(self.path))

    def note_failure(self, reason: str) -> None:
        with suppress(StorageError):
            self.put(self._failure, printable(reason))

    def failure(self) -> str | None:
        """Why the last start ended with an exit code other than 0, if it did."""
        with suppress(FileNotFoundError):
            return self._failure.read_text("utf-8").strip()
        return None

    def release(self) -> None:
        with suppress(OSError):
            self.invite.unlink()
            # Brokers have served, and a reader that cannot see the lock may have fetched meanwhile.
            shutil.rmtree(self.fetched)
        self._discard_if_unused()
        self._unlock()

    def _discard_if_unused(self) -> None:
        if not self._record.exists() and not any(self.path.glob("shard-*")):
            shutil.rmtree(self.logs, ignore_errors=True)
            with suppress(OSError):
                for name in _OWN_FILES:
                    (self.path / name).unlink(missing_ok=True)
                self.path.rmdir()


def _is_held(lock: TextIO) -> bool:
    """If no launcher holds it, it is now shared until it is closed."""
    require_posix("Reading a run's directory", ASK_INSTEAD)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def new_directory() -> Path:
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _listed_path(entry: Path) -> Path:
    if entry.suffix == _POINTER:
        with suppress(OSError, ValueError):
            return Path(os.fsdecode(entry.read_bytes())).resolve()
    return entry.resolve()


def newest_first() -> list[RunDirectory]:
    runs = filter(RunDirectory.exists, (RunDirectory(_listed_path(entry)) for entry in RUNS.glob("*")))
    return sorted(runs, key=lambda run: (run.path / _LOCK).stat().st_mtime_ns, reverse=True)


def find_run(directory: Path | None) -> Path | None:
    """The directory if its run is live; given none, that of the newest live run started from here."""
    runs = newest_first() if directory is None else [RunDirectory(directory)]
    return next((run.path for run in runs if run.is_live()), None)


def choose_run(directory: Path | None) -> RunDirectory:
    """The run in the directory; given none, the newest started from here, a live one first."""
    if directory is not None:
        if not RunDirectory(directory).exists():
            raise UsageError(f"{directory} holds no run. Give --dir a directory of `syncline run`.")
        return RunDirectory(directory)
    if not (runs := newest_first()):
        raise UsageError("No run was started from here. Give --dir with a run's directory.")
    return next(filter(RunDirectory.is_live, runs), runs[0])


def find_broker(directory: Path | None) -> str | None:
    """The invite of the run that `find_run` finds."""
    deadline = time.monotonic() + STARTING_SECONDS
    while found := find_run(directory):
        with suppress(FileNotFoundError):
            return RunDirectory(found).invite.read_text().strip()
        if time.monotonic() > deadline:
            raise UsageError(f"The run in {found} has no broker yet. `syncline logs` shows what it is doing.")
        time.sleep(0.05)
    return None


def wait_until_ended(directory: Path | None, timeout: float) -> bool:
    found = find_run(directory)
    deadline = time.monotonic() + timeout
    while found and RunDirectory(found).is_live():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
