"""A hostfile means what was typed, however it was saved."""

import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli_processes import cli, complaint
from support.needs import need_program

from syncline.launch.hosts.hostfile import HostEntry, parse_hosts, read_hostfile
from syncline.protocol.errors import UsageError


@pytest.fixture(params=["file", "flag"])
def read(request, tmp_path):
    def read(text):
        (tmp_path / "hosts").write_text(text)
        return read_hostfile(tmp_path / "hosts")

    return read if request.param == "file" else parse_hosts


@pytest.mark.parametrize(
    ("typed", "directory"),
    [
        ("dir='/data/lr = 1'", "/data/lr = 1"),
        ('dir = "/data/lr  =1"  # the third', "/data/lr  =1"),
        ("dir= '/data/run #2' # it's new", "/data/run #2"),
        ("dir='/data/a,b'", "/data/a,b"),
        ("dir='/data/a\N{NO-BREAK SPACE}b'", "/data/a\N{NO-BREAK SPACE}b"),
        (r"dir=/home/LAB\me", r"/home/LAB\me"),
        (r'dir="/home/LAB\\me"', r"/home/LAB\\me"),
        (r"dir=/data/my\ run\ =\ 1", "/data/my run = 1"),
        (r'''dir="/it's \"a = b\""''', '/it\'s "a = b"'),
        ("dir = 'lr=1'", "lr=1"),
        ("dir=/data/c#/[1-2]/lr=1", "/data/c#/[1-2]/lr=1"),
    ],
)
def test_a_value_is_read_as_typed(read, typed, directory):
    assert read(f"box {typed}") == [HostEntry("box", directory=directory)]


@given(st.text(' =#,\\"[]$~é', min_size=1))
def test_anything_in_single_quotes_stays_as_it_is(value):
    assert parse_hosts(f"a dir='{value}',b") == [HostEntry("a", directory=value), HostEntry("b")]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        (r"LAB\me@box", HostEntry(r"LAB\me@box")),
        (r"'LAB\me'@box:2", HostEntry(r"LAB\me@box", 2)),
        ("me@lab.example@box", HostEntry("me@lab.example@box")),
        ("josé@box", HostEntry("josé@box")),
        ("me@fd00::2", HostEntry("me@fd00::2")),
        ("me@lab.example@[fd00::2]:3", HostEntry("me@lab.example@fd00::2", 3)),
        ("box address=fd00::2", HostEntry("box", address="fd00::2")),
        ("box address=[fd00::2]", HostEntry("box", address="fd00::2")),
        ("box max_slots=4", HostEntry("box", 4)),
        ("box Max-Slots = 4", HostEntry("box", 4)),
        ("box slots_max=4", HostEntry("box", 4)),
        ("box max_slots=4096 slots=2", HostEntry("box", 2)),
        ("box:2 max_slots=4", HostEntry("box", 2)),
        ("box max_slots=4\nbox", HostEntry("box", 5)),
    ],
)
def test_users_addresses_and_slots_are_read(read, line, host):
    assert read(line) == [host]


@pytest.mark.parametrize(
    ("line", "slots", "warns"),
    [("me@box:22", 22, True), ("[fd00::2]:222", 222, True), ("box slots=22", 22, False), ("box:8", 8, False)],
)
def test_slots_that_look_like_a_port_draw_a_warning(read, caplog, line, slots, warns):
    assert read(line)[0].slots == slots
    assert ("not a port" in caplog.text) == warns


RANGES = {
    "node[01-04]": "node01 node02 node03 node04",
    "node[8-11]": "node8 node9 node10 node11",
    "node[098-100,7,03]": "node098 node099 node100 node7 node03",
    "rack[1-2]-gpu[0,3]": "rack1-gpu0 rack1-gpu3 rack2-gpu0 rack2-gpu3",
    "login,a[1-2],b[5]": "login a1 a2 b5",
    "192.0.2.[1-2]": "192.0.2.1 192.0.2.2",
}


@pytest.mark.parametrize("pattern", RANGES)
def test_slurms_ranges_are_expanded(read, pattern):
    assert [host.name for host in read(pattern)] == RANGES[pattern].split()


def test_the_expected_names_are_slurms_own(tmp_path):
    need_program("scontrol", "slurm-wlm")
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    for pattern, names in RANGES.items():
        command = [shutil.which("scontrol"), "show", "hostnames", pattern]
        shown = subprocess.check_output(command, env={"SLURM_CONF": tmp_path / "slurm.conf"}, text=True)
        assert shown.split() == names.split()


def test_a_range_shares_its_user_slots_and_settings(read):
    assert read("me@n[1-2].lab:3 shard=no") == [HostEntry(f"me@n{n}.lab", 3, shard=False) for n in (1, 2)]


def test_ranges_stand_for_ten_thousand_hosts_at_most(read):
    assert len(read("n[1-10000]")) == 10_000
    for text in ["n[0-10000]", "n[1-999999999999999999]", "n" + "[0-9]" * 50, "a[1-6000]\nb[1-6000]"]:
        with pytest.raises(UsageError, match="10,000 hosts"):
            read(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("node[4-1]", "range '4-1'"),
        ("node[a-c]", "range 'a-c'"),
        ("node[1,]", "range ''"),
        ("node[1-2", "not a host name"),
        pytest.param("n" * 500_000 + "[1-9999]", "not a host name", id="too long to expand"),
        ("-o[1-2]", "not a host name"),
        ("LAB\\@box", "not a host name"),
        ("me@@", "not a host name"),
        ("'a b'@box", "not a host name"),
        ("fe80::1%eth0", "not a host name"),
        ("box dir= slots=2", "cannot read 'dir='"),
        ("box dir=/data/lr = 1", "cannot read '=1'"),
        ("box max_slots=many", "whole number"),
        ("box port=22", "~/.ssh/config"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(read, line, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        read(line)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_hostfile_is_read_in_any_unicode_and_whatever_its_comments_are_in(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("# Büro\r\na slots=2\r\nb\r\n".encode(encoding))
    assert read_hostfile(tmp_path / "hosts") == [HostEntry("a", 2), HostEntry("b")]


def test_files_that_were_joined_may_each_have_a_byte_order_mark(tmp_path):
    (tmp_path / "hosts").write_bytes("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig"))
    assert read_hostfile(tmp_path / "hosts") == [HostEntry("a"), HostEntry("b")]


def test_a_path_that_the_locale_cannot_spell_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "hosts").write_bytes("localhost dir=/café".encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    assert "PYTHONUTF8=1" in complaint(cli("check", "--hostfile", tmp_path / "hosts", env=ascii_only), 2)
