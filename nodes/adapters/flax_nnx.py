"""Flax NNX modules and optimizers. Their variables stay the same objects, and get new arrays."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from numpy.typing import NDArray

from .arrays import is_array
from .base import Adapter, Arrays
from .custom import ModelAdapter, TensorRole
from .optax_states import OptaxState
from .pytree import joined, named_leaves, with_values

_OWN = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.OptState, nnx.metrics.MetricState)


class NnxAdapter(ModelAdapter):
    is_network = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._roles: dict[str, TensorRole] = {}

    def tensors(self) -> Mapping[str, Any]:
        tensors: dict[str, Any] = {}
        for path, variable in _variables(self.model):
            arrays = _arrays(path, variable)
            self._roles |= dict.fromkeys(arrays, _role(variable))
            tensors |= arrays
        return tensors

    def assign(self, values: Mapping[str, NDArray[Any]]) -> None:
        for path, variable in _variables(self.model):
            if any(name in values for name in _arrays(path, variable)):
                new = with_values(_value(variable), values, joined("", path))
                if isinstance(variable.get_raw_value(), jax.Ref):
                    variable.get_raw_value()[...] = new
                else:
                    variable.set_raw_value(new)

    def role(self, name: str) -> TensorRole:
        return self._roles[name]


class NnxState(OptaxState):
    """An `nnx.Optimizer`, or another object with variables, such as `nnx.Rngs`."""

    def __init__(self, thing: Any, adapter: Adapter) -> None:
        super().__init__(thing, adapter)
        self.is_optimizer = isinstance(thing, nnx.Optimizer)
        self._variables = NnxAdapter(thing)
        self._untrained: set[str] = set()
        if self.is_optimizer and isinstance(adapter.model, nnx.Module):
            self._untrained = _left_out(thing.wrt, adapter.model)

    def tree(self) -> Any:
        return self.thing.opt_state

    def leaves(self) -> Mapping[str, Any]:
        leaves = self._variables.tensors()
        # A ModelAndOptimizer holds the model too.
        return {n: leaf for n, leaf in leaves.items() if not (self.is_optimizer and n.startswith("model."))}

    def put(self, values: Arrays) -> None:
        self._variables.assign(values)

    def trains(self, name: str) -> bool:
        return name not in self._untrained


def _left_out(wrt: Any, model: Any) -> set[str]:
    """NNX has no frozen parameters but these. A filter that takes nothing is about some part's paths."""
    takes = nnx.filterlib.to_predicate(wrt)
    variables = _variables(model)
    left = [(path, variable) for path, variable in variables if not takes(path, variable)]
    return {name for each in left for name in _arrays(*each)} if len(left) < len(variables) else set()


def _variables(node: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """One that is shared comes once."""
    return [(path, each) for path, each in nnx.iter_graph(node, graph=True) if isinstance(each, nnx.Variable)]


def _value(variable: Any) -> Any:
    """Without the variable's hooks, whose work would otherwise be stored at each sync."""
    raw = variable.get_raw_value()
    return raw[...] if isinstance(raw, jax.Ref) else raw


def _arrays(path: tuple[Any, ...], variable: Any) -> dict[str, Any]:
    return {
        name: leaf
        for name, leaf in named_leaves(_value(variable), joined("", path)).items()
        if is_array(leaf)
    }


def _role(variable: Any) -> TensorRole:
    return "weight" if isinstance(variable, nnx.Param) else "own" if isinstance(variable, _OWN) else "buffer"
