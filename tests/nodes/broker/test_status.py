"""What a status promises: counters that never fall, and addresses that name a machine."""

import socket
from types import SimpleNamespace

import numpy as np
from simulation.world import Worker, World

import syncline
from syncline.launch.cli.metrics import metrics_of
from syncline.nodes.broker.service import _place_of
from syncline.runtime.stopwatch import Stopwatch

ONE = {"w": np.ones(4)}


def test_no_phase_falls_when_parallel_work_is_charged_and_the_sum_stays_true():
    clock = SimpleNamespace(now=0.0)
    stopwatch = Stopwatch(lambda: clock.now, "wait")
    readings = []
    for clock.now, charged in [(1, 0), (1, 0.75), (1, 0.75), (2, 0), (2, 1), (3, 0), (10, 0)]:
        stopwatch.charge("merge", charged)
        readings.append(stopwatch.seconds)
    assert [each["wait"] for each in readings] == [1, 1, 1, 1, 1, 1, 7.5]
    assert sum(readings[-1].values()) == 10


class Scraper:
    def __init__(self, world):
        self._world = world
        self.counters = {}

    def watch(self, seconds):
        for _ in range(int(20 * seconds)):
            for family in metrics_of(self._world.brokers[0].core.status()):
                for sample in family.samples if family.type == "counter" else []:
                    series = (sample.name, *sample.labels.values())
                    assert sample.value >= self.counters.get(series, 0), series
                    self.counters[series] = sample.value
            self._world.clock.run(0.05)


def test_no_counter_falls_when_a_worker_dials_again():
    with World() as world:
        worker = Worker(world.start_brokers(), "a")
        state = worker.open("model", ONE)
        scraper = Scraper(world)
        for _ in range(2):
            worker.do(state.push(ONE, weight=5))
            scraper.watch(2)
            for connection in world.network.connections_of(worker):
                connection.cut()
            scraper.watch(2)
        assert scraper.counters["syncline_worker_samples_total", "model", "a"] == 10
        assert scraper.counters["syncline_worker_sent_bytes_total", "model", "a"] > 0


def test_no_counter_falls_when_a_namesake_leaves():
    with World() as world:
        first, second = (Worker(world if number else world.start_brokers(), "a") for number in range(2))
        busy = first.open("model", ONE, mode="async")
        first.do(busy.push(ONE))
        second.open("model")
        scraper = Scraper(world)
        scraper.watch(2)
        first.do(first.core.close())
        scraper.watch(2)
        assert scraper.counters["syncline_worker_pushes_total", "model", "a", "1"] == 0


def test_a_leader_on_every_interface_is_shown_by_its_machines_name():
    for bound in ("tcp://0.0.0.0:7700", "tcp://[::]:7700"):
        assert _place_of(bound, None) == f"tcp://{socket.gethostname()}:7700"


async def test_a_shard_beside_its_leader_is_shown_on_the_leaders_host(monkeypatch):
    """Loopback stands in for every interface, so that nothing listens beyond it."""
    monkeypatch.setattr("syncline.nodes.broker.service.is_wildcard", lambda address: True)
    monkeypatch.setattr(
        "syncline.nodes.broker.service.as_seen_from", lambda _, own: own.replace("127.0.0.1", "*")
    )
    async with syncline.Broker(shards=2) as leader:
        address = leader.address.replace("0.0.0.0", "127.0.0.1")
        async with syncline.Broker(leader=address), syncline.connect(address) as client:
            await client.open("model", ONE)
            hosts = [shard.address.rpartition(":")[0] for shard in (await client.status()).shards]
    assert hosts == [f"tcp://{socket.gethostname()}"] * 2
