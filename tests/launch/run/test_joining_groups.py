"""Groups of workers that `syncline run --broker` adds to a run."""

import re
from contextlib import ExitStack

import pytest
from support.cli_processes import SYNCLINE
from support.launching import COUNT, eventually, launched

# It does not connect until it is told to, like a script that takes long to load.
SLOW = f"""
import os, time, syncline
print("place", syncline.rank(), syncline.local_rank())
while not os.path.exists("go"):
    time.sleep(0.05)
{COUNT}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slow.py").write_text(SLOW)
    with ExitStack() as stack:
        yield lambda *words: stack.enter_context(launched([*SYNCLINE, *words]))
        (tmp_path / "go").touch()


def places(group, count):
    return sorted((int(rank), int(local)) for rank, local in group.expect(r"place (\d+) (\d+)", count))


def test_groups_that_join_at_once_get_their_own_ranks_and_all_finish(start, tmp_path):
    first = start("run", "--dir", "run", "--broker-option", "max-workers=5", "slow.py", 10)
    assert places(first, 1) == [(0, 0)]
    groups = [start("run", "--broker", "run/invite", "-n", 2, "slow.py", 10) for _ in range(2)]
    assert sorted(places(group, 2) for group in groups) == [[(1, 1), (2, 2)], [(3, 3), (4, 4)]]
    (tmp_path / "go").touch()
    endings = re.findall(r"ends at (\d+)", "".join(group.finish() for group in (*groups, first)))
    assert endings == endings[:1] * 5


def test_ranks_are_kept_through_a_brokers_restart_and_are_free_once_their_group_has_ended(start, tmp_path):
    def serve():
        broker = start("broker", "--bind", address, "--dir", "states")
        broker.expect("listening on")
        return broker

    def join(*flags):
        return start("run", "--broker", address, *flags, "slow.py", "inf")

    address = f"ipc://{tmp_path}/s"
    broker = serve()
    early = join()
    assert places(early, 1) == [(0, 0)]
    broker.process.kill()
    broker.process.wait()
    serve()
    other_gpus = join("-x", "CUDA_VISIBLE_DEVICES=2")
    assert places(other_gpus, 1) == [(1, 0)]
    for group in (early, other_gpus):
        group.process.terminate()
        eventually(lambda group=group: group.process.poll() is not None)
    assert places(join(), 1) == [(0, 0)]
