"""From hostfiles and flags to a plan."""

import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncline.launch.cli.flags import Flags, make_plan
from syncline.launch.hosts import slurm, ssh
from syncline.launch.hosts.hostfile import HostEntry, parse_hosts, read_hostfile
from syncline.launch.hosts.ssh_route import Route
from syncline.protocol.errors import UsageError
from syncline.runtime.net.keys import Keys


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(tmp_path / "hosts")

    return read


def placed(**flags):
    return [(host.name, host.slots) for host in make_plan(Flags(**flags)).hosts]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("gpu", HostEntry("gpu")),
        ("gpu slots=2", HostEntry("gpu", 2)),
        ("gpu:2", HostEntry("gpu", 2)),
        ("gpu:22", HostEntry("gpu", 22)),
        ("user@gpu.example.org:3", HostEntry("user@gpu.example.org", 3)),
        ("an_ssh-alias", HostEntry("an_ssh-alias")),
        ("  gpu\tSlots = 4 max_slots=8  # the big one", HostEntry("gpu", 4)),
        ("gpu\N{NO-BREAK SPACE}slots=2", HostEntry("gpu", 2)),
        ("2001:db8::1", HostEntry("2001:db8::1")),
        ("[2001:db8::1]:2", HostEntry("2001:db8::1", 2)),
        (
            "gpu python=~/env/bin/python dir='/data/my run'",
            HostEntry("gpu", None, "~/env/bin/python", "/data/my run"),
        ),
        ("gpu address=192.0.2.1 shard=No", HostEntry("gpu", address="192.0.2.1", shard=False)),
    ],
)
def test_a_hostfile_line_means_what_it_does_to_open_mpi_horovod_and_deepspeed(read, line, host):
    assert read(line) == [host]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_comments_blank_lines_and_any_line_ending_are_read(read, newline, encoding):
    text = newline.join(["a slots=2", "", "# b", "   ", "c:3", ""])
    assert read(text.encode(encoding)) == [HostEntry("a", 2), HostEntry("c", 3)]


def test_a_host_that_is_listed_again_gains_slots(read):
    assert read("a\nb\nA\na:2 dir=/x\nuser@a") == [
        HostEntry("a", 4, directory="/x"),
        HostEntry("b"),
        HostEntry("user@a"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=two", "whole number"),
        ("b slots=-1", "whole number"),
        ("b:2222", "an ssh port belongs in ~/.ssh/config"),
        ("b:2 slots=2", "slots is given twice"),
        ("b c", "one host"),
        ("b gpus=2", "cannot read 'gpus=2'"),
        ("b dir='x", "No closing quotation"),
        ("b address=tcp://b:1", "without tcp:// or a port"),
        ("a dir=/y", "listed earlier with another directory"),
        ("-oBatchMode=no", "not a host name"),
        ("user@-v", "not a host name"),
        ("b;c", "not a host name"),
        ("$HOME", "not a host name"),
    ],
)
def test_a_bad_line_gives_its_number_and_the_cause(read, line, cause):
    with pytest.raises(UsageError, match=f"hosts, line 3: .*{re.escape(cause)}"):
        read(f"a dir=/x\n\n{line}\n")


@pytest.mark.parametrize(
    ("content", "cause"), [("# nobody\n", "names no host"), (b"a dir=/caf\xe9", "Save the file as UTF-8")]
)
def test_a_file_that_is_no_hostfile_is_refused(read, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(content)


@given(st.lists(st.sampled_from([*"-@:[]%'\"\\ =$`;ao1", "::1", "host"]), max_size=5).map("".join))
def test_a_host_name_never_becomes_an_ssh_option(text):
    try:
        (host,) = parse_hosts(text)
    except UsageError:
        return
    assert re.fullmatch(r"(\w([\w.@-]|\\\w)*@)?[\w:][\w.:-]*", host.name)
    assert Route(host.name, "", "", None, []).command("true", None)[-3:-1] == ["--", host.name]


def test_the_path_of_a_python_stays_text_in_the_remote_shell(tmp_path):
    python = tmp_path / "it's $HOME; `x`"
    python.write_text('#!/bin/sh\necho "$0"\n')
    python.chmod(0o700)
    remote_command = ssh._agent_command(HostEntry("a", python=str(python)))
    assert subprocess.check_output(["sh", "-c", remote_command], text=True) == f"{python}\n"


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ({}, [("localhost", 1)]),
        ({"workers": 4}, [("localhost", 4)]),
        ({"hosts": "a,b:2"}, [("localhost", 0), ("a", 1), ("b", 2)]),
        ({"hosts": "a,localhost:2"}, [("localhost", 2), ("a", 1)]),
        ({"hosts": "a:1,b,c", "workers": 6}, [("localhost", 0), ("a", 1), ("b", 3), ("c", 2)]),
        ({"hosts": "a,user@b", "broker_host": "b"}, [("user@b", 1), ("a", 1)]),
        ({"hosts": "a", "broker_host": "c"}, [("c", 0), ("a", 1)]),
        ({"hosts": "a,b:0", "broker": "c:7700"}, [("a", 1)]),
    ],
)
def test_workers_are_dealt_to_the_hosts_and_the_brokers_comes_first(flags, hosts):
    assert placed(**flags) == hosts


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"hosts": "a", "hostfile": "hosts"}, "not both"),
        ({"hosts": ""}, "names no host"),
        ({"hosts": "a:1,b:2", "workers": 4}, "only 3 slots"),
        ({"hosts": "a:0"}, "0 slots"),
        ({"hosts": "a", "no_shard": "b"}, "not among the hosts"),
        ({"hosts": "a", "no_shard": "a", "broker_host": "a"}, "the broker is one"),
        ({"broker_host": "-v"}, "not a host name"),
        ({"hosts": "a", "tunnel": True, "shards": 2}, "one broker"),
        ({"broker": "a:7700", "shards": 2}, "--shards is for a new broker"),
        ({"broker": ""}, "not an address"),
        ({"key": "key"}, "--key goes with --broker"),
        ({"env": ["NEVER_SET_ANYWHERE"]}, "not set here"),
        ({"env": ["A B=1"]}, "not the name of a variable"),
        ({"env": ["SYNCLINE_RANK=1"]}, "sets SYNCLINE_RANK itself"),
        ({"broker_option": ["insecure=1"]}, "The names: .*liveness"),
    ],
)
def test_flags_that_cannot_work_are_refused_with_the_cause(flags, cause):
    with pytest.raises(UsageError, match=cause):
        make_plan(Flags(**flags))


def test_an_invite_its_file_and_an_address_with_a_key_all_become_one_line(tmp_path):
    keys = Keys.load(tmp_path / "key", create=True)
    invite = keys.invite("a:7700")
    (tmp_path / "invite").write_text(f"\ufeff{invite[:50]}\r\n{invite[50:]}\r\n")
    ways = [
        {"broker": invite},
        {"broker": f"{tmp_path}/invite"},
        {"broker": "a:7700", "key": tmp_path / "key"},
    ]
    assert {make_plan(Flags(**flags)).invite for flags in ways} == {invite}


def test_slurms_counts_of_tasks_are_expanded():
    assert slurm.tasks_per_node("2(x3),1") == [2, 2, 2, 1]


def test_one_launcher_for_each_task_of_srun_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(UsageError, match="Leave srun out"):
        placed()
    assert placed(hosts="localhost") == [("localhost", 1)]
