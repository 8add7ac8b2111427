"""The process that compiles kernels into the cache, so that no training step waits for the compiler's GIL.

It reads a kernel's name and dtype from each line of stdin, until an empty line or its parent's end.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from .kernel_cache import KernelCache
from .system import try_lock

# For this long it gets only idle cores. A machine that has none must then share.
PATIENCE_SECONDS = 60.0

_ATTEMPTS = 3
_POLL_SECONDS = 0.2
_DONE = b"compiled"


class CompileHelper:
    """The parent's end, for one thread. The host's turn to compile is ours while we have a process."""

    def __init__(self, cache: KernelCache, exiting: threading.Event) -> None:
        self._cache = cache
        self._exiting = exiting
        self._turn: IO[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: threading.Timer | None = None
        # A frozen application's executable would start the application again.
        self._attempts = _ATTEMPTS if sys.executable and not getattr(sys, "frozen", False) else 0

    def compile(self, name: str, dtype: str, is_stale: bool) -> bool:
        """Has it put into the cache, here or by another process of the host. False if no helper works.

        If it `is_stale`, the cache's note of it proves nothing.
        Raises if the helpers are killed: whatever ends them, such as a lack of memory, must not get ours.
        """
        while self._attempts and not self._exiting.is_set():
            has_turn = self._take_turn()
            if self._cache.has(name, dtype) and not is_stale:
                return True
            if not has_turn:
                self._exiting.wait(_POLL_SECONDS)
            elif self._ask(name, dtype):
                return True
            else:
                self._attempts -= 1
                if self._end_process() < 0 and not self._attempts:
                    raise RuntimeError("the process that compiles them keeps being killed. Is memory short?")
        return False

    def rest(self) -> None:
        self._end_process()
        if self._turn:
            self._turn.close()
            self._turn = None

    def kill(self) -> None:
        """From any thread. numba writes each file under another name first, so the cache stays whole."""
        if process := self._process:
            process.kill()

    def _take_turn(self) -> bool:
        if not self._turn:
            lock = self._cache.lock.open("ab")
            if not try_lock(lock.fileno()):
                lock.close()
                return False
            self._turn = lock
        return True

    def _ask(self, name: str, dtype: str) -> bool:
        with suppress(OSError):
            process = self._process or self._start(is_idle=self._attempts == _ATTEMPTS)
            assert process.stdin and process.stdout
            process.stdin.write(f"{name} {dtype}\n".encode())
            return any(line.strip() == _DONE for line in process.stdout)  # numba may print too
        return False

    def _start(self, is_idle: bool) -> "subprocess.Popen[bytes]":
        # The script may have changed where syncline and numba are found. BLAS's threads would only spin.
        path = os.pathsep.join(os.path.abspath(each) for each in sys.path)
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.IDLE_PRIORITY_CLASS * is_idle
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._cache.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            creationflags=flags,
            start_new_session=is_idle,  # Linux shares the cores among sessions first
        )
        with suppress(OSError):  # if memory runs out, Linux ends this one and not the training
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        if is_idle:
            _leave_only_idle_cores(process.pid)
            # Only root could raise its priority again, so it is replaced.
            self._timer = threading.Timer(PATIENCE_SECONDS, process.kill)
            self._timer.daemon = True
            self._timer.start()
        return process

    def _end_process(self) -> int:
        """Returns its exit code."""
        if self._timer:
            self._timer.cancel()
        if not (process := self._process):
            return 0
        assert process.stdin
        with process, suppress(OSError):  # which closes the pipes, and waits
            process.stdin.write(b"\n")  # closing is not enough, since a forked child may hold the pipe too
        self._process = None
        return process.returncode


def _leave_only_idle_cores(pid: int) -> None:
    with suppress(OSError):
        if sys.platform != "win32":
            os.setpriority(os.PRIO_PROCESS, pid, 19)
        if sys.platform == "linux":  # unlike a nice process, it then gives way the moment that another wakes
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
            Path(f"/proc/{pid}/autogroup").write_text("19")


def _follow_parent(parent: int) -> None:
    """In a session of its own, it is spared by what kills the parent's group."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _serve(cache: KernelCache) -> None:
    threading.Thread(target=_follow_parent, args=[os.getppid()], daemon=True).start()
    from ..protocol.kernels.compiler import compile_kernel

    while order := sys.stdin.readline().split():
        name, dtype = order
        compile_kernel(name, dtype, cache.anchor)
        cache.note(name, dtype)
        print(f"\n{_DONE.decode()}", flush=True)
    os._exit(0)  # taking numba apart would only cost time


if __name__ == "__main__":
    _serve(KernelCache(Path(sys.argv[1])))
