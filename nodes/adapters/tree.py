"""`Tree`: a holder for a pytree, whose arrays cannot be changed in place."""

from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any

from numpy.typing import NDArray

from ...protocol.errors import UsageError
from .arrays import dtype_name, is_array, is_typed_key
from .base import Adapter, Arrays
from .custom import ModelAdapter, TensorRole
from .optax_states import OptaxState, optax_places
from .pytree import named_leaves, with_values
from .selection import Selection

_LAYERS_LEAVES = ("kernel", "weight", "embedding")  # as Flax, Equinox and MLX call them


class Tree:
    """Holds a pytree for `join`, which reads and replaces `value`. So take `value` afresh at each step.

    `buffers` names leaves that are averaged by value, as those under `batch_stats` are. `frozen` names
    leaves that are not trained, and need not travel.
    """

    value: Any = None

    def __init__(self, value: Any, *, buffers: Iterable[str] = (), frozen: Iterable[str] = ()) -> None:
        self.value = value
        self._buffers = Selection("buffers", buffers)
        self._frozen = Selection("frozen", frozen)


class TreeAdapter(ModelAdapter):
    def __init__(self, model: Tree) -> None:
        super().__init__(model)
        leaves = named_leaves(model.value)
        for name, leaf in leaves.items():
            _refuse_hidden_arrays(name, leaf)
        names = [name for name, leaf in leaves.items() if is_array(leaf)]
        self._buffers = model._buffers.among(names)
        self._frozen = model._frozen.among(names)
        self._keys: set[str] = set()
        self.optimizers_leaves = _optimizers_leaves(model.value, leaves)
        self.is_network = any(name.rpartition(".")[2] in _LAYERS_LEAVES for name in names)

    def tensors(self) -> Mapping[str, Any]:
        arrays = {name: leaf for name, leaf in named_leaves(self.model.value).items() if is_array(leaf)}
        self._keys |= {name for name, array in arrays.items() if _is_key(array)}
        return arrays

    def assign(self, values: Mapping[str, NDArray[Any]]) -> None:
        self.model.value = with_values(self.model.value, values)

    def role(self, name: str) -> TensorRole:
        if name in self._frozen:
            return "frozen"
        if name in self._buffers:
            return "buffer"
        if name in self._keys or name in self.optimizers_leaves:
            return "own"
        return "buffer" if "batch_stats" in name.split(".") else "weight"


class TreeState(OptaxState):
    """A whole `Tree`, or `only` the optimizer's part of one that is the model too."""

    def __init__(
        self, tree: Tree, adapter: Adapter, is_optimizer: bool, only: set[str] | None = None
    ) -> None:
        super().__init__(tree, adapter)
        self.is_optimizer = is_optimizer or bool(optax_places(tree.value))
        self._only = only
        for name, leaf in named_leaves(tree.value).items():
            _refuse_hidden_arrays(name, leaf)

    def tree(self) -> Any:
        return self.thing.value

    def leaves(self) -> Mapping[str, Any]:
        return {
            name: leaf
            for name, leaf in named_leaves(self.thing.value).items()
            if (is_array(leaf) or isinstance(leaf, int | float))
            and (self._only is None or name in self._only)
        }

    def put(self, values: Arrays) -> None:
        self.thing.value = with_values(self.thing.value, values)


def _optimizers_leaves(tree: Any, leaves: Mapping[str, Any]) -> set[str]:
    """As in Flax's `TrainState`. Its `step` is a Python number until the first step."""
    places = tuple(f"{place}." for place in optax_places(tree))
    found = {name for name in leaves if name.startswith(places) or "opt_state" in name.split(".")}
    return found | {name for name in leaves if (places or found) and name.rpartition(".")[2] == "step"}


def _is_key(array: Any) -> bool:
    return is_typed_key(array) or (dtype_name(array) == "uint32" and tuple(array.shape[-1:]) == (2,))


def _refuse_hidden_arrays(name: str, leaf: Any) -> None:
    """Other leaves, such as functions and numbers, are left alone. These would be left out unnoticed."""
    is_foreign = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type | str)
    fields = getattr(leaf, "__dict__", {}) if is_dataclass(leaf) else {}
    if (is_foreign and not is_array(leaf)) or any(map(is_array, named_leaves(dict(fields)).values())):
        raise UsageError(
            f"The Tree's {name!r} is a {type(leaf).__name__}, which is neither an array of numpy, JAX or MLX "
            "nor a container that it can enter. Use dicts, lists and tuples, or register the class with JAX."
        )
