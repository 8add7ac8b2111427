"""A `torch.nn.Module` as numpy arrays: views of its CPU tensors, and pinned copies of its CUDA tensors."""

import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ...protocol.errors import UsageError
from ...protocol.overlap import shared_memory_error
from .base import Adapter, Arrays, check_loadable, describe, retied_error

Tensors = dict[str, torch.Tensor]

_LARGEST_AVERAGED = 1e18
_HASHED_AT_ONCE = 1 << 22  # elements; bounds what is copied off a GPU for a fingerprint
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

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


class TorchAdapter(Adapter):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._names: list[str] = []  # those that travel
        self._frozen: list[str] = []
        self._on_device: Tensors = {}
        self._on_host: Tensors = {}
        self._ddp: Any = None

    def check(self) -> None:
        tensors, buffers = _tensors(self.model)
        owners: dict[object, str] = {}
        for name, tensor in tensors.items():
            _refuse_unusable(name, tensor)
            if not (_can_be_averaged(tensor) if name in buffers else tensor.requires_grad):
                self._frozen.append(name)
            elif (owner := owners.setdefault(_place(tensor), name)) != name:
                self.aliases[name] = owner
            else:
                self._names.append(name)
        if not self._names:
            raise UsageError(
                "The model has no trainable parameters. Set requires_grad on some before join()."
            )
        travelling = {name: _plain(tensors[name]) for name in self._names}
        for name, tensor in travelling.items():
            if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
                raise UsageError(
                    f"The model trains {name!r} as {describe(tensor)}. Use 16 bits or more, or freeze it."
                )
        _refuse_shared_memory(travelling)
        self.buffers = [
            name for name in self._names if name in buffers and travelling[name].is_floating_point()
        ]
        for module in self.model.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                self._ddp = module
                self.replicated = module.process_group.size() > 1

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        tensors, _ = _tensors(self.model)
        return {name: _fingerprint(tensors[name]) if check_frozen else None for name in self._frozen}

    def read(self) -> Arrays:
        tensors = self._travelling()
        self._on_device = {name: tensor for name, tensor in tensors.items() if tensor.device.type != "cpu"}
        if _layout(self._on_device) != _layout(self._on_host):
            self._on_host = _host_copies(self._on_device)
        _copy(self._on_device, self._on_host)
        return {name: _as_numpy(tensor) for name, tensor in (tensors | self._on_host).items()}

    def write(self) -> None:
        _copy({name: self._on_host[name] for name in self._on_device}, self._on_device)
        self._on_device = {}  # a model that is moved off the GPU must free it

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        tensors, buffers = _tensors(self.model)
        for name in values.keys() & tensors.keys():
            _refuse_unusable(name, tensors[name])
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad and name not in buffers]
        targets = {name: _plain(tensors[name]) for name in values if name in tensors}
        check_loadable(values, targets, trained)
        with torch.inference_mode():
            for name, value in values.items():
                targets[name].copy_(_as_tensor(value))

    def any_replica(self, *flags: bool) -> list[bool]:
        if not self.replicated:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=self._ddp.device)
        torch.distributed.all_reduce(votes, group=self._ddp.process_group)
        return [count > 0 for count in votes.tolist()]

    def _travelling(self) -> Tensors:
        tensors, _ = _tensors(self.model)
        known = {*self._names, *self.aliases}
        if gone := known - tensors.keys():
            raise UsageError(f"The model lost {min(gone)!r} after join(). Finish building it before join().")
        for name, tensor in tensors.items():
            if name not in known and isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                raise UsageError(
                    f"The model trains {name!r}, which was frozen or absent at join(), so it would never be "
                    "synced. Join while it requires gradients; freezing it afterwards is fine."
                )
        for name, owner in self.aliases.items():
            if _place(tensors[name]) != _place(tensors[owner]):
                raise retied_error(name, owner)
        travelling = {name: _plain(tensors[name]) for name in self._names}
        _refuse_shared_memory(travelling)
        return travelling


def _tensors(model: torch.nn.Module) -> tuple[Tensors, set[str]]:
    """Parameters and persistent buffers by their unwrapped names, and which of them are buffers."""
    tensors: Tensors = {}
    buffers: set[str] = set()
    for prefix, module in _modules(model, ""):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                tensors[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                tensors[prefix + name] = buffer
                buffers.add(prefix + name)
    return tensors, buffers


def _modules(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
    # Wrappers are known by class, not by name: a real child called `module` keeps its name.
    for path, wrapper, attribute in _WRAPPERS:
        if isinstance(module, getattr(sys.modules.get(path), wrapper, ())):
            yield from _modules(getattr(module, attribute), prefix)
            return
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(child, f"{prefix}{name}.")


def _refuse_unusable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"The model's {name!r} is lazy and has no shape yet. Run one forward pass first.")
    if tensor.is_meta:
        raise UsageError(f"The model's {name!r} is on the meta device and has no values. Load it first.")
    if hasattr(tensor, "device_mesh"):
        raise UsageError(f"The model's {name!r} is sharded across processes. A worker needs the whole model.")
    if tensor.layout != torch.strided and tensor.requires_grad:
        raise UsageError(f"The model trains {name!r} as a sparse tensor. Make it dense, or freeze it.")


def _can_be_averaged(buffer: torch.Tensor) -> bool:
    """False for constants such as attention masks of -inf, sparse graphs and expanded views."""
    if buffer.layout != torch.strided or buffer.is_quantized:
        return False
    if any(stride == 0 and size > 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True)):
        return not buffer.numel()
    values = _plain(buffer)
    if not values.is_floating_point() or values.numel() == 0:
        return True
    return values.dtype in _FLOATS and all(abs(float(end)) <= _LARGEST_AVERAGED for end in values.aminmax())


def _place(tensor: torch.Tensor) -> object:
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _refuse_shared_memory(tensors: Tensors) -> None:
    spans = []
    for name, tensor in tensors.items():
        reach = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if 0 < tensor.numel() == reach:  # tensors with gaps can interleave without sharing anything
            spans.append((str(tensor.device), tensor.data_ptr(), tensor.nbytes, name))
    for (device, start, size, name), (next_device, next_start, _, next_name) in pairwise(sorted(spans)):
        if device == next_device and next_start < start + size:
            raise shared_memory_error(name, next_name)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, outside autograd, with complex numbers as pairs of reals."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def _as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    is_bf16 = tensor.dtype == torch.bfloat16
    array: NDArray[Any] = (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy()
    )
    return array


def _as_tensor(array: NDArray[Any]) -> torch.Tensor:
    # A copy, because torch has no read-only tensors.
    copy = np.array(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if copy.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def _fingerprint(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_64()
    values = tensor.detach()
    if values.layout != torch.strided:
        sparse = values.to_sparse_coo().coalesce()
        parts = [sparse.indices(), sparse.values()]
    else:
        parts = [values.dequantize() if values.is_quantized else values]
    for part in parts:
        for piece in part.reshape(-1).split(_HASHED_AT_ONCE) if part.numel() else ():
            digest.update(piece.clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8).numpy())
    return f"{describe(tensor)} with hash {digest.hexdigest()}"


def _layout(tensors: Tensors) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _host_copies(tensors: Tensors) -> Tensors:
    """Empty CPU twins. torch rounds each pinned block up to a power of two, so they share such blocks."""
    pinned = any(tensor.is_cuda for tensor in tensors.values())
    sizes = {name: tensor.nbytes // 64 * 64 + 64 for name, tensor in tensors.items()}
    remaining = sum(sizes.values())
    free: list[torch.Tensor] = []
    copies = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size = sizes[name]
        tensor = tensors[name]
        index = next((index for index, block in enumerate(free) if len(block) >= size), len(free))
        if index == len(free):
            bits = max(remaining.bit_length() - 1, (size - 1).bit_length())
            free.append(torch.empty(1 << bits, dtype=torch.uint8, device="cpu", pin_memory=pinned))
        copies[name] = free[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[index] = free[index][size:]
        remaining = remaining - size
    return copies


def _copy(sources: Tensors, targets: Tensors) -> None:
    gpus = {tensor.device for tensor in (*sources.values(), *targets.values()) if tensor.is_cuda}
    for gpu in gpus:  # the optimizer may have run on another stream
        torch.cuda.synchronize(gpu)
    with torch.inference_mode():
        for name, source in sources.items():
            targets[name].copy_(source, non_blocking=source.is_cuda or targets[name].is_cuda)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
