"""How every command meets a signal, or a stdout that fails: with one line, and no file left behind."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...protocol.errors import Error
from ...runtime.system import IS_WINDOWS, signals_named

_ENDING_SIGNALS = signals_named("SIGTERM", "SIGHUP", "SIGBREAK")


class _Signalled(SystemExit):
    """asyncio lets no other kind of exception out of a callback."""

    code: signal.Signals


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let `finally` blocks run before SIGTERM, SIGHUP or Ctrl-Break ends the process, as for Ctrl-C."""

    def unwind(number: int, _: object) -> None:
        for each in _ENDING_SIGNALS:  # a second one must not cut the cleaning short
            signal.signal(each, signal.SIG_IGN)
        raise _Signalled(signal.Signals(number))

    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, unwind)
    try:
        yield
    except _Signalled as signalled:
        with suppress(OSError):  # the terminal may be what went
            print(f"syncline: Ended by {signalled.code.name}.", file=sys.stderr, flush=True)
        signal.signal(signalled.code, signal.SIG_DFL)
        signal.raise_signal(signalled.code)
        sys.exit(128 + signalled.code)  # as a container's first process, it is immune


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again as it exits
            if isinstance(error, BrokenPipeError):  # its reader has seen enough
                raise
            raise Error(f"Cannot write to stdout: {error.strerror}.") from None


def check_stdout() -> None:
    """From now on a failure to write stdout is an `Error`, whoever prints."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a file of ours would take a closed one's place
        os.set_inheritable(spare, True)
    os.close(spare)
    if IS_WINDOWS and isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.isatty():
        # A console takes Unicode only through Python's own stream. Bytes would be read in its code page.
        return sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(_Stdout(1, "w", closefd=False)),
        encoding=getattr(sys.stdout, "encoding", None),
        errors="backslashreplace",  # a name need not fit the terminal's encoding
        line_buffering=True,  # so nothing is left to fail at exit, where nobody could report it
    )
