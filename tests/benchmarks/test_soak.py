"""Short forms of the soak and scale benchmarks run, and the soak's checks can fail."""

import subprocess
import sys

import numpy as np
import pytest
from soak import WORKERS, Record, Violation
from soak_worker import JOINED, STATES, TENSORS, amounts, digest, targets
from support import ROOT
from support.needs import need_program, need_root

import syncline

BENCHMARKS = ROOT / "benchmarks"


def output_of(script, *flags):
    done = subprocess.run([sys.executable, BENCHMARKS / script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_each_role_is_killed_frozen_cut_off_and_wiped_and_every_delta_counts_once():
    need_root()
    need_program("nft", "nftables")
    assert output_of("soak.py", "--faults", "11", "--lost-disks", "2")[-1].startswith(
        "11 faults, 2 of them broker kills; 2 lost disks;"
    )


def test_the_scale_benchmark_runs():
    assert len(output_of("broker_scale.py", "--scale", "0.01")) == 13


def check(counts=(1, 1, 0, 0), last_shard=None, seen=None, **joined):
    """Deltas 0 and 1 were acknowledged, and the sender of delta 2 died waiting."""
    record = Record()
    arrays = dict.fromkeys(TENSORS, np.float32(counts)) | {TENSORS[-1]: np.float32(last_shard or counts)}
    for state in STATES:
        for number in range(3):
            record.note("sent", state, number)
        for number in range(2):
            record.note("acknowledged", state, number, number + 1)
    record.note("seen", "rounds", 2, seen or digest(arrays))
    snapshots = dict.fromkeys(STATES, syncline.Snapshot(arrays, 2, float(sum(counts))))
    record.check(snapshots | joined_states(record, **joined))


def joined_states(record, steps=(1, 1, 0, 0), samples=2, ending=None, learned=0.9):
    """Likewise, and the worker of step 0 survived."""
    fragments = dict.fromkeys(TENSORS, amounts(range(4)) * [1, 1, 0, 0]) | {"b": amounts(range(4)) * steps}
    auto = {name: learned * target for name, target in targets().items()}
    snapshots = dict(
        zip(JOINED, (syncline.Snapshot(each, 5, samples) for each in (fragments, auto)), strict=True)
    )
    for state, snapshot in snapshots.items():
        for number in range(3):
            record.note("sent", state, number)
        for number in range(2):
            record.note("acknowledged", state, number, 4)
        for rank in range(WORKERS):
            record.note("closed", state, 5, [(rank and ending) or digest(snapshot), [0]])
    return snapshots


def test_the_soak_allows_an_unacknowledged_delta_either_way():
    check([1, 1, 0, 0])
    check([1, 1, 1, 0])
    check(steps=[1, 0.9, 1, 0], samples=3)


@pytest.mark.parametrize(
    ("outcome", "problem"),
    [
        ({"counts": [1, 0, 0, 0]}, "acknowledged but lost"),
        ({"counts": [1, 2, 0, 0]}, "other than once"),
        ({"counts": [1, 1, 0, 1]}, "never sent"),
        ({"counts": [1, 1, 1, 0], "last_shard": [1, 1, 0, 0]}, "some shards only"),
        ({"counts": [1, 1, 0, 0], "seen": "another digest"}, "two contents"),
        ({"steps": [1, 0, 0, 0]}, "'fragments'.* acknowledged but lost"),
        ({"steps": [1, 2, 0, 0]}, "'fragments'.* other than once"),
        ({"steps": [1, 1, 0, 1]}, "'fragments'.* never sent"),
        ({"steps": [0.99, 1, 0, 0]}, "not exact"),
        ({"samples": 1}, "each sample once"),
        ({"samples": 4}, "each sample once"),
        ({"ending": "another digest"}, "stored bits"),
        ({"learned": 0.3}, "halfway"),
    ],
)
def test_the_soak_notices_a_broken_promise(outcome, problem):
    with pytest.raises(Violation, match=problem):
        check(**outcome)
