"""The command line, run as a user runs it."""

import os
import subprocess
import sys
from contextlib import contextmanager

SYNCLINE = [sys.executable, "-P", "-m", "syncline.launch"]


def cli(*arguments, cwd=None, env=None, timeout=120):
    command = [*SYNCLINE, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=timeout)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def complaint(result, code):
    """The one line that a failed command wrote."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    (line,) = result.stderr.splitlines()
    return line


@contextmanager
def started(*arguments, wrapper=(), **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*wrapper, *SYNCLINE, *map(str, arguments)], **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def broker_process(*arguments, **options):
    """Yields the process and its address."""
    with started("broker", "--bind", "tcp://127.0.0.1:0", *arguments, **options) as process:
        line = process.stdout.readline()
        assert line.startswith("listening on "), process.stderr.read()
        yield process, line.split()[-1]
