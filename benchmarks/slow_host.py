"""Time rounds with one slow host of four, against a placement that is set by hand. Needs root.

    python benchmarks/slow_host.py [CASE ...] [--megabytes 25] [--rate 1gbit] [--slow 50mbit] [--rounds 7]

The hosts have an sshd each, and train with no pause between rounds. A fifth machine only launches.
docs/launching.md has the figures.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from network import bits_per_second
from soak_hosts import COLUMNS, HANG_SECONDS, without_versions
from ssh_hosts import SshHosts

MACHINES = ["laptop", "one", "two", "three", "four"]
WARM_UP_ROUNDS = 2


class Case(NamedTuple):
    slow: str  # the first host leads, unless it is known to be slow
    hosts: str = "one,two,three,four"
    flags: tuple[str, ...] = ()
    is_sudden: bool = False


CASES = {
    "by-hand": Case("one", flags=("--broker-host", "two", "--no-shard", "one")),
    "by-hand-alone": Case("one", flags=("--broker-host", "two", "--shards", "1")),
    "kept": Case("one", hosts="one shard=yes,two,three,four"),
    "from-the-start": Case("one"),
    "shard-in-mid-run": Case("four", is_sudden=True),
    "leader-in-mid-run": Case("one", is_sudden=True),
}


def await_times(run, log, count, after=""):
    """When rank 1 saw its versions, from the first line that matches `after` on."""
    deadline = time.monotonic() + HANG_SECONDS
    while run.poll() is None and time.monotonic() < deadline:
        text = log.read_text()
        if start := re.search(after, text):
            times = re.findall(r"rank 1 has version \d+ at (\S+)\n", text[start.end() :])
            if len(times) >= count:
                return list(map(float, times))
        time.sleep(0.1)
    sys.exit(f"No progress:\n{without_versions(log)}")


def time_rounds(case, arguments, root):
    """Returns the median round, and a remark."""
    hosts = SshHosts(root, MACHINES)
    hosts.network.bits_per_second = bits_per_second(arguments.rate)
    slow = MACHINES.index(case.slow), bits_per_second(arguments.slow)
    log = Path(root, "log")
    remark = ""
    with hosts, log.open("w") as output:
        for machine in hosts:
            (machine.home / "columns.py").write_text(COLUMNS)
        if not case.is_sudden:
            hosts.network.set_rate(*slow)
        command = ["syncline", "run", "--hosts", case.hosts, *case.flags]
        command += ["columns.py", int(arguments.megabytes * 250_000)]
        run = subprocess.Popen(hosts["laptop"].command(command), stdout=output, stderr=output)
        needed = WARM_UP_ROUNDS + arguments.rounds + 1
        if case.is_sudden:
            await_times(run, log, needed)
            slowed_at = time.monotonic()
            hosts.network.set_rate(*slow)
            times = await_times(run, log, needed, after=f"Moving .* on {case.slow} to")
            pause = max(later - earlier for earlier, later in pairwise(await_times(run, log, 1)))
            remark = (
                f", {times[WARM_UP_ROUNDS] - slowed_at:.0f} s after the change; longest pause {pause:.1f} s"
            )
        else:
            times = await_times(run, log, needed)
        for machine in hosts:
            (machine.home / "enough").touch()
        run.wait(HANG_SECONDS)
    print(without_versions(log), file=sys.stderr)
    endings = re.findall(r"ends with bits (\w+), off by 0\.00", log.read_text())
    if run.returncode or endings != endings[:1] * 4 or not endings:
        sys.exit("The workers did not all end with the same bits, and with all their steps.")
    return statistics.median(later - earlier for earlier, later in pairwise(times[WARM_UP_ROUNDS:])), remark


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--megabytes", type=float, default=25)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--slow", default="50mbit")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"There is no case {unknown.pop()!r}.")
    first = None
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as root:
            seconds, remark = time_rounds(CASES[name], arguments, root)
        first = first or seconds
        print(f"{name}: {seconds:.2f} s a round, {seconds / first:.2f} times the first{remark}", flush=True)


if __name__ == "__main__":
    main()
