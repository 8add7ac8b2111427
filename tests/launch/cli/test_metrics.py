import re
import socket
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support.cli_processes import broker_process, cli, complaint
from support.statuses import HOSTILE, status_of, worker_status

import syncline
from syncline.launch.cli.metrics import MetricsServer, metrics_of


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def exposed(status):
    return samples_in(generate_latest(SimpleNamespace(collect=lambda: metrics_of(status))).decode())


def test_a_scrape_reports_the_run_and_only_on_loopback():
    with broker_process("--metrics", 0) as (process, address):
        port = int(re.search(r"http://127.0.0.1:(\d+)/metrics", process.stderr.readline())[1])
        with syncline.join({"w": np.zeros(4)}, every=1, broker=address) as run:
            run.step(samples=8, loss=2.0)
            run.step(samples=8, loss=0.25)
            connection = HTTPConnection("127.0.0.1", port, timeout=30)
            connection.request("GET", "/metrics")
            values = {each.name: each.value for each in samples_in(connection.getresponse().read().decode())}
            connection.close()
        # This would clash with a server on all interfaces.
        socket.create_server(("127.0.0.2", port)).close()
        process.terminate()
        assert process.wait(30) == 0
    expected = {
        "state_version": 2,
        "state_weight": 16,
        "state_loss": 0.25,
        "worker_pushes_total": 2,
        "shard_up": 1,
    }
    assert {name: values[f"syncline_{name}"] for name in expected} == expected


def test_logged_names_stay_label_values_and_apart():
    logged = {HOSTILE: 1.0, "\r": 2.0, "\\r": 3.0, "val/loss": 4.0}
    samples = [each for each in exposed(status_of([], logged=logged)) if each.name == "syncline_state_logged"]
    shown = {each.labels["name"]: each.value for each in samples}
    assert list(shown.values()) == [1, 2, 3, shown["val/loss"]]
    assert all(map(str.isprintable, shown))


def test_names_stay_label_values_and_namesakes_stay_apart():
    samples = exposed(status_of([worker_status(0, HOSTILE), worker_status(0, HOSTILE)], name=HOSTILE))
    pushes = [sample.labels for sample in samples if sample.name == "syncline_worker_pushes_total"]
    assert [(labels["state"], labels["worker"]) for labels in pushes] == [(HOSTILE, HOSTILE)] * 2
    assert len({(sample.name, *sorted(sample.labels.items())) for sample in samples}) == len(samples)


def test_a_loss_that_nobody_reported_is_absent_and_phases_are_labels():
    samples = exposed(status_of([worker_status(0)], loss=None))
    assert "syncline_state_loss" not in [sample.name for sample in samples]
    phases = [sample for sample in samples if sample.name == "syncline_worker_phase_seconds_total"]
    assert {sample.labels["phase"]: sample.value for sample in phases} == {"compute": 3, "wait": 1}


def test_a_busy_metrics_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = cli("broker", "--bind", "tcp://127.0.0.1:0", "--metrics", busy.getsockname()[1])
    assert "in use" in complaint(result, 1)


@pytest.mark.parametrize("endpoint", ["", "yes", "70000", "127.0.0.1:"])
def test_a_malformed_metrics_address_is_misuse(endpoint):
    with pytest.raises(syncline.UsageError, match="PORT or HOST:PORT"):
        MetricsServer(endpoint)


def test_each_shard_counts_the_workers_that_cannot_reach_it():
    status = status_of([worker_status(0)])
    status.shards[1].unreached_by = ["a", "b"]
    samples = [sample for sample in exposed(status) if sample.name == "syncline_shard_unreached_workers"]
    assert {sample.labels["shard"]: sample.value for sample in samples} == {"0": 0, "1": 2}
