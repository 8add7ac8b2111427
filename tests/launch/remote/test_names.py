"""Names and IPv6, on machines that have their own /etc/hosts and no name server."""

import json
import re
import shlex
import sys
from contextlib import ExitStack

import pytest
from ssh_hosts import HOME
from support.cli_processes import complaint, succeeded
from support.launching import SHARDED, counted, launched
from support.machines import counting_machines, on

NUMBERS = {"desk": "fd00::1", "one": "fd00::2", "two": "fd00::3"}
NAMES = [f"{number} {name}" for name, number in NUMBERS.items()]
CONNECT = """
import asyncio, sys, syncline
async def main():
    async with syncline.connect(sys.argv[1], key="key", timeout=float(sys.argv[2])) as client:
        print(len((await client.status()).shards))
asyncio.run(main())
"""


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def set_names(machine, *lines):
    (machine.home.parent / "etc/hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))


def add_ipv6(machine):
    enable = "echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6"
    succeeded(
        on(machine, "sh", "-c", f"{enable} && ip address add {NUMBERS[machine.name]}/64 dev eth0 nodad")
    )


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, *NUMBERS) as hosts:
        yield hosts


@pytest.fixture
def ipv6_only(hosts):
    for machine in hosts:
        add_ipv6(machine)
        succeeded(on(machine, "ip", "-4", "address", "flush", "dev", "eth0"))
        set_names(machine, *NAMES)
        append(machine.home.parent / "sshd_config", "ListenAddress ::")
        machine.stop_sshd()
        machine.start_sshd()
    return hosts


def broker_on(machine, bind, *flags):
    return launched(machine.command(["syncline", "broker", "--bind", bind, "--key", "key", *flags]))


def share_key(broker, owner, *others):
    broker.expect("listening on")
    for machine in others:
        (machine.home / "key").touch(0o600)
        (machine.home / "key").write_text((owner.home / "key").read_text())


def worker_on(machine, address, *arguments):
    variables = [f"SYNCLINE_BROKER={address}", "SYNCLINE_KEY=key", "PYTHONUNBUFFERED=1"]
    return launched(machine.command(["env", *variables, sys.executable, "count.py", *arguments]))


def test_hosts_with_only_ipv6_are_checked_and_train_on_three_shards(ipv6_only):
    desk = ipv6_only["desk"]
    listed = ["--hosts", "localhost:0,root@fd00::2,two"]
    assert succeeded(on(desk, "syncline", "check", *listed)).count("broker at tcp://[fd00::1]:") == 3
    given = succeeded(
        on(desk, "syncline", "check", *listed, "--broker-host", "two", "--advertise", "fd00::3")
    )
    assert given.count("broker at tcp://[fd00::3]:") == 3
    run = on(desk, "syncline", "run", *listed, "count.py", 6, SHARDED)
    assert "with shards on localhost, root@fd00::2, two" in run.stderr + succeeded(run)
    succeeded(on(desk, "syncline", "export", "model", "-o", "model"))
    assert counted(desk.home / "model") >= 6


@pytest.mark.parametrize("bind", ["desk:7700", "tcp://*:7700"])
def test_a_broker_a_shard_and_a_worker_find_each_other_by_names_with_only_ipv6(ipv6_only, bind):
    desk, one, two = ipv6_only
    with broker_on(desk, bind, "--shards", 2) as leader:
        share_key(leader, desk, one, two)
        with broker_on(one, "[::]:7701", "--leader", "desk:7700"):
            with worker_on(two, "desk:7700", 3, SHARDED) as worker:
                assert "ends at 3" in worker.finish()
            status = succeeded(on(two, "syncline", "status", "--json", "--broker=desk:7700", "--key=key"))
    assert json.loads(status)["shards"][1]["address"] == "tcp://[fd00::2]:7701"


@pytest.mark.parametrize("bind", ["0.0.0.0:7700", "[fd00::1]:7700"])
def test_a_name_with_several_addresses_is_tried_at_each(hosts, bind):
    desk, one, two = hosts
    add_ipv6(desk)
    add_ipv6(one)
    set_names(one, f"{two.address} desk", f"{desk.address} desk", "fd00::1 desk")
    with broker_on(desk, bind) as broker:
        share_key(broker, desk, one)
        assert (
            succeeded(on(one, "env", "RESOLV_MULTI=on", sys.executable, "-c", CONNECT, "desk:7700", 30))
            == "1\n"
        )


def test_a_broker_without_a_key_is_not_opened_to_ipv6_unasked(ipv6_only):
    desk, one, _ = ipv6_only
    with launched(desk.command(["syncline", "broker", "--bind", "tcp://*:7700", "--insecure"])) as broker:
        broker.expect("listening on")
        status = on(one, "syncline", "status", "--broker", "desk:7700", "--timeout", 1)
    assert "Cannot reach" in complaint(status, 1)


def test_a_mistyped_name_is_no_such_host_under_every_command(hosts):
    desk = hosts["desk"]
    for code, command in [
        (2, "broker --bind dsek:7700 --insecure"),
        (1, "check --broker dsek:7700"),
        (1, "check --hosts oen"),
        (1, "run --hosts one --advertise dsek count.py 1"),
    ]:
        result = on(desk, "syncline", *command.split())
        assert result.returncode == code
        assert "no such host" in result.stderr.splitlines()[-1]


def test_an_unknown_name_soon_fails_a_first_contact_but_in_mid_run_it_is_an_outage(hosts):
    desk, one, _ = hosts
    with ExitStack() as stack:
        broker = stack.enter_context(broker_on(desk, "0.0.0.0:7700", "--dir", "states"))
        share_key(broker, desk, one)
        worker = stack.enter_context(worker_on(one, "desk:7700", "inf"))
        worker.expect_progress(0)
        set_names(one)
        broker.process.kill()
        broker.process.wait()
        stack.enter_context(broker_on(desk, "0.0.0.0:7700", "--dir", "states"))
        patient = stack.enter_context(
            launched(one.command([sys.executable, "-c", CONNECT, "desk:7700", 100]))
        )

        failed = on(one, sys.executable, "-c", CONNECT, "desk:7700", 30).stderr
        assert float(re.search(r"UnreachableError: .*no such host. Gave up after (\S+) s", failed)[1]) < 20
        for waiting in (worker, patient):
            waiting.expect("Waiting up to .* no such host")
        set_names(one, f"{desk.address} desk")
        assert patient.finish().endswith("\n1\n")
        worker.expect_progress(0)
        (one.home / "enough").touch()
        worker.finish()


def test_user_names_reach_ssh_and_a_proxy_command_as_typed(hosts):
    desk, one, _ = hosts
    users = ["LAB\\me", "me@lab.example"]
    append(one.home.parent / "etc/passwd", *(f"{user}:*:0:0::{HOME}:/bin/sh" for user in users))
    append(desk.home / "proxy", """printf '%s\\n' "$1" >> seen""", 'exec ssh -W "$2:22" two')
    append(desk.home / "config", "Host one", "ProxyCommand sh proxy '%r' %h")
    append(desk.home / "hosts", *(f"{user}@one" for user in users), "LAB\\stranger@two")
    check = on(desk, "syncline", "check", "--hostfile", "hosts", "--ssh-config", "config")
    assert all(f"{user}@one: ok" in check.stdout for user in users), check.stderr
    assert set((desk.home / "seen").read_text().split()) == set(users)
    assert shlex.split(check.stderr.split("`")[1]) == ["ssh-copy-id", "LAB\\stranger@two"]
