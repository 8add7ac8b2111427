"""A module's tensors by name, and the wrappers in it and around it."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .instances import instances, subclasses
from .torch_tensors import Tensors

# (module, class, attribute that holds the wrapped model). None is imported here: that takes seconds.
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def modules_of(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Every module but the wrappers, with the prefix of its tensors' names."""
    # Wrappers are known by class, not by name: a real child called `module` keeps its name.
    wrappers = [(_loaded(path, name), attribute) for path, name, attribute in _WRAPPERS]

    def beneath(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
        for wrapper, attribute in wrappers:
            if isinstance(module, wrapper):
                yield from beneath(getattr(module, attribute), prefix)
                return
        yield prefix, module
        for name, child in module._modules.items():
            if child is not None:
                yield from beneath(child, f"{prefix}{name}.")

    return list(beneath(model, ""))


def tensors_of(model: torch.nn.Module) -> tuple[Tensors, set[str]]:
    """Parameters and persistent buffers by their unwrapped names, and which of them are buffers."""
    tensors: Tensors = {}
    buffers: set[str] = set()
    for prefix, module in modules_of(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                tensors[prefix + name] = buffer
                buffers.add(prefix + name)
    return tensors, buffers


def declared_names(model: torch.nn.Module) -> list[str]:
    """With those of tensors that are None for now, or not persistent."""
    return [
        prefix + name
        for prefix, module in modules_of(model)
        for table in (module._parameters, module._buffers)
        for name, _ in table.items()  # a scripted module's tables have no __iter__
    ]


def ignored_by_ddp(model: torch.nn.Module) -> set[int]:
    """The ids of the tensors on DistributedDataParallel's list of names to ignore."""
    ignored = set()
    for module in model.modules():
        if names := {name.lstrip(".") for name in vars(module).get("_ddp_params_and_buffers_to_ignore", ())}:
            named = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            ignored |= {id(tensor) for name, tensor in named if name in names}
    return ignored


def unshaped_buffers(model: torch.nn.Module) -> set[str]:
    """Those of quantization observers that get their shapes from the first forward pass."""
    return {
        prefix + name
        for prefix, module in modules_of(model)
        if hasattr(type(module), "calculate_qparams") and any(not part.numel() for part in module.buffers())
        for name, _ in module.named_buffers()
    }


def parallel_wrappers(model: torch.nn.Module) -> list[Any]:
    """The DDP and FSDP wrappers that train any of the model's parameters, innermost last."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    classes = tuple(filter(None, (torch.nn.parallel.DistributedDataParallel, _fsdp())))
    if inside := [module for module in model.modules() if isinstance(module, classes)]:
        return inside
    # A module does not know what wraps it. Replicas must all find the same, so dead wrappers go first.
    gc.collect()
    own = set(map(id, model.modules()))
    wrappers = instances(subclasses(classes))
    return [wrapper for wrapper in wrappers if not own.isdisjoint(map(id, wrapper.modules()))]


def is_sharded(wrapper: Any) -> bool:
    return isinstance(wrapper, _fsdp()) and wrapper.sharding_strategy.name != "NO_SHARD"


def _fsdp() -> Any:
    return _loaded("torch.distributed.fsdp", "FullyShardedDataParallel")


def _loaded(path: str, name: str) -> Any:
    """The class, or no class at all if its module was never imported."""
    return getattr(sys.modules.get(path), name, ())
