"""The output of a run: prefixed on the console, and kept in files."""

import asyncio
import os
import queue
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .agent.messages import Output
from .terminal import printable

EVERYTHING = "all.log"
MAX_BACKLOG = 16  # batches of lines that the console has not taken yet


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
    def __init__(self, logs: Path, verbose: bool = True) -> None:
        self._logs = logs
        self._verbose = verbose
        self._full = False
        # By the name of a process: takes its stdout, which then stays off the console.
        self.readers: dict[str, Callable[[str], None]] = {}
        # A console that blocks, like a pager, must hold up the output but not the supervision.
        self._backlog: queue.SimpleQueue[tuple[bool, bytes] | None] = queue.SimpleQueue()
        self._printer = threading.Thread(target=self._print, daemon=True)
        self._printer.start()

    def say(self, text: str, always: bool = False) -> None:
        line = f"syncline: {printable(text)}\n".encode()
        self._keep(self._logs / EVERYTHING, line)
        self._keep(log_file(self._logs, "launcher"), time.strftime("%F %T ").encode() + line)
        if always or self._verbose:
            self._backlog.put((True, line))

    async def relay(self, output: Output) -> None:
        prefix = f"[{output.name.removeprefix('rank ')}] ".encode()
        text = b"".join(prefix + line + b"\n" for line in output.lines)
        self._keep(log_file(self._logs, output.name), b"\n".join(output.lines) + b"\n")
        self._keep(self._logs / EVERYTHING, text)
        if not output.is_stderr and (reader := self.readers.get(output.name)):
            for line in output.lines:
                reader(line.decode(errors="replace"))
        elif output.name.startswith("rank "):
            self._backlog.put((output.is_stderr, text))
        elif self._verbose:  # a broker's routine stays in its log
            self._backlog.put((True, re.sub(rb"(?m)^\[[^]]*\] \S+ INFO .*\n", b"", text)))
        while self._backlog.qsize() > MAX_BACKLOG:
            await asyncio.sleep(0.005)

    async def drain(self) -> None:
        while self._backlog.qsize():
            await asyncio.sleep(0.005)

    def close(self, seconds: float | None) -> None:
        """Wait until the console has everything."""
        self._backlog.put(None)
        self._printer.join(seconds)

    def _keep(self, path: Path, text: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(text)
        except OSError as error:  # no reason to end the training
            if not self._full:
                self._full = True
                self.say(f"Cannot write {path}: {error.strerror}. The logs will have gaps.", always=True)

    def _print(self) -> None:
        while entry := self._backlog.get():
            is_stderr, text = entry
            with suppress(OSError):  # the run outlives a closed pipe
                while text:
                    text = text[os.write(2 if is_stderr else 1, text) :]
