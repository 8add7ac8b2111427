"""The measurements from which the page is made, kept as JSON with one run on a line."""

import json
import os
import platform
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from pathlib import Path

from .bench import Case
from .matrix import SECTIONS


@dataclass
class Run:
    section: str
    case: Case
    seconds: float
    rounds: int
    spoiled: int
    wire_bytes: int
    worker_memory: int
    server_memory: int

    @classmethod
    def of(cls, section, case, result):
        rest = [getattr(result, field.name) for field in fields(cls)[4:]]
        return cls(section, case, round(result.seconds, 6), len(result.times), *rest)


class Results:
    def __init__(self, path):
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {"machines": {}, "runs": []}
        self.machines = saved["machines"]
        runs = [Run(**run | {"case": Case(**run["case"])}) for run in saved["runs"]]
        self.runs = [run for run in runs if run.case in SECTIONS.get(run.section, [])]

    def replace_section(self, section, runs):
        self.machines[section] = describe_machine()
        self.runs = [run for run in self.runs if run.section != section] + runs
        self.runs.sort(key=lambda run: list(SECTIONS).index(run.section))
        lines = ",\n".join(json.dumps(asdict(run), separators=(",", ":")) for run in self.runs)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(
            f'{{"machines": {json.dumps(self.machines, indent=1)},\n"runs": [\n{lines}\n]}}\n'
        )

    def missing_sections(self):
        return [name for name, cases in SECTIONS.items() if set(cases) != {r.case for r in self.within(name)}]

    def within(self, *sections):
        return [run for run in self.runs if run.section in sections]

    def find(self, section, case):
        return next((run for run in self.within(section) if run.case == case), None)

    def speed(self, run):
        """As a multiple of the speed of gloo's float32 all-reduce, in the same section."""
        return self.find(run.section, Case("gloo", *setting(run.case))).seconds / run.seconds


def setting(case):
    """What must be equal for two systems to be compared."""
    return case.rate, case.round_trip_ms, case.hosts, case.size, case.cubic


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return (
        f"{len(os.sched_getaffinity(0))} cores of an {processor}, {memory:.0f} GiB; TCP with {congestion}; "
        f"Python {platform.python_version()}, PyTorch {version('torch')}, numba {version('numba')}"
    )
