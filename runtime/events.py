"""What a process of a run tells its launcher. Its stdout and stderr are the user's, and nobody parses them.

The launcher's agent names a FIFO in the environment. Unlike a descriptor, a path survives the programs that
wrap a script, and cannot come to mean one of the script's own files.
"""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from ..protocol.custody import Custody

EVENTS_VARIABLE = "SYNCLINE_EVENTS"
# Set only for the launcher's own brokers. One that a script starts goes on logging to its stderr.
LOG_VARIABLE = "SYNCLINE_LOG_EVENTS"
COPIES_VARIABLE = "SYNCLINE_COPIES"
LAST_CALL_VARIABLE = "SYNCLINE_LAST_CALL"

AUTO_HINT = "join(..., auto=True) measures the steps and links, and usually reaches a good model sooner."


class LastCall:
    """The bytes on the socket over which an agent asks its workers for their copies, before it ends them."""

    ASKED = b"?"
    HEARD = b"."
    WRITTEN = b"!"


class Listening(Struct, tag=True):
    """A broker has recovered its directory, and serves."""


class Stopping(Struct, tag=True):
    """A client has asked the leader to stop, and it waits for the workers to leave."""

    absent: list[str]  # the shards that it misses. It is sent again when they change


class StopDone(Struct, tag=True):
    """A broker ends because a client asked it to."""

    absent: list[str]


class Seated(Struct, tag=True):
    """A broker's store is in the leader's log."""

    index: int


class Uploads(Struct, tag=True):
    """From a leader: how long the slowest worker's recent deltas took to reach all their shards."""

    seconds: float


class LogLine(Struct, tag=True):
    level: int
    text: bytes


class BrokerMissed(Struct, tag=True):
    """A worker has given up on reaching its broker."""


class JoinedWithoutAuto(Struct, tag=True):
    """The launcher then gives `AUTO_HINT`, once for all its workers."""


class DemoProgress(Struct, tag=True):
    done: float  # a share of all samples
    loss: float | None  # JSON has None for what is not finite


ProcessEvent = (
    Listening
    | Stopping
    | StopDone
    | Seated
    | Uploads
    | Custody
    | LogLine
    | BrokerMissed
    | JoinedWithoutAuto
    | DemoProgress
)


def tell_launcher(event: ProcessEvent) -> None:
    """Does nothing without a launcher. Keep an event under PIPE_BUF, so that writers cannot interleave."""
    if path := os.environ.get(EVENTS_VARIABLE):
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
            os.set_blocking(fifo.fileno(), True)
            fifo.write(msgspec.json.encode(event) + b"\n")
