"""The thread that writes to disk, so that the broker's loop never waits for it."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from ...protocol.frames import Frame
from .disk import Checkpoint, Extent, KeptArrays, Slice
from .store import Store

Post = Callable[[Callable[[], None]], None]
_Task = tuple[Callable[[], Any] | None, Callable[..., None] | None]  # no work means a sync

_BATCH = 256
_UNCACHE_BYTES = 2 << 20


class Writer:
    """Runs tasks in order. Those that have queued up share one sync. After a failure it does nothing."""

    def __init__(
        self, post: Post, failed: Callable[[Exception], None], sync: Callable[[], None] | None = None
    ) -> None:
        self._post = post
        self._failed = failed
        self._sync = sync
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, work: Callable[[], Any] | None, done: Callable[..., None] | None) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="syncline-disk", daemon=True)
            self._thread.start()
        self._tasks.put((work, done))

    def close(self) -> None:
        if self._thread:
            self._tasks.put(None)
            self._thread.join()

    def _run(self) -> None:
        try:
            while self._run_batch():
                pass
        except Exception as error:
            self._post(partial(self._failed, error))

    def _run_batch(self) -> bool:
        callbacks: list[Callable[[], None]] = []
        batch = [self._tasks.get()]
        batch += [self._tasks.get() for _ in range(min(_BATCH, self._tasks.qsize()))]
        last_sync = max((at for at, task in enumerate(batch) if task and task[0] is None), default=-1)
        for at, (work, done) in enumerate(filter(None, batch)):
            result = work() if work else None
            if done:
                callbacks.append(done if result is None else partial(done, result))
            if at == last_sync and self._sync:
                self._sync()
                self._post(partial(_call_all, callbacks))
                callbacks = []
        if callbacks:
            self._post(partial(_call_all, callbacks))
        return None not in batch


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()


class ThreadedDisk:
    """A checkpoint has a thread of its own, so that commits go on while it is written."""

    def __init__(self, store: Store, post: Post, failed: Callable[[Exception], None]) -> None:
        self._store = store
        self.id = store.id
        self.segment = store.segment
        self._cached_bytes = 0
        self._journal = Writer(post, failed, store.sync)
        self._checkpoints = Writer(post, failed)

    def append(
        self, record: Frame, done: Callable[[Extent], None] | None = None, cached: bool = False
    ) -> None:
        self._cached_bytes += len(record)
        self._journal.add(partial(self._store.append, record, cached), done)

    def sync(self, done: Callable[[], None]) -> None:
        self._journal.add(None, done)

    def uncache(self) -> None:
        if self._cached_bytes >= _UNCACHE_BYTES:
            self._cached_bytes = 0
            self._journal.add(self._store.uncache, None)

    def rotate(self) -> None:
        self.segment += 1
        self._journal.add(self._store.rotate, None)

    def save(self, checkpoint: Checkpoint, keep_from: int, done: Callable[[], None]) -> None:
        self.sync(partial(self._checkpoints.add, partial(self._store.save, checkpoint, keep_from), done))

    def save_slice(self, part: Slice, arrays: KeptArrays, done: Callable[[], None]) -> None:
        self.sync(partial(self._checkpoints.add, partial(self._store.save_slice, part, arrays), done))

    def close(self) -> None:
        self._journal.close()
        self._checkpoints.close()
