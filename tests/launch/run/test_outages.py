"""Connections that drop and addresses that change, over a real OpenSSH server."""

import os
import signal

import pytest
from support.launching import SHARDED, launched
from support.machines import counting_machines


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


def running(machine, *arguments):
    return launched(machine.command(["syncline", "run", *arguments, "count.py", "inf", SHARDED]))


def drop_ssh(machine):
    for pid, argv in machine.processes().items():
        if argv[:1] == ["ssh"]:
            os.kill(pid, signal.SIGKILL)


def finish(run, hosts):
    for machine in hosts:
        (machine.home / "enough").touch()
    output = run.finish()
    assert "Finished." in output
    return output


def test_more_dropped_connections_than_restarts_retire_neither_a_worker_nor_a_shard(hosts):
    with running(hosts["desk"], "--hosts", "desk,one") as run:
        for start in range(1, 7):
            run.expect("rank 1 of 2", start)
            drop_ssh(hosts["desk"])
        run.expect("rank 1 of 2", 7)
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
