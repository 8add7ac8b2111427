"""What every process of a benchmark shares. It runs in the peers' environments too, so it needs only numpy.

A process obeys one JSON line on stdin at a time, and answers with one line on stdout.
"""

import ctypes
import gc
import hashlib
import json
import os
import sys
import time

import numpy as np

# Deltas are uniform in [-1, 1] and repeat with this period, so that making and checking 250 MB is quick.
# It is prime, so no two chunks or blocks of any system hold the same values.
PERIOD = 250_007
NOISE = np.random.default_rng(0).uniform(-1, 1, PERIOD).astype(np.float32)
SAMPLES = 2048


def delta(rank, number, count):
    """One period of what a worker adds in round `number`."""
    start = int(np.random.default_rng([rank, number]).integers(PERIOD))
    return NOISE.take(np.arange(start, start + min(count, PERIOD)), mode="wrap")


def periods(array):
    return (array[start : start + PERIOD] for start in range(0, len(array), PERIOD))


class Worker:
    """One host's part in a round. A system supplies `join`, `average` and `leave`."""

    # Whether deltas add up over the rounds, or each round starts from zero.
    accumulates = False

    def open(self, rank, hosts, count, **settings):
        self.rank, self.hosts = rank, hosts
        self.values = np.zeros(count, np.float32)
        self.join(**settings)

    def prepare(self, number):
        fresh = delta(self.rank, number, len(self.values))
        for part in periods(self.values):
            if self.accumulates:
                part += fresh[: len(part)]
            else:
                part[:] = fresh[: len(part)]

    def go(self, start):
        # All hosts share one kernel, and so one monotonic clock.
        time.sleep(max(0, start - time.monotonic()))
        self.average()
        return time.monotonic()

    def check(self, numbers):
        """Compares every value with the float64 mean of the deltas, summed over these rounds."""
        count = len(self.values)
        truth = np.zeros(min(count, PERIOD))
        for number in numbers:
            for rank in range(self.hosts):
                truth += delta(rank, number, count)
        truth /= self.hosts
        shared = self.shared_values()
        errors = [
            np.abs(part - expected[: len(part)]).max()
            for own, common in zip(periods(self.values), periods(shared), strict=True)
            for part, expected in [(common, truth), (own, common)]
        ]
        sample = np.linspace(0, count - 1, min(count, SAMPLES)).astype(int)
        return {
            "error": float(np.max(errors)),
            "digest": hashlib.sha256(shared).hexdigest()[:16],
            "drift": (self.values[sample] - truth[sample % PERIOD]).tolist(),
        }

    def shared_values(self):
        """What all workers should agree on."""
        return self.values

    def timers(self):
        return {}

    def close(self):
        self.leave()
        del self.values
        release_memory()


def release_memory():
    """Keeps one measurement's garbage out of the next one's peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def obey(member):
    # Whatever a library prints must not be taken for an answer.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        print(os.getpid(), file=answers, flush=True)
        for line in sys.stdin:
            verb, arguments = json.loads(line)
            print(json.dumps(getattr(member, verb)(**arguments)), file=answers, flush=True)
