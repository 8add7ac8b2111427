"""The optimizers of this process that `join` was not given."""

import weakref
from collections.abc import Iterator, Sequence

from ...adapters.base import Adapter
from ...adapters.holdings import Holdings
from ...adapters.instances import instances, subclasses
from ...adapters.operations import Sample
from ...adapters.optimizers import holds_copies, minimizes_in_a_step, sample_weights


class OtherOptimizers:
    """The process is searched once. If `join` was given no optimizer, that is at the first step.

    A copy is plainest to see then. Later it may lie far from the weights, and still pull them back.
    """

    def __init__(self, adapter: Adapter, given: Sequence[object]) -> None:
        self._adapter = adapter
        self._given = given
        self._joined: dict[str, Sample] = {}
        self._found: list[weakref.ref[object]] | None = None
        self.first_holder: str | None = None  # the class of one that held a copy at the first step
        self.wants_step = not given

    def note_joined(self) -> None:
        if self.wants_step:
            self._joined = sample_weights(self._adapter)

    def step(self) -> None:
        self.wants_step = False  # first, so that later steps do not repeat a search that was interrupted
        self.first_holder = self.holder()
        self._joined = {}

    def holder(self) -> str | None:
        """The class of one that holds a copy of the weights now."""
        adapter = self._adapter
        for other in self._alive():
            if not minimizes_in_a_step(other, adapter) and holds_copies(other, adapter, self._joined):
                return type(other).__name__
        return None

    def any_minimizes_in_a_step(self) -> bool:
        """Of these and the given ones."""
        return any(minimizes_in_a_step(each, self._adapter) for each in (*self._given, *self._alive()))

    def of_the_model(self) -> list[object]:
        tensors = self._adapter.tensors()
        return [each for each in self._alive() if Holdings([each], tensors, self._adapter.operations).order]

    def _alive(self) -> Iterator[object]:
        if self._found is None:
            self._found = [
                weakref.ref(each)
                for each in instances([kind for kind in subclasses([object]) if _is_optimizer_class(kind)])
                if type(each).__weakrefoffset__ and not any(each is given for given in self._given)
            ]
        return (other for reference in self._found if (other := reference()) is not None)


def _is_optimizer_class(kind: type) -> bool:
    # Not hasattr, which would run a metaclass's code.
    bases = kind.__mro__
    return any("step" in vars(base) for base in bases) and any("zero_grad" in vars(base) for base in bases)
