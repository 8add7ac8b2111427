"""What the simulated users do. Each is a generator for `Worker.follow`, and reports to the referee."""

import numpy as np

from syncline.nodes.worker.calls import Cancelled
from syncline.nodes.worker.core import _LAST_OUTAGE_SECONDS, Model
from syncline.protocol.errors import RefusedError
from syncline.protocol.rows import Rows

from .history import require
from .referee import Intent

STATE = "model"
TABLE_SHAPE = (7, 3)
NAMED_CODECS = ("n2", "n3", "q4", "q8")
_CALLS_AFTER_HEALING = 2


def drawn(numbers):
    return {
        "bias": numbers.normal(size=5).astype(np.float32),
        "count": numbers.integers(0, 3, 2),
        "head": numbers.normal(size=(3, 2)).astype(np.float32),
        "table": numbers.normal(size=TABLE_SHAPE),
        "w": numbers.normal(size=(4, 9)).astype(np.float32),
    }


def insisting(call):
    """Make a call again for as long as it is cancelled."""
    while True:
        try:
            return (yield call())
        except Cancelled:
            pass


class User:
    def __init__(self, run, worker):
        self._run, self._worker, self._core = run, worker, worker.core
        self._referee, self._random, self._numbers = run.referee, worker.clock.random, run.numbers
        self._fired = worker.clock.fired

    def _turns(self):
        """Yields a pause before each turn: a few while faults rage, and the last ones after that."""
        for _ in range(self._random.randint(3, 6)):
            if self._run.faults.healed:
                break
            yield self._random.choice([0, 0.05, 0.5, 1.5]) * self._random.random()
        for _ in range(_CALLS_AFTER_HEALING):
            yield max(0, self._run.faults.heal_at - self._worker.now())

    def _open(self):
        init = self._run.common_init if self._random.random() < 0.5 else self._run.other_init()
        self._referee.intend_values(init)
        return (yield from insisting(lambda: self._core.open(STATE, Model(init), self._run.options, {})))

    def _read(self, handle):
        at_least = self._referee.version(STATE)
        if self._random.random() < 0.6:
            self._referee.pulled(STATE, (yield from insisting(handle.pull)), at_least)
        else:
            rows = {"table": self._numbers.integers(0, TABLE_SHAPE[0], 4)}
            snapshot = yield from insisting(lambda: handle.pull_rows(rows))
            self._referee.pulled(STATE, snapshot, at_least, rows)
            self._fired["pull of rows"] += 1

    def _read_meanwhile(self, handle, readers):
        if self._random.random() < 0.25:
            readers.append(self._worker.follow(self._read(handle)))

    def _leave(self, handle, readers=()):
        while not all(reader.done for reader in readers):
            yield 0.1
        began = self._worker.now()
        yield self._core.close()
        if (
            not self._run.losses or self._worker.now() - began < _LAST_OUTAGE_SECONDS
        ):  # then it warns, and goes
            self._referee.require_paid(STATE, handle.inflight.sender)
        self._run.leaving(self._worker)

    def pusher(self):
        handle, readers = (yield from self._open()), []
        for pause in self._turns():
            yield pause
            self._read_meanwhile(handle, readers)
            yield from self._push(handle)
            if self._random.random() < 0.25:
                # Nobody keeps a copy of a published state, so it would not outlive a disk.
                is_shared = self._random.random() < 0.2 or self._run.losses
                yield from self._publish(STATE if is_shared else f"own/{self._worker.name}")
        yield from self._read(handle)
        yield from self._leave(handle, readers)

    def _push(self, handle):
        random, history = self._random, self._referee.states[STATE]
        delta = {name: values for name, values in drawn(self._numbers).items() if random.random() < 0.8}
        meant = np.zeros(history.size)
        if history.rule in ("sum", "mean") and random.random() < 0.4:
            delta["table"] = Rows(
                self._numbers.integers(0, TABLE_SHAPE[0], 4), self._numbers.normal(size=(4, 3))
            )
            self._fired["push of rows"] += 1
        for name, value in delta.items():
            if isinstance(value, Rows):
                np.add.at(meant[history.span(name)].reshape(TABLE_SHAPE), value.indices, value.values)
            else:
                meant[history.span(name)] = value.ravel()
        intent = Intent(random.uniform(1, 9), meant, poisoned="w" in delta and random.random() < 0.08)
        if intent.poisoned:
            delta["w"][-1, -1] = random.choice([np.nan, np.inf])
        try:
            version = yield handle.push(delta, intent.weight, self._referee.intend(intent))
        except Cancelled:
            pass
        except RefusedError as error:
            require(intent.poisoned and "'w'" in str(error), f"a good delta was refused: {error}")
        else:
            self._referee.acknowledged(intent, version)
        for value in delta.values():
            (value.values if isinstance(value, Rows) else value).fill(77)  # they are the caller's again

    def _publish(self, name):
        intent = self._referee.intend_values(values := drawn(self._numbers))
        try:
            self._referee.acknowledged(intent, (yield self._core.publish(name, values)))
            self._fired["publish"] += 1
        except Cancelled:
            pass
        known = {name: self._referee.version(name) for name in self._referee.states if name != STATE}
        fresh = yield from insisting(lambda: self._core.newer({}, "own/"))
        require(all(name in fresh for name in known if known[name] > 0), "newer missed a state")
        for name, snapshot in fresh.items():
            self._referee.pulled(name, snapshot, known.get(name, 0))

    def syncer(self):
        handle, readers = (yield from self._open()), []
        # As `join` does: a stale delta is dropped, and each sync lands before the next begins.
        joined, overlap = self._random.random() < 0.5, self._random.random() < 0.5
        model = Trained(self._referee, handle, drawn(self._numbers), joined)
        if joined:
            handle.base.track_remainder()
        yield from insisting(lambda: handle.load_base(model.arrays))
        model.check(exact=True)
        for pause in self._turns():
            yield pause
            model.train(drawn(self._numbers))
            self._read_meanwhile(handle, readers)
            landed = yield from self._sync(handle, model, overlap)
            if not landed and (joined or self._random.random() < 0.5):
                yield 0.2 * self._random.random()
                model.train(drawn(self._numbers))
                yield from insisting(lambda: handle.land(model.arrays))
                model.check()
        if joined:
            changed = yield handle.has_changed(model.arrays)
            require(changed == model.has_unsent_steps, "steps were taken for a remainder, or the reverse")
        if model.has_unsent_steps or handle.base.is_moving:
            yield from self._sync(handle, model, overlap=False)
        if joined or self._random.random() < 0.5:
            yield handle.finish(model.arrays, self._run.options["workers"])
            self._referee.synced(STATE, model.arrays, handle.base.version, 0, exact=True)
        yield from self._leave(handle, readers)

    def _sync(self, handle, model, overlap):
        """Returns whether it has landed."""
        is_lossy = not handle.settings.codec.lossless
        codec = self._random.choice(NAMED_CODECS) if is_lossy and self._random.random() < 0.3 else ""
        intent = Intent(self._random.uniform(1, 9), trained=model.trained, codec=codec)
        label = self._referee.intend(intent)
        try:
            yield handle.sync(
                model.arrays, intent.weight, label, overlap=overlap, drop_if_stale=model.joined, codec=codec
            )
        except Cancelled:
            return False
        landed = not overlap
        self._fired["sync with overlap" if overlap else "sync"] += 1
        dropped = model.check(landed, exact=landed and self._run.options["codec"] == "raw")
        if landed and not dropped:
            require(intent.version and intent.version <= handle.base.version, "a sync lost its delta")
        return landed

    def watcher(self):
        handle, version = (yield from insisting(lambda: self._core.observe(STATE))), -1
        while snapshot := (yield from insisting(lambda: handle.next_after(version))):  # noqa: B023
            self._referee.pulled(STATE, snapshot, version + 1)
            self._fired["watch"] += 1
            version = snapshot.version
            yield 2 * self._random.random()
        yield from self._leave(handle)


class Trained:
    """A syncing user's arrays. They must always be a version, plus the training that has not been sent."""

    def __init__(self, referee, handle, arrays, joined):
        self._referee, self._base, self.arrays, self.joined = referee, handle.base, arrays, joined
        self._sender = handle.inflight.sender
        self.trained, self._stale = np.zeros(referee.states[STATE].size), 0
        self._debt = referee.debt(STATE, self._sender)
        self._debt.is_reweighed = joined

    @property
    def has_unsent_steps(self):
        return (self.trained != self._debt.trained).any()

    def train(self, step):
        for name, values in step.items():
            self.arrays[name] += values
        self.trained = self.trained + self._referee.states[STATE].flat(step)

    def check(self, landed=True, exact=False):
        """Returns whether a stale delta has been dropped since the last check."""
        version, referee = self._base.version, self._referee
        dropped = landed and referee.stale[self._sender] > self._stale
        if dropped:
            self._stale = referee.stale[self._sender]
            self._debt.forgive(version, self.trained)
        referee.synced(
            STATE, self.arrays, version, self._debt.unsent(version, self.trained), exact or dropped
        )
        return dropped
