"""`syncline run`, `logs` and `stop` on one machine."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support.cli_processes import SYNCLINE, cli, complaint, succeeded
from support.launching import (
    AWKWARD_ARGUMENTS,
    COUNT,
    SHARDED,
    STUBBORN,
    brokers_of,
    descendants,
    eventually,
    exported,
    is_alive,
    launched,
    running,
)

import syncline


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "count.py").write_text(COUNT)
    (tmp_path / "stubborn.py").write_text(STUBBORN)


def test_workers_get_their_ranks_arguments_and_share_of_the_cores_and_no_foreign_variable(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "show.py").write_text(
        "import json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\nsys.stderr.write('aside')"
    )
    result = cli("run", "-n", 2, "-x", "NOTE=a b", "show.py", *AWKWARD_ARGUMENTS)
    lines = sorted(succeeded(result).splitlines())
    assert [line[:4] for line in lines] == ["[0] ", "[1] "]
    for rank, line in enumerate(lines):
        arguments, variables = json.loads(line[4:])
        assert arguments == AWKWARD_ARGUMENTS
        assert variables["NOTE"] == "a b"
        assert variables["SYNCLINE_RANK"] == variables["SYNCLINE_LOCAL_RANK"] == str(rank)
        assert 1 <= int(variables["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)
        added = {name for name in variables.keys() - os.environ.keys() if not name.startswith("SYNCLINE_")}
        assert added - {"LC_CTYPE"} == {"NOTE", "OMP_NUM_THREADS"}
        assert f"[{rank}] aside\n" in result.stderr
    assert sorted(succeeded(cli("logs", "--rank", 1)).splitlines()) == [lines[1][4:], "aside"]
    assert set(lines) < set(succeeded(cli("logs")).splitlines())
    assert "INFO" not in result.stderr
    assert "Rank 2" in complaint(cli("logs", "--rank", 2), 2)


def test_the_first_failure_is_the_cause_and_its_exit_code_is_the_runs(tmp_path):
    (tmp_path / "fail.py").write_text(
        "import os, sys, time\n"
        "if os.environ['SYNCLINE_RANK'] == '1': print('no such data', file=sys.stderr); sys.exit(7)\n"
        "time.sleep(150)\n"
    )
    result = cli("run", "-n", 2, "-m", "fail")
    assert result.returncode == 7
    assert "syncline: The run failed: rank 1 exited with code 7 (no such data)." in result.stderr
    assert "rank 0" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name the script"),
        (["missing.py"], "there is no missing.py"),
        (["-m", "missing"], "has no module missing"),
        (["--dir", ".", "count.py"], "not empty and holds no run"),
    ],
)
def test_misuse_is_one_line_and_leaves_no_run_behind(tmp_path, arguments, cause):
    assert cause in complaint(cli("run", *arguments), 2)
    assert not list(tmp_path.glob("**/run.lock"))


def test_a_busy_port_is_one_line_with_the_remedy():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = complaint(cli("run", "--port", port, "count.py", 1), 2)
    assert f"port {port} is in use. Choose another with --port" in line


def test_an_advertised_loopback_address_is_taken_without_advice():
    result = cli("run", "--advertise", "127.0.0.1", "count.py", 1)
    assert result.returncode == 0 and "--advertise" not in result.stdout + result.stderr


def test_a_signal_leaves_nothing_of_its_run_and_other_runs_untouched():
    codes = {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}
    with ExitStack() as stack:
        bystander = stack.enter_context(running("count.py", "inf"))
        runs = {number: stack.enter_context(running("stubborn.py")) for number in codes}
        doomed = set()
        for run in runs.values():
            (grandchild,) = run.expect(r"stubborn (\d+)")
            doomed |= descendants(run.process.pid).keys()
            assert int(grandchild) in doomed
        for number, run in runs.items():
            os.killpg(run.process.pid, number)
        eventually(lambda: not any(map(is_alive, doomed)), seconds=15)
        for number, run in runs.items():
            assert "Traceback" not in run.finish(codes[number])
        bystander.expect_progress(0)
        assert "Restarting" not in bystander.output


def test_nothing_is_left_even_if_the_agent_is_killed_with_the_launcher():
    with running("stubborn.py") as run:
        run.expect("stubborn")
        doomed = descendants(run.process.pid)
        (agent,) = [pid for pid, command in doomed.items() if "syncline.launch.agent" in command]
        os.kill(agent, signal.SIGKILL)
        run.process.kill()
        eventually(lambda: not any(map(is_alive, doomed)), seconds=15)


@pytest.mark.parametrize("shards", [1, 2])
def test_dead_brokers_and_workers_are_restarted_and_nothing_is_lost(tmp_path, shards):
    with running("-n", 2, "--shards", shards, "count.py", "inf", SHARDED) as run:
        run.expect_progress(1)
        brokers = brokers_of(run)
        assert len(brokers) == shards
        for killed, broker in enumerate(brokers, 1):
            os.kill(broker, signal.SIGKILL)
            run.expect(r"(broker|shard 1) was killed by SIGKILL. Restarting it", killed)
            run.expect_progress(1)
        (worker,) = run.expect(r"rank 1 of 2 .* is process (\d+)")
        os.kill(int(worker), signal.SIGKILL)
        assert int(run.expect(r"rank 1 of 2 .* starts at (\d+)", 2)[1]) > 0
        (tmp_path / "enough").touch()
        output = run.finish()
    assert output.count("Restarting it") == shards + 1
    assert "waiting for workers that have not started" not in output
    assert re.findall(r"ends at (\d+)", output) == [str(exported())] * 2
    assert exported() >= output.count("has version")


def test_a_run_resumes_only_when_given_its_directory_and_with_any_number_of_shards(tmp_path):
    def train(goal, *flags):
        result = cli("run", *flags, "count.py", goal, SHARDED)
        assert f"ends at {goal}\n" in succeeded(result)
        return int(re.search(r"starts at (\d+)", result.stdout)[1]), result.stderr

    start, said = train(2)
    assert (start, "Starting fresh" in said) == (0, True)
    directory = re.search(r"To resume or export, give --dir (\S+)", said)[1]
    start, said = train(1)
    assert (start, "Starting fresh" in said) == (0, True)

    for goal, flags, shards in [(4, ["--shards", 3], 3), (6, [], 3), (8, ["--shards", 1], 1)]:
        start, said = train(goal, "--dir", directory, *flags)
        assert (start, "Resuming" in said, "Moving the states" in said) == (goal - 2, True, bool(flags))
        assert len(list((tmp_path / directory).glob("shard-*"))) == shards
    assert exported("--dir", directory) == 8

    (store,) = (tmp_path / directory).glob("shard-*")
    store.rename(tmp_path / "moved")
    shutil.rmtree(*(tmp_path / directory).glob("copies-*"))
    result = cli("run", "--dir", directory, "count.py", 9, SHARDED)
    assert (result.returncode, result.stdout, "Cannot resume" in result.stderr) == (1, "", True)


async def test_an_observer_that_is_busy_when_the_workers_finish_is_told_that_the_run_is_over(tmp_path):
    with running("--dir", "run", "count.py", "inf") as run:
        run.expect_progress(0)
        async with syncline.connect("run/invite") as client:
            watching = (await client.observe("model")).watch()
            await anext(watching)
            (tmp_path / "enough").touch()
            assert "Stopped" not in run.finish()
            assert [snapshot async for snapshot in watching] == []


def test_a_broker_that_keeps_no_states_is_not_restarted():
    with running("--no-durable", "--broker-option", "liveness=90", "count.py", "inf") as run:
        run.expect_progress(0)
        (command,) = map(descendants(run.process.pid).get, brokers_of(run))
        assert ("--liveness=90" in command, "--dir" in command) == (True, False)
        os.kill(*brokers_of(run), signal.SIGKILL)
        assert "The run failed: broker was killed by SIGKILL" in run.finish(137)


def test_a_detached_run_outlives_its_terminal_and_is_found_and_stopped():
    terminal, device = pty.openpty()
    command = shlex.join([*SYNCLINE, "run", "-n", "2", "--shards", "2", "--detach", "count.py", "inf"])
    login = "import os, sys; os.login_tty(0); os.execvp('sh', ['sh', '-c', sys.argv[1]])"
    with subprocess.Popen(
        [sys.executable, "-c", login, f"{command}; echo prompt; read x"], stdin=device
    ) as shell:
        os.close(device)
        with open(terminal) as screen:
            shown = "".join(iter(screen.readline, "prompt\n"))
    assert shell.returncode == -signal.SIGHUP
    launcher = int(re.search(r"Detached as process (\d+)", shown)[1])
    try:
        with launched([*SYNCLINE, "logs", "--follow"]) as logs:
            logs.expect_progress(1)
            assert "is going on" in complaint(cli("run", "--dir", shown.split()[-1], "count.py", 1), 2)
            processes = descendants(launcher)
            assert succeeded(cli("stop")) == "stopped\n"
            output = logs.finish()
        eventually(lambda: not any(map(is_alive, processes)), seconds=15)
        assert "has ended" in complaint(cli("stop"), 2)
    finally:
        if is_alive(launcher):
            os.kill(launcher, signal.SIGKILL)
    assert "syncline: Stopped.\n" in output
    assert "Restarting" not in output
    assert exported() == output.count("has version") + 2  # each flushed the step that it was in


def test_a_detached_run_that_cannot_start_says_why():
    assert "there is no missing.py" in complaint(cli("run", "--detach", "missing.py"), 2)


def test_a_run_without_auto_hears_of_it_once(tmp_path):
    (tmp_path / "plain.py").write_text("import numpy, syncline\nsyncline.join({'w': numpy.ones(2)}).close()")
    result = cli("run", "-n", 2, "plain.py")
    assert (succeeded(result) + result.stderr).count("auto=True") == 1
