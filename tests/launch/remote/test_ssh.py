"""Runs across network namespaces, through a real OpenSSH server on each."""

import json
import os
import re
import runpy
import shutil
import signal
import sys
from contextlib import ExitStack
from importlib.metadata import version

import pytest
from safetensors.numpy import load_file
from ssh_hosts import HOME
from support import ROOT
from support.cli_processes import complaint, succeeded
from support.launching import AWKWARD_ARGUMENTS, SHARDED, STUBBORN, counted, eventually, launched
from support.machines import counting_machines, machines, on
from support.needs import need_fashion_mnist, need_program

from syncline.learners import MLP, Dataset
from syncline.runtime.net.keys import Keys, parse_target

EXAMPLES = ROOT / "examples"
DEMO_ACCURACY = 0.8922  # of syncline demo --data FASHION_MNIST -n 4


@pytest.fixture
def hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


def running(machine, *arguments, directory=HOME):
    return launched(machine.command(["syncline", "run", *arguments], directory))


def exported(machine):
    succeeded(on(machine, "syncline", "export", "model", "-o", "model.safetensors"))
    return counted(machine.home / "model.safetensors")


def refuse_connections(machine, but_ssh=True):
    need_program("nft", "nftables")
    rules = f"iif eth0 tcp flags == syn {'tcp dport != 22' if but_ssh else ''} drop"
    table = f"table ip wall {{ chain input {{ type filter hook input priority 0; {rules}; }}; }}"
    succeeded(on(machine, "nft", table))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)


def test_fashion_mnist_trains_through_a_lost_host_and_a_late_worker(tmp_path):
    data = Dataset.read(need_fashion_mnist())
    with machines(tmp_path, "desk", "one", "two", "late") as hosts:
        desk, two, late = hosts["desk"], hosts["two"], hosts["late"]
        refuse_connections(late, but_ssh=False)
        for machine in (desk, late):
            (machine.home / "job").mkdir()
            shutil.copy(EXAMPLES / "fashion_mlp.py", machine.home / "job")
        (desk.home / "hosts").write_bytes(b"# the lab\r\ndesk\r\n\r\nroot@one slots=1\r\ntwo:1 shard=no\r\n")
        job, training = f"{HOME}/job", ["-x", "OMP_NUM_THREADS=1", "fashion_mlp.py", "--epochs", 12]

        with running(desk, "--hostfile", "../hosts", "--copy", *training, directory=job) as run:
            run.expect(r"\[2\] starting at version 0")
            invite = succeeded(on(desk, "syncline", "invite", directory=job))
            (late.home / "job/invite").write_text(invite)
            with running(late, "--broker", "invite", *training, directory=job) as joined:
                run.expect(r"\[2\] version 20:")
                two.stop_sshd()
                two.kill_processes()
                run.expect("Lost two.* The others go on")
                assert int(*joined.expect(r"\[3\] starting at version (\d+)")) > 0
                assert "Finished without rank 2 on two" in run.finish()
                accuracies = re.findall(r"test accuracy (\S+)", run.output + joined.finish())
        succeeded(on(desk, "syncline", "export", "model", "-o", "../model", directory=job))
        assert not any(machine.processes() for machine in hosts)

    example = runpy.run_path(EXAMPLES / "fashion_mlp.py")
    model = MLP(example["SIZES"])
    for name, array in load_file(desk.home / "model").items():
        model.parameters[name][...] = array
    accuracy = example["accuracy"](model, data)
    print("test accuracy", accuracy)
    assert accuracy >= DEMO_ACCURACY - 0.01
    assert list(map(float, accuracies)) == pytest.approx([accuracy] * 3, abs=5e-4)


def test_arguments_variables_and_files_arrive_unchanged_and_no_address_is_loopback(hosts):
    desk, one, two = hosts
    (desk.home / "my job/lib").mkdir(parents=True)
    (desk.home / "my job/lib/note.txt").write_text("copied")
    (desk.home / "my job/show.py").write_text(
        "import json, os, sys\n"
        "files = [open(name).read() for name in ('lib/note.txt', os.environ['SYNCLINE_BROKER'])]\n"
        "print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), sys.executable, *files]))\n"
    )
    (desk.home / ".ssh/config").write_text("Host alias\n  HostName two\n  RemoteCommand tmux\n")
    (desk.home / "hosts").write_text("one\nalias python='~/own python' dir=~/there\n")
    script(two.home / "own python", f'echo a line from a login script; OWN=1 exec {sys.executable} "$@"')
    script(one.home / ".ssh/rc", "echo message of the day")
    assert "127.0.1.1" in succeeded(on(desk, "getent", "hosts", "desk"))

    flags = ["--hostfile", "../hosts", "--copy", "-x", "TOKEN"]
    command = ["env", "TOKEN=a $b 'c", "PRIVATE=1", "syncline", "run", *flags, "show.py", *AWKWARD_ARGUMENTS]
    lines = sorted(succeeded(on(desk, *command, directory=f"{HOME}/my job")).splitlines())
    reports = [json.loads(line[4:]) for line in lines]
    for arguments, variables, _, _, note, invite in reports:
        assert (arguments, variables["TOKEN"], note) == (AWKWARD_ARGUMENTS, "a $b 'c", "copied")
        assert "PRIVATE" not in variables
        assert parse_target(invite).address.startswith(f"tcp://{one.address}:")
        assert parse_target(invite).credentials
    assert reports[0][2].startswith(f"{HOME}/.syncline/my job-")
    assert (reports[1][2], reports[1][1]["OWN"]) == (f"{HOME}/there", "1")


def test_one_check_lists_every_hosts_problem_and_run_starts_nothing(tmp_path):
    names = ["desk", "good", "bare", "empty", "other", "locked", "down", "walled", "elsewhere"]
    with machines(tmp_path, *names) as hosts:
        desk = hosts["desk"]
        for name in names[:-1]:
            (hosts[name].home / "mark.py").write_text("open('started', 'w')")
        script(hosts["empty"].home / "python", f'exec {sys.executable} -S "$@"')
        script(hosts["other"].home / "python", f'PYTHONPATH=~/site exec {sys.executable} "$@"')
        (metadata := hosts["other"].home / "site/syncline-0.0.1.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: syncline\nVersion: 0.0.1\n")
        (hosts["locked"].home / ".ssh/authorized_keys").unlink()
        hosts["down"].stop_sshd()
        succeeded(on(hosts["walled"], "ip", "rule", "add", "ipproto", "tcp", "dport", 7700, "prohibit"))
        pythons = {"bare": "python=python3.99", "empty": "python=~/python", "other": "python=~/python"}
        lines = [f"{name} {pythons.get(name, '')}\n" for name in [*names[1:], "unknown"]]
        (desk.home / "hosts").write_text("".join(lines))

        flags = ["--hostfile", "hosts", "--port", 7700, "--shards", 1, "mark.py"]
        check, run = (on(desk, "syncline", command, *flags) for command in ("check", "run"))
        assert not any(machine.processes() or (machine.home / "started").exists() for machine in hosts)
    assert (check.returncode, run.returncode, run.stderr) == (1, 1, check.stderr)
    assert re.search(f"good: ok, 1 worker, .* broker at tcp://{desk.address}:7700", check.stdout)
    problems = dict(line.strip().split(": ", 1) for line in check.stderr.splitlines()[1:])
    expected = {
        "bare": "there is no python3.99",
        "empty": "syncline is not installed",
        "other": f"has syncline 0.0.1, but this is {version('syncline')}",
        "locked": "ssh-copy-id locked",
        "down": "Connection refused",
        "walled": "cannot reach the broker",
        "elsewhere": "there is no mark.py",
        "unknown": "Could not resolve hostname",
    }
    assert problems.keys() == expected.keys()
    assert all(cause in problems[name] for name, cause in expected.items()), problems


def test_a_signal_leaves_nothing_on_any_host(hosts):
    desk, one, two = hosts
    for machine in hosts:
        (machine.home / "stubborn.py").write_text(STUBBORN)
    with running(two, "--hosts", "one", "--shards", 1, "count.py", "inf") as bystander, ExitStack() as stack:
        bystander.expect_progress(0)
        before = [machine.processes().keys() for machine in hosts]
        runs = {
            number: stack.enter_context(running(desk, "--hosts", "one,two", "--shards", 1, "stubborn.py"))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
        }
        for run in runs.values():
            run.expect(r"stubborn \d+", 2)
        for number, run in runs.items():
            run.process.send_signal(number)
        eventually(lambda: [m.processes().keys() for m in hosts] == before, 15, lambda: one.processes())
        bystander.expect_progress(0)


def test_a_host_with_a_shard_is_lost_and_comes_back_and_the_run_resumes_on_other_hosts(hosts):
    desk, one, two = hosts
    with running(desk, "--hosts", "one,two", "--dir", "run", "count.py", "inf", SHARDED) as run:
        run.expect("with shards on one, two")
        run.expect_progress(1)
        secrets = [
            *vars(Keys.load(desk.home / "run/key")).values(),
            (desk.home / "run/invite").read_text()[11:60],
        ]
        visible = " ".join(word for m in hosts for argv in m.processes().values() for word in argv)
        two.kill_processes()
        run.expect("Lost two.* the run waits for it")
        run.expect(r"rank 1 of 2 on two", 2)
        run.expect_progress(1)
        succeeded(on(desk, "syncline", "stop"))
        output = run.finish()
    assert not any(secret in visible + output for secret in secrets)
    assert output.count("rank 0 of 2") == 1
    samples = exported(desk)
    assert samples >= output.count("has version")

    flags = ["--hosts", "one:2", "--broker-host", "one", "--dir", "run"]
    result = on(desk, "syncline", "run", *flags, "count.py", samples + 4, SHARDED)
    assert f"starts at {samples}\n" in succeeded(result)
    assert "Moving the states from 2 to 1 shards" in result.stderr
    assert result.stdout.count(f"ends at {exported(desk)}\n") == 2
    assert [len(list(m.home.glob("**/shard-*/store.json"))) for m in (one, two)] == [1, 0]


def test_a_host_that_was_only_cut_off_never_runs_a_rank_twice(hosts):
    desk, one, _ = hosts
    (one.home / "alone.py").write_text(
        "import fcntl, time\n"
        "fcntl.flock(lock := open('lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "print('alone')\n"
        "time.sleep(150)\n"
    )
    with running(desk, "--hosts", "one", "--no-shard", "one", "alone.py") as run:
        run.expect(r"\] alone")
        # The host's end of the connection notices nothing, as after a NAT timeout.
        for machine, program, number in [(one, "sshd", signal.SIGSTOP), (desk, "ssh", signal.SIGKILL)]:
            for pid, argv in machine.processes().items():
                if argv[0].startswith(program):
                    os.kill(pid, number)
        run.expect(r"\] alone", 2)
        assert "Restarting" not in run.output


def test_a_program_of_the_environment_is_found_on_a_bare_path(hosts):
    assert on(hosts["desk"], "ssh", "one", "syncline --version").returncode == 127
    result = on(hosts["desk"], "syncline", "run", "--hosts", "one", "--shards", 1, "syncline", "--version")
    assert succeeded(result) == f"[0] syncline {version('syncline')}\n"


@pytest.mark.parametrize("broker", [[], ["--broker-host", "hidden"]], ids=["here", "on a host"])
def test_a_tunnel_reaches_a_broker_behind_a_firewall(hosts, broker):
    for machine in hosts:
        refuse_connections(machine)
    (hosts["desk"].home / "config").write_text("Host hidden\n  HostName two\n  ProxyJump one\n")
    flags = ["--ssh-config", "config", "--hosts", "one,hidden", *broker, "--tunnel"]
    result = on(hosts["desk"], "syncline", "run", *flags, "count.py", 6)
    assert succeeded(result).count("ends at 6") == 2
    assert exported(hosts["desk"]) == 6
    eventually(lambda: not any(machine.processes() for machine in hosts), 15)


def test_a_wrong_key_is_one_line_with_the_cause(hosts):
    desk, one, _ = hosts
    broker = ["syncline", "broker", "--bind", "tcp://0.0.0.0:7700", "--key", "key"]
    with launched(desk.command(broker)) as daemon:
        daemon.expect("listening on")
        (one.home / "invite").write_text(Keys.generate().invite("desk:7700"))
        result = on(one, "syncline", "run", "--broker", "invite", "count.py", 1)
    assert re.search("key.*invite", complaint(result, 1))


def test_a_worker_finds_the_programs_of_its_environment_and_what_a_link_leads_to(hosts):
    desk = hosts["desk"]
    for folder in ("job", "common"):
        (desk.home / folder).mkdir()
    (desk.home / "common/note").write_text("linked\n")
    (desk.home / "job/lib").symlink_to("../common")
    (desk.home / "job/gone").symlink_to("nothing")
    script(desk.home / "job/show", "cat lib/note; syncline --version")
    flags = ["--hosts", "one", "--shards", 1, "--copy", "./show"]
    check, run = (on(desk, "syncline", verb, *flags, directory=f"{HOME}/job") for verb in ("check", "run"))
    assert succeeded(run) == f"[0] linked\n[0] syncline {version('syncline')}\n"
    assert all("leaves out 'gone' (a broken link)" in text for text in (succeeded(check), run.stderr))
