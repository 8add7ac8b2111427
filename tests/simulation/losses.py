"""Hosts that are lost with their disks, and the authority that replaces their shards."""

from functools import partial

from syncline.nodes.broker.uplink import Heir
from syncline.protocol.messages import NO_VERSION

from .programs import STATE
from .world import Broker, Place

FATES = ("dies", "dies silently", "is cut off", "is cut off from the shards", "comes back with its disk")
_MOST = 3


class Losses:
    """One host at a time: the next goes only when every shard has heard of the last one's heirs."""

    def __init__(self, run):
        self._run, self._world, self._clock = run, run.world, run.world.clock
        self._random = self._clock.random
        self._term = 0
        self._count = 0
        self._is_deciding = False

    def strike(self, pipe):
        world, random = self._world, self._random
        hosts = sorted({place.host for place in world.places.values()})
        if len(hosts) < 2 or self._count == _MOST or not self._is_settled():
            return False
        host = random.choice([*hosts, *(name for name in pipe.connection.names if name in hosts)])
        host = world.places[0].host if self._run.focus.get("victim") == "leader" else host
        lost = {index: broker for index, broker in world.brokers.items() if broker.name == host}
        seats = {index: broker.core.shard.index for index, broker in lost.items()}
        fate = self._run.focus.get("fate", random.choice(FATES))
        self._clock.fired.update([f"host {fate}", "lost leader" if 0 in lost else "lost shard"])
        self._clock.fired["second lost host"] += self._count > 0
        self._clock.fired["host lost during a refill"] += self._is_hollow()
        self._clock.fired["two shards lost at once"] += len(lost) > 1
        self._count += 1
        self._is_deciding = True
        self._befall(fate, host, lost)
        if random.random() < 0.4 and self._run.workers:
            self._run.faults.crash_worker(random.choice(list(self._run.workers.values())))
        delay = world.liveness * random.choice([0.02, 0.3, 1.2]) * random.random()
        self._clock.at(self._clock.now + delay, partial(self._replace, host, seats))

    def _is_settled(self):
        brokers = self._world.brokers.values()
        stores = {broker.core.shard.store for broker in brokers}
        all_know = all(broker.alive and set(broker.core.shard.ledger.stores) == stores for broker in brokers)
        return all_know and not self._is_deciding

    def _befall(self, fate, host, lost):
        world = self._world
        seconds = world.liveness * self._random.uniform(0.5, 3)
        world.lost += lost.values()
        if fate == "is cut off":
            world.network.partition(host, None, seconds)
        elif fate == "is cut off from the shards":
            for other in {place.host for place in world.places.values()} - {host}:
                world.network.partition(host, other, seconds)
        else:
            for broker in lost.values():
                broker.kill(power_cut=fate != "dies")
                if fate == "comes back with its disk":
                    self._clock.at(self._clock.now + seconds, partial(self._haunt, broker))

    def _haunt(self, old):
        """As it was started last, and with nobody to tell it that it is out."""
        self._world.lost.append(Broker(self._world, old.index, old.place, old.leader))

    def _replace(self, host, seats):
        world, random = self._world, self._random
        hosts = sorted({place.host for place in world.places.values()} - {host})
        for index, seat in seats.items():
            self._term += 1
            heirs_host = random.choice([*hosts, f"new{self._term}"])
            # An operator gives no term, and must wait until a further shard is seen to be down.
            term = 0 if seat == 0 and random.random() < 0.3 else self._term
            world.places[index] = Place(heirs_host, 7700 + 2 * self._term, Heir(seat, term))
        for index in seats:
            self._run.start_broker(index)
        self._is_deciding = False
        if 0 in seats:
            for index in world.brokers.keys() - seats.keys():
                self._clock.at(self._clock.now + random.random() ** 3, partial(self._redirect, index))
            self._clock.at(self._clock.now + 4 * world.liveness, self._rewrite_invites)

    def _redirect(self, index):
        """A launcher rewrites a file, and an operator restarts the shard."""
        if not (broker := self._world.brokers[index]).alive or broker in self._world.lost:
            return
        if self._random.random() < 0.7:
            old, broker.leader = broker.leader, self._world.leader
            broker.enter(partial(broker.core.uplink.follow, broker.leader))
            if self._run.focus.get("wavers", self._random.random() < 0.4):
                self._clock.at(self._clock.now + self._random.random(), partial(self._waver, broker, old))
        else:
            broker.kill()
            self._run.start_broker(index)

    def _waver(self, broker, old):
        """As a name does that still leads to the old leader now and then."""
        self._clock.fired["shard sent to a replaced leader"] += 1
        broker.enter(partial(broker.core.uplink.follow, old))
        broker.call_at(
            self._clock.now + self._random.choice([1, 6]), lambda: broker.core.uplink.follow(broker.leader)
        )

    def _rewrite_invites(self):
        """Late, so that only workers that know no shard that is left depend on it."""
        for worker in self._run.workers.values():
            worker.news = self._world.leader

    def _record(self):
        leader = self._world.brokers[0].core.leader
        return leader and STATE in leader.states and leader.states[STATE].record

    def _is_hollow(self):
        return bool((record := self._record()) and record.hollow)

    def left_no_copy(self):
        """Whether the state is hollow, and everyone who held that part has died or left."""
        if self._is_deciding or not self._is_hollow():
            return False
        workers = [worker for worker in self._run.workers.values() if worker.alive]
        states = [state for worker in workers for state in worker.core._states.values()]
        replicas = [each for state in states for each in (state.base.replica, state._pulled) if each]
        shard = min(self._record().hollow)
        return all(replica.version_in(shard) == NO_VERSION for replica in replicas)
