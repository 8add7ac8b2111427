"""Which broker a command is about: the flags that name it, and the order in which they count."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ...protocol.errors import UsageError
from ...runtime.system import ASK_INSTEAD, require_posix

BrokerOption = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="ADDRESS",
        help="An address or an invite file. Default: SYNCLINE_BROKER, else the newest run started here.",
    ),
]
RunOption = Annotated[
    Path | None, typer.Option("--dir", metavar="DIR", help="A directory of `syncline run`.")
]
KeyOption = Annotated[
    Path | None, typer.Option("--key", metavar="FILE", help="The broker's key file. Default: SYNCLINE_KEY.")
]
TimeoutOption = Annotated[
    float,
    typer.Option(
        "--timeout", metavar="SECONDS", envvar="SYNCLINE_TIMEOUT", help="How long to try to reach the broker."
    ),
]
TIMEOUT = 5.0


def named_broker(broker: str | None, directory: Path | None) -> str | None:
    """The broker that a flag or the environment names, or None if a run directory is to decide."""
    if broker is not None and directory is not None:
        raise UsageError("Give --broker or --dir, not both.")
    if broker is not None and not broker.strip():
        # An unset shell variable must not turn `stop` on some other run.
        raise UsageError("--broker is empty. Give an address, such as 127.0.0.1:7700, or an invite file.")
    return None if directory else broker or os.environ.get("SYNCLINE_BROKER", "").strip() or None


def locate(broker: str | None, directory: Path | None) -> str:
    """An address or an invite. An invite holds keys, so never print or log the result."""
    from ..run.directory import RunDirectory, find_broker, newest_first

    if found := named_broker(broker, directory) or find_broker(directory):
        return found
    require_posix("Finding a run without --broker", ASK_INSTEAD)
    ended = [run.path for run in ([RunDirectory(directory)] if directory else newest_first()) if run.exists()]
    raise UsageError(
        f"No run is live: the one in {ended[0]} has ended. `syncline run --dir` resumes it."
        if ended
        else f"No run is live in {directory or './.syncline'}. "
        "Give --dir with a live run's directory, or --broker with an address such as 127.0.0.1:7700."
    )
