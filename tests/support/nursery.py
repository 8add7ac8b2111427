"""Real worker processes that start at once: each is forked from one that has imported its framework."""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Child:
    def __init__(self, pid, log):
        self.pid = pid
        self._log = log
        self._status = log.with_suffix(".status")

    @property
    def said(self):
        return self._log.read_text(errors="replace")

    def wait(self):
        while not (self._status.exists() and (text := self._status.read_text())):
            time.sleep(0.01)
        return int(text)

    def output(self):
        assert self.wait() == 0, self.said[-6000:]
        return self.said

    def has_result(self):
        return "\nresult " in self.output()

    def result(self):
        """What the script printed after "result"."""
        return json.loads(self.output().rpartition("result ")[2].splitlines()[0])

    def kill(self):
        if not self._status.exists():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class Nursery:
    def __init__(self, process, folder):
        self._process = process
        self._folder = folder
        self.children = []

    def start(self, script, *arguments, cwd, hub=None, rank=0, workers=1, **variables):
        """A worker as `syncline run` would start it, with a place to save its optimizer."""
        if hub:
            ours = {"BROKER": hub.address, "RANK": rank, "WORLD_SIZE": workers, "COPIES": cwd / "copies"}
            variables = {f"SYNCLINE_{name}": value for name, value in ours.items()} | variables
        log = self._folder / f"{len(self.children)}.log"
        log.touch()
        order = [[str(each) for each in (script, *arguments)], {k: str(v) for k, v in variables.items()}]
        print(json.dumps([*order, str(cwd), str(log)]), file=self._process.stdin, flush=True)
        self.children.append(Child(int(self._process.stdout.readline()), log))
        return self.children[-1]

    @contextmanager
    def tidy(self):
        """For one test. It shows what the children said, should that fail."""
        first = len(self.children)
        try:
            yield self
        finally:
            for child in self.children[first:]:
                child.kill()
                print(f"--- process {child.pid}\n{child.said[-2500:]}")


@contextmanager
def nursery(folder, *modules, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SYNCLINE_")}
    command = [sys.executable, "-P", __file__, *modules]
    with subprocess.Popen(
        command, stdin=-1, stdout=-1, text=True, env=environment | QUIET | variables
    ) as process:
        yield Nursery(process, folder)


def _run(argv, variables, cwd, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.chdir(cwd)
    os.environ |= variables
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(argv[0]))
    code = 0
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code if isinstance(code, int) else 1)


def _serve():
    import gc

    answers = os.dup(1)
    os.dup2(2, 1)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        order = json.loads(line)
        if os.fork() == 0:  # it waits for the worker, and writes down how that ended
            if (pid := os.fork()) == 0:
                _run(*order)
            os.write(answers, b"%d\n" % pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            Path(order[-1]).with_suffix(".status").write_text(str(code))
            os._exit(0)


if __name__ == "__main__":
    _serve()
