"""Time `syncline run` on three hosts, from the command to the last worker's first step. Needs root and sshd.

The hosts are network namespaces that share this machine's cores. The time includes Python's start and the
script's imports. Beside it is the least that any launcher could take: ssh to each host at once, to start a
Python that imports numpy.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time

from ssh_hosts import HOME, SshHosts

WORKERS = ("one", "two", "three")
TARGET_SECONDS = 5.0
SCRIPT = """
import time
import numpy, syncline

model = {"w": numpy.zeros(1000, numpy.float32)}
with syncline.join(model, every=1, rule="sum", codec="raw") as run:
    print("first step at", time.time())
    model["w"] += 1
    run.step()
    print("first version at", time.time())
print("sum", model["w"].mean())
"""


def time_launch(desk):
    """Seconds until every worker has begun its first step, and until each has the first version."""
    argv = ["syncline", "run", "--hosts", ",".join(["localhost:0", *WORKERS]), "--copy", "train.py"]
    started = time.time()
    result = subprocess.run(desk.command(argv, f"{HOME}/job"), capture_output=True, text=True, timeout=120)
    if result.returncode or result.stdout.count(f"sum {len(WORKERS)}.0") != len(WORKERS):
        sys.exit(f"The run went wrong:\n{result.stdout}{result.stderr}")
    moments = (re.findall(rf"first {what} at (\S+)", result.stdout) for what in ("step", "version"))
    return [max(map(float, found)) - started for found in moments]


def time_ssh(desk):
    started = time.time()
    commands = [desk.command(["ssh", "-qn", name, f"{sys.executable} -c 'import numpy'"]) for name in WORKERS]
    if any([process.wait() for process in list(map(subprocess.Popen, commands))]):
        sys.exit("ssh failed.")
    return time.time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as root, SshHosts(root, ["desk", *WORKERS]) as hosts:
        desk = hosts["desk"]
        (desk.home / "job").mkdir()
        (desk.home / "job/train.py").write_text(SCRIPT)
        steps, versions, bare = zip(
            *[(*time_launch(desk), time_ssh(desk)) for _ in range(repeats)], strict=True
        )
    for label, seconds in {
        "first step": steps,
        "first version": versions,
        "bare ssh and numpy": bare,
    }.items():
        print(f"{label:20} median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    print(f"first step / bare    {statistics.median(steps) / statistics.median(bare):.1f}")
    if statistics.median(steps) >= TARGET_SECONDS:
        sys.exit(f"The first step should come within {TARGET_SECONDS:.0f} s.")


if __name__ == "__main__":
    main()
