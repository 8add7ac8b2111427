"""One seed: an operator rolls a state back again and again, while its workers train under faults.

An *era* is the time between two rollbacks. A worker changes only the column of the era that it knows, so
anything that leaks through a rollback shows in the wrong column.
"""

import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from syncline import join
from syncline.nodes.broker.archive import read_states
from syncline.nodes.broker.leader.keeping import KeepFlags
from syncline.nodes.broker.shard.executor import Shard
from syncline.nodes.broker.stopped_versions import read_kept, roll_back_stopped
from syncline.nodes.worker.calls import Cancelled
from syncline.nodes.worker.core import Model
from syncline.protocol import messages as m
from syncline.protocol.errors import StorageError, UnreachableError, UsageError
from syncline.protocol.frames import decode

from .faults import Faults
from .history import History, require
from .programs import STATE, insisting
from .run import Run
from .script import Interrupted, Script, host_scripts
from .trainers import drawn_ways
from .world import Worker, World

ERAS = 6
EXPECTED = [
    *("rollback", "rollback of stopped shards", "rollback refused", "rollback replayed", "export"),
    *("delta voided", "remainder voided", "leader crash", "shard crash", "checkpoint", "lost frame"),
]


def simulate(seed, trace=lambda clock, pipe, event: None):
    with (
        tempfile.TemporaryDirectory(prefix="syncline-simulation-") as directory,
        World(Path(directory), seed=seed, liveness=3.0) as world,
    ):
        try:
            GoingBack(world, seed, trace).play()
        except Exception as error:
            flags = f"--rollbacks --first {seed} --seeds 1 --trace"
            error.add_note(f"Replay it with: PYTHONPATH=tests python -m simulation {flags}")
            raise
        return +world.clock.fired, world.clock.now


def blank():
    return {name: np.zeros((rows, ERAS), np.float32) for name, rows in (("a", 3), ("b", 6), ("c", 2))}


class GoingBack:
    losses = None
    _is_large = False

    def __init__(self, world, seed, trace):
        self.world, self.trace, self.focus, self.workers = world, trace, {}, {}
        self._random = random = world.clock.random
        self._numbers, self._fired = np.random.default_rng(seed), world.clock.fired
        world.clock.paces = {kind: random.choice([0.003, 0.02]) for kind in world.clock.paces}
        world.shards = random.choice([1, 2, 3])
        world.keep = KeepFlags(random.randint(1, 3), random.choice([1, 2, 3, None]))
        rule = random.choice(["sum", "sum", "mean", "diloco", "fedadam", "iso"])
        self._options = {"rule": rule, "codec": random.choice(["raw", "q4", "q8", "topk"]), "grace": 2.0}
        if rule == "sum":
            self._options["mode"] = random.choice(["rounds", "async"])
        programs = random.choice([["trainer"], ["trainer", "syncer", "pusher"]])
        self._programs = {f"worker{n}": random.choice(programs) for n in range(random.randint(1, 3))}
        self._programs["operator"] = "operator"
        Run._shrink(self, random)
        host_scripts(world)
        self.faults = Faults(self)
        self._log = {}  # by index
        self._uploads = defaultdict(dict)
        self._seen = {}  # by version and shard: the arrays, as they were first seen
        self._weights = {}
        execute = Shard.execute
        world.set(Shard, "execute", lambda shard, order: self._execute(execute, shard, order))
        world.network.tap = self._tap

    @property
    def _rollbacks(self):
        return [each.entry for each in self._log.values() if isinstance(each.entry, m.Rollback)]

    def _era(self, version):
        return sum(rollback.version <= version for rollback in self._rollbacks)

    # The referee

    def _tap(self, pipe, frame):
        message = decode(frame)
        self.trace(self.world.clock, pipe, message)
        if isinstance(message, m.Upload):
            self._uploads[message.sender, message.seq][pipe.connection.address, message.part] = frame
        return self.faults.meddle(pipe, message, frame)

    def _execute(self, execute, shard, order):
        if not (logged := order.logged):
            return execute(shard, order)
        entry, is_new = logged.entry, logged.index not in self._log
        require(self._log.setdefault(logged.index, logged) == logged, "the log forked")
        if is_new:
            self._judge(entry, shard)
        execute(shard, order)
        if isinstance(entry, m.Commit | m.Rollback):
            self._fired["rollback replayed"] += isinstance(entry, m.Rollback) and shard._host is None
            served = shard.states[entry.state]
            served.lane.then(partial(self._look, entry, shard.index, served.span))

    def _judge(self, entry, shard):
        if isinstance(entry, m.Create):
            self._history = History(entry.name, entry.definition)
        elif isinstance(entry, m.Drop):
            self._fired["delta voided"] += "rollback" in entry.receipt.text
        elif isinstance(entry, m.Remainder):
            self._require_of_this_era(entry.delta)
        elif isinstance(entry, m.Commit):
            self._weights[entry.version] = entry.weight
            for delta in [] if entry.replace else entry.deltas:
                self._require_of_this_era(delta)
        elif isinstance(entry, m.Rollback):
            self._fired["remainder voided"] += bool(shard.ledger.states[entry.state].remainders)
            self._weights[entry.version] = entry.weight
            require(entry.weight == self._weights[entry.to], "a rollback has other samples than its version")
            require([each.id for each in self._rollbacks].count(entry.id) == 1, "a rollback was made twice")

    def _require_of_this_era(self, delta):
        sent = self._history.decode(map(decode, self._uploads[delta.sender, delta.seq].values()))
        others = np.delete(sent.values.reshape(-1, ERAS), len(self._rollbacks), axis=1)
        require(np.abs(others).max() < 1e-2, "something from before a rollback leaked through it")

    def _look(self, entry, shard, span):
        if span.awaited:
            return  # by a replay, whose later versions are compared
        arrays = {
            (index, name): each.tobytes() for index, own in span.arrays.items() for name, each in own.items()
        }
        require(self._seen.setdefault((entry.version, shard), arrays) == arrays, "a replay gave other bits")
        if isinstance(entry, m.Rollback):
            for (index, name), data in arrays.items():
                kept = bytes(len(data)) if name == "remainder" else self._seen[entry.to, shard][index, name]
                require(data == kept, "a rollback is not the version that it names")

    def _require_true(self, snapshot, version):
        seen = [self._seen.get((version, shard), {}) for shard in range(self.world.shards)]
        for index, name in enumerate(sorted(snapshot)):
            bits = b"".join(arrays.get((index, "values"), b"") for arrays in seen)
            require(snapshot[name].tobytes() == bits, "an export is not the version that it names")
        require((snapshot.version, snapshot.weight) == (version, self._weights[version]), "wrong samples")

    # The users

    def _turns(self, longest):
        while not self.faults.healed:
            yield longest * self._random.random() ** 2
        yield from [0.1, 0.1]

    def _train(self, arrays, version):
        for values in arrays.values():
            values[:, self._era(version)] += self._numbers.normal(size=len(values))

    def _open(self, core):
        return insisting(lambda: core.open(STATE, Model(blank()), self._options, {}))

    def _pusher(self, worker):
        state = yield from self._open(worker.core)
        for pause in self._turns(0.5):
            self._train(delta := blank(), (yield from insisting(state.pull)).version)
            yield pause
            with suppress(Cancelled):
                yield state.push(delta)
        yield from self._leave(worker)

    def _syncer(self, worker):
        state, arrays = (yield from self._open(worker.core)), blank()
        overlap = self._random.random() < 0.5
        yield from insisting(lambda: state.load_base(arrays))
        for pause in self._turns(0.5):
            self._train(arrays, state.base.version)
            yield pause
            with suppress(Cancelled):
                yield state.sync(arrays, overlap=overlap)
            if self._random.random() < 0.4:  # it leaves a remainder in the log
                with suppress(Cancelled):
                    yield state.sync(arrays)
                    yield state.hand_over(arrays)
                yield 0.5
        yield from self._leave(worker)

    def _trainer(self, worker):
        script = Script(self.world, worker, lambda: None)

        def main():
            ways = drawn_ways(self._random, auto=self._random.random() < 0.3)
            run = join(arrays := blank(), broker="simulated", name=STATE, **ways, **self._options)
            try:
                for pause in self._turns(0.2):
                    self._train(arrays, run.version)
                    script.wait(pause)
                    run.step()
                    require(
                        run.samples == self._weights[run.version], "a run has other samples than its version"
                    )
                run.close(wait=False)
            finally:
                run._leave()
            del self.workers[worker.name]

        try:
            yield from script.play(main)
        except Interrupted:
            worker.kill()
            worker.clock.at(0, partial(self.start_worker, worker.name))

    def _operator(self, worker):
        core = worker.core
        for pause in self._turns(2):
            yield pause
            with suppress(Cancelled, UsageError):  # that it is no longer kept
                yield core.links.connected()
                if not (kept := [each for state in (yield core.status()).states for each in state.kept]):
                    continue
                version = self._random.choice(kept)
                if self._random.random() < 0.3 or len(self._rollbacks) >= ERAS - 3:
                    observed = yield core.observe(STATE)
                    self._require_true((yield observed.pull_kept(version)), version)
                    self._fired["export"] += 1
                elif self._random.random() < 0.15:
                    self._stop_and_roll_back(version)
                else:
                    yield from self._roll_back(core, version)
        yield from self._leave(worker)

    def _roll_back(self, core, version):
        try:
            done = yield core.roll_back(STATE, version)
        except UnreachableError:
            self._fired["rollback refused"] += 1
        else:
            self._fired["rollback"] += 1
            require(done in self._rollbacks and done.to == version, "a rollback was confirmed, but not made")

    def _stop_and_roll_back(self, version):
        if all(broker.alive for broker in self.world.brokers.values()):
            for index, broker in self.world.brokers.items():
                broker.kill(power_cut=True)
                self.world.clock.at(self.world.clock.now + 0.1, partial(self.start_broker, index))
            with suppress(StorageError):  # a shard had not yet heard that it was to keep it
                roll_back_stopped(self._folders(), STATE, version)
                self._fired["rollback of stopped shards"] += 1

    def _leave(self, worker):
        yield from insisting(worker.core.close)
        del self.workers[worker.name]

    # The run

    def start_broker(self, index):
        self.world.start_broker(index)

    def start_worker(self, name):
        worker = self.workers[name] = Worker(self.world, name)
        worker.follow(getattr(self, f"_{self._programs[name]}")(worker))

    def _folders(self):
        return [self.world.directory / place.folder for place in self.world.places.values()]

    def play(self):
        world = self.world.start_brokers()
        for name in self._programs:
            self.start_worker(name)
        require(world.clock.run(150, lambda: not self.workers), f"{list(self.workers)} still waiting")
        world.clock.run(20)
        for broker in world.brokers.values():
            require(broker.alive and not broker.error, f"{broker.name} gave up: {broker.error}")
            require(not broker.core.shard._stagings, f"{broker.name} still keeps deltas")
        (state,) = world.brokers[0].core.status().states
        count, every = world.keep.count, world.keep.every
        require(len(state.kept) <= count, "too many versions are kept")
        require(not every or state.kept[-1] > state.version - every, "a version that was due is not kept")
        world.kill_brokers()
        folders = self._folders()
        for folder in folders:
            on_disk = {int(path.stem.split("-")[-1]) for path in folder.glob("kept-*")}
            require(on_disk <= set(state.kept), "a file outlasted its version")
        self._require_true(read_states(folders)[STATE], state.version)
        for version in state.kept:
            self._require_true(read_kept(folders, STATE, version), version)
