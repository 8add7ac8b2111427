"""Test machines that are reached over ssh. Needs root, iproute2 and OpenSSH.

Each is a host of a `Network` with a name, a home directory and an sshd of its own. They share this
machine's Python, and none of its ssh keys or settings.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from network import Network

HOME = "/run/home"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# The mounts are private to the machine. It lasts as long as cat, which ends with its owner.
BOOT = f"""
set -e
hostname "$1"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd /run/tmp {HOME}
mount --bind "$2/home" {HOME}
for file in "$2"/etc/*; do mount --bind "$file" "/etc/${{file##*/}}"; done
echo ready
exec cat
"""


class Machine:
    def __init__(self, network, index, name, root):
        self.name, self.address = name, network.address(index)
        self.home = root / name / "home"  # what the machine sees at HOME
        self._network, self._index, self._root = network, index, root / name

    def command(self, argv, directory=HOME):
        """The argv that runs `argv` on this machine, as the same process, with a login's variables."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--uts", "--"]
        path = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"
        login = ["env", f"--chdir={directory}", "-u", "SSH_AUTH_SOCK", f"HOME={HOME}", "TMPDIR=/run/tmp"]
        return [*enter, *login, f"PATH={path}", *map(str, argv)]

    def processes(self):
        """{pid: argv} of all that runs here, apart from what the machine started with."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(entry / "ns/mnt") == self._mounts:
                    found[int(entry.name)] = os.fsdecode((entry / "cmdline").read_bytes()).split("\0")[:-1]
        return {pid: argv for pid, argv in found.items() if pid not in (self._init.pid, self._sshd.pid)}

    def kill_processes(self):
        while processes := self.processes():
            for pid in processes:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def start_sshd(self):
        log = self._root / "sshd.log"
        log.write_text("")
        argv = ["/usr/sbin/sshd", "-D", "-E", log, "-f", self._root / "sshd_config"]
        self._sshd = subprocess.Popen(self.command(argv), start_new_session=True)
        while "Server listening" not in log.read_text():
            with suppress(subprocess.TimeoutExpired):
                raise RuntimeError(f"sshd exited with code {self._sshd.wait(0.01)}: {log.read_text()}")

    def stop_sshd(self):
        self._sshd.kill()
        self._sshd.wait()

    def configure_sshd(self, line):
        with (self._root / "sshd_config").open("a") as config:
            print(line, file=config)
        self.stop_sshd()
        self.start_sshd()

    @property
    def sshd_log(self):
        return (self._root / "sshd.log").read_text()

    def _install(self, machines, keys):
        # As on Debian, a machine's own name resolves to 127.0.1.1.
        names = [f"{'127.0.1.1' if each is self else each.address} {each.name}" for each in machines]
        accounts = Path("/etc/passwd").read_text().splitlines()
        files = {
            "etc/hosts": ["127.0.0.1 localhost", *names],
            "etc/nsswitch.conf": ["passwd: files", "group: files", "hosts: files"],
            "etc/passwd": [
                f"root:*:0:0::{HOME}:/bin/sh",
                *(a for a in accounts if not a.startswith("root:")),
            ],
            "etc/shadow": [],
            "home/.ssh/id_ed25519": [(keys / "user").read_text()],
            "home/.ssh/authorized_keys": [(keys / "user.pub").read_text()],
            "home/.ssh/known_hosts": [f"* {(keys / 'host.pub').read_text()}"],
            "banner": [f"Welcome to {self.name}. Authorised use only."],
            "sshd_config": [
                "ListenAddress 0.0.0.0",
                f"HostKey {keys / 'host'}",
                f"Banner {self._root / 'banner'}",
                "PidFile none",
                "PasswordAuthentication no",
                "SetEnv TMPDIR=/run/tmp",
            ],
        }
        for name, lines in files.items():
            path = self._root / name
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch(0o644 if name.startswith("etc") else 0o600)
            path.write_text("".join(f"{line}\n" for line in lines))

    def _boot(self, stack):
        argv = ["unshare", "--mount", "--uts", "sh", "-c", BOOT, "boot", self.name, self._root]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._init = subprocess.Popen(
            self._network.command(self._index, argv), **pipes, start_new_session=True
        )
        stack.enter_context(self._init)
        if not self._init.stdout.readline():
            raise PermissionError("Could not make a mount namespace. Run as root.")
        self._mounts = os.readlink(f"/proc/{self._init.pid}/ns/mnt")
        self.start_sshd()
        stack.callback(self.stop_sshd)
        stack.callback(self.kill_processes)


class SshHosts:
    """`with SshHosts(empty_directory, ["a", "b"]) as hosts`, `hosts["a"]` can run `ssh b`."""

    def __init__(self, root, names):
        self.network = Network(len(names))
        self._root = Path(root)
        self._machines = {name: Machine(self.network, i, name, self._root) for i, name in enumerate(names)}

    def __enter__(self):
        for key in ("user", "host"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._root / key], check=True
            )
        with ExitStack() as stack:
            stack.enter_context(self.network)
            for machine in self:
                machine._install(list(self), self._root)
                machine._boot(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def move(self, machine, address):
        """As a new lease does: the name follows, and whatever is sent to the old address vanishes."""
        script = f"ip -4 address flush dev eth0 && ip address add {address}/24 dev eth0"
        subprocess.run(machine.command(["sh", "-c", script]), check=True)
        for each in self:
            names = each.home.parent / "etc/hosts"
            names.write_text(names.read_text().replace(f"{machine.address} ", f"{address} "))
        machine.address = address

    def __getitem__(self, name):
        return self._machines[name]

    def __iter__(self):
        return iter(self._machines.values())
