"""Hosts that are gone for good, disks included, over a real OpenSSH server and with default flags."""

import json
import re
import shutil

import pytest
from support.cli_processes import succeeded
from support.launching import RESTING, counted, eventually, launched
from support.machines import counting_machines, on

SIZE = 400_000  # each shard has a part


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


def count(machine, hosts, goal, directory="run"):
    return on(machine, "syncline", "run", "--hosts", hosts, "--dir", directory, "count.py", goal, SIZE)


def export(machine, *flags):
    return on(machine, "syncline", "export", "model", "-o", "model", *flags)


def exported(machine, *flags):
    """The samples in the file, the version that it was said to be, and the warnings."""
    result = export(machine, *flags)
    version = int(re.match(r"wrote version (\d+)", succeeded(result))[1])
    return counted(machine.home / "model"), version, result.stderr


def samples_in_history(machine):
    return [row["samples"] for row in json.loads(succeeded(on(machine, "syncline", "history", "--json")))]


def test_a_run_is_exported_and_resumed_without_a_host_and_loses_nothing_if_that_comes_back(hosts):
    desk, _, two = hosts
    succeeded(count(desk, "one,two", 10))
    two.stop_sshd()
    assert samples_in_history(desk) == [0, 2, 4, 6, 8, 10]
    samples, version, said = exported(desk)
    assert (samples, version) == (10, 5)
    assert re.search(r"(?s)Cannot use the store \S+ on two: .*refused.*copy of version 5 \(10 samples", said)
    assert "leave it out" in count(desk, "one,two", 12).stderr

    result = count(desk, "one", 13)
    assert re.search(r"(?s)starts at 10\n.* has version 6\n.*ends at 13", succeeded(result))
    assert "Found 'model' in a copy of version 5" in result.stderr
    assert samples_in_history(desk) == [0, 2, 4, 6, 8, 10, 11, 12, 13]
    two.start_sshd()
    assert exported(desk, "--dir", "run/before-1") == (10, 5, "")

    # Of the two histories on the hosts, the later one counts.
    shutil.rmtree(desk.home / "run")
    assert exported(desk, "--hosts", "two,one")[:2] == (13, 8)


def test_if_all_hosts_but_one_die_at_once_that_one_has_the_version_that_its_worker_held(hosts):
    desk, one, two = hosts
    (desk.home / "job").mkdir()
    (desk.home / "job/count.py").write_text(RESTING)
    command = ["syncline", "run", "--hosts", "one,two dir=~/elsewhere", "--copy", "count.py", "inf", SIZE]
    with launched(desk.command(command, "/run/home/job")) as run:
        run.expect("has version 5", 2)
        one.stop_sshd()
        for machine in (desk, one):
            machine.kill_processes()
    shutil.rmtree(desk.home / "job")
    eventually(lambda: not two.processes(), 30, two.processes)
    samples, version, said = exported(desk, "--hosts", "one,two")
    assert (samples, version) == (10, 5)
    assert re.search(r"(?s)Cannot look for copies on one.*count.py left at .* on two", said)
    assert exported(two)[:2] == (samples, version)


def test_a_blank_store_or_a_damaged_copy_spoils_no_later_try_and_no_model_is_guessed(hosts):
    desk, _, two = hosts
    succeeded(count(desk, "one,two", 4))
    (store,) = two.home.glob(".syncline/shards-*/shard-*")
    store.rename(two.home / "saved")
    with launched(two.command(["syncline", "broker", "--dir", store.relative_to(two.home)])) as blank:
        blank.expect("listening on")
    (copy,) = two.home.glob(".syncline/copies-*/*.copy")
    copy.write_bytes(copy.read_bytes()[:-9] + bytes(9))
    samples, _, said = exported(desk)
    assert samples == 4
    assert re.search("(?s)it is blank.*Skipping a copy on two: .*checksum.* on one", said)

    shutil.rmtree(store)
    (two.home / "saved").rename(store)
    shutil.copytree(store, desk.home / "run/fetched" / store.name, ignore=shutil.ignore_patterns("check*"))
    assert exported(desk, "--dir", "run") == (4, 2, "")

    succeeded(count(desk, "two", 3, directory="other"))
    refused = export(desk, "--hosts", "one,two")
    assert (refused.returncode, "2 models are called 'model'" in refused.stderr) == (2, True)
    (first,) = re.findall(r"(\w+): version 2 ", refused.stderr)
    assert exported(desk, "--hosts", "one,two", "--id", first)[:2] == (4, 2)

    # The other run's copy has the higher version. This run's host is back, but with no store.
    shutil.rmtree(store)
    shutil.rmtree(desk.home / "run/fetched")
    assert min(re.findall(r"starts at (\d+)", succeeded(count(desk, "one,two", 6)))) == "4"
