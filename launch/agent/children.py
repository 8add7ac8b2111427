"""A process that cannot outlive the agent, with all that it started, and its output and events."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from ...runtime.events import EVENTS_VARIABLE, ProcessEvent
from .messages import Death
from .notices import SHELL_NAMES

GRACE_SECONDS = 8.0
LINGER_SECONDS = 2.0  # for what a process leaves running
MAX_LINE_BYTES = 1 << 16
REDRAW_SECONDS = 5.0

# Leads the process group. Its stdin closes when the agent dies, even of SIGKILL, and then it ends the group.
# It also keeps the group's id taken, so a late signal cannot hit a stranger.
_GUARD = f"trap '' TERM INT HUP {SHELL_NAMES}; echo; read line; kill -TERM 0; sleep 5; kill -KILL 0"
_decoder: msgspec.json.Decoder[ProcessEvent] = msgspec.json.Decoder(ProcessEvent)


class Lines:
    """Cuts a stream into lines. Of a line that a progress bar redraws, one form is kept now and then."""

    def __init__(self, now: float) -> None:
        self._rest = b""
        self._drawn_at = now

    def feed(self, data: bytes, now: float) -> list[bytes]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if b"\r" in self._rest[:-1]:
            drawn, _, drawing = self._rest[:-1].rpartition(b"\r")
            self._rest = drawing + self._rest[-1:]
            if drawn and now - self._drawn_at >= REDRAW_SECONDS:
                self._drawn_at = now
                lines.append(drawn)
        if len(self._rest) > MAX_LINE_BYTES:
            lines.append(self._rest)
            self._rest = b""
        return [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]

    def finish(self, now: float) -> list[bytes]:
        return self.feed(b"\n", now) if self._rest else []


class Child:
    def __init__(self, argv: list[bytes], environment: dict[bytes, bytes], lock: int, fifo: Path) -> None:
        """`lock` is a descriptor that stays open for as long as any of the group may live.

        The `fifo` takes its events. It is left for the next start, which then needs no room on the disk.
        """
        if not fifo.exists():
            fifo.parent.mkdir(0o700, exist_ok=True)
            os.mkfifo(fifo, 0o600)
        self._events = fifo.open("r+b", buffering=0)  # as a writer too, so it has no end between events
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
            pass_fds=[lock],
        )
        assert self._guard.stdout
        self._guard.stdout.readline()  # its trap is set
        try:
            self._process = subprocess.Popen(
                argv,
                env=environment | {os.fsencode(EVENTS_VARIABLE): os.fsencode(fifo)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self._guard.pid,
            )
        except BaseException:
            with self._guard, self._events:
                self._guard.kill()
            raise

    def signal(self, number: signal.Signals) -> None:
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, number)

    def notify(self, number: int) -> None:
        """Unlike `signal`, this spares the rest of the group, which has no handler for it."""
        self._process.send_signal(number)

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))

    def follow(
        self, emit: Callable[[bool, list[bytes]], None], tell: Callable[[ProcessEvent], None]
    ) -> Death:
        """Pass on (is_stderr, lines) and events until the process ends, then end the rest of its group."""
        last_line = b""
        with self._guard, self._process, self._events, selectors.DefaultSelector() as pipes:
            for pipe in (self._process.stdout, self._process.stderr, self._events):
                assert pipe
                pipes.register(pipe, selectors.EVENT_READ, Lines(time.monotonic()))

            def has_output() -> bool:
                return len(pipes.get_map()) > 1

            def relay(seconds: float, closing: bool = False) -> None:
                nonlocal last_line
                for key, _ in pipes.select(seconds):
                    data = os.read(key.fd, 1 << 20)
                    now = time.monotonic()
                    lines = key.data.feed(data, now)
                    if closing or not data:
                        pipes.unregister(key.fileobj)
                        lines += key.data.finish(now)
                    if key.fileobj is self._events:
                        for line in lines:
                            with suppress(msgspec.DecodeError, UnicodeError):
                                tell(_decoder.decode(line))
                    elif lines:
                        is_stderr = key.fileobj is self._process.stderr
                        emit(is_stderr, lines)
                        if is_stderr:
                            last_line = next(filter(bytes.strip, reversed(lines)), last_line)

            while self._process.poll() is None:
                relay(0.2 if has_output() else 0.02)
            self.signal(signal.SIGTERM)
            deadline = time.monotonic() + LINGER_SECONDS
            while has_output() and time.monotonic() < deadline:
                relay(0.2)
            self.signal(signal.SIGKILL)
            relay(0.2 if has_output() else 0, closing=True)
        return Death(self._process.returncode, last_line[:500].decode(errors="replace").strip())
