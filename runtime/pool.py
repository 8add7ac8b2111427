"""The threads that run kernels."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from .cores import usable_cores
from .lane import MOST_THREADS


class Pool:
    """Each thread takes the next job when it is free. A further thread starts only when jobs queue up."""

    def __init__(self) -> None:
        self._most = max(1, min(usable_cores() - 1, MOST_THREADS))  # one is for the sockets
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], None]) -> None:
        if len(self._threads) < self._most and not (self._threads and self._jobs.empty()):
            # Daemons, unlike an executor's threads, still serve a script that syncs while it exits.
            self._threads.append(threading.Thread(target=self._work, name="syncline-pool", daemon=True))
            self._threads[-1].start()
        self._jobs.put(job)

    def close(self) -> None:
        """Finish the jobs that were submitted."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._threads.clear()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # an idle thread must not keep the last job's arrays alive
