"""What a round should cost, from the bytes on the busiest link, the work per byte and the round trips."""

import math
from dataclasses import dataclass

from network import PAYLOAD_SHARE, bits_per_second

# Deltas up, receipts to the leader, the commit to the shards, patches down: four one-way trips.
ROUND_TRIPS = 2


def wire_bytes(hosts, size, compression):
    """All hosts together. Ring, star and shards are alike: each value is reduced on one host of the n."""
    return (hosts - 1) * size * sum(compression)


def wire_seconds(hosts, reducers, size, compression, rate):
    """The least time for everything to reach its reducer, and then for the result to come back."""
    if not rate:
        return 0.0
    into_reducer = (hosts - 1) / reducers
    out_of_worker = 1 if reducers < hosts else (hosts - 1) / hosts
    busiest = max(into_reducer, out_of_worker) * size * sum(compression)
    return busiest * 8 / (bits_per_second(rate) * PAYLOAD_SHARE)


@dataclass
class CostModel:
    """Its constants come from unshaped runs alone, so every run on a shaped link is a test of it."""

    fixed: dict[bool, float]  # a nearly empty round, without and with directories
    work: dict[tuple[str, bool], float]  # by codec and directories: one host's seconds for a byte of state

    @classmethod
    def calibrate(cls, unshaped_runs):
        runs = sorted(unshaped_runs, key=lambda run: run.case.size)
        small = [run for run in runs if run.case.size == runs[0].case.size]
        fixed = {run.case.directories: run.seconds for run in small}
        work = {
            (run.case.system, run.case.directories): run.seconds / (run.case.size * run.case.hosts)
            for run in runs[len(small) :]
        }
        return cls(fixed, work)

    def seconds(self, case, hosts_per_machine=1):
        work = self.work[case.system, case.directories] * case.size * hosts_per_machine
        waiting = self.fixed[case.directories] + ROUND_TRIPS * case.round_trip_ms / 1000
        # Work and wire overlap, but not fully: the larger counts whole, and the smaller hardly at all.
        return waiting + math.hypot(case.wire_seconds(), work)
