"""The `syncline` command. Every command imports what is heavy only when it runs."""

import logging
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any

import typer

from ...protocol.errors import Error
from ...runtime.events import LOG_VARIABLE, LogLine, tell_launcher
from ...runtime.system import JOIN_INSTEAD, require_posix
from ..terminal import complain
from . import broker, demo, export, history, invite, rollback, run, status, stop
from .process import check_stdout, unwinding_on_signals

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _needing_posix(command: Callable[..., None], remedy: str = JOIN_INSTEAD) -> Callable[..., None]:
    """Its flags and its help work everywhere."""

    @wraps(command)
    def checked(**flags: Any) -> None:
        require_posix(f"`syncline {command.__name__}`", remedy)
        command(**flags)

    return checked


app.command()(_needing_posix(demo.demo, "Run it on Linux, or in WSL."))
app.command(context_settings={"allow_interspersed_args": False})(_needing_posix(run.run))
app.command()(_needing_posix(run.check))
app.command()(_needing_posix(broker.broker))
app.command()(status.status)
app.command()(_needing_posix(run.logs, "Run it on the machine that started the run."))
app.command()(stop.stop)
app.command()(invite.invite)
app.command()(export.export)
app.command()(history.history)
app.command()(rollback.rollback)


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class _LauncherHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).encode(errors="backslashreplace").splitlines():
            tell_launcher(LogLine(record.levelno, line[:2000]))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"syncline {version('syncline')}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _configure(
    log_level: Annotated[
        LogLevel,
        typer.Option(envvar="SYNCLINE_LOG_LEVEL", case_sensitive=False, help="How much to log to stderr."),
    ] = LogLevel.info,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train one model on many machines over ordinary networks."""
    handler = _LauncherHandler() if LOG_VARIABLE in os.environ else logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("syncline")
    logger.addHandler(handler)
    logger.setLevel(log_level.upper())


def main() -> None:
    check_stdout()
    try:
        with unwinding_on_signals():
            app(prog_name="syncline")
    except Error as error:
        sys.exit(complain(error))
