"""A Windows Python under Wine, which `.ci/windows-python` sets up. See docs/platforms.md."""

import hashlib
import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from support.launching import brokers_of, launched, running
from support.needs import need

from syncline.nodes.copies import copies_in, parse_copy

pytestmark = pytest.mark.timeout(600)  # several Pythons start in turn, each slowly

HERE = Path(__file__).parent
HOME = ROOT / ".windows"
LIBRARIES = HOME / "wine/usr/lib/x86_64-linux-gnu"
WINE = HOME / "wine/usr/lib/wine"
SYNCLINE = ["-m", "syncline.launch"]
REGISTRY = {
    "user.reg": r"""
[Software\\Wine]
"Version"="win10"
""",
    "system.reg": r"""
[System\\CurrentControlSet\\Services\\Tcpip\\Parameters]
"Hostname"="pc"
""",
}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """Starts the Windows Python with these arguments. Its prefix is made by hand: wineboot takes 30 s."""
    need((HOME / "ready").exists(), "Wine and a Windows Python: run .ci/windows-python")
    prefix = tmp_path_factory.mktemp("wine")
    for folder in ("dosdevices", "drive_c/windows", "tmp"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "dosdevices/c:").symlink_to(prefix / "drive_c")
    (prefix / "dosdevices/z:").symlink_to("/")
    (prefix / "drive_c/windows/system32").symlink_to(LIBRARIES / "wine/x86_64-windows")
    for name, keys in REGISTRY.items():
        (prefix / name).write_text(f"WINE REGISTRY Version 2\n\n#arch=win64\n{keys}")
    environment = {
        "PATH": os.defpath,
        "HOME": str(prefix),
        "TMPDIR": str(prefix / "tmp"),
        "LANG": "C.UTF-8",
        "LD_LIBRARY_PATH": str(LIBRARIES),
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "wineboot.exe,winedbg.exe,explorer.exe=;ucrtbase=n,b",
        "NUMBA_CACHE_DIR": "C:\\kernels",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def start(*arguments, **variables):
        # Under Wine, Python's standard streams must be pipes.
        piped = ["bash", "-o", "pipefail", "-c", 'true | "$@" 2>&1 | cat', "-"]
        python = [WINE / "wine64", HOME / "python/python.exe"]
        return launched([*piped, *python, *arguments], env=environment | variables)

    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([WINE / "wineserver", "-p60"], check=True, **quiet)
    yield start
    subprocess.run([WINE / "wineserver", "-k"], **quiet)


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def test_a_windows_worker_joins_with_keys_outlives_the_broker_and_ends_with_the_same_bits(
    windows, tmp_path, monkeypatch
):
    def syncline(*arguments):
        with windows(*SYNCLINE, *arguments) as command:
            return command.finish()

    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running("--dir", "run", "--port", port, "--advertise", "127.0.0.1", HERE / "worker.py") as run:
        run.expect("linux has version")
        invite = Path("run/invite").read_text()
        assert invite.startswith("syncline://")
        Path("an invite.txt").write_text(invite, "utf-16", newline="\r\n")  # as PowerShell 5 saves it
        broker = on_drive(tmp_path / "an invite.txt")
        copies = on_drive(tmp_path / "copies")
        with windows(HERE / "worker.py", broker, SYNCLINE_RANK="1", SYNCLINE_COPIES=copies) as worker:
            worker.expect(r"pulled \(64, 64\)")
            worker.expect("again")
            os.kill(*brokers_of(run), signal.SIGKILL)
            run.expect("Restarting")
            worker.expect("again", worker.output.count("again") + 5)
            run.expect("again", run.output.count("again") + 2)
            status = syncline("status", "--broker", broker, "--timeout", 100)
            assert "rank 0 on" in status and "rank 1 on pc" in status and "win32" in status
            assert syncline("stop", "--broker", broker, "--timeout", 100).endswith("stopped\n")
            output = worker.finish()
        assert not re.search("differs from the broker's|Cannot|Traceback", output)
        (ending,) = re.findall(r"ends at \d+ with (\w+)", output)
        assert ending in run.finish()
    (copy,) = copies_in(Path("copies"))
    assert hashlib.sha256(parse_copy(copy.read_bytes(), copy).snapshot()["w"]).hexdigest() == ending


REFUSED = [
    *("run train.py", "check", "broker", "demo", "logs", "status", "stop", "invite"),
    *(
        "status --dir run",
        "history --dir run",
        "export model -o x --dir run",
        "rollback model --to 1 --dir run",
    ),
    *("history --dir store", "export model -o x --dir store", "rollback model --to 1 --dir store"),
    *("export model -o x --hosts a", "status --broker ipc://broker"),
]
HELPED = ["--help", "run --help", "check --help"]


def test_on_windows_the_arithmetic_is_the_same_and_what_cannot_work_says_so(windows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    Path("run/run.lock").touch()
    shutil.copytree(ROOT / "tests/fixtures/format-3", "store")
    with windows(HERE / "alone.py", *REFUSED, *HELPED) as alone:
        assert alone.finish().count("Usage: syncline") == len(HELPED)
    report = json.loads(Path("report.json").read_text())
    assert report["bits"] == runpy.run_path(HERE / "alone.py")["bits"]()
    assert report["invites"] == [True] * 5
    assert report["waits"]
    assert report["files"] == [True, False, "new"]
    assert report["fused"] == [3, 1]
    assert report["Broker"].startswith("syncline.Broker does not work on Windows. Start")
    assert "invite.txt: there is no such file" in report["missing"]
    for line in REFUSED:
        code, said = report["commands"][line]
        assert code == 2 and re.fullmatch(r"syncline: .+ does not work on Windows\. .+\n", said), (line, said)
