"""Connections that drop and addresses that change, over a real OpenSSH server."""

import json
import os
import signal
import sys

import pytest
from support.cli_processes import succeeded
from support.launching import SHARDED, eventually, launched
from support.machines import counting_machines, on

NEW = "10.77.0.99"
# So that a connection to an address that is gone is given up after 3 s, and not 15.
IMPATIENT = ["--broker-option", "liveness=3"]


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


def running(machine, *arguments):
    return launched(machine.command(["syncline", "run", *arguments, "count.py", "inf", SHARDED]))


def drop_ssh(machine, to="one"):
    """Where an address has changed, ssh would end by itself after 18 s."""
    for pid, argv in machine.processes().items():
        if argv[:1] == ["ssh"] and to in argv:
            os.kill(pid, signal.SIGKILL)


def shards_seen_from(machine, *flags):
    return json.loads(succeeded(on(machine, "syncline", "status", "--json", *flags)))["shards"]


def finish(run, hosts):
    for machine in hosts:
        (machine.home / "enough").touch()
    output = run.finish()
    assert "Finished." in output
    return output


def test_more_dropped_connections_than_restarts_retire_neither_a_worker_nor_a_shard(hosts):
    with running(hosts["desk"], "--hosts", "desk,one", "--restarts", 1) as run:
        for start in (1, 2):
            run.expect("rank 1 of 2", start)
            drop_ssh(hosts["desk"])
        run.expect("rank 1 of 2", 3)
        run.expect_progress(1)
        output = finish(run, hosts)
    assert output.count("rank 0 of 2") == 1
    assert "Welcome" not in output  # sshd's banner


def test_a_worker_that_may_not_run_twice_is_retired_aloud(hosts):
    with running(hosts["desk"], "--hosts", "desk,one", "--shards", 1, "--restarts", 0) as run:
        run.expect_progress(1)
        drop_ssh(hosts["desk"])
        run.expect("rank 1 on one will not start again, since --restarts is 0")
        run.expect_progress(0)


@pytest.mark.parametrize("broker_host", ["desk", "one"], ids=["a shard's", "the leader's"])
def test_a_host_returns_under_a_new_address_and_no_other_hosts_worker_restarts(hosts, broker_host):
    desk, one, _ = hosts
    with running(desk, "--hosts", "one,two", "--broker-host", broker_host, *IMPATIENT) as run:
        run.expect_progress(0)
        hosts.move(one, NEW)
        drop_ssh(desk)
        run.expect("rank 0 of 2", 2)
        run.expect_progress(0)
        run.expect_progress(1)
        run.expect(f"on one is now at tcp://{NEW}:")
        eventually(lambda: not any(shard["unreached_by"] for shard in shards_seen_from(desk)))
        assert finish(run, hosts).count("rank 1 of 2") == 1


def test_the_launcher_moves_and_its_own_and_invited_workers_follow(hosts):
    desk, _, two = hosts
    with running(desk, "--hosts", "desk,one", *IMPATIENT) as run:
        run.expect_progress(1)
        (two.home / "invite").write_text(succeeded(on(desk, "syncline", "invite")))
        with running(two, "--broker", "invite") as joined:
            joined.expect_progress(2)
            hosts.move(desk, NEW)
            drop_ssh(desk)
            run.expect("rank 1 of 2", 2)
            run.expect_progress(0)
            joined.expect_progress(2)
            joined.expect(f"The broker is now at tcp://{NEW}:")
            (worker,) = joined.expect(r"is process (\d+)")
            os.kill(int(worker), signal.SIGKILL)
            joined.expect("rank 2 of 3", 2)
            assert f"@{NEW}:" in succeeded(on(desk, "syncline", "invite"))
            assert finish(run, hosts).count("rank 0 of 2") == 1


def test_a_tunnel_is_opened_anew_although_sshd_still_holds_its_port(hosts):
    desk = hosts["desk"]
    with running(desk, "--hosts", "one", "--tunnel", *IMPATIENT) as run:
        run.expect_progress(0)
        hosts.move(desk, NEW)
        drop_ssh(desk)
        run.expect("rank 0 of 1", 2)
        run.expect_progress(0)
        finish(run, hosts)


def test_a_host_that_returns_without_a_way_to_the_broker_is_named_and_starts_nothing(hosts):
    desk, one, _ = hosts
    wall = ["ipproto", "tcp", "dport", 7700, "prohibit"]
    with running(desk, "--hosts", "one", "--shards", 1, "--port", 7700) as run:
        run.expect_progress(0)
        succeeded(on(one, "ip", "rule", "add", *wall))
        drop_ssh(desk)
        run.expect("one is not back yet: it cannot reach the broker")
        succeeded(on(one, "ip", "rule", "delete", *wall))
        run.expect("rank 0 of 1", 2)


def test_status_names_a_daemons_shard_that_workers_cannot_reach_and_the_shard_may_move(hosts):
    desk, one, two = hosts
    daemon = ["syncline", "broker", "--bind", "tcp://*:7700", "--insecure", "--liveness", 3, "--dir", "store"]
    worker = ["env", "SYNCLINE_BROKER=desk:7700", sys.executable, "-u", "count.py", "inf", SHARDED]
    (two.home.parent / "etc/hosts").write_text(f"{desk.address} desk\n")
    succeeded(on(two, "ip", "route", "add", "prohibit", one.address))
    with (
        launched(desk.command([*daemon, "--shards", 2])),
        launched(one.command([*daemon, "--leader", "desk:7700"])),
        launched(two.command(worker)) as run,
    ):

        def unreached():
            return [shard["unreached_by"] for shard in shards_seen_from(desk, "--broker", "desk:7700")]

        eventually(lambda: unreached() == [[], ["rank 0 on two"]])
        text = succeeded(on(desk, "syncline", "status", "--broker", "desk:7700"))
        assert f"shard 1 at tcp://{one.address}:7700 cannot be reached by rank 0 on two" in text
        hosts.move(one, NEW)
        run.expect_progress(0)
        eventually(lambda: unreached() == [[], []])
