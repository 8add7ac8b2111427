"""Notices when `load_state_dict` changes a module's weights. It costs a step and a sync nothing."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from .operations import Sample
from .torch_modules import modules_of
from .torch_tensors import TorchOperations, is_dense

_SAMPLED = 64


class Loads:
    """Jumps add up, so weights that are swapped out for an evaluation and back in count as unchanged."""

    def __init__(self, model: torch.nn.Module, names: Collection[str]) -> None:
        self._jumps: dict[str, Sample] = {}
        self._handles = []
        for prefix, module in modules_of(model):
            if own := [name for name, _ in module._parameters.items() if prefix + name in names]:
                hook = _LoadHook(self, module, prefix, own)
                self._handles.append(module._register_load_state_dict_pre_hook(hook))

    def note(self, name: str, old: torch.Tensor, new: object) -> None:
        if isinstance(new, torch.Tensor) and is_dense(new) and is_dense(old) and new.shape == old.shape:
            sample = TorchOperations().sample
            jump = sample(new.to(old.dtype), _SAMPLED) - sample(old, _SAMPLED)
            self._jumps[name] = self._jumps.get(name, 0) + jump

    def take(self) -> list[str]:
        """The names of the weights that loads have changed since the last call."""
        changed = [name for name, jump in self._jumps.items() if np.any(jump)]
        self._jumps.clear()
        return changed

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


class _LoadHook:
    __slots__ = ("_loads", "_module", "_names", "_prefix")

    def __init__(self, loads: Loads, module: torch.nn.Module, prefix: str, names: list[str]) -> None:
        self._loads = weakref.ref(loads)
        self._module = weakref.ref(module)
        self._prefix = prefix
        self._names = names

    def __call__(self, values: Mapping[str, Any], prefix: str, *_: object) -> None:
        if (loads := self._loads()) and (module := self._module()) is not None:
            for name, parameter in module._parameters.items():
                if name in self._names and parameter is not None:
                    loads.note(self._prefix + name, parameter, values.get(prefix + name))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or saved model gets a built-in that does nothing, and so loads without syncline.
        return getattr, ("", "format")
