"""Hosts behind jump hosts and masters, and ssh configs that were written for work at a terminal."""

import re
import signal

import pytest
from support.cli_processes import succeeded
from support.launching import eventually, launched
from support.machines import counting_machines, on
from support.needs import need_program

MASTERS = "ControlMaster auto\nControlPath ~/master-%C\nControlPersist 300\n"
FORWARDINGS = "LocalForward 6006 localhost:22\nRemoteForward 6007 localhost:22\nDynamicForward 6008\n"
FOR_A_TERMINAL = """
ExitOnForwardFailure yes
RequestTTY force
ForkAfterAuthentication yes
SessionType none
StdinNull yes
PermitLocalCommand yes
LocalCommand touch ~/local-command; cat
LogLevel QUIET
"""


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


def configure(machine, text):
    (machine.home / ".ssh/config").write_text(text)


def running(machine, *flags):
    return launched(machine.command(["syncline", "run", *flags, "count.py", "inf"]))


def check(machine, count, settings=""):
    """Of the hosts node0, node1 and so on."""
    listed = ",".join(f"node{index} {settings}" for index in range(count))
    return on(machine, "syncline", "check", "--shards", 1, "--hosts", listed)


def ports(hosts):
    listing = "".join(succeeded(on(machine, "ss", "--no-header", "-ltn")) for machine in hosts)
    return {int(port) for port in re.findall(r":(\d+) ", listing)} - {22}


def open_master(desk, machine, second_factor):
    succeeded(on(desk, "sh", "-c", f"ssh -oClearAllForwardings=yes {machine.name} true >/dev/null 2>&1"))
    if second_factor:  # to ssh in batch mode, that is a refusal like this one
        (machine.home / ".ssh/authorized_keys").unlink()


def test_24_hosts_behind_one_jump_host_all_start_and_sshd_turns_none_away(hosts):
    desk, one, _ = hosts
    configure(desk, "Host node*\nHostName two\nProxyJump one\n")
    assert succeeded(check(desk, 24)).count(": ok, 1 worker") == 24
    assert "MaxStartups" not in one.sshd_log


@pytest.mark.parametrize(
    "way",
    ["", "ProxyJump root@one:22,ssh://[DESK]", "ProxyCommand ssh -W %h:%p one"],
    ids=["direct", "two jumps", "a command"],
)
def test_a_login_that_a_busy_sshd_turns_away_is_tried_again(hosts, way):
    desk, one, two = hosts
    busy = one if way else two
    busy.configure_sshd("MaxStartups 2")
    configure(desk, f"Host node*\nHostName two\n{way.replace('DESK', desk.address)}\n")
    result = check(desk, 6, "python=python3.99")  # only a login can find that out, and it is quick
    assert result.stderr.count("there is no python3.99") == 6, result.stderr
    assert "MaxStartups" in busy.sshd_log


def test_hosts_that_share_no_sshd_do_not_wait_for_one_another(hosts):
    desk = hosts["desk"]
    configure(desk, "".join(f"Host node{index}\nHostName 127.0.0.{index + 2}\n" for index in range(10)))
    (desk.home / "arrived").mkdir()
    wait = "timeout 40 sh -c 'until [ $(ls arrived | wc -l) = 10 ]; do sleep 0.2; done'"
    (desk.home / "meet").write_text(f"#!/bin/sh\ntouch arrived/$$\n{wait} && echo all have met >&2\n")
    (desk.home / "meet").chmod(0o700)
    assert check(desk, 10, "python=~/meet").stderr.count("all have met") == 10


def test_a_failure_on_the_way_is_named(hosts):
    desk, one, two = hosts
    two.stop_sshd()
    jumps = ["one", "one:2222", "nobody@one", "round"]
    config = "".join(f"Host node{index}\nHostName two\nProxyJump {hop}\n" for index, hop in enumerate(jumps))
    loop = "Host round\nProxyJump about\nHost about\nProxyJump round\n"
    configure(desk, f"LogLevel QUIET\n{config}{loop}")
    problems = check(desk, 4).stderr.splitlines()[1:]
    causes = [
        "open failed: connect failed",
        "to host one port 2222",
        "nobody@one: Permission denied",
        "a loop",
    ]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True)), problems
    assert one.sshd_log.count("user nobody") == 1, "a refused login was tried again"


@pytest.mark.parametrize("broker", [[], ["--broker-host", "hidden"]], ids=["here", "on a host"])
def test_settings_for_a_terminal_change_nothing_and_leave_nothing(hosts, broker):
    desk = hosts["desk"]
    configure(desk, f"{MASTERS}{FORWARDINGS}{FOR_A_TERMINAL}Host hidden\nHostName two\nProxyJump one\n")
    with running(desk, "--hosts", "one,hidden", *broker, "--tunnel") as run:
        run.expect_progress(1)
        assert not ports(hosts) & {6006, 6007, 6008}
        succeeded(on(desk, "syncline", "stop"))
        run.finish()
    eventually(lambda: not any(machine.processes() for machine in hosts), 15)
    assert not [*desk.home.glob("master-*"), *desk.home.glob("local-command")]


def test_a_master_is_the_way_in_where_a_login_needs_a_second_factor_and_keeps_no_port(hosts):
    desk, one, two = hosts
    configure(desk, f"{MASTERS}{FORWARDINGS}Host hidden\nHostName two\nProxyJump one\n")
    open_master(desk, one, second_factor=True)
    with running(desk, "--hosts", "one,hidden", "--tunnel") as run:
        run.expect_progress(0)
        assert ports([one]) and not ports(hosts) & {6006, 6007, 6008}
        run.process.send_signal(signal.SIGKILL)
    eventually(lambda: not ports(hosts) and not two.processes(), 30, lambda: ports(hosts))
    succeeded(on(desk, "ssh", "-O", "exit", "one"))


def test_a_lost_host_is_noticed_though_the_user_has_a_master_to_it(hosts):
    need_program("nft", "nftables")
    desk, one, two = hosts
    configure(desk, MASTERS)
    open_master(desk, one, second_factor=False)
    open_master(desk, two, second_factor=True)
    with running(desk, "--hosts", "one,two", "--shards", 1) as run:
        run.expect_progress(1)
        for machine in (one, two):
            wall = "table ip wall { chain input { type filter hook input priority 0; iif eth0 drop; }; }"
            succeeded(on(machine, "nft", wall))
        run.expect(r"Lost one \(Timeout")
        run.expect(r"Lost two \(Timeout")
