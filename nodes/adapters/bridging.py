"""Finds the `BridgedState` for an optimizer, or an object to keep, that is not PyTorch's."""

from ...protocol.errors import UsageError
from .arrays import is_a
from .base import Adapter
from .bridge import Bridge
from .states import BridgedState
from .tree import Tree, TreeAdapter, TreeState


def bridged(thing: object, adapter: Adapter, is_optimizer: bool) -> object:
    """Anything else is returned as it is. An optimizer then follows the model's syncs."""
    state = _state_of(thing, adapter, is_optimizer)
    if state and state.is_optimizer and isinstance(adapter, Bridge):
        adapter.optimizers.append(state)
    return state or thing


def is_within(optimizer: object, adapter: Adapter) -> bool:
    """As in `join(tree, tree)`. Clearing all of such an optimizer would clear the weights."""
    return isinstance(optimizer, Tree) and optimizer is adapter.model


def optimizers_within(adapter: Adapter) -> list[object]:
    """A tree such as Flax's `TrainState` holds its optimizer's state beside the weights."""
    if (
        isinstance(adapter, Bridge)
        and isinstance(adapter.custom, TreeAdapter)
        and adapter.custom.optimizers_leaves
    ):
        state = TreeState(adapter.model, adapter, True, adapter.custom.optimizers_leaves)
        adapter.optimizers.append(state)
        return [state]
    return []


def _state_of(thing: object, adapter: Adapter, is_optimizer: bool) -> BridgedState | None:
    if hasattr(type(thing), "state_dict"):
        return None
    if isinstance(thing, Tree):
        if thing is adapter.model:
            raise UsageError("keep= has the model's own Tree. Hold what is to be kept in another Tree.")
        return TreeState(thing, adapter, is_optimizer)
    # Beside a PyTorch module, a moving average is found and moved like any other copy.
    if is_a(thing, "keras", "Optimizer") and (isinstance(adapter, Bridge) or not vars(thing).get("use_ema")):
        from .keras_layers import KerasState

        return KerasState(thing, adapter)
    if is_a(thing, "flax.nnx", "Pytree"):
        from .flax_nnx import NnxState

        return NnxState(thing, adapter)
    if is_a(thing, "mlx.optimizers", "Optimizer"):
        from .mlx_modules import MlxState

        return MlxState(thing, adapter)
    return None
