"""`syncline check` compares the memory and disk that a model needs with what each host has."""

import asyncio

import numpy as np
import pytest
from support.cli_processes import cli, succeeded

import syncline
from syncline.launch.agent.messages import DiskRoom, HostRoom
from syncline.launch.run import needs
from syncline.launch.run.directory import Record, RunDirectory, StorePath
from syncline.protocol.messages import MemoryForStates

GB = 10**9
STATES = [needs.size_of_parameters("500M")]


def host(name="a", memory=100, disk=100, temporary=100, machine=None):
    disks = DiskRoom(b"/data", 1, disk * GB), DiskRoom(b"/tmp", 2, temporary * GB)
    room = HostRoom(MemoryForStates(memory * GB, "its limit"), *disks)
    load = needs.HostLoad(name, machine or name, room, has_run_directory=False)
    load.needs.add(needs.shard_needs(STATES, shards=2, workers=2, keep=4, durable=True))
    load.needs.add(needs.worker_needs(STATES))
    load.needs.add(needs.copies_needs(STATES))
    return load


def verdict_on(*hosts):
    return needs.judge(hosts[0], list(hosts))


def test_a_count_of_parameters_is_read_as_people_write_it():
    assert {needs.size_of_parameters(text).values for text in ("1.5B", "1500m", "15e8", "1_500_000_000")} == {
        6 * GB
    }
    for text in ("", "0", "-1", "2 GB", "nan", "1e99"):
        with pytest.raises(syncline.UsageError, match="such as 124M"):
            needs.size_of_parameters(text)


def test_the_example_of_the_manual_holds():
    assert verdict_on(host(), host("b")) == needs.RoomVerdict(
        "needs 9.07 GB of 100 GB of memory, and 21.3 GB of 100 GB of disk"
    )


def test_what_a_run_cannot_do_without_is_a_problem_and_the_rest_a_note():
    assert "its limit leaves 9 GB. Give it fewer" in str(verdict_on(host(memory=9)).problems[0])
    assert "need 11.3 GB, but the disk of /data has 11 GB" in str(verdict_on(host(disk=11)).problems[0])
    tight = verdict_on(host(disk=20, temporary=3))
    assert not tight.problems and "--keep" in tight.notes[0] and "TMPDIR" in tight.notes[1]


def test_hosts_of_one_machine_share_what_it_has():
    assert not verdict_on(host(memory=10, disk=20), host("b")).problems
    assert len(verdict_on(host(memory=10, disk=20), host("b", machine="a")).problems) == 2


async def test_check_takes_the_size_from_a_flag_or_from_the_runs_directory(tmp_path):
    refused = await asyncio.to_thread(cli, "check", "--parameters", "900000B", cwd=tmp_path)
    assert refused.returncode == 1 and "localhost: checkpoints, journals and copies need" in refused.stderr
    async with syncline.Broker(tmp_path / "shard") as broker, syncline.connect(broker.address) as client:
        await client.publish("model", {"w": np.ones(1000)})
    RunDirectory(tmp_path).write(Record("run", shards=[StorePath(None, "shard")]))
    assert "1 shard" in (said := succeeded(await asyncio.to_thread(cli, "check", "--dir", tmp_path)))
    assert "needs 400 MB of" in said
