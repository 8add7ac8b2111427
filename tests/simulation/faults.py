"""Everything that goes wrong. Faults strike as frames are sent, since that is when something is at stake."""

from functools import partial

from syncline.protocol.messages import Ping, Report


class Faults:
    def __init__(self, run):
        self._run, self._world, self._clock = run, run.world, run.world.clock
        self._random = random = self._clock.random
        self.heal_at = random.uniform(2, 6)
        self._rate = random.choice([0.005, 0.015, 0.04])
        self._miscounts = {}
        self._loss_rate = random.choice([0.003, 0.01, 0.03]) if run.losses else 0
        kinds = [kind for kind in KINDS if run.world.directory or kind not in _NEED_DIRECTORY]
        # With only a few kinds in a run, each gets the chance to strike twice in the same place.
        self._kinds = random.sample(kinds, random.randint(1, len(kinds)))
        if run.focus.get("fault") in kinds:
            self._kinds, self._rate = [run.focus["fault"]], 0.04

    @property
    def healed(self):
        return self._clock.now >= self.heal_at

    def meddle(self, pipe, message, frame):
        """The frames that travel in place of this one."""
        rarity = 10 if isinstance(message, (Ping, Report)) else 1
        rate = self._rate / rarity
        # Also once the other faults have ended, since that is when the workers close.
        if self._loss_rate and self._run.workers and self._random.random() < self._loss_rate / rarity:
            self._clock.at(
                self._clock.now + 2 * self._clock.moment("network"), partial(self._lose_host, pipe)
            )
        if self.healed or self._random.random() >= rate:
            return [frame]
        kind = self._random.choice(self._kinds)
        if kind in ("lost frame", "doubled frame"):
            # TCP does neither. Pings count bytes, so they notice either, but not two that cancel out.
            if self._miscounts.setdefault(pipe, kind) != kind:
                return [frame]
            self._note(kind, pipe)
            return [] if kind == "lost frame" else [frame, frame]
        self._clock.at(
            self._clock.now + 2 * self._clock.moment(self._random.choice(["network", "disk"])),
            partial(self._strike, kind, pipe),
        )
        return [frame]

    def _lose_host(self, pipe):
        if self._run.workers and self._run.losses.strike(pipe) is not False:
            self._note("lost disk", pipe)

    def _strike(self, kind, pipe):
        if not self.healed and KINDS[kind](self, pipe) is not False:
            self._note(kind, pipe)

    def _note(self, kind, pipe):
        self._clock.fired[kind] += 1
        self._run.trace(self._clock, pipe, f"FAULT: {kind}")

    def _a_while(self):
        """Shorter or longer than the liveness timeout."""
        return self._world.liveness * self._random.choice([0.05, 0.3, 1.6]) * self._random.uniform(0.5, 1.5)

    def _an_end(self, pipe):
        return self._random.choice([pipe.connection.client, pipe.connection.server or pipe.connection.client])

    def _a_worker(self, pipe):
        workers = [worker for worker in self._run.workers.values() if worker.alive]
        if pipe.connection.client in workers:
            return pipe.connection.client
        return self._random.choice(workers) if workers else None

    def _cut(self, pipe):
        pipe.connection.cut()

    def _half_open(self, pipe):
        connection = pipe.connection
        for silenced in self._random.choice([[pipe], [connection.up, connection.down]]):
            silenced.swallows = True

    def _delay(self, pipe):
        pipe.stalled_until = self._clock.now + self._a_while()

    def _partition(self, pipe):
        names = self._random.choice([pipe.connection.names, (self._an_end(pipe).name, None)])
        self._world.network.partition(*names, self._a_while())

    def _freeze(self, pipe):
        self._an_end(pipe).freeze(self._a_while())

    def _cancel(self, pipe):
        if not (worker := self._a_worker(pipe)) or not worker.pending:
            return False
        worker.cancel(self._random.choice(worker.pending))

    def _crash_worker(self, pipe):
        return bool(worker := self._a_worker(pipe)) and self.crash_worker(worker)

    def crash_worker(self, worker):
        if not worker.alive:
            return False
        worker.kill(power_cut=self._random.random() < 0.3)
        self._clock.at(self._clock.now + self._a_while(), partial(self._run.start_worker, worker.name))

    def _crash_leader(self, pipe):
        return self._crash_brokers([0])

    def _crash_shard(self, pipe):
        return self._world.shards > 1 and self._crash_brokers([self._random.randrange(1, self._world.shards)])

    def _crash_all_shards(self, pipe):
        return self._crash_brokers(range(self._world.shards))

    def _crash_brokers(self, indices):
        victims = [broker for index in indices if (broker := self._world.brokers[index]).alive]
        victims = [broker for broker in victims if broker not in self._world.lost]
        for broker in victims:
            broker.kill(power_cut=self._random.random() < 0.7)
            self._clock.at(
                self._clock.now + self._a_while() / 2, partial(self._run.start_broker, broker.index)
            )
        return bool(victims)


KINDS = {
    "lost frame": None,
    "doubled frame": None,
    "cut": Faults._cut,
    "half-open link": Faults._half_open,
    "delay": Faults._delay,
    "partition": Faults._partition,
    "freeze": Faults._freeze,
    "cancellation": Faults._cancel,
    "worker crash": Faults._crash_worker,
    "leader crash": Faults._crash_leader,
    "shard crash": Faults._crash_shard,
    "crash of all shards": Faults._crash_all_shards,
}
_NEED_DIRECTORY = ("leader crash", "shard crash", "crash of all shards")
