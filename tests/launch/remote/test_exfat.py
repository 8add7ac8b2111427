"""A disk with no links and no permissions, as a USB stick has."""

import subprocess
import sys

import pytest
from support.cli_processes import SYNCLINE, succeeded
from support.launching import COUNT, SHARDED, counted
from support.needs import need_program, need_root

# It lasts as long as cat, which ends with the test.
MOUNT = 'mount -t exfat-fuse -o loop,uid=1234,umask=0 "$1" "$2" >&2 && echo ready && cat; umount --lazy "$2"'
RECEIVE = """
from pathlib import Path
from syncline.launch.agent import messages, transfer
transfer.write_pieces(Path("job"), [messages.FilePiece(b"train.sh", 0, b"copied", 0o755, last=True)], True)
"""
MAKE_KEY = """
import sys
from syncline.runtime.net.keys import Keys
print(flush=True), input()
print([Keys.load(f"{sys.argv[1]}/{n}", create=True).credentials.broker_public for n in range(30)])
"""


@pytest.fixture
def stick(tmp_path):
    need_root()
    need_program("mkfs.exfat", "exfatprogs")
    need_program("mount.exfat-fuse", "exfat-fuse")
    image = tmp_path / "image"
    with image.open("wb") as file:
        file.truncate(128 << 20)
    (tmp_path / "stick").mkdir()
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", MOUNT, "mount", image, tmp_path / "stick"], **pipes) as mount:
        assert mount.stdout.readline() == b"ready\n"
        yield tmp_path / "stick"


def as_a_user(*argv, cwd):
    """Like any user but the stick's owner, this one may write there but not change a file's mode."""
    command = ["setpriv", "--bounding-set=-fowner", *map(str, argv)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


def test_a_run_on_exfat_trains_resumes_on_other_shards_and_is_exported(stick):
    (stick / "count.py").write_text(COUNT)
    first = as_a_user(*SYNCLINE, "run", "--dir", "run", "count.py", 3, SHARDED, cwd=stick)
    assert "ends at 3" in succeeded(first)
    assert first.stderr.count("umask=077") == 1
    again = as_a_user(*SYNCLINE, "run", "--dir", "run", "--shards", 2, "count.py", 5, SHARDED, cwd=stick)
    assert "starts at 3" in succeeded(again)
    succeeded(
        as_a_user(*SYNCLINE, "export", "model", "-o", "model", cwd=stick)
    )  # finds the run, with no link to it
    assert counted(stick / "model") == 5


def test_brokers_that_race_to_make_a_key_on_exfat_all_get_the_same(stick):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    rivals = [subprocess.Popen([sys.executable, "-c", MAKE_KEY, stick], **pipes) for _ in range(3)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    assert len({rival.communicate()[0] for rival in rivals}) == 1
    assert [rival.returncode for rival in rivals] == [0] * 3
    assert sorted(path.name for path in stick.iterdir()) == sorted(map(str, range(30)))


def test_files_can_be_copied_to_exfat(stick):
    succeeded(as_a_user(sys.executable, "-c", RECEIVE, cwd=stick))
    assert (stick / "job/train.sh").read_text() == "copied"
