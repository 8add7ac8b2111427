"""What optax's states are, judged by the names of their classes and fields."""

import re
import sys
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from .arrays import dtype_name, is_array
from .pytree import jax_name
from .states import BridgedState, is_setting

_KINDS = {
    "ScaleByAdamState": "Adam",
    "ScaleByRmsState": "RMSprop",
    "ScaleByRssState": "Adagrad",
    "FactoredState": "Adafactor",
}
# Momentum, schedules, clipping and wrappers, which leave an optimizer what it is.
_NEUTRAL = re.compile(
    r"(Empty|Trace|Ema|ScaleBySchedule|WrappedSchedule|WeightDecaySchedule|Inject\w+|Masked|MultiSteps|"
    r"Partition|MultiTransform|ApplyIfFinite|ZeroNans)State"
)


def _is_state(node: object) -> bool:
    kind = type(node)
    return kind.__module__.startswith("optax.") and kind.__name__.endswith("State")


def optax_places(tree: Any) -> list[str]:
    """The names of the outermost optax states in a tree. That of the whole tree is empty."""
    if "optax" not in sys.modules:
        return []
    nodes = sys.modules["jax"].tree_util.tree_leaves_with_path(tree, is_leaf=_is_state)
    return [jax_name("", path) if path else "" for path, node in nodes if _is_state(node)]


def _class_names(tree: Any) -> set[str]:
    names = set()

    def note(node: object) -> bool:
        if _is_state(node):
            names.add(type(node).__name__)
        return False

    if "optax" in sys.modules:
        sys.modules["jax"].tree_util.tree_leaves(tree, is_leaf=note)
    return names


class OptaxState(BridgedState):
    """A state that is written by hand is treated alike, as far as its names allow."""

    @abstractmethod
    def tree(self) -> Any:
        """That holds the optax states."""

    @property
    def kind(self) -> str:
        if not (self.is_optimizer and (names := _class_names(self.tree()))):
            return super().kind
        kinds = {_KINDS.get(name, name) for name in names if not _NEUTRAL.fullmatch(name)}
        return min(kinds - set(_KINDS.values()) or kinds, default="SGD")

    def first_values(self) -> Mapping[str, float]:
        leaves = self.leaves()
        # Most scalars are settings or counts, but a scalar weight has scalar moments.
        scalars = {_last(name) for name, tensor in self._adapter.tensors().items() if not tensor.shape}
        moments = [
            name
            for name, leaf in leaves.items()
            if is_array(leaf) and re.match("b?float|complex", dtype_name(leaf)) and not is_setting(name)
            if leaf.shape or _last(name) in {*scalars, "mu", "nu"}
        ]
        # A count beside a second moment corrects its bias. Any other drives a schedule.
        counts = [
            name
            for name in leaves
            if _last(name) == "count"
            and any(re.match(rf"{re.escape(name.removesuffix('count'))}(nu|v)\b", each) for each in moments)
        ]
        return dict.fromkeys([*moments, *counts], 0)

    def copies(self) -> Mapping[str, str]:
        """A schedule-free optimizer's `z`, which has the form of the weights or of a part of them."""
        leaves = self.leaves()
        copies = {}
        for z in (name.removesuffix("weight_sum") + "z" for name in leaves if _last(name) == "weight_sum"):
            for name in leaves:
                if f"{name}.".startswith(f"{z}."):
                    ending = name.removeprefix(z) or ".value"
                    if weights := [each for each in self._adapter.weights if f".{each}".endswith(ending)]:
                        copies[name] = min(weights, key=len)
        return copies


def _last(name: str) -> str:
    return name.rpartition(".")[2]
