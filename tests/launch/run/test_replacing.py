"""Hosts that are lost for good while the run goes on, over a real OpenSSH server."""

import json
import re
import shutil

import pytest
from soak_hosts import COLUMNS, lose
from support.cli_processes import succeeded
from support.launching import eventually, launched
from support.machines import machines, on

from syncline.launch.run.placement import heir_host, next_move

SIZE = 400_000  # each of four shards has a part
PUSHER = """
import asyncio, os
import numpy as np
import syncline

async def main():
    async with syncline.connect() as client:
        state = await client.open("model", {"w": np.zeros(400_000, np.float32)}, rule="sum", mode="async")
        while not os.path.exists("enough"):
            version = await state.push({"w": np.ones(400_000, np.float32)})
            print(f"rank {syncline.rank()} has version {version}")
            await asyncio.sleep(0.3)
        snapshot = await state.pull()
        assert (snapshot["w"] == snapshot.version).all()

asyncio.run(main())
"""


@pytest.fixture
def hosts(tmp_path):
    with machines(tmp_path, "desk", "one", "two") as hosts:
        for machine in hosts:
            (machine.home / "columns.py").write_text(COLUMNS)
            (machine.home / "pusher.py").write_text(PUSHER)
        yield hosts


def running(hosts, *arguments):
    return launched(hosts["desk"].command(["syncline", "run", "--dir", "run", *arguments]))


def recorded(hosts):
    record = json.loads((hosts["desk"].home / "run/run.json").read_text())
    return [store["host"]["name"] if store["host"] else "desk" for store in record["shards"]], record["term"]


def finish(run, hosts):
    for machine in hosts:
        (machine.home / "enough").touch()
    return run.finish()


def test_the_leaders_host_is_lost_and_returns_blank_and_another_is_lost_for_good(hosts):
    desk, one, _ = hosts
    with running(
        hosts, "--hosts", "desk,one,two", "--broker-host", "one", "columns.py", SIZE, "codec='raw'"
    ) as run:
        for rank in range(3):
            run.expect_progress(rank)
        lose(hosts, "one", silently=False)
        run.expect("Replacing broker on one with one on desk")
        run.expect("has shard 0's part from a worker's copy")
        run.expect_progress(1)
        assert recorded(hosts) == (["desk", "desk", "two"], 1)

        one.start_sshd()
        run.expect("Moving shard 1 on desk to one")
        eventually(lambda: recorded(hosts) == (["desk", "one", "two"], 1))
        run.expect_progress(0)

        lose(hosts, "two", silently=False)
        run.expect("Replacing shard 2 on two")
        run.expect("from a worker's copy", 2)
        run.expect_progress(0)
        run.expect_progress(1)
        output = finish(run, hosts)
    (first, second) = re.findall(r"ends with bits (\w+), off by 0\.000 ", output)
    assert first == second
    assert "Finished without rank 2 on two." in output
    assert "Restarting" not in output
    said = on(desk, "syncline", "export", "model", "-o", "model", "--dir", "run")
    assert ("wrote version" in succeeded(said), said.stderr) == (True, "")


def test_a_host_that_is_back_at_once_without_its_disk_gets_a_blank_shard_refilled(hosts):
    with running(
        hosts, "--hosts", "desk,one", "--broker-host", "one", "columns.py", SIZE, "codec='raw'"
    ) as run:
        run.expect_progress(1)
        shutil.rmtree(hosts["one"].home / ".syncline", ignore_errors=True)
        hosts["one"].kill_processes()
        run.expect("Replacing broker on one")
        run.expect("from a worker's copy")
        run.expect_progress(0)
        run.expect_progress(1)
        assert len(re.findall("off by 0.000 ", finish(run, hosts))) == 2


def test_a_shard_with_pushes_that_no_worker_holds_is_waited_for(hosts):
    one = hosts["one"]
    with running(hosts, "--hosts", "desk,one", "pusher.py") as run:
        run.expect_progress(0)
        run.expect_progress(1)
        one.stop_sshd()
        one.kill_processes()
        run.expect("The run waits for shard 1 on one, since no running worker has a copy of every state")
        one.start_sshd()
        run.expect_progress(1)
        assert "Replacing" not in finish(run, hosts)


def test_an_heir_goes_to_the_host_with_the_fewest_shards_and_then_the_best_link():
    assert heir_host({"a": 2, "b": 1, "c": 1}, {"a": 9e8, "b": 1e8, "c": 5e8}) == "c"
    assert heir_host({"a": 1, "b": 1}, {}) == "a"


def test_a_shard_moves_only_if_that_lightens_the_heaviest_host():
    assert next_move({"a": 2, "b": 1, "c": 0}, takers=["a", "b", "c"]) == ("a", "c")
    assert next_move({"a": 2, "b": 1, "c": 0}, takers=["a", "b"]) is None
    assert next_move({"a": 2}, takers=[]) is None
