"""The output of a run: prefixed on the console, and kept in files."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..protocol.text import printable
from ..runtime.events import LogLine
from .agent.messages import Output
from .spool import Spool

EVERYTHING = "all.log"


def worker_name(rank: int) -> str:
    return f"rank {rank}"


def log_file(logs: Path, name: str) -> Path:
    return logs / f"{name.replace(' ', '-')}.log"


def replay(path: Path, may_grow: Callable[[], bool]) -> bool:
    """Copy a log to stdout for as long as it may grow. Returns whether it exists."""
    offset = 0
    while True:
        is_last = not may_grow()  # asked before reading, so that the last lines are not missed
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            shutil.copyfileobj(file, sys.stdout.buffer)
            offset = file.tell()
        sys.stdout.buffer.flush()
        if is_last:
            return path.exists()
        time.sleep(0.2)


class Transcript:
    """Owns the run's log files and the console. Neither can hold up the run, or end it."""

    def __init__(self, logs: Path, verbose: bool = True) -> None:
        self._logs = logs
        self._verbose = verbose
        self._topics_said: set[str] = set()
        self._stderr = Spool(2, logs, lambda error: None)
        # One spool for one file, so that its lines keep their order.
        self._stdout = self._stderr if os.path.sameopenfile(1, 2) else Spool(1, logs, self._stdout_failed)

    def say(self, text: str, always: bool = False) -> None:
        line = f"syncline: {printable(text)}\n".encode()
        self._keep(self._logs / EVERYTHING, line)
        self._keep(log_file(self._logs, "launcher"), time.strftime("%F %T ").encode() + line)
        if always or self._verbose:
            self._stderr.put(line)

    def say_once(self, topic: str, text: str, always: bool = False) -> None:
        if topic not in self._topics_said:
            self._topics_said.add(topic)
            self.say(text, always)

    def worker_output(self, rank: int, output: Output) -> None:
        text = self._keep_lines(output.name, str(rank), output.lines)
        (self._stderr if output.is_stderr else self._stdout).put(text)

    def broker_output(self, output: Output) -> None:
        text = self._keep_lines(output.name, output.name, output.lines)
        if self._verbose and output.is_stderr:
            self._stderr.put(text)

    def broker_log(self, name: str, line: LogLine) -> None:
        text = self._keep_lines(name, name, [line.text])
        if self._verbose and line.level != logging.INFO:  # its routine stays in its log
            self._stderr.put(text)

    def wait(self, seconds: float | None) -> None:
        """Until the console has everything."""
        self._stdout.wait(seconds)
        self._stderr.wait(seconds)

    def _keep_lines(self, name: str, prefix: str, lines: list[bytes]) -> bytes:
        """Returns them with their prefix."""
        text = b"".join(b"[%s] %s\n" % (prefix.encode(), line) for line in lines)
        self._keep(log_file(self._logs, name), b"\n".join(lines) + b"\n")
        self._keep(self._logs / EVERYTHING, text)
        return text

    def _keep(self, path: Path, text: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(text)
        except OSError as error:
            self.say_once(
                "logs", f"Cannot write {path}: {error.strerror}. The logs will have gaps.", always=True
            )

    def _stdout_failed(self, error: OSError) -> None:
        if not isinstance(error, BrokenPipeError):  # its reader has seen enough
            text = f"Cannot write to stdout: {error.strerror}. `syncline logs` prints the workers' output."
            self.say_once("stdout", text, always=True)
