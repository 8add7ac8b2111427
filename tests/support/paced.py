"""Training loops under `auto` on the simulated clock: the real pacer and cores, with empty steps."""

import math

import numpy as np
from simulation.world import Worker

from syncline.nodes.training.pacer import Pacer
from syncline.nodes.worker.core import Model
from syncline.protocol.messages import Given, Occasion

TENSORS = 6
SHAPE = (64, 128)
MODEL_BYTES = 4 * TENSORS * math.prod(SHAPE)


class Loop(Worker):
    """It trains until `steps_left` runs out. Its attributes may be changed meanwhile."""

    def __init__(self, world, name, step_seconds=0.05, given=None, tiled=True, **options):
        super().__init__(world, name)
        self.step_seconds = step_seconds
        self.steps_left = math.inf
        self.pause = 0.0  # once, before the next step
        self.sync_work = 0.0  # the seconds that it reports for each sync
        self.steps = 0
        self.syncs = 0
        self.arrays = {f"w{index:02}": np.zeros(SHAPE, np.float32) for index in range(TENSORS)}
        self.pacer = Pacer(given or Given(), True, self.now())
        self.outcome = self.follow(self._train(Model(self.arrays, tiled=tiled), options))

    def _train(self, model, options):
        self.state = state = yield self.core.open("model", model, options, {"codec": "q4"})
        self.pacer.round_trip = yield self.core.round_trip()
        self.pacer.join(state.fragments.most, state.definition.tiled, state.base.version, self.now())
        noise = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
        unsent = 0
        while self.steps_left > 0:
            pause, self.pause = self.pause, 0.0
            yield self.step_seconds + pause
            self.steps += 1
            self.steps_left -= 1
            unsent += 1
            due = self.pacer.step(self.now(), state.base.arrived_at)
            if due or state.base.can_land:
                yield from self._land()
            if due:
                self.arrays["w00"] += noise
                yield from self._push(unsent)
                unsent = 0
        yield from self._land()
        yield state.finish(self.arrays, 0)

    def _land(self):
        began = self.now()
        if self.state.base.is_moving:
            yield self.state.land(self.arrays)
        self.pacer.spent(self.now() - began, self.now() - began)

    def _push(self, samples):
        state = self.state
        self.pacer.follow(state.inflight.plan, state.base.version)
        turn = self.pacer.turn(Occasion.DUE)
        transit = max(0.0, state.base.arrived_at - state.base.sent_at)
        pace = self.pacer.pace(turn, samples, state.inflight.seq, transit, self.now())
        how = {"fragment": turn.fragment, "codec": turn.codec, "pace": pace}
        yield state.sync(self.arrays, samples, overlap=True, drop_if_stale=True, **how)
        self.syncs += 1
        self.pacer.spent(self.sync_work, 0.0)
        if not turn.overlap:
            yield from self._land()
        self.pacer.left(self.now())
