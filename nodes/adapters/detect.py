"""Finds the adapter for a model."""

import sys
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ...protocol.errors import UsageError
from .base import Adapter, DictAdapter


def adapt(model: object) -> Adapter:
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from .pytorch import TorchAdapter

        return TorchAdapter(model)
    if "sklearn.base" in sys.modules and isinstance(model, sys.modules["sklearn.base"].BaseEstimator):
        from .scikit import SklearnAdapter

        return SklearnAdapter(model)
    if isinstance(model, Mapping):
        return DictAdapter(model)
    raise UsageError(
        f"A {type(model).__name__} is not a model that syncline knows. Pass a dict of numpy arrays, "
        "a torch.nn.Module, or a scikit-learn linear or MLP estimator."
    )


def load_into(snapshot: Mapping[str, NDArray[Any]], model: object) -> None:
    """Copy a snapshot into a model, in place."""
    adapt(model).load(snapshot)
