"""Every error a user can meet, split by what to do about it."""

from .text import printable


class Error(Exception):
    """The base of all syncline errors. Each argument is one line, whatever the names in it hold."""

    def __str__(self) -> str:
        return "\n  ".join(printable(str(line)) for line in self.args)


class UsageError(Error, ValueError):
    """An argument, option or file is wrong. Nothing was changed."""


class MismatchError(UsageError):
    """A shape, dtype or option differs from the state's."""


class RefusedError(Error):
    """The broker refused a delta or a request. None of it was applied."""


class LimitError(RefusedError):
    """A stated limit was exceeded."""


class ProtocolError(Error):
    """A peer sent something that is not a message of this protocol version."""


class AuthenticationError(Error):
    """The key is wrong or missing."""


class UnreachableError(Error):
    """The broker, a shard or the awaited workers did not turn up in time."""


class StateLostError(Error):
    """The broker no longer has the history that this worker followed."""


class StorageError(Error):
    """A directory is locked, damaged, full or of an unknown format."""


def error_named(kind: str, text: str) -> Error:
    """Rebuild an error that crossed the wire as its class name and text."""
    found = globals().get(kind)
    return found(text) if isinstance(found, type) and issubclass(found, Error) else Error(text)
