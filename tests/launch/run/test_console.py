"""Neither the console nor what a worker prints has a say in a run."""

import os
import signal
import subprocess

import pytest
from support.cli_processes import SYNCLINE, cli, started, succeeded
from support.launching import COUNT, Launch, brokers_of, eventually, running

LINES = 40_000  # of 100 bytes: more than pipes and the launcher's memory hold
CHATTER = f"""
import os, time
for number in range({LINES}):
    os.write(1, b"%099d\\n" % number)
    if number % 200 == 0: time.sleep(0.002)
"""


@pytest.fixture(autouse=True)
def in_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non-blocking"])
def test_a_stdout_that_nobody_reads_holds_up_neither_restarts_nor_training_and_loses_no_line(
    tmp_path, blocking
):
    (tmp_path / "loud.py").write_text(CHATTER + COUNT)
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    with (
        open(reader) as stdout,
        open("stderr", "w") as stderr,
        started("run", "--dir", "run", "loud.py", "inf", stdout=writer, stderr=stderr) as process,
    ):
        os.close(writer)
        said, logged = Launch(process, tmp_path / "stderr"), Launch(process, tmp_path / "run/logs/rank-0.log")
        eventually((tmp_path / "run/logs/rank-0.log").exists)
        logged.expect_progress(0)
        os.kill(*brokers_of(said), signal.SIGKILL)
        said.expect("broker was killed by SIGKILL. Restarting it")
        logged.expect_progress(0)
        (tmp_path / "enough").touch()
        said.expect("Finished")
        assert stdout.read().splitlines() == [f"[0] {line}" for line in logged.output.splitlines()]
        said.finish()
    assert logged.output.splitlines()[:LINES] == [f"{number:099}" for number in range(LINES)]


def test_sigterm_ends_a_launcher_whose_console_nobody_reads(tmp_path):
    (tmp_path / "loud.py").write_text(CHATTER + "open('printed', 'w'); time.sleep(150)")
    with started("run", "loud.py", stderr=subprocess.STDOUT) as process:
        eventually((tmp_path / "printed").exists)
        process.terminate()
        assert process.wait(60) == 143


def test_a_full_stdout_is_one_line_and_the_run_finishes_with_its_logs(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)
    with open("/dev/full", "w") as full, started("run", "count.py", 5, stdout=full) as process:
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, said.count("Cannot write to stdout: No space left")) == (0, 1)
    assert "ends at 5" in succeeded(cli("logs"))


def test_a_launcher_with_no_stdout_at_all_writes_into_none_of_its_own_files(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)
    closed = ["sh", "-c", 'exec "$@" >&-', "sh"]
    with started("run", "--dir", "run", "count.py", 3, wrapper=closed) as process:
        assert "Finished" in process.communicate(timeout=60)[1]
    assert (tmp_path / "run/run.lock").read_text() == ""


def test_a_worker_cannot_speak_for_the_broker(tmp_path):
    (tmp_path / "forger.py").write_text(
        "import os, subprocess\n"
        "with open(os.environ['SYNCLINE_EVENTS'], 'wb') as fifo: fifo.write(b'no JSON \\xff\\n')\n"
        f"syncline = {SYNCLINE}\n"
        "own = subprocess.Popen([*syncline, 'broker', '--bind=127.0.0.1:0'], stdout=-1, text=True)\n"
        "subprocess.run([*syncline, 'stop', '--broker', own.stdout.readline().split()[-1]], check=True)\n"
        "print(own.communicate()[0])\n" + COUNT
    )
    with running("forger.py", "inf") as run:
        run.expect_progress(0)
        os.kill(*brokers_of(run), signal.SIGKILL)
        run.expect("Restarting it")
        run.expect_progress(0)
        (tmp_path / "enough").touch()
        output = run.finish()
    assert "[0] stopped by a client" in output and "syncline: Finished." in output


def test_a_brokers_warnings_are_shown_and_its_routine_is_only_logged(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)
    with running("--dir", "run", "count.py", "inf") as run:
        os.kill(int(*run.expect(r"is process (\d+)")), signal.SIGKILL)
        run.expect(r"\[broker\] \S+ WARNING Lost")
        run.process.terminate()
        assert "INFO" not in run.finish(143)
    log = (tmp_path / "run/logs/broker.log").read_text()
    assert "listening on" in log and "WARNING Lost" in log and "INFO Stopping on SIGTERM" in log
