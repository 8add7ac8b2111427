"""Times and checks rounds, the same way for every system."""

import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from network import Network

from . import cost_model
from .process import BenchmarkError, Process, answers, cpu_seconds
from .systems import ENVIRONMENT, ROOT, SERVERS, SYSTEMS, WORKERS, checkout_of, python_for


class WrongResult(BenchmarkError):
    pass


@dataclass(frozen=True)
class Case:
    system: str
    rate: str | None = None
    round_trip_ms: float = 0
    hosts: int = 4
    size: int = 25_000_000
    cubic: bool = False  # in place of the machine's congestion control
    # These three are syncline's alone.
    shards: int = 1
    directories: bool = False
    key: bool = False

    @property
    def family(self):
        return SYSTEMS[self.system].family

    def wire_bytes(self):
        return cost_model.wire_bytes(self.hosts, self.size, SYSTEMS[self.system].compression())

    def wire_seconds(self):
        reducers = {"syncline": self.shards, "flower": 1}.get(self.family, self.hosts)
        compression = SYSTEMS[self.system].compression()
        return cost_model.wire_seconds(self.hosts, reducers, self.size, compression, self.rate)


@dataclass
class Result:
    case: Case
    times: list[float]
    spoiled: int  # rounds that hivemind got wrong; they are not among the times
    # For one round: bytes sent by all hosts, and by process name, CPU seconds and seconds by phase.
    wire_bytes: int
    cpu: dict[str, float]
    timers: dict[str, dict[str, float]]
    # The peak of the largest process of each kind, in bytes.
    worker_memory: int
    server_memory: int

    @property
    def seconds(self):
        return statistics.median(self.times)


class Bench:
    """Measures cases one after another. It keeps its processes for as long as the cases allow.

    With `python`, they are another checkout's: its interpreter, its syncline and its benchmark's processes.
    If it is `cold`, each case has new ones, and each host an empty cache of kernels that nothing fills first.
    """

    def __init__(self, wrap=(), python=None, cold=False):
        self._cold = cold
        self._wrap = wrap
        self._python = python
        self._directory = (checkout_of(python) if python else ROOT) / "benchmarks"
        self._stack = ExitStack()
        self._serves = None
        self._port = 7700

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()

    def clear(self):
        """Ends the processes and the network, so that the next case has fresh ones."""
        self._serves = None
        self._stack.close()

    def measure(self, case, rounds, warm_up):
        family = case.family
        serves = (family, case.rate, case.round_trip_ms, case.hosts, case.cubic)
        if serves != self._serves:
            self.clear()
            self._start(case, family)
        self._serves = None
        servers = {"syncline": case.shards, "flower": 1}.get(family, 0)
        self._servers += self._spawn(
            family, SERVERS.get(family), "server", range(len(self._servers), servers)
        )
        with tempfile.TemporaryDirectory(prefix="syncline-round-") as scratch:
            try:
                result = self._run(case, self._servers[:servers], scratch, rounds, warm_up)
                if family == "flower" or self._cold:
                    self.clear()
                    return result
                self._ask(self._workers, "close")
                self._ask(self._servers[:servers], "close")
            except BaseException:
                self.clear()  # before their directories go
                raise
        self._serves = serves
        return result

    def _start(self, case, family):
        caches = tempfile.TemporaryDirectory(prefix="syncline-kernels-", ignore_cleanup_errors=True)
        self._caches = self._stack.enter_context(caches)
        self._net = self._stack.enter_context(Network(case.hosts, case.rate, case.round_trip_ms, case.cubic))
        self._everyone, self._servers = [], []
        self._stack.callback(self._stop)
        self._workers = self._spawn(family, WORKERS[family], "worker", range(case.hosts))
        if family == "hivemind":
            peers = []
            for host, worker in enumerate(self._workers):
                peers += self._ask([worker], "introduce", address=self._net.address(host), peers=peers)[0]

    def _spawn(self, family, module, role, hosts):
        started = []
        for host in hosts:
            wrap = [word.replace("{name}", f"{family}-{role}{host}") for word in self._wrap]
            argv = self._net.command(host, [*wrap, self._python or python_for(family), "-m", *module])
            cache = {"NUMBA_CACHE_DIR": f"{self._caches}/{host}"} if self._cold else {}
            started.append(Process(f"{role} {host}", argv, os.environ | ENVIRONMENT | cache, self._directory))
            self._everyone.append(started[-1])
        for process, pid in zip(started, answers(started), strict=True):
            process.pid = pid
        return started

    def _stop(self):
        # Only a profiler has anything to save.
        for process in self._everyone:
            process.hang_up() if self._wrap else process.popen.kill()
        for process in self._everyone:
            process.reap(10)
            process.hang_up()

    def _ask(self, processes, verb, **arguments):
        for process in processes:
            process.send(verb, **arguments)
        return answers(processes, self._everyone)

    def _open(self, case, servers, scratch):
        self._port += 1
        settings = {
            "hosts": case.hosts,
            "count": case.size // 4,
            "codec": SYSTEMS[case.system].codec,
            "addresses": [self._net.address(host) for host in range(case.hosts)],
            "port": self._port,
            "shards": case.shards,
            "directory": scratch if case.directories else None,
            "key": f"{scratch}/key" if case.key else None,
            "cold": self._cold,
        }
        # The leader goes first, since it makes the key.
        for group, first_rank in (servers[:1], 0), (servers[1:], 1), (self._workers, 0):
            for rank, process in enumerate(group, first_rank):
                process.send("open", rank=rank, **settings)
            answers(group, self._everyone)

    def _run(self, case, servers, scratch, rounds, warm_up):
        members = self._workers + servers
        for process in members:
            process.reset_peak_memory()
        self._open(case, servers, scratch)
        family = case.family
        # syncline's only children are helpers that compile kernels, which come and go.
        families = [[process.pid] if family == "syncline" else process.family() for process in members]
        for number in range(warm_up):
            self._round(number, families)
        timers_before = self._ask(members, "timers")
        costs, spoiled, number = [], 0, warm_up
        while len(costs) < rounds:
            cost = self._round(number, families)
            try:
                if family != "syncline":
                    self._check(case, [number])
                costs.append(cost)
            except WrongResult:
                # Now and then hivemind loses the last part of a stream, and leaves those values as they were.
                spoiled += 1
                if family != "hivemind" or spoiled > 3 * rounds:
                    raise
            number += 1
        timers = {
            process.name: {phase: (total - old.get(phase, 0)) / rounds for phase, total in new.items()}
            for process, old, new in zip(members, timers_before, self._ask(members, "timers"), strict=True)
        }
        memory = [max(map(Process.peak_memory, group), default=0) for group in (self._workers, servers)]
        if family == "syncline":
            # Its state adds up the rounds, so a mistake in any of them shows at the end.
            self._check(case, list(range(number)))
        _, sent, *cpu = np.median(costs, axis=0).tolist()
        check_wire_bytes(case, sent)
        cpu = {process.name: seconds for process, seconds in zip(members, cpu, strict=True)}
        return Result(case, [cost[0] for cost in costs], spoiled, int(sent), cpu, timers, *memory)

    def _round(self, number, families):
        """Returns the round's seconds, its bytes on the wire, and each process's CPU seconds."""
        self._ask(self._workers, "prepare", number=number)
        before = self._counters(families)
        start = time.monotonic() + 0.001 * (len(self._workers) + 1)
        end = max(self._ask(self._workers, "go", start=start))
        return [end - start, *(self._counters(families) - before)]

    def _counters(self, families):
        sent = sum(self._net.wire_bytes(host)[0] for host in range(self._net.hosts))
        return np.array([sent, *map(cpu_seconds, families)])

    def _check(self, case, numbers):
        reports = self._ask(self._workers, "check", numbers=numbers)
        check_reports(case, len(numbers), reports)


def check_reports(case, rounds, reports):
    system = SYSTEMS[case.system]
    on_worker = np.max([report["error"] for report in reports])
    drift = np.mean([report["drift"] for report in reports], axis=0)
    errors = on_worker, np.abs(drift).max(), np.sqrt(np.mean(drift**2))
    limits = *system.tolerances(case.hosts, rounds), system.typical_tolerance(case.hosts)
    for error, allowed in zip(errors, limits, strict=True):
        if not error <= allowed:
            raise WrongResult(f"{system.label} is off by {error:.3g}, where {allowed:.3g} is allowed.")
    # hivemind rounds each peer's answer separately.
    if system.family != "hivemind" and len({report["digest"] for report in reports}) > 1:
        raise WrongResult(f"The workers of {system.label} ended with different bits.")


def check_wire_bytes(case, sent):
    """Too few bytes means that data went round the links or was left out; too many, a bad set-up."""
    expected = case.wire_bytes()
    if not 0.98 * expected <= sent <= 1.5 * expected + 10_000 * case.hosts**2:
        label = SYSTEMS[case.system].label
        raise BenchmarkError(f"{label} sent {sent:,.0f} bytes in a round, but should send {expected:,.0f}.")


def run_command(main):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the brokers' directories are removed
    try:
        main()
    except (BenchmarkError, PermissionError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
