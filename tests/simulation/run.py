"""One seed: a cluster and its users under faults, then healed, then audited."""

import gc
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from syncline.nodes.broker import admission, archive, checkpointer, footprint, legacy
from syncline.nodes.broker.leader import forecast
from syncline.nodes.broker.leader import state as led_state
from syncline.nodes.broker.leader.catalog import Catalog
from syncline.nodes.broker.shard import collector, outbox, slices
from syncline.nodes.training import pacer
from syncline.nodes.training import run as training
from syncline.protocol import frames, layout, parts
from syncline.protocol.codecs import CODECS
from syncline.protocol.frames import decode
from syncline.protocol.messages import Ping, Upload
from syncline.runtime import lane, loan
from syncline.runtime.limits import Limits
from syncline.runtime.net import channel
from syncline.runtime.rules import RULES, TrimmedMean

from .attendance import ENDLESS_GRACE
from .faults import KINDS, Faults
from .history import require
from .losses import FATES, Losses
from .programs import NAMED_CODECS, STATE, User, drawn
from .referee import Referee
from .samplers import SamplingTrainer
from .script import host_scripts
from .trainers import Trainer, drawn_ways
from .world import Worker, World

_LIVENESS = 3.0
_RECOVERY_SECONDS = 120  # a silent data link alone takes eight liveness timeouts to be noticed

# What a few hundred seeds must bring about, or they prove less than they seem to.
EXPECTED = [
    *KINDS,
    *("lost tail", "frame of an old connection", "resent upload", "resent push"),
    *("dropped write", "torn write", "hole in a write", "checkpoint", "slice", "spill", "parked frame"),
    *("delta dropped: stale", "delta dropped: expired", "delta dropped: RefusedError", "creator replaced"),
    *("whole download", "download of patches", "push of rows", "pull of rows"),
    *("remainder added", "remainder picked", "remainder in a round", "last version"),
    *("publish", "watch", "sync", "sync with overlap"),
    *("fragment", "fragment out of turn", "round of several cuts", "late joiner"),
    *("landing of some arrays", "damage found in a fragment", "round of several codecs"),
    *("plan", "worker left behind", "round that did not wait", "late delta", "shares below 1"),
    "closing delta under iso",
    *("first values from a neighbour", "download of some parts"),
    *("batches counted", "batches dealt again", "all epochs counted"),
    *("lost disk", "lost shard", "lost leader", *(f"host {fate}" for fate in FATES)),
    *("second lost host", "two shards lost at once", "host lost during a refill", "no copy left"),
    *("refill", "refill with gaps", "sync sent again", "entry that was never shown"),
    "shard sent to a replaced leader",
    *(f"delta in {codec}" for codec in NAMED_CODECS),
    *(f"rule {rule}" for rule in RULES),
    *(f"codec {codec}" for codec in CODECS),
    *("mode rounds", "mode async", "staleness 0", "staleness 2", "tiled True", "tiled False"),
    *(f"shards {shards}" for shards in (1, 2, 3, 4)),
]


def simulate(seed, trace=lambda clock, pipe, event: None, focus=None):
    """Raises if a promise is broken. Returns counts of what happened, and a fingerprint of when.

    `focus` fixes some of what the seed would choose, such as {"mode": "async"}.
    """
    gc.disable()  # so that one cheap young collection frees the run, and closes its files
    try:
        with tempfile.TemporaryDirectory(prefix="syncline-simulation-") as directory:
            world = World(Path(directory), seed=seed, liveness=_LIVENESS)
            with world:
                run = Run(world, seed, trace, focus or {})
                run.play()
                return run.outcome()
    except Exception as error:
        error.add_note(
            f"Replay it with: PYTHONPATH=tests python -m simulation --first {seed} --seeds 1 --trace"
        )
        raise
    finally:
        world = run = None
        gc.collect(0)
        gc.enable()


def is_large(seed):
    return seed % 3 == 1


def has_sampler(seed):
    return seed % 4 == 3


class Run:
    def __init__(self, world, seed, trace, focus):
        self.world, self._clock, self.trace = world, world.clock, trace
        self.focus = focus
        self._is_sampled = focus.get("sampler", not focus and has_sampler(seed))
        self._is_large = focus.get("large", not focus and is_large(seed))
        self.numbers = np.random.default_rng(seed)
        self.common_init = drawn(self.numbers)
        self._choose(world.clock.random)
        self._shrink(world.clock.random)
        self.referee, self.faults = Referee(world, may_lose_disks=bool(self.losses)), Faults(self)
        self.workers = {}  # those that have yet to leave
        self._fingerprint = 0
        world.network.tap = self._tap

    def _choose(self, random):
        def pick(name, choices):
            return self.focus.get(name, random.choice(choices))

        world = self.world
        self._clock.paces = {kind: random.choice([0.003, 0.02, 0.05]) for kind in self._clock.paces}
        # A run that is focused on something else has none.
        self.losses = Losses(self) if pick("lost disks", [not self.focus, False, False]) else None
        world.shards = pick("shards", [2, 3, 3, 4] if self.losses else [1, 1, 2, 2, 3, 4])
        world.directory = world.directory if random.random() < 0.85 or self.losses else None
        world.limits = Limits(staged_memory_bytes=random.choice([0, 500, 1 << 20]))
        trainers = random.randint(2, 3)
        users = pick("users", ["client", "client", "fragments", "fragments", "auto", "auto"])
        programs = ["pusher", "syncer"]
        if users != "client":
            programs = ["trainer"] * 3 + programs * pick("mixed", [False, True])
        self._programs = {f"worker{n}": random.choice(programs) for n in range(trainers)}
        if random.random() < 0.3:
            self._programs["watcher"] = "watcher"
        self.ways = pick("ways", [drawn_ways(random, auto=users == "auto")])
        self._launch = random.choice(["", "launched"])
        mode = pick("mode", ["rounds"] * (2 if users == "client" else 5) + ["async"])
        rule = pick("rule", [name for name, rule in RULES.items() if rule.linear or mode == "rounds"])
        self.options = {
            "mode": mode,
            "rule": TrimmedMean(trim=0.4) if rule == "trimmed_mean" else rule,  # so that three are trimmed
            "codec": pick("codec", ["raw", *CODECS]),
            "workers": random.choice([1, trainers]),
            "grace": pick("grace", [0.3, 2.0, ENDLESS_GRACE, ENDLESS_GRACE]),
            "staleness": pick("staleness", [None, 0, 2]) if mode == "async" else None,
        }
        if tiled := pick("tiled", [False, True]):
            self._ask_for_tiles()
        host_scripts(world)
        world.set(training, "_DEFAULTS", {"codec": self.options["codec"]})
        if random.random() < 0.7:
            self._plan_at_random(random)
        chosen = self.options | {"rule": rule, "shards": world.shards, "tiled": tiled}
        self._clock.fired.update(f"{name} {value}" for name, value in chosen.items())

    def _ask_for_tiles(self):
        create = Catalog._create

        def create_tiled(catalog, name, definition, wanted):
            return create(catalog, name, structs.replace(definition, tiled=True), wanted)

        self.world.set(Catalog, "_create", create_tiled)

    def _plan_at_random(self, random):
        """Any plan must be safe, and so must any change of plan."""
        honest = forecast.Forecaster.forecast

        def whimsical(*arguments):
            return replace(honest(*arguments), cost=random.random(), pause=0.2 * random.random() ** 3)

        self.world.set(forecast.Forecaster, "forecast", whimsical)

    def _shrink(self, random):
        """Make a state of 70 numbers, and a run of 30 steps, take the paths of large ones."""
        shrink = self.world.set
        shrink(pacer, "_FIRST_STEPS", 2)
        shrink(layout, "CHUNK_ELEMENTS", random.choice([12, 20]))
        shrink(layout, "SPAN_BYTES", random.choice([40, 40, 150]))
        shrink(layout, "TILED_SPAN_BYTES", layout.SPAN_BYTES)
        shrink(layout, "TILE_SIDE", random.choice([2, 3, 512]))
        shrink(frames, "_CHUNKS_OF_WORK", random.choice([1, 4]))
        shrink(lane, "INLINE_ELEMENTS", random.choice([0, 20, 1000]))
        shrink(checkpointer, "ENTRIES", self.focus.get("entries", random.choice([2, 10, 1000])))
        shrink(checkpointer, "JOURNAL_BYTES", random.choice([1500, 1 << 20]))
        shrink(led_state, "ABANDONED_SECONDS", _LIVENESS / 2)
        shrink(led_state, "STALE_ROUNDS", self.focus.get("stale rounds", random.choice([1, 16])))
        shrink(outbox, "SPARE_BYTES", random.choice([-(1 << 20), 0, 1 << 20]))  # the first parks all it can
        shrink(outbox, "FLIGHT_BYTES", random.choice([1, 1 << 20]))
        shrink(legacy, "PART_BYTES", 1000)
        shrink(outbox, "_LEAST_FLIGHT_BYTES", 200)
        shrink(loan, "BLOCK_BYTES", 16)
        if self.focus.get("slices", random.getstate()[1][0] % 2):  # half of the seeds, without a draw
            shrink(footprint, "SMALL_BYTES", 0)
            shrink(footprint, "COPIED_BYTES", 0)
            shrink(slices, "SLICE_BYTES", 60)
            shrink(footprint, "_CACHED_SHARE", 2)
        if random.random() < 0.25:
            shrink(channel, "FIRST_CREDIT", 300)
            shrink(channel, "WINDOW_BYTES", 1000)
            shrink(admission, "WINDOW_BYTES", 1000)
            shrink(admission, "_BACKLOG_BYTES", 400)
        if self._is_large:
            shrink(parts, "COMPARED_BYTES", 0)
            shrink(collector, "LEAST_AHEAD_BYTES", 1)
            shrink(collector, "MOST_AHEAD_BYTES", random.choice([1, 1, 200]))

    def other_init(self):
        """Of a large state, it is often the common one with another head."""
        init = drawn(self.numbers)
        if self._is_large and self._clock.random.random() < 0.7:
            return self.common_init | {"head": init["head"]}
        return init

    def _tap(self, pipe, frame):
        message, connection = decode(frame), pipe.connection
        self._fingerprint = hash((self._fingerprint, self._clock.now))
        self.trace(self._clock, pipe, message)
        if isinstance(message, Upload) and message.replace and message.seq == 1:
            is_anothers = message.sender not in connection.client.core.links.openings
            self._clock.fired["first values from a neighbour"] += (
                is_anothers and self.referee.version(STATE) < 0
            )
        if not isinstance(message, Ping):
            self.referee.overhear(connection.address, message, frame)
        return self.faults.meddle(pipe, message, frame)

    def start_broker(self, index):
        broker = self.world.start_broker(index)
        if broker.core.leader:
            require(broker.core.shard.ledger.index >= len(self.referee.log), "a restart lost part of the log")

    def start_worker(self, name):
        rank = list(self._programs).index(name)
        host = f"shard{self._clock.random.randrange(self.world.shards + 1)}" if self._is_large else None
        worker = self.workers[name] = Worker(self.world, name, rank=rank, run=self._launch, host=host)
        program = self._programs[name]
        trainer = SamplingTrainer if self._is_sampled else Trainer
        user = (trainer if program == "trainer" else User)(self, worker)
        worker.follow(getattr(user, program)())

    def leaving(self, worker):
        del self.workers[worker.name]

    def play(self):
        for index in range(self.world.shards):
            self.start_broker(index)
        for name in self._programs:
            self.start_worker(name)
        self._clock.run(self.faults.heal_at)
        finished = self._await_workers()
        for broker in set(self.world.brokers.values()) - set(self.world.lost):
            require(broker.error is None, f"{broker.name} gave up: {broker.error}")
        if self._is_stranded():
            return
        require(finished, f"no progress after healing: {', '.join(self.workers)} still waiting")
        if self._await_tidiness():
            self._audit()

    def _await_workers(self):
        for _ in range(_RECOVERY_SECONDS // 10):
            if self._clock.run(10, lambda: not self.workers) or (self.losses and self.losses.left_no_copy()):
                break
        return not self.workers

    def _is_stranded(self):
        """Then nothing can be promised but that nobody is shown a wrong version."""
        self._clock.fired["no copy left"] = int(bool(self.losses) and self.losses.left_no_copy())
        return self._clock.fired["no copy left"]

    def _await_tidiness(self):
        for _ in range(_RECOVERY_SECONDS):
            if self._is_stranded():
                return False
            if not (litter := self._litter()):
                return True
            self._clock.run(1)
        require(False, f"with every worker gone, {litter}")

    def _litter(self):
        for broker in self.world.brokers.values():
            shard, leader = broker.core.shard, broker.core.leader
            if broker in self.world.lost or not broker.alive or shard.ledger.index < len(self.referee.log):
                return f"{broker.name} is behind: {broker.error}"
            if shard._stagings or shard._staged_bytes or shard._resident_bytes or shard.unwritten_bytes:
                return f"{broker.name} still keeps deltas"
            if shard.budget.charged_bytes or shard.budget.served:
                return f"{broker.name} still keeps frames for readers"
            if leader and any(
                s._offers or s.record.members or s.roster.senders for s in leader.states.values()
            ):
                return "the leader still waits for workers or deltas"
            if leader and not all(state.ending.is_exact for state in leader.states.values()):
                return "the state ended without what its codec held back"
            if leader and len(leader.log._tail) > 1:
                return "the leader still keeps entries that every shard has"
        return None

    def _audit(self):
        """A newcomer, and then the directories, must give the last version of every state."""
        auditor, referee = Worker(self.world, "auditor"), self.referee
        born = {name for name in referee.states if referee.version(name) >= 0}
        found = [auditor.do(auditor.core.newer(dict.fromkeys(born, -1)))]
        require(referee.version(STATE) >= 1, "nothing was ever trained")
        referee.epochs.audit(self.world.brokers[0].core.shard.ledger)
        if self.world.directory:
            for broker in self.world.brokers.values():
                broker.kill(power_cut=True)
            folders = [self.world.directory / place.folder for place in self.world.places.values()]
            found.append(archive.read_states(folders))
        for snapshots in found:
            require(snapshots.keys() == born, "a state went missing")
            for name, snapshot in snapshots.items():
                referee.pulled(name, snapshot, referee.version(name))
                referee.states[name].require_exact(snapshot.version)

    def outcome(self):
        return +self._clock.fired, self._fingerprint
