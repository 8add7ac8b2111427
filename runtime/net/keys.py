"""Key files and invites."""

import base64
import errno
import logging
import os
import re
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import zmq
from zmq.utils import z85

from ...protocol.errors import UsageError
from ..system import is_shared, require_posix
from ..text_files import read_text
from .addresses import may_hold_a_key, normal_address

logger = logging.getLogger("syncline")

_INVITE = "syncline://"
# What chats, mails and editors put around an invite, and into it where they wrap a long line.
_QUOTES = "\"'`<>.\u2018\u2019\u201c\u201d"
_GAPS = re.compile(r"[\s\ufeff\u200b\u00ad]")
_renaming = threading.Lock()  # a file's lock keeps out other processes only


@dataclass(frozen=True)
class Credentials:
    """What a worker needs: the broker's public key and its own secret one, in Z85."""

    broker_public: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Target:
    address: str
    credentials: Credentials | None = None

    def to_text(self) -> str:
        """One line that means the same on every host: an invite, or without keys the address."""
        if self.credentials is None:
            return self.address
        token = z85.decode((self.credentials.broker_public + self.credentials.secret).encode())
        place = self.address.removeprefix("tcp://")
        return f"{_INVITE}{base64.urlsafe_b64encode(token).decode().rstrip('=')}@{place}"


def public_key(secret: str) -> str:
    return zmq.curve_public(secret.encode()).decode()


@dataclass(frozen=True)
class Keys:
    """A broker's secret key, and the one that it admits. Shards share one set."""

    broker_secret: str = field(repr=False)
    worker_secret: str = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(zmq.curve_keypair()[1].decode(), zmq.curve_keypair()[1].decode())

    @classmethod
    def from_text(cls, text: str, source: str = "The key") -> Self:
        try:
            keys = msgspec.json.decode(text, type=cls)
            public_key(keys.broker_secret), public_key(keys.worker_secret)
        except (ValueError, msgspec.MsgspecError, zmq.ZMQError) as error:
            raise UsageError(
                f"{source} is not a syncline key file: {error}. Copy it again, unchanged. "
                "`syncline broker --key FILE` makes one if FILE is missing."
            ) from None
        return keys

    @classmethod
    def load(cls, path: str | os.PathLike[str], create: bool = False) -> Self:
        _refuse_pasted_key(path)
        if create and not os.path.exists(path):
            cls.generate().save(path)
        if not isinstance(keys := _read_key_file(path), cls):
            raise UsageError(f"{path} is an invite, which is for workers. This needs the broker's key file.")
        return keys

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a private file, whole. An existing one stays: shards may race to make it."""
        unfinished = Path(path).parent / f".syncline-{secrets.token_hex(8)}.unfinished"
        try:
            unfinished.parent.mkdir(0o700, parents=True, exist_ok=True)
            unfinished.touch(0o600, exist_ok=False)
            try:
                with unfinished.open("w") as file:
                    file.write(self.to_text() + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                _name_unless_taken(unfinished, path)
            finally:
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot write the key file {path}: {error.strerror}.") from None

    @property
    def credentials(self) -> Credentials:
        return Credentials(public_key(self.broker_secret), self.worker_secret)

    def invite(self, address: str) -> str:
        return Target(normal_address(address), self.credentials).to_text()


def _name_unless_taken(file: Path, name: str | os.PathLike[str]) -> None:
    try:
        os.link(file, name)  # the one way that also holds between the hosts of a shared file system
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        # exFAT and its like have no links, so rivals take turns. Once the name is taken the lock is needless.
        lock = Path(f"{name}.lock")
        with _renaming, lock.open("a") as turn:
            os.lockf(turn.fileno(), os.F_LOCK, 0)
            if not os.path.lexists(name):
                file.rename(name)
        lock.unlink(missing_ok=True)


def _refuse_pasted_key(path: str | os.PathLike[str]) -> None:
    if _squeezed(str(path)).lower().startswith(("{", "syncline:/")):  # a Path drops the second slash
        raise UsageError("Give the path of a key file, not a key or an invite itself.")


def _can_be_named(path: str | os.PathLike[str]) -> bool:
    """Whether this is surely a path, and not a secret that was typed in place of one."""
    folder = os.path.dirname(path)
    in_a_folder = len(folder) > 4 and os.path.isdir(folder)  # a key may begin with a slash or two
    return in_a_folder or os.path.exists(path) or not may_hold_a_key(str(path))


def _read(path: str | os.PathLike[str], kind: str) -> str:
    called = f"the {kind} {os.path.abspath(path)}" if _can_be_named(path) else f"the {kind}"
    if not (text := read_text(path, called).strip()):
        raise UsageError(f"Cannot read {called}: it is empty. Copy it again.")
    return text


def _read_key_file(path: str | os.PathLike[str]) -> Keys | Credentials:
    """An invite's file may stand in for it, and holds only a worker's part."""
    if _is_invite(text := _read(path, "key file")):
        return _parse_invite(text, f"The invite in {path}")[1]
    keys = Keys.from_text(text, str(path))
    if is_shared(path):
        logger.warning(
            "Other users may be able to read the key file. Run: chmod 600 %s "
            "(on a disk without permissions, such as exFAT, mount it with umask=077)",
            path,
        )
    return keys


def load_credentials(path: str | os.PathLike[str]) -> Credentials:
    _refuse_pasted_key(path)
    found = _read_key_file(path)
    return found.credentials if isinstance(found, Keys) else found


def _squeezed(text: str) -> str:
    return _GAPS.sub("", text).strip(_QUOTES)


def _is_invite(text: str) -> bool:
    return _squeezed(text).lower().startswith(_INVITE)


def _parse_invite(text: str, source: str) -> tuple[str, Credentials]:
    token, _, place = _squeezed(text)[len(_INVITE) :].partition("@")
    if re.fullmatch(r"[\w-]{86}", token, re.A):
        keys = z85.encode(base64.urlsafe_b64decode(token + "==")).decode()
        with suppress(UsageError):
            return normal_address(place), Credentials(keys[:40], keys[40:])
    raise UsageError(
        f"{source} is incomplete, or has other text in it. "
        "Copy the whole line that `syncline invite` prints, and nothing else."
    )


def _read_target(path: str) -> Target:
    if _is_invite(text := _read(path, "invite")):
        return Target(*_parse_invite(text, f"The invite in {path}"))
    with suppress(UsageError):
        return Target(normal_address(text))
    if text.startswith("{"):
        raise UsageError(f"{path} looks like a key file, which has no address. Give an invite, or use --key.")
    raise UsageError(
        f"{path} holds neither an invite nor an address. "
        "Save the line that `syncline invite` prints, and nothing else, as plain text."
    )


def require_text(**arguments: object) -> None:
    """Refuse what is neither None, a string nor a path. A number would be taken for a file descriptor."""
    for name, value in arguments.items():
        if not isinstance(value, str | os.PathLike | None):
            hint = " Pass its `.address`." if hasattr(type(value), "address") else ""
            raise UsageError(f"{name} must be a string or a path, not a {type(value).__name__}.{hint}")


def parse_target(text: str | os.PathLike[str], key: str | os.PathLike[str] | Keys | None = None) -> Target:
    """Read an address, an invite or a file that holds either. `key` is a key file or an invite's file."""
    text = os.fspath(text).strip()
    may_be_path = bool(text) and "://" not in text
    if _is_invite(text):
        target = Target(*_parse_invite(text, "The invite"))
    elif may_be_path and os.path.exists(text) and not (":" in text and os.path.isdir(text)):
        target = _read_target(text)
    elif may_be_path and (":" not in text or re.search(r"[/\\]", text.rstrip("/"))) and _can_be_named(text):
        raise UsageError(
            f"Cannot read the invite {os.path.abspath(text)}: there is no such file. "
            "Give its full path, or an address with a port, such as HOST:7700."
        )
    else:
        target = Target(normal_address(text))
    if target.address.startswith("ipc://"):
        require_posix("An ipc:// address", "Start the run with --port, or bind the broker to tcp://.")
    if not key or target.credentials:
        return target
    return Target(target.address, key.credentials if isinstance(key, Keys) else load_credentials(key))
