"""However a run ends, its workers end first, and the exit code is true."""

import os
import signal
import sys

import pytest
from support.cli_processes import cli, complaint, succeeded
from support.launching import (
    COUNT,
    SAVER,
    SHARDED,
    assert_saved_every_step,
    brokers_of,
    descendants,
    eventually,
    is_alive,
    launched,
    running,
)


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "count.py").write_text(COUNT)
    (tmp_path / "saver.py").write_text(SAVER)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_script_that_leaves_its_loop_on_a_signal_closes_and_saves(number):
    with running("-n", 2, "--shards", 2, "saver.py") as run:
        run.expect("training", 2)
        run.process.send_signal(number)
        output = run.finish(128 + number)
    assert_saved_every_step(output, workers=2)
    assert "Restarting" not in output


def test_a_script_saves_when_every_process_of_the_run_gets_sigterm_at_once():
    with running("-n", 2, "saver.py", 1) as run:
        run.expect("training", 2)
        for pid in descendants(run.process.pid):
            os.kill(pid, signal.SIGTERM)
        assert_saved_every_step(run.finish(143), workers=2)


def test_a_script_saves_when_the_launcher_is_killed(tmp_path):
    (tmp_path / "saver.py").write_text(SAVER + "np.save('saved', [model['w'][0], steps])")
    with running("saver.py", 1) as run:
        run.expect("training")
        processes = descendants(run.process.pid)
        run.process.kill()
        eventually(lambda: not any(map(is_alive, processes)))
    assert (tmp_path / "saved.npy").exists()


def test_a_script_saves_when_another_workers_failure_ends_the_run(tmp_path):
    (tmp_path / "saver.py").write_text(SAVER.replace('"training"', '"training", __import__("os").getpid()'))
    with running("-n", 2, "--restarts", 0, "saver.py", 1) as run:
        run.expect("training", 2)
        os.kill(int(*run.expect(r"\[1\] training (\d+)")), signal.SIGKILL)
        assert_saved_every_step(run.finish(137), workers=1)


def test_a_worker_that_takes_longer_than_the_flag_allows_is_killed_and_named():
    with running("--shutdown-timeout", 3, "saver.py", 20) as run:
        run.expect("training")
        run.process.terminate()
        output = run.finish(143)
    assert "Waiting up to 3 s for rank 0 to end" in output
    assert "Killing rank 0, 3 s after SIGTERM. To allow more time, raise --shutdown-timeout" in output
    assert "saved" not in output


def test_a_second_ctrl_c_does_not_wait():
    with running("--shutdown-timeout", 1000, "saver.py", 1000) as run:
        run.expect("training")
        run.process.send_signal(signal.SIGINT)
        run.expect("Waiting up to 1000 s")
        processes = descendants(run.process.pid)
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
        eventually(lambda: not any(map(is_alive, processes)))


def test_a_stop_with_a_shard_that_hangs_fails_in_one_line_and_so_does_the_run():
    impatient = (
        "from syncline.launch import cli; from syncline.launch.run import supervision\n"
        "supervision.STOP_SHARD_PATIENCE_SECONDS = 1; cli.main()"
    )
    flags = ["--shards", 2, "--broker-option", "liveness=2", "count.py", "inf", SHARDED]
    with launched([sys.executable, "-P", "-c", impatient, "run", *flags]) as run:
        run.expect_progress(0)
        commands = descendants(run.process.pid)
        (shard,) = [pid for pid in brokers_of(run) if "--leader" in commands[pid]]
        os.kill(shard, signal.SIGSTOP)
        run.expect("Lost shard 1")
        assert "Stopped while shard 1 at" in complaint(cli("--log-level=error", "stop"), 1)
        assert "Traceback" not in run.finish(1)
    assert not is_alive(shard)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("syncline.join({'w': numpy.zeros(1)})", 0),
        ("try: syncline.join({'w': numpy.zeros(1)})\nexcept syncline.Error: sys.exit('no broker')", 0),
        ("sys.exit('syncline.protocol.errors.UnreachableError: my own words')", 1),
    ],
    ids=["raised", "reworded", "only printed"],
)
def test_after_a_stop_a_worker_is_excused_for_missing_the_broker_whatever_it_prints(tmp_path, ending, code):
    (tmp_path / "late.py").write_text(
        "import os, sys, time, numpy, syncline\n"
        "print('listening on nothing'); print('stopped by a client')\n"
        f"while not os.path.exists('go'): time.sleep(0.05)\n{ending}\n"
    )
    with running("-x", "SYNCLINE_TIMEOUT=0.5", "late.py") as run:
        run.expect("stopped by a client")
        (broker,) = brokers_of(run)
        (invite,) = tmp_path.glob(".syncline/*/invite")
        succeeded(cli("stop", "--broker", invite))
        eventually(lambda: not is_alive(broker))
        (tmp_path / "go").touch()
        assert ("Stopped without rank 0" in run.finish(code)) == (code == 0)
