"""The script's model, as a run lends it out and takes it back."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from ..adapters.base import Adapter, Arrays
from ..adapters.moments import Moments
from ..adapters.optimizers import Copies
from .checks.checks import Checks

log = logging.getLogger("syncline")

_MOMENTS_STAY = (
    "An optimizer's moments may still hold the steps that were undone, and stall it. syncline clears those "
    "of PyTorch and scikit-learn, and those of Keras, optax and MLX that join() is given. With any other "
    "optimizer, restart this worker."
)


class JoinedModel:
    """Whenever syncline moves the weights, the optimizers' copies move with them, and the checks see it.

    Every such move lies between `lend` and `take_back`. The first is the load at `join`.
    """

    def __init__(
        self, adapter: Adapter, optimizers: Sequence[object], arrays: Arrays, frozen: dict[str, str | None]
    ) -> None:
        self._adapter = adapter
        self.copies = Copies(optimizers, adapter)
        self._moments = Moments(optimizers, adapter)
        self._looks_left = Copies.FIRST_STEPS if optimizers else 0
        self.checks = Checks(adapter, arrays, frozen, self.copies)
        self._said_moments_stay = False
        self._is_seen = False  # in this visit
        self.wants_step = False  # a plain attribute, since every step reads it
        self.copies.hold(arrays)

    def note_joined(self, arrays: Arrays, version: int) -> None:
        self.copies.follow(afresh=True)
        self._adapter.note_moved(afresh=True)
        self.copies.note_joined()
        self._adapter.watch_loads()
        self.checks.note_joined(version)
        self._note_left(arrays)
        self._adapter.release()

    def step(self) -> None:
        """Needed only while `wants_step`."""
        if self._looks_left:
            self._looks_left -= 1
            self.copies.note_step()
        self.checks.step()
        self.wants_step = bool(self._looks_left) or self.checks.wants_step

    @contextmanager
    def visit(self) -> Iterator[None]:
        """The script does not run inside this, so one look at its model serves every `read` and `lend`."""
        self._is_seen = False
        try:
            yield
        finally:
            self._adapter.release()

    def read(self, steps: int, only: Collection[str] | None = None) -> Arrays:
        """For a call that leaves the arrays as they are. `steps` are all that the run has counted."""
        arrays = self._adapter.read(only, again=self._is_seen)
        if not self._is_seen:
            self.checks.found(arrays, steps)
            self._is_seen = True
        return arrays

    def lend(self, steps: int, only: Collection[str] | None = None) -> Arrays:
        arrays = self.read(steps, only)
        self.copies.hold(arrays)
        return arrays

    def take_back(self, arrays: Arrays, afresh: bool) -> None:
        """It is safe to repeat from any point. `afresh` says that the arrays were overwritten."""
        self._adapter.write()
        self.copies.follow(afresh)
        self._adapter.note_moved(afresh)
        self._note_left(arrays)

    def start_anew(self) -> None:
        """After a rollback, or the guard's refusal, has overwritten the weights."""
        moments, copies = self._moments, self.copies
        if not copies.optimizers and (found := self.checks.others.of_the_model()):
            moments, copies = Moments(found, self._adapter), Copies(found, self._adapter)
        if not (moments.clear(copies) or self._said_moments_stay):
            self._said_moments_stay = True
            log.warning(_MOMENTS_STAY)
        self._looks_left = Copies.FIRST_STEPS if self.copies.optimizers else 0
        self.wants_step = bool(self._looks_left) or self.checks.wants_step
        self.checks.forget_the_way()

    def _note_left(self, arrays: Arrays) -> None:
        self.checks.left(arrays)
        self.wants_step = bool(self._looks_left) or self.checks.wants_step
