"""An optimizer, or another object to keep, that has named arrays but no `state_dict`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import to_numpy
from .base import Adapter, Arrays

_SETTING = re.compile(r"(^|[./])(learning_rate$|hyperparams\.)")


def is_setting(name: str) -> bool:
    """The script chooses it. It is no moment, and its new value wins over a saved one."""
    return bool(_SETTING.search(name))


class BridgedState(ABC):
    """Gives it what a PyTorch optimizer has: it is saved, starts anew, and its copies follow the weights."""

    __slots__ = ("_adapter", "thing")  # or the search for an optimizer's copies would enter the adapter

    is_optimizer = True

    def __init__(self, thing: Any, adapter: Adapter) -> None:
        self.thing = thing
        self._adapter = adapter

    @property
    def kind(self) -> str:
        """Such as "Adam"."""
        return type(self.thing).__name__

    @abstractmethod
    def leaves(self) -> Mapping[str, Any]:
        """Its arrays as they are now."""

    @abstractmethod
    def put(self, values: Arrays) -> None:
        """Replace some of them."""

    @abstractmethod
    def first_values(self) -> Mapping[str, float]:
        """What each moment is filled with to start anew. A schedule goes on."""

    def copies(self) -> Mapping[str, str]:
        """The leaves that are copies of weights, each with its weight's name."""
        return {}

    def trains(self, name: str) -> bool:
        """False if it is known to leave this weight alone."""
        return True

    def structure(self) -> Any:
        """What `prepare` needs."""
        return None

    def prepare(self, structure: Any) -> None:  # noqa: B027
        """Make the leaves that would otherwise come with the first step."""

    def state_dict(self) -> dict[str, Any]:
        """Laid out as PyTorch's. A copy is held as its distance from its weight, which may move on."""
        values = {name: to_numpy(leaf) for name, leaf in self.leaves().items()}
        for name, weight in self._copied_weights().items():
            values[name] = np.asarray(_wide(values[name]) - weight)
        settings = {name: values.pop(name) for name in list(values) if is_setting(name)}
        return {"state": values, "param_groups": [settings], "structure": self.structure()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.prepare(state["structure"])
        values = {**state["state"], **state["param_groups"][0]}
        ours = {name: to_numpy(leaf).shape for name, leaf in self.leaves().items()}
        theirs = {name: array.shape for name, array in values.items()}
        if differing := ours.items() ^ theirs.items():
            raise ValueError(f"its {min(differing)[0]!r} is new, is gone or has another shape")
        for name, weight in self._copied_weights().items():
            values[name] = np.asarray(values[name] + weight)
        self.put(values)

    def clear(self) -> None:
        leaves = self.leaves()
        first = {name: np.full_like(to_numpy(leaves[name]), n) for name, n in self.first_values().items()}
        self.put(first | {name: weight.copy() for name, weight in self._copied_weights().items()})

    def moved_copies(self, new_weights: Arrays) -> Arrays:
        """The model is about to get these. Returns the copies, as far from them as from its present ones."""
        if not (copies := {name: weight for name, weight in self.copies().items() if weight in new_weights}):
            return {}
        leaves = self.leaves()
        weights = self._adapter.tensors()
        return {
            name: np.asarray(_wide(leaves[name]) + (_wide(new_weights[weight]) - _wide(weights[weight])))
            for name, weight in copies.items()
        }

    def _copied_weights(self) -> Arrays:
        copies = self.copies()
        weights = self._adapter.tensors() if copies else {}
        return {name: _wide(weights[weight]) for name, weight in copies.items()}


def kind_of(optimizer: object) -> str:
    """A trainer may wrap the optimizer in one of its own."""
    if isinstance(optimizer, BridgedState):
        return optimizer.kind
    return type(getattr(optimizer, "optimizer", optimizer)).__name__


def _wide(tensor: Any) -> NDArray[Any]:
    values = to_numpy(tensor)
    return values.astype(np.float32) if values.itemsize < 4 else values
