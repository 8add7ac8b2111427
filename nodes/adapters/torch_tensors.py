"""Single PyTorch tensors: what kind they are, their memory as numpy sees it, and copies off a device."""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from .base import describe
from .operations import Operations, Sample, positions

Tensors = dict[str, torch.Tensor]

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HASHED_AT_ONCE = 1 << 22  # elements; bounds what is copied off a GPU for a fingerprint


class TorchOperations(Operations):
    def is_tensor(self, thing: object) -> bool:
        return issubclass(type(thing), torch.Tensor)

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def floats(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_dense(tensor) or is_lazy_view(tensor) or is_expanded(tensor):
            return None
        values = plain(tensor)
        return values if values.dtype in FLOATS else None

    def gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return self.floats(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None

    def extent(self, tensor: torch.Tensor) -> tuple[Hashable, int, int]:
        return tensor.device, tensor.data_ptr(), tensor.data_ptr() + reach(tensor) * tensor.element_size()

    def epsilon(self, tensor: torch.Tensor) -> float:
        return float(torch.finfo(tensor.dtype).eps)

    def sample(self, tensor: torch.Tensor, count: int) -> Sample:
        """Of the values as they are stored. A sparse or quantized tensor gives none."""
        samples = [self.fetch(self.pick(_numbers(part), count)) for part in _inner(tensor) if is_dense(part)]
        return samples[0] if len(samples) == 1 else np.concatenate([np.empty(0), *samples])

    def pick(self, floats: torch.Tensor, count: int) -> torch.Tensor:
        places = _positions(floats.numel(), count, floats.device)
        if floats.is_contiguous() or floats.is_mps:  # MPS lacks `take`, and so pays for a copy
            return floats.reshape(-1).index_select(0, places)
        return floats.take(places)

    def fetch(self, picked: torch.Tensor) -> Sample:
        values: Sample = picked.cpu().double().numpy()
        return values

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def assign(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        with torch.inference_mode():
            tensor.copy_(values)

    def moved(self, copy: torch.Tensor, before: torch.Tensor, after: torch.Tensor, afresh: bool) -> Any:
        wide = torch.promote_types(torch.promote_types(copy.dtype, after.dtype), torch.float32)
        before = before.to(copy.device).reshape(copy.shape)  # an optimizer may keep its copies on the CPU
        after = after.to(copy.device).reshape(copy.shape)
        distance = copy.to(wide) - before
        if afresh:
            distance.masked_fill_(copy.to(before.dtype) == before, 0)
        return torch.where(after == before, copy, distance.add_(after))


@lru_cache(maxsize=1024)
def _positions(size: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(positions(size, count)).to(device)


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that every operation knows. One that few do, such as float8, is read as integers."""
    values = plain(tensor.data.resolve_conj().resolve_neg())
    return values if values.dtype in FLOATS else values.view(_INTEGERS[values.element_size()])


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it has no memory of its own, but holds other tensors, as torchao's quantized ones do."""
    return hasattr(type(tensor), "__tensor_flatten__")


def is_dense(tensor: torch.Tensor) -> bool:
    if is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def is_lazy_view(tensor: torch.Tensor) -> bool:
    """Whether its values are not those in its memory, as after `.conj()`."""
    return bool(tensor.is_conj() or tensor.is_neg())


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def reach(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last in memory."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, outside autograd, with complex numbers as pairs of reals."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


class _Lent:
    """A CPU tensor's memory, for numpy. `Tensor.numpy()` would forbid resizing the tensor ever after."""

    def __init__(self, tensor: torch.Tensor, dtype: np.dtype[Any]) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
            "typestr": dtype.str,
        }


def as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's own memory. Resizing the tensor frees it, so the array must not outlive a sync."""
    if tensor.dtype == torch.bfloat16:
        bits: NDArray[Any] = as_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
        return bits
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return np.asarray(_Lent(tensor, dtype)) if tensor.numel() else np.empty(tuple(tensor.shape), dtype)


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    # A copy, because torch has no read-only tensors.
    copy = np.array(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if copy.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def _inner(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that hold its values."""
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if (inner := getattr(tensor, name)) is not None:
            yield from _inner(inner)


def fingerprint(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_64()
    for inner in _inner(tensor):
        values = inner.detach()
        if values.layout != torch.strided:
            sparse = values.to_sparse_coo().coalesce()
            parts = [sparse.indices(), sparse.values()]
        else:
            parts = [values.dequantize() if values.is_quantized else values]
        for part in parts:
            for piece in part.reshape(-1).split(_HASHED_AT_ONCE) if part.numel() else ():
                copied = piece.clone(memory_format=torch.contiguous_format).cpu()
                digest.update(copied.view(torch.uint8).numpy())
    return f"{describe(tensor)} with hash {digest.hexdigest()}"


def host_copies(tensors: Tensors) -> Tensors:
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


def copy_all(sources: Tensors, targets: Tensors) -> None:
    gpus = {tensor.device for tensor in (*sources.values(), *targets.values()) if tensor.is_cuda}
    for gpu in gpus:  # the optimizer may have run on another stream
        torch.cuda.synchronize(gpu)
    with torch.inference_mode():
        for name, source in sources.items():
            target = targets[name]
            # A conjugate may be resolved on the CPU, which must then wait for the values.
            early = (source.is_cuda or target.is_cuda) and not (is_lazy_view(source) or is_lazy_view(target))
            target.copy_(source, non_blocking=early)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
