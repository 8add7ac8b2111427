"""Short forms of the soak and scale benchmarks run, and the soak's checks can fail."""

import subprocess
import sys

import numpy as np
import pytest
from soak import Record, Violation
from soak_worker import STATES, TENSORS, digest
from support import ROOT
from support.needs import need_program, need_root

import syncline

BENCHMARKS = ROOT / "benchmarks"


def output_of(script, *flags):
    done = subprocess.run([sys.executable, BENCHMARKS / script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_each_role_is_killed_frozen_and_cut_off_and_every_delta_counts_once():
    need_root()
    need_program("nft", "nftables")
    assert output_of("soak.py", "--faults", "9")[-1].startswith("9 faults, 2 of them broker kills;")


def test_the_scale_benchmark_runs():
    assert len(output_of("broker_scale.py", "--scale", "0.01")) == 13


def check(counts, last_shard=None, seen=None):
    """Deltas 0 and 1 were acknowledged, and the sender of delta 2 died waiting."""
    record = Record()
    arrays = dict.fromkeys(TENSORS, np.float32(counts)) | {TENSORS[-1]: np.float32(last_shard or counts)}
    for state in STATES:
        for number in range(3):
            record.note("sent", state, number)
        for number in range(2):
            record.note("acknowledged", state, number, number + 1)
    record.note("seen", "rounds", 2, seen or digest(arrays))
    record.check(dict.fromkeys(STATES, syncline.Snapshot(arrays, 2, float(sum(counts)))))


def test_the_soak_allows_an_unacknowledged_delta_either_way():
    check([1, 1, 0, 0])
    check([1, 1, 1, 0])


@pytest.mark.parametrize(
    ("outcome", "problem"),
    [
        ({"counts": [1, 0, 0, 0]}, "acknowledged but lost"),
        ({"counts": [1, 2, 0, 0]}, "other than once"),
        ({"counts": [1, 1, 0, 1]}, "never sent"),
        ({"counts": [1, 1, 1, 0], "last_shard": [1, 1, 0, 0]}, "some shards only"),
        ({"counts": [1, 1, 0, 0], "seen": "another digest"}, "two contents"),
    ],
)
def test_the_soak_notices_a_broken_promise(outcome, problem):
    with pytest.raises(Violation, match=problem):
        check(**outcome)
