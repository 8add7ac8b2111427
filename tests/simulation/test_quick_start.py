"""What crosses the network when a large state begins, and what long transfers say meanwhile."""

import re
from collections import Counter

import numpy as np
import pytest

from simulation.world import Place, Worker, World
from syncline.nodes.broker.shard import collector
from syncline.nodes.broker.uplink import Heir
from syncline.nodes.worker.core import Model
from syncline.protocol import frames, layout, parts
from syncline.protocol.errors import UsageError
from syncline.protocol.frames import decode
from syncline.protocol.messages import Patch, Upload

BODY_BYTES = 16 * 40_000
HEAD_BYTES = 2000
SIZE = BODY_BYTES + HEAD_BYTES
PART_BYTES = 20_000  # half of a layer, on each of two shards
RATE = 40_000  # so that a shard's span takes 8 s


def pretrained(body=0, head=0):
    numbers = np.random.default_rng(body)
    arrays = {f"layer{n}": numbers.normal(size=(100, 100)).astype(np.float32) for n in range(16)}
    return arrays | {"head": np.random.default_rng([1, head]).normal(size=500).astype(np.float32)}


class Hosts(World):
    """Two hosts with a shard each. `crossed` counts the bytes of values between hosts, by worker."""

    def begin(self):
        self.set(parts, "COMPARED_BYTES", SIZE)
        self.set(layout, "TILE_SIDE", 16)
        self.set(frames, "_DATA_BYTES", PART_BYTES)
        self.set(collector, "LEAST_AHEAD_BYTES", 1)
        self.set(collector, "MOST_AHEAD_BYTES", PART_BYTES)
        self.crossed = Counter()
        self.network.tap = self._count
        self.start_brokers().clock.run(1)
        return self

    def _count(self, pipe, frame):
        worker = pipe.connection.client
        if isinstance(message := decode(frame), Upload | Patch) and worker.host != pipe.connection.names[1]:
            self.crossed[worker.name] += len(message.data)
        return [frame]

    def join(self, name, host, arrays, rate=0, **options):
        worker = Worker(self, name, host=host)
        self.network.bytes_per_second[name] = rate
        worker.opening = worker.start(worker.core.open("model", Model(arrays, tiled=True), options, {}))
        self.clock.run(0.05)
        return worker

    def require_first_version(self, arrays, *workers):
        """On the shards, and as each worker's base."""
        for worker in workers:
            base = self.wait(worker.opening).base.replica.arrays
            assert all(
                (held == arrays[name].ravel()).all() for held, name in zip(base, sorted(arrays), strict=True)
            )
        crossed = self.crossed.copy()
        reader = Worker(self, "reader")
        stored = reader.do(reader.core.newer({"model": -1}))["model"]
        assert stored.version == 0 and all((stored[name] == arrays[name]).all() for name in arrays)
        self.crossed = crossed


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path, shards=2) as hosts:
        yield hosts.begin()


def test_each_shard_takes_the_same_weights_from_its_own_host(hosts):
    a = hosts.join("a", "shard0", pretrained(), RATE)
    b = hosts.join("b", "shard1", pretrained())
    c = hosts.join("c", "elsewhere", pretrained())
    hosts.require_first_version(pretrained(), a, b, c)
    assert hosts.crossed.total() == hosts.crossed["a"] <= 2 * PART_BYTES


def test_of_another_head_on_the_same_body_only_the_head_travels(hosts):
    a = hosts.join("a", "shard0", pretrained(), RATE)
    b = hosts.join("b", "shard1", pretrained(head=1))
    c = hosts.join("c", "elsewhere", pretrained(head=2))
    hosts.require_first_version(pretrained(), a, b, c)
    assert hosts.crossed["a"] <= 2 * PART_BYTES + HEAD_BYTES
    assert hosts.crossed["b"] <= hosts.crossed["c"] == HEAD_BYTES


@pytest.mark.parametrize("host", ["shard1", "elsewhere"])
def test_other_weights_or_a_shard_without_a_worker_cost_no_wait(hosts, host):
    began = hosts.clock.now
    a = hosts.join("a", "shard0", pretrained())
    b = hosts.join("b", host, pretrained(body=int(host == "shard1")))
    hosts.require_first_version(pretrained(), a, b)
    assert b.opening.ended_at - began < 0.5


def test_a_late_neighbour_sends_what_is_left(hosts):
    a = hosts.join("a", "shard0", pretrained(), RATE)
    hosts.clock.run(3)
    b = hosts.join("b", "shard1", pretrained())
    hosts.require_first_version(pretrained(), a, b)
    assert hosts.crossed.total() <= 3 * RATE + 2 * PART_BYTES


def test_a_worker_that_comes_after_a_round_gets_only_its_patch(hosts):
    a = hosts.join("a", "shard0", pretrained(), codec="q4")
    state = hosts.wait(a.opening)
    a.do(state.push(pretrained(1)))
    b = hosts.join("b", "elsewhere", pretrained())
    ours = hosts.wait(b.opening).base.replica.arrays
    assert hosts.crossed["b"] < SIZE / 6
    newest = a.do(state.pull())
    assert all((held == newest[name].ravel()).all() for held, name in zip(ours, sorted(newest), strict=True))


@pytest.mark.parametrize("fault", ["kill", "freeze", "cancel", "change"])
def test_the_creator_takes_over_from_a_neighbour_that_fails(hosts, fault):
    began = hosts.clock.now
    a = hosts.join("a", "shard0", pretrained(), RATE)
    b = hosts.join("b", "shard1", arrays := pretrained(), 2 * RATE)
    hosts.clock.run(2)
    {
        "kill": b.kill,
        "freeze": lambda: b.freeze(100),
        "cancel": lambda: b.cancel(b.opening),
        "change": lambda: arrays["layer9"].fill(1),
    }[fault]()
    hosts.network.bytes_per_second["a"] = 0
    hosts.require_first_version(pretrained(), a)
    assert a.opening.ended_at - began < 7 and hosts.crossed["a"] < 0.4 * SIZE


def test_a_neighbour_takes_over_from_a_creator_that_dies(hosts):
    a = hosts.join("a", "shard0", pretrained(), RATE)
    b = hosts.join("b", "shard1", pretrained(head=1))
    hosts.clock.run(2)
    a.kill()
    hosts.require_first_version(pretrained(head=1), b)


@pytest.mark.parametrize("index", [0, 1])
def test_a_broker_that_restarts_is_supplied_again(hosts, index):
    a = hosts.join("a", "shard0", pretrained(), RATE)
    b = hosts.join("b", "shard1", pretrained(), 2 * RATE)
    hosts.clock.run(2)
    hosts.brokers[index].kill(power_cut=False)
    hosts.start_broker(index)
    hosts.require_first_version(pretrained(), a, b)
    assert hosts.crossed.total() < SIZE / 4


def test_first_values_that_change_on_their_way_are_an_error(hosts):
    a = hosts.join("a", "shard0", arrays := pretrained(), RATE)
    hosts.clock.run(2)
    arrays["layer9"].fill(1)
    with pytest.raises(UsageError, match="changed while they were being sent"):
        hosts.wait(a.opening)
    hosts.require_first_version(pretrained(1), hosts.join("b", "shard1", pretrained(1)))


# Progress


def lines(caplog, activity):
    pattern = rf"State 'model': {activity}, (\S+) kB of (\S+) kB at (\S+) kB/s, about (\S+) s left\."
    return [
        [*map(float, found.groups())] for line in caplog.messages if (found := re.fullmatch(pattern, line))
    ]


def test_a_long_upload_and_download_say_how_far_they_are(hosts, caplog):
    a = hosts.join("a", "elsewhere", pretrained(), RATE / 4)
    hosts.clock.run(20)
    (shown,) = hosts.brokers[0].core.status().transfers
    assert (shown.worker, shown.state, shown.total_bytes) == ("a", "model", SIZE)
    hosts.wait(a.opening)
    said = lines(caplog, "sending the first values")
    assert 5 <= len(said) <= 7 and said == sorted(said)
    _, total, rate, left = said[2]
    assert total == 642 and rate == pytest.approx(20, rel=0.2) and left == pytest.approx(16, rel=0.3)
    hosts.wait(hosts.join("b", "elsewhere", pretrained(1), RATE / 4).opening)
    assert 3 <= len(lines(caplog, "downloading")) <= 7
    hosts.clock.run(2)
    assert not hosts.brokers[0].core.status().transfers


def test_a_long_ending_and_refill_say_so_and_short_transfers_and_syncs_do_not(hosts, caplog):
    a = hosts.join("a", "elsewhere", pretrained(), codec="q4")
    state = hosts.wait(a.opening)
    hosts.network.bytes_per_second["a"] = RATE / 8
    a.do(state.sync(arrays := pretrained(1)))
    assert " of " not in caplog.text
    hosts.brokers[1].kill()
    hosts.places[1] = Place("new", 7702, Heir(1, 1))
    hosts.start_broker(1)
    hosts.clock.run(80)
    a.do(state.finish(arrays, 1), 600)
    for activity in ("refilling a lost shard", "sending what its codec held back", "downloading"):
        assert lines(caplog, activity)
