"""The driver's end of a benchmark process. member.py is the other end."""

import json
import select
import subprocess
import time
from contextlib import suppress
from pathlib import Path

PATIENCE_SECONDS = 120


class BenchmarkError(Exception):
    pass


class Process:
    def __init__(self, name, argv, environment, directory):
        self.name = name
        self.popen = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=directory,
            env=environment,
            start_new_session=True,
        )
        self.pid = None  # its first answer; not Popen's, if a profiler wraps it

    def fileno(self):
        return self.popen.stdout.fileno()

    def send(self, verb, **arguments):
        with suppress(BrokenPipeError):  # reading the answer reports the death
            self.popen.stdin.write(json.dumps([verb, arguments]).encode() + b"\n")
            self.popen.stdin.flush()

    def hang_up(self):
        with suppress(BrokenPipeError):
            self.popen.stdin.close()

    def reap(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(seconds)
        self.popen.kill()
        self.popen.wait()
        self.popen.stdout.close()

    def family(self):
        """Its pid and its descendants': hivemind works in child processes."""
        pids = [self.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(FileNotFoundError, ProcessLookupError):
                    pids += map(int, children.read_text().split())
        return pids

    def reset_peak_memory(self):
        for pid in self.family():
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def peak_memory(self):
        """The largest resident size, in bytes, of it or of any one descendant."""
        peaks = []
        for pid in self.family():
            with suppress(OSError, IndexError):  # a helper that compiles kernels may just have ended
                peaks.append(
                    1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
                )
        return max(peaks)


def cpu_seconds(pids):
    # The clock that clock_getcpuclockid() names; /proc only counts in hundredths of a second.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def answers(asked, others=()):
    """One answer from each process asked. The death of any, or of one of the others, is an error at once."""
    got = {}
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(got) < len(asked):
        ready = select.select({*asked, *others}, [], [], max(0, deadline - time.monotonic()))[0]
        if not ready:
            silent = ", ".join(process.name for process in asked if process not in got)
            raise BenchmarkError(f"No answer in {PATIENCE_SECONDS} s from {silent}.")
        for process in ready:
            line = process.popen.stdout.readline()
            if not line:
                raise BenchmarkError(f"{process.name} ended early; its own message is above.")
            got[process] = json.loads(line)
    return [got[process] for process in asked]
