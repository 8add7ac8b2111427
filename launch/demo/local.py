"""A throw-away run on this machine."""

import os
import tempfile
from collections.abc import Callable
from functools import partial

from ..hosts.hostfile import HostEntry, deal_workers
from ..hosts.plan import Plan
from ..run.launcher import Launcher
from ..transcript import worker_name


def run_local(argv: list[str], workers: int, on_line: Callable[[int, str], None] | None = None) -> int:
    """Returns the exit code. `on_line(rank, text)` takes the workers' stdout."""
    hosts = deal_workers([HostEntry("localhost")], workers)
    with tempfile.TemporaryDirectory(prefix="syncline-") as directory:
        plan = Plan(hosts=hosts, command=list(map(os.fsencode, argv)), directory=directory, durable=False)
        launcher = Launcher(plan, verbose=False)
        if on_line:
            launcher.transcript.readers.update({worker_name(i): partial(on_line, i) for i in range(workers)})
        return launcher.launch()
