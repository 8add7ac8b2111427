"""Makes optimizers start anew. After a divergence, Adam's second moment would stall it for 50,000 steps."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from .base import Adapter
from .bridge import Bridge
from .holdings import is_optimizer
from .optimizers import Copies
from .states import BridgedState

_DEEPEST = 3  # wrappers around an optimizer


class Moments:
    """Of optimizers that keep a dict for each parameter in `state`, as PyTorch's do, and of bridged ones."""

    def __init__(self, optimizers: Sequence[object], adapter: Adapter) -> None:
        self._adapter = adapter
        known = [*optimizers, *(adapter.optimizers if isinstance(adapter, Bridge) else ())]
        self._bridged = {each for each in known if isinstance(each, BridgedState)}
        self._optimizers = [each for optimizer in optimizers for each in _with_state(optimizer, _DEEPEST)]
        # These make their state in a step, so they can make it again. Adagrad makes its own at once.
        self._lazy = {id(optimizer) for optimizer in self._optimizers if not optimizer.state}

    def clear(self, copies: Copies) -> bool:
        """The copies of the weights become the weights. Returns whether there were moments to clear."""
        operations = self._adapter.operations
        found = copies.look()
        for optimizer in self._optimizers:
            if id(optimizer) in self._lazy:
                optimizer.state.clear()
            else:
                for parameter, own in optimizer.state.items():
                    self._zero(parameter, own)
        for copy, _, weight in found:
            operations.assign(copy, weight.reshape(copy.shape))
        for state in self._bridged:
            state.clear()
        return self._adapter.clear_moments() or bool(self._optimizers or self._bridged)

    def _zero(self, parameter: Any, own: Any) -> None:
        operations = self._adapter.operations
        for name, value in own.items() if isinstance(own, MutableMapping) else ():
            if not operations.is_tensor(value):
                own[name] = 0 if name == "step" else value
            elif name == "step":
                value[...] = 0
            elif (
                value.shape == getattr(parameter, "shape", None)
                and (floats := operations.floats(value)) is not None
            ):
                floats[...] = 0


def _with_state(optimizer: Any, depth: int) -> Iterator[Any]:
    if isinstance(getattr(optimizer, "state", None), MutableMapping) and hasattr(optimizer, "param_groups"):
        yield optimizer
    for inner in getattr(optimizer, "__dict__", {}).values() if depth else ():
        if is_optimizer(inner):
            yield from _with_state(inner, depth - 1)
