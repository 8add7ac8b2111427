"""Simulated time, and the processes that live in it. All chance comes from one seed."""

import heapq
import tempfile
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import count
from random import Random

from syncline.protocol import frames
from syncline.runtime.loan import in_memory
from syncline.runtime.stopwatch import Stopwatch


class Clock:
    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 0.0
        self.fired = Counter()  # faults, and rare paths that they led to
        self.paces = dict.fromkeys(("network", "disk", "job"), 0.001)
        self._events = []
        self._order = count()

    def moment(self, kind):
        """How long a hop, a disk write or a job takes: usually short, now and then long."""
        return self.paces[kind] * (0.1 + 3 * self.random.random() ** 4)

    def at(self, when, callback):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), callback))

    def run(self, seconds, until=lambda: False):
        """Let time pass. Returns whether `until` came true first."""
        deadline, events = self.now + seconds, self._events
        while not until():
            if not events or events[0][0] > deadline:
                self.now = deadline
                return False
            self.now, _, callback = heapq.heappop(events)
            callback()
        return True


class Process:
    """One life of a program: the `Host` of a core. A restart is a new process with the same name."""

    allocate = allocate_pages = staticmethod(frames.allocate)
    overflow = staticmethod(lambda: in_memory)
    one_blas_thread = staticmethod(nullcontext)
    temporary_file = staticmethod(tempfile.TemporaryFile)

    def __init__(self, name, clock, network, resting):
        self.name, self.clock, self.network = name, clock, network
        self.stopwatch = Stopwatch(self.now, resting)
        self.alive = True
        self._backlog = None  # a list while the process is frozen

    def now(self):
        return self.clock.now

    def unix_time(self):
        return 1.7e9 + self.clock.now

    def load_kernels(self, elements, itemsizes):
        pass  # the plain form gives the same bits

    def random_id(self):
        return self.clock.random.getrandbits(62) + 1

    def call_at(self, when, callback):
        self.clock.at(when, partial(self.enter, callback))

    def soon(self, kind, callback):
        self.call_at(self.clock.now + self.clock.moment(kind), callback)

    def enter(self, callback):
        if self._backlog is not None:
            self._backlog.append(callback)
        elif self.alive:
            callback()

    def run(self, job, wake):
        self.soon("job", lambda: job() and self.soon("job", wake))

    def dial(self, address, on_frame, on_hangup):
        return self.network.dial(self, address, on_frame, on_hangup)

    def is_here(self, address):
        return False

    def subscribe(self, address, on_hint):
        return self.network.subscribe(self, on_hint)

    def freeze(self, seconds):
        """As SIGSTOP and SIGCONT do."""
        if self._backlog is None:
            self._backlog = []
            self.clock.at(self.clock.now + seconds, self._thaw)

    def _thaw(self):
        backlog, self._backlog = self._backlog, None
        for callback in backlog:
            self.enter(callback)

    def kill(self, power_cut=False):
        self.alive = False
        self.network.bury(self, silently=power_cut)
