"""A broker's `Disk`: the real store, written on simulated time, and what a power cut leaves of it."""

import os
from functools import partial


class Disk:
    def __init__(self, process, store):
        self._process, self._store = process, store
        self._soon = partial(process.soon, "disk")
        self.id, self.segment = store.id, store.segment
        self._tasks = []  # (work, done); no work means a sync
        self._busy = False
        self._durable_bytes = os.path.getsize(self._journal())

    def append(self, record, done=None, cached=False):
        self._add(partial(self._store.append, record, cached), done)

    def sync(self, done):
        self._add(None, done)

    def uncache(self):
        pass

    def rotate(self):
        self.segment += 1
        self._add(self._rotate, None)

    def save(self, checkpoint, keep_from, done):
        self._save(partial(self._store.save, checkpoint, keep_from), "checkpoint", done)

    def save_slice(self, part, arrays, done):
        self._save(partial(self._store.save_slice, part, arrays), "slice", done)

    def _save(self, work, event, done):
        def write():
            work()
            self._process.clock.fired[event] += 1
            self._soon(done)

        self.sync(partial(self._soon, write))

    def _journal(self):
        return f"{self._store.directory}/journal-{self._store.segment:010}"

    def _rotate(self):
        self._store.rotate()
        self._durable_bytes = os.path.getsize(self._journal())

    def _add(self, work, done):
        self._tasks.append((work, done))
        if not self._busy:
            self._busy = True
            self._soon(self._write)

    def _write(self):
        """Tasks that have queued up share one sync, and a crash can come between the two."""
        syncs = [at for at, (work, _) in enumerate(self._tasks) if work is None]
        count = syncs[-1] + 1 if syncs else len(self._tasks)
        batch, self._tasks = self._tasks[:count], self._tasks[count:]
        callbacks = []
        for work, done in batch:
            result = work() if work else None
            if done:
                callbacks.append(partial(done, result) if work else done)
        self._soon(partial(self._finish, bool(syncs), callbacks))

    def _finish(self, sync, callbacks):
        if sync:
            self._durable_bytes = os.path.getsize(self._journal())
            self._store.sync()
        for callback in callbacks:
            self._process.enter(callback)
        self._busy = bool(self._tasks)
        if self._busy:
            self._soon(self._write)

    def crash(self, power_cut):
        """Queued tasks are lost. A power cut also drops or tears what was written but not synced."""
        clock, path = self._process.clock, self._journal()
        durable, written = self._durable_bytes, os.path.getsize(path)
        self._store.close()
        os.truncate(path, written)  # closing adds a seal, which a crash would not
        if not power_cut or written == durable:
            return
        damage = clock.random.choice(["dropped write", "torn write", "hole in a write"])
        clock.fired[damage] += 1
        at = clock.random.randrange(durable, written)
        if damage == "hole in a write":
            with open(path, "r+b") as file:
                file.seek(at)
                file.write(bytes(min(16, written - at)))
        else:
            os.truncate(path, at if damage == "torn write" else durable)
