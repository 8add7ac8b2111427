"""A large state's memory, disk and rounds: python benchmarks/large_state.py [--parameters 500e6]

Two workers and two durable shards train a GPT's matrices under `auto` and `iso`, through a checkpoint. Then a
shard and a worker are killed, the shard comes back, and a new worker joins late. A step is a pause and some
noise. It needs Linux, and the times need an idle machine.
"""

import argparse
import asyncio
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

import syncline

SHARDS_TARGET = 3.5  # times the state, for all shards together
SHARDS_SPARE_BYTES = 500e6
WORKER_TARGET = 1.5
ROUND_TARGET = 1.25
STEP_SECONDS = 0.05
STEP_ELEMENTS = 2_000_000  # that a step changes, in turn
ORDINARY_ROUNDS = 6


def shapes(parameters):
    """With GPT-2's proportions: an eighth is the embedding."""
    width = 64 * max(1, round((parameters * 7 / 8 / 12 / 24) ** 0.5 / 64))
    layers = max(1, int(parameters * 7 / 8 / 12 / width**2))
    block = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    found = {}
    for layer, (name, (rows, columns)) in itertools.product(range(layers), block.items()):
        found[f"h{layer:02}.{name}.weight"] = (rows * width, columns * width)
        found[f"h{layer:02}.{name}.bias"] = (rows * width,)
    rest = parameters - sum(np.prod(shape) for shape in found.values())
    return found | {"embedding": (int(rest // width), width)}


def digest(arrays):
    hasher = xxhash.xxh3_64()
    for name in sorted(arrays):
        hasher.update(arrays[name].data)
    return hasher.hexdigest()


def resident(field, process="self"):
    return 1024 * int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0])


def work(parameters, address, seed):
    """Reports on stdout, and trains until stdin is closed."""

    def report(event, **values):
        print(json.dumps({"event": event, "time": time.monotonic(), **values}), flush=True)

    noise = np.random.default_rng(0).standard_normal(2 * STEP_ELEMENTS, np.float32)
    model = {name: np.empty(shape, np.float32) for name, shape in shapes(parameters).items()}
    flats = [array.reshape(-1) for array in model.values()]
    parts = [flat[at : at + STEP_ELEMENTS] for flat in flats for at in range(0, flat.size, STEP_ELEMENTS)]
    for part in parts:
        np.multiply(noise[: part.size], 0.02, out=part)
    noise *= 1e-4
    random = np.random.default_rng(seed)
    turns = itertools.cycle(parts)
    reader = threading.Thread(target=sys.stdin.read, daemon=True)
    reader.start()
    first = digest(model)
    bare = resident("VmRSS")
    report("joining")
    with syncline.join(model, broker=address, auto=True, rule="iso", workers=2) as run:
        report("joined", extra=resident("VmHWM") - bare)
        while reader.is_alive():
            time.sleep(STEP_SECONDS)
            changed = 0
            while changed < STEP_ELEMENTS:
                part = next(turns)
                part += noise[random.integers(STEP_ELEMENTS) :][: part.size]
                changed += part.size
            if run.step():
                plan = run._state.inflight.plan
                way = plan and (plan.fragments, plan.codec, plan.overlap)
                report("sync", extra=resident("VmHWM") - bare, way=way, version=run.version)
    report("closed", extra=resident("VmHWM") - bare, digest=digest(model), first=first)


class Cluster:
    def __init__(self, folder, parameters):
        self.folder = folder
        self.parameters = parameters
        self.address = f"ipc://{folder}/0.socket"
        self.began = time.monotonic()
        self.processes = []
        self.shards = {}
        self.shard_peaks = [0, 0]
        self.checkpoints = []  # the moments at which a slice was being written
        self.shards_disk = 0
        self.needed_disk = 0  # the same without kept versions
        self.workers_disk = 0

    def say(self, text):
        peaks = sum(resident("VmHWM", shard.pid) for shard in self.shards.values())
        so_far = f"shards so far: {peaks / 1e6:,.0f} MB of memory, {self.shards_disk / 1e6:,.0f} MB of disk"
        print(f"{time.monotonic() - self.began:5.0f} s  {text}" + f" ({so_far})" * bool(peaks), flush=True)

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], **pipes, **options))
        return self.processes[-1]

    def start_shard(self, index):
        place = ["--bind", f"ipc://{self.folder}/{index}.socket", "--dir", self.folder / f"shard-{index}"]
        role = ["--leader", self.address] if index else ["--shards", 2]
        self.shards[index] = self.start("-m", "syncline.launch", "broker", *place, *role)
        self.shards[index].stdout.readline()

    def end_shard(self, index, number):
        process = self.shards.pop(index)
        os.kill(process.pid, number)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            self.look()
        self.processes.remove(process)
        self.shard_peaks[index] = max(self.shard_peaks[index], 1024 * ended[2].ru_maxrss)

    def start_worker(self, seed):
        """Its `events` grow as it reports."""
        environment = os.environ | {"SYNCLINE_COPIES": str(self.folder / "copies")}
        flags = ["--parameters", self.parameters, "--worker", self.address, seed]
        worker = self.start(__file__, *flags, env=environment)
        worker.events = []

        def listen():
            for line in worker.stdout:
                worker.events.append(json.loads(line))

        threading.Thread(target=listen, daemon=True).start()
        return worker

    def look(self):
        time.sleep(0.05)
        if any(self.folder.glob("shard-*/slice*.unfinished")):
            self.checkpoints.append(time.monotonic())
        shards = self.shards.values()
        workers = [process for process in self.processes if process not in shards]
        needed = disk_bytes(self.folder.glob("shard-*/[!k]*"), shards)
        self.needed_disk = max(self.needed_disk, needed)
        self.shards_disk = max(self.shards_disk, needed + disk_bytes(self.folder.glob("shard-*/kept*"), []))
        self.workers_disk = max(self.workers_disk, disk_bytes(self.folder.glob("copies/*"), workers))

    def until(self, condition):
        while not condition():
            if failed := [process for process in self.processes if (process.poll() or 0) > 0]:
                sys.exit(f"{failed[0].args} failed.")
            self.look()

    def rounds(self, worker, count):
        wanted = len(times(worker, "sync")) + count
        self.until(lambda: len(times(worker, "sync")) >= wanted)


def disk_bytes(paths, processes):
    """With the nameless files that the processes have open."""
    sizes = {}
    opened = [Path(f"/proc/{process.pid}/fd") for process in processes]
    with suppress(OSError):
        for path, is_named in [(p, True) for p in paths] + [
            (p, False) for fd in opened for p in fd.glob("*")
        ]:
            with suppress(OSError):
                if (status := path.stat()).st_nlink == is_named:
                    sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def times(worker, event):
    return [each["time"] for each in worker.events if each["event"] == event]


def slowdown(name, worker, start, stop, others, checkpoints):
    """The longest round that overlaps an event, over the median of the ordinary ones in the `others` spans.

    `auto` may change the number of fragments, so a round counts as its share of the model.
    """
    syncs = [each for each in worker.events if each["event"] == "sync" and each["way"]]
    rounds = [(a["time"], b["time"], a["way"][0]) for a, b in itertools.pairwise(syncs)]
    during = [(end - began) * parts for began, end, parts in rounds if end > start and began < stop]
    ordinary = [
        (end - began) * parts
        for began, end, parts in rounds
        if any(first <= began and end <= last for first, last in others)
        and not any(began <= moment <= end for moment in checkpoints)
    ]
    usual = statistics.median(ordinary)
    print(
        f"Rounds at {name}: at most {max(during) / usual:.2f} times an ordinary one, "
        f"{statistics.mean(during) / usual:.2f} on average over {len(during)} (target {ROUND_TARGET}). "
        f"Ordinary ones: {usual:.1f} s for the whole model, the longest {max(ordinary) / usual:.2f} times"
    )
    return max(during) / usual


async def stored_digest(address):
    async with syncline.connect(address) as client:
        return digest(await (await client.observe("model")).pull())


def measure(cluster):
    for index in range(2):
        cluster.start_shard(index)
    first = cluster.start_worker(1)
    second = cluster.start_worker(2)
    cluster.rounds(first, 1)
    cluster.say("training")
    cluster.until(lambda: cluster.checkpoints)
    cluster.until(lambda: len(list(cluster.folder.glob("shard-*/checkpoint.safetensors"))) == 2)
    checkpoint = cluster.checkpoints[0], cluster.checkpoints[-1]
    cluster.say(f"a checkpoint was spread over {checkpoint[1] - checkpoint[0]:.1f} s")
    cluster.rounds(first, ORDINARY_ROUNDS)
    killed = time.monotonic()
    second.kill()
    cluster.end_shard(1, signal.SIGKILL)
    cluster.start_shard(1)
    cluster.rounds(first, 2)
    alone = time.monotonic()
    cluster.say(f"a shard and a worker were killed, and two rounds took {alone - killed:.1f} s")
    cluster.rounds(first, ORDINARY_ROUNDS)
    late = cluster.start_worker(3)
    cluster.until(lambda: times(late, "joined"))
    cluster.say(f"a late join took {times(late, 'joined')[0] - times(late, 'joining')[0]:.1f} s")
    cluster.rounds(late, 2)
    join = times(late, "joining")[0], times(late, "sync")[0]
    for worker in (first, late):
        worker.stdin.close()
    cluster.until(lambda: times(first, "closed") and times(late, "closed"))
    cluster.say(f"closed; auto chose {first.events[-2]['way']} as fragments, codec and overlap")
    digests = {first.events[-1]["digest"], late.events[-1]["digest"]}
    digests.add(asyncio.run(stored_digest(cluster.address)))
    if len(digests) > 1 or first.events[-1]["first"] in digests:
        sys.exit("The result is wrong: the workers and the shards differ, or nothing was trained.")
    for index in (1, 0):
        cluster.end_shard(index, signal.SIGTERM)
    cluster.say("both workers and the shards have the same bits")

    state = 4 * cluster.parameters
    shards = sum(cluster.shard_peaks)
    allowed = SHARDS_TARGET * state + SHARDS_SPARE_BYTES
    extras = [max(each.get("extra", 0) for each in worker.events) for worker in (first, second, late)]
    print(f"The state: {state / 1e6:,.0f} MB")
    print(f"Shards: {shards / 1e6:,.0f} MB, {shards / state:.2f} times (target {allowed / 1e6:,.0f} MB)")
    ratios = ", ".join(f"{extra / state:.2f}" for extra in extras)
    print(f"Workers beyond their model (kept, killed, late): {ratios} times (target {WORKER_TARGET})")
    print(
        f"Disk: shards {cluster.shards_disk / state:.2f} times, or {cluster.needed_disk / state:.2f} without "
        f"kept versions; workers {cluster.workers_disk / state:.2f}"
    )
    before = [at for at in times(first, "sync") if at < checkpoint[0]][-2 * ORDINARY_ROUNDS :][0]
    around = [(before, checkpoint[0]), (checkpoint[1], killed)]
    slowdowns = [
        slowdown("a checkpoint", first, *checkpoint, around, cluster.checkpoints),
        slowdown("a late join", first, *join, [(alone, join[0])], []),
    ]
    return shards < allowed and max(extras) < WORKER_TARGET * state and max(slowdowns) <= ROUND_TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parameters", type=lambda text: int(float(text)), default=500_000_000)
    parser.add_argument("--events", type=Path, help="write every process's reports to this file")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.parameters, options.worker[0], int(options.worker[1]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), options.parameters)
        try:
            passed = measure(cluster)
        finally:
            for process in cluster.processes:
                process.kill()
                process.wait()
            if options.events:
                reports = [process.events for process in cluster.processes if hasattr(process, "events")]
                options.events.write_text(
                    json.dumps({"workers": reports, "checkpoints": cluster.checkpoints})
                )
    if not passed:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
