import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from support.cli_processes import broker_process, cli, complaint, started, succeeded

import syncline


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


async def test_every_command_meets_a_full_stdout_with_one_line_and_a_closed_one_with_none(tmp_path):
    (tmp_path / "hello.py").write_text("print('hello')")
    succeeded(cli("run", "hello.py", cwd=tmp_path))
    with broker_process("--key", tmp_path / "key") as (_, address):
        async with syncline.connect(address, key=tmp_path / "key") as client:
            await client.publish("model", {"w": np.ones(3)})
        named = ["--broker", address, "--key", "key"]

        def run(stdout, *arguments):
            with started("--log-level=error", *arguments, stdout=stdout, cwd=tmp_path) as process:
                return process.communicate(timeout=60)[1], process.returncode

        reader, unread = os.pipe()
        os.close(reader)
        assert run(unread, "logs") == run(unread, "status", "--json", *named) == ("", 1)
        os.close(unread)
        with open("/dev/full", "w") as full:
            for arguments in [
                ["--help"],
                ["--version"],
                ["logs"],
                ["check"],
                ["demo"],
                ["broker", "--bind", "127.0.0.1:0"],
                ["status", *named],
                ["status", "--json", "--watch", *named],
                ["invite", *named],
                ["export", "model", "-o", "model", *named],
                ["stop", *named],
            ]:
                said = "syncline: Cannot write to stdout: No space left on device.\n"
                assert run(full, *arguments) == (said, 1), arguments
