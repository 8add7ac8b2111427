"""A trial's machines, and processes on them."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from ssh_hosts import SshHosts

BENCHMARKS = Path(__file__).resolve().parents[1]


@contextmanager
def shaped_machines(directory, bits_per_second):
    """A machine for each rate."""
    with SshHosts(directory, [f"host{i}" for i in range(len(bits_per_second))]) as hosts:
        for index, rate in enumerate(bits_per_second):
            if rate:
                hosts.network.shape_by_packet(index, rate)
        yield list(hosts)


def start_with_syncline(machines, arguments, output):
    """The first machine runs the launcher and a worker, so that there are as many links as peers get."""
    names = ["localhost", *(machine.name for machine in machines[1:])]
    argv = ["syncline", "run", "--hosts", ",".join(names), *arguments]
    return [_start(machines[0].command(argv), output)]


def start_directly(machines, arguments, output):
    shared = [
        f"PYTHONPATH={BENCHMARKS}",
        f"MASTER_ADDR={machines[0].address}",
        "MASTER_PORT=29500",
        "GLOO_SOCKET_IFNAME=eth0",
        f"SYNCLINE_WORLD_SIZE={len(machines)}",
    ]
    return [
        _start(machine.command(["env", *shared, f"SYNCLINE_RANK={rank}", sys.executable, *arguments]), output)
        for rank, machine in enumerate(machines)
    ]


def _start(argv, output):
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
