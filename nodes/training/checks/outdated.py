"""Whether an optimizer's saved state brought an old copy of the weights into a run that has moved on.

Such a copy cannot be moved for the script: by the time it shows, a step has mixed it into the weights, and
what it was saved beside is unknown.
"""

import math

import numpy as np

from ...adapters.base import Adapter
from ...adapters.matching import SAMPLED
from ...adapters.operations import Sample, positions
from ...adapters.optimizers import Copies
from .history import norm

_STEPS = 3
_FACTOR = 4  # by which the first step must exceed the others
_TENSORS = 12

_OUTDATED = (
    "The optimizer holds an old copy of the weights, as after loading its saved state, and is rolling the "
    "shared model back to it. Save the model's state_dict() with the optimizer's and load both before "
    "join(), which moves the copy with the weights. If you do so already, start the optimizer anew."
)

Samples = dict[str, list[Sample]]  # of a weight, and then of its copies


class Outdated:
    """After one step, a sound copy lies about a step from where `join` left it, or left its weight."""

    def __init__(self, adapter: Adapter, copies: Copies) -> None:
        self._adapter = adapter
        self._copies = copies
        self._before: Samples = {}  # empty unless the first steps are being measured
        self._lengths: list[float] = []

    @property
    def wants_step(self) -> bool:
        return bool(self._before)

    def note_joined(self, version: int) -> None:
        if version and self._copies.optimizers:
            names = list(self._adapter.weights)
            self._before = self._sample([names[index] for index in positions(len(names), _TENSORS)], False)

    def note_moved(self) -> None:
        if self._before:
            self._before = self._sample(list(self._before), bool(self._lengths))

    @np.errstate(all="ignore")
    def step(self) -> str | None:
        now = self._sample(list(self._before), True)
        gaps = [
            min(norm(values - earlier) for earlier in self._before[name])
            for name, samples in now.items()
            if len(samples) > 1
            for values in samples
        ]
        self._lengths.append(math.hypot(*gaps))
        if len(self._lengths) < _STEPS:
            self._before = now
            return None
        self._before = {}
        return _OUTDATED if self._lengths[0] > _FACTOR * max(self._lengths[1:]) > 0 else None

    def _sample(self, names: list[str], with_named: bool) -> Samples:
        """What is only named as a copy has not followed `join`'s load, so it is no place to start from."""
        sample = self._adapter.operations.sample
        tensors = self._adapter.tensors()
        samples = {name: [sample(tensors[name], SAMPLED)] for name in names if name in tensors}
        for copy, name, _ in self._copies.look():
            if name in samples:
                samples[name].append(sample(copy, SAMPLED))
        for copy, name in self._copies.named() if with_named else ():
            if name in samples:
                weight = samples[name][0]
                values = sample(copy, SAMPLED)
                if values @ weight > -norm(values) * norm(weight) / 2:  # FTRL's `z` opposes the weights
                    samples[name].append(values)
        return samples
