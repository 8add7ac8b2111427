import json
import os
import pty
import re
import signal

import numpy as np
import pytest
from support.cli_processes import broker_process, cli, started, succeeded

import syncline


@pytest.fixture(scope="module")
def address():
    with broker_process() as (_, address):
        yield address


def test_status_names_whom_a_round_is_waiting_for(address, monkeypatch):
    name = "odd\x9bname"
    ahead, behind = {"w": np.zeros(4)}, {"w": np.zeros(4)}
    with syncline.join(ahead, name=name, broker=address, every=1, overlap=True, wait=False) as first:
        first.step(samples=32, loss=0.5)
        first.sync()
        monkeypatch.setenv("SYNCLINE_RANK", "1")
        monkeypatch.setenv("SYNCLINE_WORLD_SIZE", "2")
        with syncline.join(behind, name=name, broker=address, wait=False):
            first.step(samples=32)
            with started("status", "--watch", "--json", "--broker", address) as watcher:
                for line in watcher.stdout:
                    (state,) = (each for each in json.loads(line)["states"] if each["name"] == name)
                    if state["blocker"]:
                        break
            text = succeeded(cli("status", "--timers", env={"SYNCLINE_BROKER": address}))
    assert line.isascii()
    assert (state["weight"], state["loss"]) == (32, 0.5)
    assert [worker.split(" on ")[0] for worker in state["waiting_for"]] == ["rank 1"]
    assert re.search(r"odd\\x9bname +version \d+ +loss 0.5 +32 samples", text)
    assert re.search(r"compute +encode +send +wait +merge +apply", text)
    assert re.search(r"waiting .*for rank 1", text)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_the_live_view_follows_the_loss_on_a_terminal(address, no_color):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": no_color, "PYTHONUTF8": "1", "LINES": "60"}
    seen = b""

    def await_text(text):
        nonlocal seen
        while text.encode() not in seen:
            seen += os.read(screen, 65536)

    with (
        started("status", "--watch", "--broker", address, stdout=terminal, env=environment) as watcher,
        syncline.join({"w": np.zeros(4)}, name=f"live{no_color}", broker=address, every=1) as run,
    ):
        os.close(terminal)
        await_text(f"live{no_color}")
        seen = b""
        for loss in (3.0, 2.0, 1.125):
            run.step(loss=loss)
        await_text("loss 1.125")
        await_text("█")
        watcher.send_signal(signal.SIGINT)
        await_text("\x1b[?25h")  # the cursor is given back
        assert (watcher.wait(30), watcher.stderr.read()) == (130, "")
    os.close(screen)
    assert bool(re.search(rb"\x1b\[[\d;]*m", seen)) == (not no_color)


def test_watching_ends_when_the_broker_is_stopped():
    with broker_process() as (_, address), started("status", "--watch", "--broker", address) as watcher:
        assert watcher.stdout.readline().startswith("broker")
        succeeded(cli("stop", "--broker", address))
        output, log = watcher.communicate(timeout=30)
    assert (watcher.returncode, log) == (0, "")
    assert "\x1b" not in output


def test_watching_a_run_ends_without_an_error_when_the_run_finishes(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\nprint('started', flush=True)\nwhile not os.path.exists('end'): time.sleep(0.02)\n"
    )
    with started("run", "-n", 1, "--no-durable", "train.py", cwd=tmp_path) as launcher:
        assert "started" in launcher.stdout.readline()
        with started("status", "--watch", cwd=tmp_path) as watcher:
            assert watcher.stdout.readline().startswith("broker")
            (tmp_path / "end").touch()
            log = watcher.communicate(timeout=60)[1]
        assert (launcher.wait(30), watcher.returncode) == (0, 0)
    assert log.endswith("The run has ended.\n")
