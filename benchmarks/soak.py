"""Kill, freeze and cut off the processes of a durable run, and wipe disks; check every delta. Needs root.

    python benchmarks/soak.py [--faults 450] [--lost-disks 0] [--shards 3] [--seed 0]

Each process has a network namespace of its own. docs/reliability.md has the method and the figures.
"""

import argparse
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
from network import Network
from soak_worker import ELEMENTS, JOINED, STATES, TENSORS, amounts, digest, targets

from syncline.nodes.broker.archive import read_states, summarize
from syncline.runtime.net.keys import Keys

WORKERS = 3
PORT = 7700
HANG_SECONDS = 90
OVERLAP_SHARE = 0.25  # of faults get a second one on top
# Of a step: `q4` holds back up to a seventh in a worker that is killed, and as much in a disk that is lost.
ROUNDING = 0.35


class Violation(Exception):
    """A promise was broken."""


def require_none(state, problems, counts):
    for problem, deltas in problems.items():
        if deltas:
            found = {int(delta): round(float(counts[delta]), 4) for delta in sorted(deltas)}
            raise Violation(f"In state {state!r}, deltas were {problem}. Their counts: {found}.")


def distance_left(snapshot):
    """From the target of the state "auto", as a share of the distance at the start."""
    goal = targets()
    return np.linalg.norm([snapshot[name] - goal[name] for name in goal]) / np.linalg.norm([*goal.values()])


class Record:
    """What the workers reported."""

    def __init__(self, pushes=True):
        self.pushes = pushes  # to the async state. Otherwise that syncs too, as one must to outlive a disk
        self.sent = {state: set() for state in STATES + JOINED}
        self.acknowledged = {state: {} for state in STATES + JOINED}  # delta -> version
        self.seen = defaultdict(set)  # version of the state "rounds" -> digests
        self.endings = {state: [] for state in JOINED}  # of each survivor: version, digest
        self.kept = {state: set() for state in JOINED}  # the survivors' steps since their last drop
        self.before_a_lost_disk = set()  # steps in fragments, whose patches' rounding may be gone
        self.drops = 0

    def note(self, kind, state, number, detail=None):
        if kind == "sent":
            self.sent[state].add(number)
        elif kind == "acknowledged":
            self.acknowledged[state][number] = detail
        elif kind == "closed":
            self.endings[state].append((number, detail[0]))
            self.kept[state].update(detail[1])
        elif kind == "dropped":
            self.drops += 1
        else:
            self.seen[number].add(detail)

    def check(self, snapshots):
        self._check_deltas(snapshots)
        self._check_fragments(snapshots["fragments"])
        for state in JOINED:
            final = snapshots[state]
            if self.endings[state] != [(final.version, digest(final))] * WORKERS:
                raise Violation(f"The workers did not all end with the stored bits of state {state!r}.")
            least = len(self.acknowledged[state].keys() | self.kept[state])
            if not least <= round(final.weight) <= len(self.sent[state]):
                raise Violation(f"State {state!r} did not count each sample once.")
        if not distance_left(snapshots["auto"]) < 0.5:
            raise Violation("State 'auto' did not get halfway to its target.")

    def _check_fragments(self, snapshot):
        """A killed worker's last steps may be in some tensors only, since each is a fragment."""
        exact = self.kept["fragments"] - self.before_a_lost_disk
        for name in TENSORS:
            counts = snapshot[name] / amounts(range(len(snapshot[name])))
            once = set(np.flatnonzero(abs(counts - 1) < ROUNDING).tolist())
            counted = set(np.flatnonzero(~(abs(counts) < ROUNDING)).tolist())
            problems = {
                "counted other than once": counted - once,
                "acknowledged but lost": self.acknowledged["fragments"].keys() - counted,
                "counted but never sent": counted - self.sent["fragments"],
                "not exact at the end": {n for n in exact if abs(counts[n] - 1) > 1e-4},
                "lost by a survivor": self.kept["fragments"] - counted,
            }
            require_none("fragments", problems, counts)

    def _check_deltas(self, snapshots):
        for state in STATES:
            first, *others = (snapshots[state][name] for name in TENSORS)
            counted, acknowledged = set(np.flatnonzero(first).tolist()), self.acknowledged[state]
            problems = {
                "counted on some shards only": {
                    n for other in others for n in np.flatnonzero(other != first)
                },
                "counted other than once": set(np.flatnonzero((first != 0) & (first != 1))),
                "acknowledged but lost": acknowledged.keys() - counted,
                "counted but never sent": counted - self.sent[state],
            }
            require_none(state, problems, first)
            if state == "async" and self.pushes and not len(set(acknowledged.values())) == len(acknowledged):
                raise Violation("Two async deltas were given one version.")
            if snapshots[state].weight != len(counted):
                raise Violation(f"State {state!r} has {len(counted)} deltas but another weight.")
        final = snapshots["rounds"]
        self.seen[final.version].add(digest(final))
        if forked := [version for version, digests in self.seen.items() if len(digests) > 1]:
            raise Violation(f"Versions {forked} had two contents.")


class Node:
    """One process on a host of its own."""

    def __init__(self, role, host, network, directory):
        self.role, self.host, self._network = role, host, network
        self.log = directory / f"{role}-{host}.log"
        self.process = None

    def _spawn(self, argv, **options):
        with self.log.open("a") as log:
            command = self._network.command(self.host, [sys.executable, *argv])
            self.process = subprocess.Popen(command, stderr=log, text=True, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def begin(self, fault):
        if fault == "kill":
            self.kill()
        elif fault == "stop":
            self.process.send_signal(signal.SIGSTOP)
        else:
            self._network.partition(self.host)

    def end(self, fault):
        if fault == "kill":
            self.start()
        elif fault == "stop":
            self.process.send_signal(signal.SIGCONT)
        else:
            self._network.heal(self.host)

    def failure(self):
        code, said = self.process.returncode, self.log.read_text()[-2000:]
        return Violation(f"The {self.role} on host {self.host} ended with {code}:\n{said}")


class BrokerNode(Node):
    def __init__(self, host, network, directory, shards, liveness):
        super().__init__("shard" if host else "leader", host, network, directory)
        self.directory = directory / f"store-{host}"
        self._heir = []
        self._flags = [
            *("--bind", f"{network.address(host)}:{PORT}", "--dir", self.directory),
            *("--key", directory / "key", "--liveness", liveness),
            *(("--leader", f"{network.address(0)}:{PORT}") if host else ("--shards", shards)),
        ]

    def start(self):
        self._spawn(
            ["-P", "-m", "syncline.launch", "broker", *self._flags, *self._heir], stdout=subprocess.DEVNULL
        )

    def begin(self, fault):
        if fault != "wipe":
            return super().begin(fault)
        self.kill()
        lost = summarize(self.directory)
        shutil.rmtree(self.directory)
        self._heir = ["--replace", lost.stores.index(lost.id)]

    def end(self, fault):
        super().end("kill" if fault == "wipe" else fault)


class WorkerNode(Node):
    def __init__(self, rank, host, network, directory, record):
        super().__init__("worker", host, network, directory)
        self._record, self._next = record, rank
        self._environment = os.environ | {
            "SYNCLINE_BROKER": str(directory / "invite"),
            "SYNCLINE_RANK": str(rank),
            "OPENBLAS_NUM_THREADS": "1",
        }
        # For each state, when the newest acknowledged delta was sent.
        self.served_since = dict.fromkeys(STATES + JOINED, 0.0)

    def start(self):
        argv = [Path(__file__).with_name("soak_worker.py"), self._next, WORKERS, int(self._record.pushes)]
        self._spawn(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        sent_at = {}
        for line in self.process.stdout:
            kind, state, number, *_ = event = json.loads(line)
            self._record.note(*event)
            if kind == "sent":
                sent_at[state, number] = time.monotonic()
                if state != "auto":  # whose steps name no element
                    self._next = max(self._next, number + WORKERS)
            elif kind == "acknowledged":
                self.served_since[state] = sent_at.pop((state, number))

    def kill(self):
        super().kill()
        self._reader.join()
        self.process.stdin.close()
        self.process.stdout.close()

    def await_end(self):
        if self.process.wait(HANG_SECONDS):
            raise self.failure()
        self._reader.join()


def plan(faults, lost_disks, roles, chance):
    """Whole shuffled decks, so that every other kind of fault comes equally often."""
    deck = list(product(roles, ("kill", "stop", "partition")))
    decks = (chance.sample(deck, len(deck)) for _ in range(-(-faults // len(deck))))
    planned = [fault for shuffled in decks for fault in shuffled][: faults - lost_disks]
    for number in range(lost_disks):
        planned.insert(chance.randint(0, len(planned)), (("leader", "shard")[number % 2], "wipe"))
    return planned


def await_progress(nodes, workers, after):
    """Wait until each of `workers` has had a new delta acknowledged in every state.

    Returns the seconds that the states of whole deltas took. A step of the others needs several syncs.
    """
    start = time.monotonic()
    seconds = await_states(nodes, workers, STATES, start, after)
    await_states(nodes, workers, JOINED, start, after)
    return seconds


def await_states(nodes, workers, states, start, after):
    while stuck := [w.host for w in workers if any(w.served_since[state] < start for state in states)]:
        for node in nodes:
            if node.process.poll() is not None:
                raise node.failure()
        if time.monotonic() - start > HANG_SECONDS:
            raise Violation(
                f"The workers on hosts {stuck} hung in {states} for {HANG_SECONDS} s after {after}."
            )
        time.sleep(0.01)
    return time.monotonic() - start


def inflict(nodes, workers, waiting, chance, liveness):
    """Take the next fault or two, and mend them. Returns them, and the seconds that recovery then took."""
    struck = {}
    for _ in range(1 + (chance.random() < OVERLAP_SHARE)):
        role, fault = waiting[-1] if waiting else (None, None)
        # A worker that is away when a disk is lost may lose a step, and so may all if two disks are.
        if (fault == "wipe" and struck) or (role == "worker" and "wipe" in struck.values()):
            break
        if candidates := [node for node in nodes if node.role == role and node not in struck]:
            waiting.pop()
            time.sleep(chance.uniform(0, 0.25))
            struck[node := chance.choice(candidates)] = fault
            node.begin(fault)
    faults = [(node.role, fault) for node, fault in struck.items()]
    time.sleep(chance.uniform(0, 2 * liveness))  # half are over before anyone gives up on the victim
    if all(node.role == "worker" for node in struck) and chance.random() < 0.5:
        await_progress(set(nodes) - set(struck), set(workers) - set(struck), f"the start of {faults}")
    for node, fault in struck.items():
        node.end(fault)
    return faults, await_progress(nodes, workers, faults)


def soak(directory, faults, lost_disks, shards, liveness, seed):
    """Returns the record, the final states, the faults by kind, and the recovery times by kind."""
    chance, record = random.Random(seed), Record(pushes=not lost_disks)
    counts, recoveries = Counter(), defaultdict(list)
    with Network(hosts=shards + WORKERS) as network, ExitStack() as stack:
        keys = Keys.load(directory / "key", create=True)
        (directory / "invite").write_text(keys.invite(f"{network.address(0)}:{PORT}"))
        brokers = [BrokerNode(host, network, directory, shards, liveness) for host in range(shards)]
        workers = [WorkerNode(rank, shards + rank, network, directory, record) for rank in range(WORKERS)]
        for node in (nodes := brokers + workers):
            node.start()
            stack.callback(node.kill)
        await_progress(nodes, workers, "the start")
        waiting = plan(faults, lost_disks, sorted({node.role for node in nodes}), chance)
        while waiting:
            struck, seconds = inflict(nodes, workers, waiting, chance, liveness)
            counts.update(struck)
            if any(fault == "wipe" for _, fault in struck):
                record.before_a_lost_disk = set(record.sent["fragments"])
            recoveries[struck[0] if len(struck) == 1 else ("two", "at once")].append(seconds)
            print(f"{counts.total()}/{faults} {struck} {seconds:.2f} s", file=sys.stderr)
        for worker in workers:
            worker.process.stdin.close()
        for worker in workers:
            worker.await_end()
    # The brokers were killed once more, so these states come from their disks alone.
    return record, read_states([broker.directory for broker in brokers]), counts, recoveries


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=450)
    parser.add_argument("--lost-disks", type=int, default=0, help="of the faults")
    parser.add_argument("--shards", type=int, default=3, choices=range(1, len(TENSORS) + 1))
    parser.add_argument("--liveness", type=float, default=1.0, help="seconds; the product's default is 15")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new directory for the logs and stores")
    arguments = parser.parse_args()
    if not 1 <= arguments.faults <= ELEMENTS // 64:
        parser.error(f"--faults is from 1 to {ELEMENTS // 64}. For more, run again with another --seed.")
    if not 0 <= arguments.lost_disks <= (arguments.faults if arguments.shards > 1 else 0):
        parser.error("--lost-disks is at most --faults, and needs two shards.")
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.keep:
            arguments.keep.mkdir(0o700)
        record, snapshots, counts, recoveries = soak(
            arguments.keep or Path(temporary),
            arguments.faults,
            arguments.lost_disks,
            arguments.shards,
            arguments.liveness,
            arguments.seed,
        )
    record.check(snapshots)
    print(f"{'fault':18} {'count':>5} {'alone':>5}  recovery in s: median, worst")
    for kind, times in sorted(recoveries.items()):
        count = counts[kind] or len(times)
        print(
            f"{' '.join(kind):18} {count:5} {len(times):5}  {statistics.median(times):.2f} {max(times):.2f}"
        )
    kills = counts["leader", "kill"] + counts["shard", "kill"]
    for state in JOINED:
        steps = len(record.acknowledged[state])
        print(f"{state}: {snapshots[state].version} versions, {steps} acknowledged steps")
    print(f"{record.drops} drops; {distance_left(snapshots['auto']):.1%} of auto's way to its target is left")
    deltas = sum(len(record.acknowledged[state]) for state in STATES)
    print(
        f"{counts.total()} faults, {kills} of them broker kills; {arguments.lost_disks} lost disks; "
        f"{deltas} acknowledged deltas counted once"
    )


if __name__ == "__main__":
    try:
        main()
    except (Violation, PermissionError) as error:
        sys.exit(f"soak: {error}")
