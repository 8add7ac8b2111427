"""Finds the adapter for a model. A framework's is imported only when one of its models is met."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import isabstract
from typing import Any, TypeVar

from numpy.typing import NDArray

from ...protocol.errors import MismatchError, UsageError
from .arrays import is_a
from .base import Adapter, DictAdapter
from .bridge import Bridge
from .custom import ModelAdapter
from .tree import Tree, TreeAdapter

T = TypeVar("T")

_registered: dict[type, type[ModelAdapter]] = {Tree: TreeAdapter}


def register_adapter(kind: type, adapter: type[ModelAdapter]) -> None:
    """From now on, a model of the class `kind`, or of a subclass, is read and written by `adapter(model)`."""
    if not (isinstance(kind, type) and isinstance(adapter, type) and issubclass(adapter, ModelAdapter)):
        raise UsageError(
            "register_adapter takes a model's class and a subclass of syncline.ModelAdapter, "
            f"not {kind!r:.60} and {adapter!r:.60}."
        )
    if isabstract(adapter):
        missing = " and ".join(f"{name}()" for name in sorted(adapter.__abstractmethods__))
        raise UsageError(f"{adapter.__name__} cannot be an adapter until it defines {missing}.")
    _registered[kind] = adapter


def adapt(model: object) -> Adapter:
    if custom := _custom_class(model):
        return Bridge(_made(custom, model))
    if is_a(model, "torch.nn", "Module"):
        from .pytorch import TorchAdapter

        return TorchAdapter(model)
    if is_a(model, "sklearn.base", "BaseEstimator"):
        from .scikit import SklearnAdapter

        return SklearnAdapter(model)
    if isinstance(model, Mapping):
        return DictAdapter(model)
    raise UsageError(
        f"A {type(model).__name__} is not a model that syncline knows. Pass a dict of numpy arrays, "
        "a torch.nn.Module, a Keras, Flax NNX or MLX model, or a scikit-learn linear or MLP estimator. "
        "Hold a pytree in syncline.Tree, and give anything else an adapter with syncline.register_adapter."
    )


def _custom_class(model: object) -> type[ModelAdapter] | None:
    for kind in type(model).__mro__:
        if kind in _registered:
            return _registered[kind]
    if is_a(model, "keras", "Layer") and not _may_have_replicas(model):
        from .keras_layers import KerasAdapter

        return KerasAdapter
    if is_a(model, "flax.nnx", "Module"):
        from .flax_nnx import NnxAdapter

        return NnxAdapter
    if is_a(model, "mlx.nn", "Module"):
        from .mlx_modules import MlxAdapter

        return MlxAdapter
    return None


def _made(custom: type[ModelAdapter], model: object) -> ModelAdapter:
    try:
        adapter = custom(model)
    except TypeError as error:
        raise UsageError(f"{custom.__name__}(model) raised TypeError: {error}.") from error
    if not hasattr(adapter, "model"):
        raise UsageError(f"{custom.__name__}.__init__() must call super().__init__(model).")
    return adapter


def _may_have_replicas(model: object) -> bool:
    """Only PyTorch's adapter keeps the processes of a group in step."""
    if not is_a(model, "torch.nn", "Module"):
        return False
    distributed = sys.modules["torch"].distributed
    return bool(
        distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )


def with_adapter(model: object, use: Callable[[Adapter], T]) -> T:
    """A Keras model on PyTorch is a module too, and a state or a pattern may have that module's names."""
    adapter = adapt(model)
    try:
        return use(adapter)
    except (MismatchError, UsageError):
        if (
            isinstance(adapter, Bridge)
            and is_a(model, "keras", "Layer")
            and is_a(model, "torch.nn", "Module")
        ):
            from .pytorch import TorchAdapter

            with suppress(MismatchError, UsageError):
                if model.weights:  # type: ignore[attr-defined]
                    return use(TorchAdapter(model))
        raise


def load_into(snapshot: Mapping[str, NDArray[Any]], model: object) -> None:
    """Copy a snapshot into a model, in place."""
    with_adapter(model, lambda adapter: adapter.load(snapshot))
