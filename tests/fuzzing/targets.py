"""The three fuzzers. Each raises if anything but a `syncline.Error` comes out, and counts its outcomes."""

import shutil
from collections import Counter
from contextlib import closing

import msgspec
import numpy as np
from simulation.world import Worker

from syncline import Error
from syncline.nodes.broker.archive import read_states
from syncline.protocol.frames import decode, encode
from syncline.protocol.messages import Ping
from syncline.runtime.host import Progress
from syncline.runtime.storage.journal import _START as HEADER_BYTES
from syncline.runtime.storage.store import Store

from .corpus import OPTIONS, cluster, recorded, use_everything
from .mutations import HUGE, SMALL, altered, damaged

_CONVERSATIONS_PER_CLUSTER = 25


def decoder(random, cases, scratch):
    frames = {(type(decode(frame)), len(frame)): frame for _, frame in recorded(OPTIONS[0], 2)}
    frames, outcomes = list(frames.values()), Counter()
    for _ in range(cases):
        frame = random.choice(frames)
        frame = damaged(random, frame) if random.random() < 0.7 else altered(random, frame, SMALL + HUGE)
        try:
            again = encode(decode(memoryview(frame)))
        except Error:
            outcomes["refused"] += 1
        else:
            assert encode(decode(again)) == again
            outcomes["accepted"] += 1
    return outcomes


class _Route:
    """A connection that the fuzzer writes to by hand. What the broker answers must be a valid message."""

    server_closed = False

    def __init__(self, outcomes):
        self.down = self
        self._outcomes = outcomes

    def progress_at_server(self):
        return Progress()

    def send(self, frame):
        message = decode(frame)
        if getattr(message, "error", ""):
            self._outcomes[f"refused with {type(message).__name__}"] += 1


def broker(random, cases, scratch):
    """Replays a worker's side of a conversation with a few frames spoiled, beside a good worker."""
    scripts = {shards: [_script(options, shards) for options in OPTIONS] for shards in (1, 2)}
    outcomes = Counter()
    for number in range(-(-cases // _CONVERSATIONS_PER_CLUSTER)):
        shards, directory = random.choice([1, 2]), scratch / str(number)
        with cluster(directory, shards, number) as world:
            good = Worker(world, "good")
            state = good.open("good", {"w": np.zeros(50)}, rule="sum")
            for turn in range(1, _CONVERSATIONS_PER_CLUSTER + 1):
                _converse(random, world, random.choice(scripts[shards]), state.inflight.state, outcomes)
                assert good.do(state.push({"w": np.ones(50)}), 1) == turn
                good.do(good.core.status(), 1)
            world.clock.run(70)  # until what was abandoned has expired
            # Nothing that it accepted may keep the broker from starting again.
            world.kill_brokers()
            world.start_brokers()
            assert (good.do(state.pull())["w"] == _CONVERSATIONS_PER_CLUSTER).all()
            outcomes["commits"] += sum(
                record.version for record in world.brokers[0].core.shard.ledger.states.values()
            )
        shutil.rmtree(directory)
    return outcomes


def _script(options, shards):
    return [
        (pipe.connection, frame)
        for pipe, frame in recorded(options, shards)
        if pipe is pipe.connection.up
        and pipe.connection.client.name == "recorded"
        and not isinstance(decode(frame), Ping)
    ]


def _converse(random, world, script, good_state, outcomes):
    name, offset, routes = f"fuzzed{random.getrandbits(32)}", random.getrandbits(32), {}
    spoiled = random.sample(range(len(script)), random.choice([1, 2, 5]))
    for position, (connection, frame) in enumerate(script):
        known = world.brokers[0].core.leader.states.get(name)
        frames = [_renamed(frame, name, offset, known.key if known else 0)]
        if position in spoiled:
            frames = _spoiled(random, frames[0], [*SMALL, *HUGE, good_state])
        if random.random() < 0.01:
            connection = random.choice(script)[0]
        route = routes.setdefault(connection, _Route(outcomes))
        for each in frames:
            world.network.listeners[connection.address].core.receive(route, memoryview(each))
        world.clock.run(0.02)
    for route in routes.values():
        route.server_closed = True


def _renamed(frame, name, offset, state):
    """The same message from another worker about another state, so that the broker takes it as new."""
    message = msgspec.msgpack.decode(frame)
    for fields in (message, message.get("fetch") or {}):
        fields |= {key: fields[key] + offset for key in ("client", "sender") if key in fields}
        fields |= {key: value for key, value in (("name", name), ("state", state)) if key in fields}
    return msgspec.msgpack.encode(message)


def _spoiled(random, frame, values):
    match random.randrange(10):
        case 0:
            return [damaged(random, frame)]
        case 1:
            return []
        case 2 | 3 | 4:
            return [altered(random, frame, values) for _ in range(3)] + [frame]
        case 5:
            return [frame, altered(random, frame, values)]
    return [altered(random, frame, values)]


def journal(random, cases, scratch):
    """Damages a directory, or spoils a record under a right checksum. Damage never gives a false state."""
    original, copy, outcomes = scratch / "original" / "shard0", scratch / "copy", Counter()
    with cluster(original.parent, 1) as world:
        use_everything(world, "first", OPTIONS[2])
        world.brokers[0].core.checkpointer.take()
        use_everything(world, "second", OPTIONS[1])
        world.kill_brokers()
        records, truths = _records_and_truths(original, copy)
        for _ in range(cases):
            shutil.rmtree(copy)
            shutil.copytree(original, copy)
            if honest := random.random() < 0.6:
                path = random.choice(sorted(path for path in copy.iterdir() if path.stat().st_size))
                path.write_bytes(damaged(random, path.read_bytes()))
            else:
                # A record with a right checksum has passed the broker's limits, so its sizes stay small.
                at = random.randrange(len(records))
                _rewrite(copy, [*records[:at], *_spoiled(random, records[at], SMALL), *records[at + 1 :]])
            kind = "damaged file" if honest else "senseless record"
            try:
                found = _contents(copy)
            except Error:
                outcomes[f"{kind} refused"] += 1
            else:
                assert not honest or found in truths, "a damaged directory gave a state that never was"
                outcomes[f"{kind} read"] += 1
    return outcomes


def _contents(directory):
    return {
        name: (snapshot.version, [array.tobytes() for array in snapshot.values()])
        for name, snapshot in read_states([directory]).items()
    }


def _records_and_truths(original, copy):
    """The newest segment's records, and what the directory held after each of them."""
    shutil.copytree(original, copy)
    with closing(Store(copy)) as store:
        found = list(store.records())
        records = [record for extent, record in found if extent.segment == store.segment]
    truths = []
    for count in range(len(records) + 1):
        _rewrite(copy, records[:count])
        truths.append(_contents(copy))
    return records, truths


def _rewrite(directory, records):
    with max(directory.glob("journal-*")).open("r+b") as newest:
        newest.truncate(HEADER_BYTES)
    with closing(Store(directory)) as store:
        list(store.records())
        for record in records:
            store.append(record)


TARGETS = {"decoder": decoder, "broker": broker, "journal": journal}
