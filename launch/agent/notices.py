"""Signals that are meant for the user's script, such as Slurm's notice that the job's time is nearly up."""

import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from ...runtime.system import signals_named

NOTICES = signals_named("SIGUSR1", "SIGUSR2", "SIGURG", "SIGALRM", "SIGXCPU")
SHELL_NAMES = " ".join(number.name.removeprefix("SIG") for number in NOTICES)
WITNESS_SECONDS = 0.5
SAME_NOTICE_SECONDS = 1.0


class NoticeRelay:
    """Sees that a notice reaches the agent's processes once, by however many ways it reaches the agent.

    Depending on its configuration, Slurm signals the agent alone or all that the agent started. A witness
    process, which a notice ends, tells which.
    """

    def __init__(self, deliver: Callable[[int], None]) -> None:
        self._deliver = deliver
        self._heard: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler

    def start(self) -> None:
        for number in NOTICES:
            signal.signal(number, lambda number, _: self.hear(number))
        witness = _start_witness() if "SLURM_JOB_ID" in os.environ else None
        threading.Thread(target=self._relay, args=[witness], daemon=True).start()

    def hear(self, number: int) -> None:
        self._heard.put(number)

    def _relay(self, witness: subprocess.Popen[bytes] | None) -> None:
        repeats_until: dict[int, float] = {}
        while True:
            number = self._heard.get()
            is_new = time.monotonic() >= repeats_until.get(number, 0)
            if witness and _ends_soon(witness):
                witness = _start_witness()
            elif is_new:
                self._deliver(number)
            repeats_until[number] = time.monotonic() + SAME_NOTICE_SECONDS


def _start_witness() -> subprocess.Popen[bytes]:
    """In a process group of its own, as a worker is. It also ends with the agent, when its stdin closes."""
    script = f"trap exit {SHELL_NAMES}; read line"
    return subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)


def _ends_soon(witness: subprocess.Popen[bytes]) -> bool:
    try:
        witness.wait(WITNESS_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True
