"""Faults of one host, and endings, over a real OpenSSH server."""

import os
import re
import signal

import pytest
from support.cli_processes import succeeded
from support.launching import SAVER, SHARDED, assert_saved_every_step, counted, eventually, launched
from support.machines import counting_machines, on


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one") as hosts:
        for machine in hosts:
            (machine.home / "saver.py").write_text(SAVER)
        yield hosts


def running(machine, *arguments):
    return launched(machine.command(["syncline", "run", "--hosts", "desk,one", "--dir", "run", *arguments]))


def shell(machine, script):
    return succeeded(on(machine, "sh", "-ec", script))


def test_no_shard_ends_before_the_slowest_hosts_worker_has_saved(hosts):
    with running(hosts["desk"], "saver.py", 9) as run:
        run.expect("training", 2)
        run.process.terminate()
        assert_saved_every_step(run.finish(143), workers=2)
    eventually(lambda: not any(machine.processes() for machine in hosts), 15)


def test_a_full_tmpdir_stops_no_restart_or_else_is_named_while_the_others_go_on(hosts):
    desk, one = hosts
    shell(one, "mount -t tmpfs -o size=256k tmpfs /run/tmp")
    fill = "cat /dev/zero >>/run/tmp/filler || true"

    def kill_rank_1(start):
        os.kill(int(run.expect(r"rank 1 of 2 .* is process (\d+)", start)[-1]), signal.SIGKILL)

    with running(desk, "--no-shard", "one", "count.py", "inf") as run:
        run.expect_progress(1)
        shell(one, fill)
        kill_rank_1(start=1)
        run.expect("rank 1 of 2", 2)
        shell(one, f"rm -r /run/tmp/syncline-*; {fill}")  # as a cleaner of old files does
        kill_rank_1(start=2)
        run.expect(r"Cannot start rank 1 on one: cannot write /run/tmp/\S+: No space left.* others go on")
        run.expect_progress(0)
        shell(one, "rm /run/tmp/filler")
        run.expect("rank 1 of 2", 3)
        for machine in hosts:
            (machine.home / "enough").touch()
        output = run.finish()
    assert (output.count("Cannot start"), output.count("rank 0 of 2")) == (1, 1)


@pytest.mark.parametrize("code", [0, 143], ids=["finished", "SIGTERM"])
def test_a_run_that_ends_while_ssh_retries_leaves_no_traceback_and_no_process(hosts, code):
    desk, one = hosts
    with running(desk, "--no-shard", "one", "count.py", "inf") as run:
        run.expect_progress(1)
        (desk.home / ".ssh/config").write_text("ConnectTimeout 100\nProxyCommand sleep 100\n")
        one.kill_processes()
        eventually(lambda: ["sleep", "100"] in desk.processes().values())
        if code:
            run.process.terminate()
        else:
            (desk.home / "enough").touch()
        assert not re.search("Traceback|Exception|Warning", run.finish(code))
    eventually(lambda: not desk.processes(), 15, desk.processes)


def test_export_fetches_from_read_only_directories(hosts):
    desk, one = hosts
    with running(desk, "count.py", 4, SHARDED) as run:
        run.finish()
    for machine, folder in [(desk, "run"), (one, ".syncline")]:
        shell(machine, f"mount -o bind,ro {folder} {folder}")
    succeeded(on(desk, "syncline", "export", "model", "-o", "model", "--dir", "run"))
    assert counted(desk.home / "model") == 4
    assert shell(desk, "ls -A /run/tmp") == ""
