"""Key files and invites."""

import base64
import codecs
import logging
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import zmq
from zmq.utils import z85

from ...protocol.errors import UsageError
from .addresses import may_hold_a_key, normal_address

logger = logging.getLogger("syncline")

_INVITE = "syncline://"
_WRAPPING = " \t\r\n\ufeff\"'`<>."  # what chats, mails and editors put around an invite
_FILE_BYTES = 64 << 10


@dataclass(frozen=True)
class Credentials:
    """What a worker needs: the broker's public key and its own secret one, in Z85."""

    broker_public: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Target:
    address: str
    credentials: Credentials | None = None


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
        except (ValueError, msgspec.MsgspecError, zmq.ZMQError):
            raise UsageError(
                f"{source} is not a syncline key file. "
                "`syncline broker --key FILE` makes one if FILE is missing."
            ) from None
        return keys

    @classmethod
    def load(cls, path: str | os.PathLike[str], create: bool = False) -> Self:
        if str(path).startswith("{") or _is_invite(str(path)):
            raise UsageError("Give the path of a key file, not a key or an invite itself.")
        if create and not os.path.exists(path):
            cls.generate().save(path)
        if _is_invite(text := _read(path)):
            raise UsageError(f"{path} is an invite, which is for workers. This needs the broker's key file.")
        keys = cls.from_text(text, str(path))
        if os.stat(path).st_mode & 0o077:
            logger.warning("Other users may be able to read the key file. Run: chmod 600 %s", path)
        return keys

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a private file, whole. An existing one stays: shards may race to make it."""
        try:
            Path(path).parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=Path(path).parent) as file:
                file.write(self.to_text() + "\n")
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
        except FileExistsError:
            pass
        except OSError as error:
            raise UsageError(f"Cannot write the key file {path}: {error.strerror}.") from None

    @property
    def credentials(self) -> Credentials:
        return Credentials(public_key(self.broker_secret), self.worker_secret)

    def invite(self, address: str) -> str:
        token = z85.decode((public_key(self.broker_secret) + self.worker_secret).encode())
        place = normal_address(address).removeprefix("tcp://")
        return f"{_INVITE}{base64.urlsafe_b64encode(token).decode().rstrip('=')}@{place}"


def _read(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_FILE_BYTES)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
        return data.decode("utf-16" if wide else "utf-8-sig").strip()
    except OSError as error:
        name = "the key file" if may_hold_a_key(str(path)) else path
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _is_invite(text: str) -> bool:
    return text.strip(_WRAPPING).lower().startswith(_INVITE)


def _parse_invite(text: str) -> Target:
    line = "".join(text.strip(_WRAPPING).split())  # mail wraps long lines
    token, _, place = line[len(_INVITE) :].partition("@")
    if not re.fullmatch(r"[\w-]{86}", token, re.A) or not place:
        raise UsageError("The invite is incomplete. Copy the whole line that `syncline invite` prints.")
    keys = z85.encode(base64.urlsafe_b64decode(token + "==")).decode()
    return Target(normal_address(place), Credentials(keys[:40], keys[40:]))


def require_text(**arguments: object) -> None:
    """Refuse what is neither None, a string nor a path. A number would be taken for a file descriptor."""
    for name, value in arguments.items():
        if not isinstance(value, str | os.PathLike | None):
            hint = " Pass its `.address`." if hasattr(type(value), "address") else ""
            raise UsageError(f"{name} must be a string or a path, not a {type(value).__name__}.{hint}")


def parse_target(text: str | os.PathLike[str], key: str | os.PathLike[str] | Keys | None = None) -> Target:
    """Read an address, an invite or a file that holds either. `key` is a key file or an invite's file."""
    text = os.fspath(text).strip()
    if "://" not in text and os.path.isfile(text):
        text = _read(text)
    elif ":" not in text and "/" in text and not may_hold_a_key(text):
        raise UsageError(f"Cannot read an invite from {text!r}: there is no such file.")
    target = _parse_invite(text) if _is_invite(text) else Target(normal_address(text))
    if not key or target.credentials:
        return target
    if isinstance(key, Keys):
        return Target(target.address, key.credentials)
    content = _read(key)
    if _is_invite(content):
        return Target(target.address, _parse_invite(content).credentials)
    return Target(target.address, Keys.from_text(content, str(key)).credentials)
