"""Test machines with an ssh server each, and commands on them."""

import subprocess
from contextlib import contextmanager

from ssh_hosts import HOME, SshHosts

from support.launching import COUNT
from support.needs import need_program, need_root


def machines(directory, *names):
    need_root()
    need_program("ip", "iproute2")
    need_program("sshd", "openssh-server")
    return SshHosts(directory, names)


@contextmanager
def counting_machines(directory, *names):
    """Each has count.py in its home."""
    with machines(directory, *names) as hosts:
        for machine in hosts:
            (machine.home / "count.py").write_text(COUNT)
        yield hosts


def on(machine, *argv, directory=HOME):
    command = machine.command(argv, directory)
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
