import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.cli_processes import cli, complaint, started, succeeded


def test_the_version_is_the_installed_one():
    assert succeeded(cli("--version")) == f"syncline {version('syncline')}\n"


def test_reading_the_flags_imports_nothing_heavy():
    program = "import sys, syncline.launch.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numba", "prometheus_client", "rich", "safetensors", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stats"], "No such command"),
        (["demo", "-n", "0"], "--workers"),
        (["status"], "No run is live"),
        (["stop", "--broker", ""], "--broker is empty"),
        (["stop", "--broker", "ipc://nowhere", "--dir", "."], "not both"),
        (["export", "model", "-o", "x"], "No run was started from here"),
    ],
)
def test_misuse_exits_2_with_its_cause_on_stderr(tmp_path, arguments, cause):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_an_unreachable_broker_is_one_line_and_exit_1(tmp_path):
    address = f"ipc://{tmp_path}/none"
    assert address in complaint(cli("status", "--broker", address, "--timeout", 0.2), 1)


def test_ctrl_c_exits_130_without_a_traceback():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with started("status", "--broker", address, "--timeout", 100) as process, mute.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == ("", "")
    assert process.returncode == 130
