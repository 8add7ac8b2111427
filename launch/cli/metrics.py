"""A broker's status as Prometheus metrics."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...protocol.errors import Error, UsageError
from ...protocol.status import Status
from ...protocol.text import printable_apart

logger = logging.getLogger("syncline")

ENDPOINT = re.compile(r"(?:\[?([\w.:%*-]*)\]?:)?(\d{1,5})", re.ASCII)
SCRAPE_SECONDS = 10

Labelled = list[tuple[dict[str, str], Any]]
# A metric's name, the field that it reports, and its help. A name that ends in _total is a counter.
BROKER = [
    ("uptime_seconds", "uptime", "Time since the broker started."),
    ("durable", "durable", "1 if the broker has a directory."),
    ("stopping", "stopping", "1 once a stop has been asked for."),
]
SHARD = [
    ("shard_up", "up", "1 while the leader hears from the shard."),
    ("shard_unreached_workers", "unreached_by", "Workers that reach the leader, but not this shard."),
    ("shard_sent_bytes_total", "bytes_sent", "Bytes that the shard has sent."),
    ("shard_received_bytes_total", "bytes_received", "Bytes that the shard has received."),
    ("shard_phase_seconds_total", "timers", "The shard's time in each phase."),
]
STATE = [
    ("state_version", "version", "The newest version."),
    ("state_weight", "weight", "The total weight, or samples, of all merged deltas."),
    ("state_loss", "loss", "The latest loss that workers reported."),
    ("state_bytes", "bytes", "The size of the state."),
    ("state_workers", "workers", "Workers on the state."),
    ("state_awaited_workers", "waiting_for", "Workers that the open round is waiting for."),
]
WORKER = [
    ("worker_pushes_total", "pushes", "Deltas that the worker has pushed."),
    ("worker_samples_total", "samples", "The total weight of those deltas."),
    ("worker_waiting_ratio", "waiting_share", "The share of its time that the worker spent waiting."),
    ("worker_sent_bytes_total", "bytes_sent", "Bytes that the worker has sent."),
    ("worker_received_bytes_total", "bytes_received", "Bytes that the worker has received."),
    ("worker_silence_seconds", "last_heard", "Time since the worker was last heard."),
    ("worker_phase_seconds_total", "timers", "The worker's time in each phase."),
]
REPORTED = ("bytes_sent", "bytes_received")  # the leader knows them only once a peer has sent its timers


def metrics_of(status: Status) -> Iterator[Metric]:
    workers: Labelled = []
    for state in status.states:
        # Workers choose their names, and Prometheus rejects a series that appears twice.
        taken = set()
        for worker in state.workers:
            labels = {"state": state.name, "worker": worker.name}
            number = next(n for n in count(worker.namesake) if (worker.name, n) not in taken)
            taken.add((worker.name, number))
            if number:
                labels["namesake"] = str(number)
            workers.append((labels, worker))
    yield from _families(BROKER, [({}, status)])
    yield from _families(SHARD, [({"shard": str(shard.index)}, shard) for shard in status.shards])
    yield from _families(STATE, [({"state": state.name}, state) for state in status.states])
    yield from _families(WORKER, workers)
    logged = GaugeMetricFamily("syncline_state_logged", "The newest value of a name given to run.log.")
    for state in status.states:
        for name, value in state.logged.items():
            logged.add_sample(logged.name, {"state": state.name, "name": printable_apart(name)}, value)
    yield logged


def _families(table: list[tuple[str, str, str]], subjects: Labelled) -> Iterator[Metric]:
    for suffix, field, meaning in table:
        name = f"syncline_{suffix}"
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)
        for labels, subject in subjects:
            if field in REPORTED and not subject.timers:
                continue  # a zero between two true counts would read as a restart
            value = getattr(subject, field)
            if isinstance(value, dict):
                for phase, seconds in value.items():
                    family.add_sample(name, labels | {"phase": phase}, seconds)
            elif value is not None:
                family.add_sample(name, labels, len(value) if isinstance(value, list) else float(value))
        yield family


class MetricsServer:
    """Answers scrapes on a thread of its own. Make it on the broker's loop."""

    def __init__(self, endpoint: str) -> None:
        parts = ENDPOINT.fullmatch(endpoint.strip())
        if not parts or int(parts[2]) > 65535:
            raise UsageError(f"--metrics takes PORT or HOST:PORT, such as 9700, not {endpoint!r}.")
        host = "0.0.0.0" if parts[1] == "*" else parts[1] or "127.0.0.1"
        self._loop = asyncio.get_running_loop()
        self._status: Callable[[], Status] | None = None
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(int(parts[2]), host, registry)
        except (OSError, UnicodeError) as error:
            raise Error(
                f"Cannot serve metrics on {host}:{parts[2]}: {error}. Give --metrics another address."
            ) from None
        logger.info("Metrics are at http://%s:%d/metrics", host, self._server.server_port)

    def report(self, status: Callable[[], Status]) -> None:
        """Until this is called, scrapes find no metrics."""
        self._status = status

    def collect(self) -> Iterable[Metric]:
        if (status := self._status) is None:
            return []

        async def ask() -> Status:
            return status()

        return metrics_of(asyncio.run_coroutine_threadsafe(ask(), self._loop).result(SCRAPE_SECONDS))

    def __enter__(self) -> "MetricsServer":
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
