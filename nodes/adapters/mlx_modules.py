"""MLX modules and optimizers. Their containers are changed in place, since `mx.compile` captures them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from .arrays import as_mlx, dtype_name, is_mlx, like
from .base import Arrays
from .custom import ModelAdapter, TensorRole
from .pytree import joined, map_leaves, named_leaves
from .states import BridgedState, is_setting

_STATISTICS = ("running_mean", "running_var")  # BatchNorm freezes them, and updates them itself


class MlxAdapter(ModelAdapter):
    is_network = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._trained: set[str] = set()

    def tensors(self) -> Mapping[str, Any]:
        self._trained = {name for name, _ in tree_flatten(self.model.trainable_parameters())}
        return {name: holder[key] for name, holder, key in _places(self.model, "", set())}

    def assign(self, values: Mapping[str, NDArray[Any]]) -> None:
        for name, holder, key in _places(self.model, "", set()):
            if name in values:
                holder[key] = like(holder[key], values[name])

    def role(self, name: str) -> TensorRole:
        # `unfreeze` on the whole model thaws the statistics too.
        if name.rpartition(".")[2] in _STATISTICS:
            return "buffer"
        return "weight" if name in self._trained else "frozen"


class MlxState(BridgedState):
    def leaves(self) -> Mapping[str, Any]:
        return {name: leaf for name, leaf in named_leaves(self.thing.state).items() if is_mlx(leaf)}

    def put(self, values: Arrays) -> None:
        state = self.thing.state
        _graft(state, map_leaves(state, lambda name, leaf: as_mlx(values[name]) if name in values else leaf))

    def first_values(self) -> Mapping[str, float]:
        leaves = self.leaves()
        first = {n: 0 for n, leaf in leaves.items() if "float" in dtype_name(leaf) and not is_setting(n)}
        # The step corrects Adam's bias, but it also drives the schedules.
        if not any(each._schedulers for each in getattr(self.thing, "optimizers", [self.thing])):
            first |= {name: 0 for name in leaves if name.rpartition(".")[2] == "step"}
        return first

    def structure(self) -> Any:
        return map_leaves(self.thing.state, lambda _, leaf: str(leaf.shape) if is_mlx(leaf) else leaf)

    def prepare(self, structure: Any) -> None:
        """It makes its moments at the first step, in the form of the gradients."""
        blank = map_leaves(structure, lambda _, leaf: _zeros(leaf) if isinstance(leaf, str) else leaf)
        _graft(self.thing.state, blank)


def _zeros(shape: str) -> Any:
    return mx.zeros([int(size) for size in re.findall(r"\d+", shape)])


def _places(holder: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each parameter's name, container and key. A module that is used twice comes once."""
    if id(holder) in seen:
        return
    seen.add(id(holder))
    for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(holder, nn.Module) and not holder.valid_parameter_filter(holder, key, item):
            continue
        if is_mlx(item):
            yield joined(name, [key]), holder, key
        elif isinstance(item, dict | list):
            yield from _places(item, joined(name, [key]), seen)


def _graft(old: Any, new: Any) -> Any:
    """`new`, in the containers of `old` where it has them."""
    if isinstance(old, dict) and isinstance(new, dict):
        old.update({key: _graft(old.get(key), item) for key, item in new.items()})
        return old
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old[:] = map(_graft, old, new)
        return old
    return new
