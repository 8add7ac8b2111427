"""Hosts that are lost for good while the run goes on, over a real OpenSSH server."""

import asyncio
import json
import re
import shutil
from contextlib import AsyncExitStack

import pytest
from soak_hosts import COLUMNS, lose
from support.cli_processes import succeeded
from support.launching import eventually, launched
from support.machines import machines, on

from syncline.launch.hosts.hostfile import HostEntry
from syncline.launch.hosts.plan import Plan
from syncline.launch.run.brokers import Brokers, StoreStage
from syncline.launch.run.directory import Record, RunDirectory, StorePath
from syncline.launch.run.orders import StartOrders
from syncline.launch.run.placement import all_seats, heir_host, next_move
from syncline.launch.run.supervision import Process
from syncline.launch.run.supervisor import Assignment
from syncline.launch.run.survey import Survey
from syncline.protocol.errors import StorageError
from syncline.runtime.storage.store import Store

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
        (heir,) = run.expect("Replacing broker on one with one on (desk|two)")  # whichever measured faster
        run.expect("has shard 0's part from a worker's copy")
        run.expect_progress(1)
        holders = [heir, "desk", "two"]
        assert recorded(hosts) == (holders, 1)

        one.start_sshd()
        moved = holders.index(heir, 1)
        run.expect(f"Moving shard {moved} on {heir} to one")
        holders[moved] = "one"
        eventually(lambda: recorded(hosts) == (holders, 1))
        run.expect_progress(0)

        lose(hosts, "two", silently=False)
        run.expect("Replacing (shard 2|broker) on two")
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
        for rank in (0, 0, 1):  # by then the leader has reported the survivor's copy
            run.expect_progress(rank)
        (hosts["one"].home / ".syncline").rename(hosts["one"].home / "lost")
        hosts["one"].kill_processes()
        run.expect("Replacing broker on one")
        run.expect("from a worker's copy")
        run.expect_progress(0)
        run.expect_progress(1)
        assert len(re.findall("off by 0.000 ", finish(run, hosts))) == 2


@pytest.fixture
async def placed(tmp_path):
    """A leader on this machine, from which the launcher hears nothing."""
    plan = Plan(hosts=[HostEntry("localhost", 1)])
    record = Record("id", shards=[StorePath(None, "store")])
    survey = Survey(plan, record)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(survey.close)
        await survey.take()
        brokers = Brokers(plan, RunDirectory(tmp_path), record, survey, StartOrders(plan, survey, None, ""))
        brokers.add(Assignment(Process("broker", False, 5), survey.leader, None), record.shards[0])
        yield brokers.all[0]


async def test_a_store_that_was_used_is_not_started_blank_whenever_it_goes(placed, tmp_path):
    Store(tmp_path / "store").close()
    order = await placed.assignment.order()
    shutil.rmtree(tmp_path / "store")
    death = await asyncio.wait_for(placed.host.pipe.run(order, lambda report: None), 60)
    assert "is not a broker's directory" in death.last_line
    assert not (tmp_path / "store").exists()
    with pytest.raises(StorageError, match="is gone"):
        await placed.assignment.order()
    assert placed.stage is StoreStage.GONE


async def test_an_heir_starts_blank_once_so_that_its_term_is_not_taken_twice(placed):
    placed.stage = StoreStage.PROMISED
    assert b"--used" not in (await placed.assignment.order()).argv
    with pytest.raises(StorageError, match="is gone"):
        await placed.assignment.order()


def test_a_broker_that_is_lost_before_it_has_told_its_number_gets_the_one_that_is_left():
    assert all_seats([None, None], lost=[0]) == []
    assert all_seats([None, 1], lost=[0]) == [0, 1]
    assert all_seats([None, None, 1], lost=[1]) == [0, 2, 1]
    assert all_seats([0, None, 2, None], lost=[1, 3]) == [0, 1, 2, 3]
    assert all_seats([0, None, 2, None], lost=[1]) == []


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
    assert heir_host({"a": 0, "b": 2}, {}, slow=["a"]) == "b"


def test_a_shard_moves_only_if_that_lightens_the_heaviest_host():
    assert next_move({"a": 2, "b": 1, "c": 0}, takers=["a", "b", "c"]) == ("a", "c")
    assert next_move({"a": 2, "b": 1, "c": 0}, takers=["a", "b"]) is None
    assert next_move({"a": 2}, takers=[]) is None
