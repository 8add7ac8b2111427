"""Take hosts away from `syncline run` for good, one after another, and time each stall. Needs root.

    python benchmarks/soak_hosts.py [--silent] [--megabytes 25] [--rate 1gbit] [--seed 0] [--join rule=None]

Four hosts with an sshd each train with no pause between rounds. The launcher's machine is one of them, has
rank 1, and is the last that is left. docs/reliability.md has the figures.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from network import bits_per_second
from ssh_hosts import SshHosts

HOSTS = ["desk", "one", "two", "three"]
HANG_SECONDS = 90

# Each rank adds to a column of its own, so the result shows whether any of its steps was lost.
COLUMNS = """
import ast, hashlib, os, sys, time
import numpy as np
import syncline

options = {"every": 1, "rule": "sum"}
options |= {name: ast.literal_eval(value) for name, value in (word.split("=") for word in sys.argv[2:])}
model = {name: np.zeros((int(sys.argv[1]) // 16, 4), np.float32) for name in "abcd"}
rank, steps, version = syncline.rank(), 0, 0
with syncline.join(model, **{name: value for name, value in options.items() if value is not None}) as run:
    first = {name: array[:, rank].copy() for name, array in model.items()}
    while not os.path.exists("enough"):
        for array in model.values():
            array[:, rank] += 1
        steps += 1
        run.step()
        if version != (version := run.version):
            print(f"rank {rank} has version {version} at {time.monotonic():.2f}")
        time.sleep(0.02)
off = max(np.abs(array[:, rank] - first[name] - steps).max() for name, array in model.items())
bits = hashlib.sha256(b"".join(array.tobytes() for array in model.values())).hexdigest()[:16]
print(f"rank {rank} ends with bits {bits}, off by {off:.3f} of its {steps} steps")
"""


def lose(hosts, name, silently):
    """With its disk. If not `silently`, its connections are reset first."""
    machine = hosts[name]
    if silently:
        hosts.network.partition(list(hosts).index(machine))
    machine.stop_sshd()
    machine.kill_processes()
    shutil.rmtree(machine.home / ".syncline", ignore_errors=True)


def await_versions(run, log, after):
    """Returns the longest time in which the launcher's worker saw no version, once it has seen five more."""
    while True:
        times = map(float, re.findall(r"rank 1 has version \d+ at (\S+)\n", log.read_text()))
        if len(since := [after, *(when for when in times if when > after)]) > 5 and since[-1] > after + 2:
            return max(later - earlier for earlier, later in pairwise(since))
        if run.poll() is not None or time.monotonic() - after > HANG_SECONDS:
            sys.exit(f"No progress:\n{without_versions(log)}")
        time.sleep(0.1)


def without_versions(log):
    return re.sub(r".* has version .*\n", "", log.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--silent", action="store_true", help="nothing tells the others that a host has gone")
    parser.add_argument("--megabytes", type=float, default=25)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--join", nargs="*", default=[], metavar="NAME=VALUE", help="in Python's notation")
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        hosts = SshHosts(root, HOSTS)
        hosts.network.bits_per_second = bits_per_second(arguments.rate)
        log = Path(root, "log")
        with hosts, log.open("w") as output:
            for machine in hosts:
                (machine.home / "columns.py").write_text(COLUMNS)
            # Another host leads, since the run ends with the launcher's.
            command = ["syncline", "run", "--hosts", ",".join(HOSTS), "--broker-host", "one"]
            command += ["columns.py", int(arguments.megabytes * 250_000), *arguments.join]
            run = subprocess.Popen(hosts["desk"].command(command), stdout=output, stderr=output)
            await_versions(run, log, time.monotonic())
            for name in chance.sample(HOSTS[1:], 3):
                time.sleep(chance.uniform(1, 2))
                leader = re.findall(r"Replacing broker on \S+ with one on (\w+)", log.read_text())[-1:] or [
                    "one"
                ]
                lost_at = time.monotonic()
                lose(hosts, name, arguments.silent)
                seconds = await_versions(run, log, lost_at)
                print(f"lost {name}{', which led' * (leader == [name])}: no version for {seconds:.1f} s")
            (hosts["desk"].home / "enough").touch()
            with suppress(subprocess.TimeoutExpired):
                run.wait(HANG_SECONDS)
        print(without_versions(log), file=sys.stderr)
        print(*re.findall(r"rank \d+ ends .*", log.read_text()), sep="\n")
        if run.returncode != 0:
            sys.exit("The run did not finish.")
        is_sum = not any(word.startswith("rule=") for word in arguments.join)
        if is_sum and float(re.findall(r"rank 1 ends .* off by (\S+)", log.read_text())[0]) >= 0.5:
            sys.exit("The survivor lost a step.")


if __name__ == "__main__":
    main()
