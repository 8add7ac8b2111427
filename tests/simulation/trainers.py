"""The users of `join`, who sync in fragments or under `auto`. All behind `join` is the real thing."""

from contextlib import suppress
from functools import partial

import numpy as np

from syncline import join
from syncline.protocol.messages import Form

from .history import require
from .programs import STATE, Trained, drawn
from .referee import Intent
from .script import Interrupted, Script

_MOST_STEPS = 40  # while faults rage
_STEPS_AFTER_HEALING = 12
_UNCOUNTED = 1e-20  # the weight of a sync without steps


def drawn_ways(random, auto):
    """Arguments of `join`."""
    ways = {"auto": auto}
    if not auto or random.random() < 0.15:
        ways["every"] = random.choice([4, 4, 6, "400ms"])
    if not auto or random.random() < 0.15:
        ways["fragments"] = random.choice([1, 2, 3, 3, 4, 4])
    if random.random() < 0.15:
        ways["overlap"] = random.random() < 0.5
    return ways


class Trainer:
    def __init__(self, run, worker):
        self._run = run
        self._worker = worker
        self._referee = run.referee
        self._random = worker.clock.random
        self._fired = worker.clock.fired
        self._script = Script(run.world, worker, self._after_call)
        self._model = None  # from `join` until the ending begins
        self._is_half_landed = False  # or may be
        self._samples = 0
        self._samples_counted = 0
        self._samples_sent = {}  # by tensor: `_samples` when it last left

    def trainer(self):
        try:
            yield from self._script.play(self._main)
        except Interrupted:  # in `join` or `close`, so the script ends, and its launcher starts it again
            self._worker.kill()
            self._worker.clock.at(0, partial(self._run.start_worker, self._worker.name))

    def _main(self):
        random = self._random
        run = self._run
        if random.random() < 0.25:
            self._script.wait(random.uniform(0, 3))
        init = run.common_init if random.random() < 0.5 else run.other_init()
        self._referee.intend_values(init)
        arrays = {name: values.copy() for name, values in init.items()}
        ways = run.ways if random.random() < 0.75 else drawn_ways(random, random.random() < 0.3)
        # The seed's codec is `join`'s default. One that is named leaves `auto` no choice.
        options = {name: value for name, value in run.options.items() if name != "codec"}
        joined = join(arrays, broker="simulated", name=STATE, **ways, **options)
        try:
            self._fired["late joiner"] += joined.version > 1
            if random.random() < 0.6:  # out of step, as after rounds that it missed
                joined._pacer._index = random.randrange(joined._pacer._count)
            self._follow(joined._state, arrays)
            model = self._model
            self._train(joined, model)
            joined.close()
        finally:
            joined._leave()
        require(not model.has_unsent_steps, "a run closed with steps that it never sent")
        self._referee.synced(STATE, arrays, joined.version, 0, exact=True)
        self._referee.require_paid(STATE, self._state.inflight.sender)
        run.leaving(self._worker)

    def _train(self, joined, model):
        random = self._random
        seconds = random.choice([0.05, 0.05, 0.1, 0.6])
        for _ in range(random.randint(_MOST_STEPS // 3, _MOST_STEPS)):
            if self._run.faults.healed:
                break
            self._step(joined, model, seconds * random.uniform(0.8, 1.2) + 1.5 * (random.random() < 0.03))
        self._script.wait(max(0, self._run.faults.heal_at - self._worker.now()))
        for _ in range(random.randint(1, _STEPS_AFTER_HEALING)):
            self._step(joined, model, seconds)

    def _step(self, joined, model, seconds, samples=None):
        self._script.wait(seconds)
        model.train(drawn(self._run.numbers))
        self._samples += (samples := samples or self._random.randint(1, 9))
        try:
            joined.step(samples)
            if self._random.random() < 0.06:
                joined.sync()
                require(not model.has_unsent_steps, "`sync` left steps unsent")
        except Interrupted:
            self._is_half_landed = True
        if not self._is_half_landed:
            model.check(landed=not self._state.base.is_moving)

    def _after_call(self):
        if self._model and not self._state.base.is_moving:
            self._is_half_landed = False
            self._model.check()

    # Between `Run` and its state

    def _follow(self, state, arrays):
        self._state = state
        self._model = Trained(self._referee, state, arrays, joined=True)
        self._model.check(exact=True)
        for name in ("sync", "land", "finish"):
            setattr(state, name, partial(getattr(self, f"_{name}"), getattr(state, name)))

    def _sync(self, sync, arrays, weight, loss, **how):
        """The referee gets the weight as it should be, not as `Run` has it."""
        since = self._samples - min(self._samples_sent.get(name, 0) for name in arrays)
        intent = Intent(since or _UNCOUNTED, trained=self._model.trained, codec=how["codec"])
        intent.tensors = set(arrays)
        intent.samples = self._samples - self._samples_counted
        intent.indices = self._unsent_indices()
        seq = self._state.inflight.seq
        try:
            return (yield from sync(arrays, weight, self._referee.intend(intent), **how))
        finally:
            if self._state.inflight.seq != seq:
                self._samples_sent |= dict.fromkeys(arrays, self._samples)
                self._samples_counted = self._samples

    def _unsent_indices(self):
        return None

    def _land(self, land, arrays, only=None):
        is_partial = len(arrays) < len(self._model.arrays)
        self._fired["landing of some arrays"] += is_partial
        if only and not self._run.faults.healed and self._random.random() < 0.1:
            self._damage(arrays)
        yield from land(arrays, only)
        if self._state.base.is_moving:
            require(is_partial, "a landing that had all arrays did not end")
            self._fired["damage found in a fragment"] += 1

    def _damage(self, arrays):
        """As if an earlier patch had been rounded otherwise here, in a chunk that the next one changes."""
        replica = self._state.base._replica
        pieces = [piece for _, patch in replica._stash or [] for piece in patch.pieces]
        with suppress(IndexError):
            piece = self._random.choice([piece for piece in pieces if piece.form is Form.DELTA])
            error = np.zeros_like(replica.arrays[piece.tensor])
            error[piece.start] = 0.5
            replica.arrays[piece.tensor] = replica.arrays[piece.tensor] + error
            arrays[self._state.layout.tensors[piece.tensor].name].reshape(-1)[:] += error
            self._is_half_landed = True
            self._referee.damaged.add(self._state.inflight.sender)

    def _finish(self, finish, arrays, peers):
        self._model = None
        return finish(arrays, peers)
