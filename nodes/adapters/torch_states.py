"""What a `state_dict` may hold of PyTorch's, as JSON and plain bytes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .torch_tensors import as_numpy, is_dense

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def pack(thing: Any, store: Callable[[torch.Tensor], int]) -> list[Any] | None:
    """`store` takes a dense tensor and gives the number of its bytes. None if only pickle could write it."""
    if isinstance(thing, torch.dtype | torch.device):
        return [type(thing).__name__, str(thing)]
    if thing.layout == torch.sparse_coo:
        return ["sparse", pack(thing._indices(), store), pack(thing._values(), store), list(thing.shape)]
    if not is_dense(thing):
        return None
    # Fused optimizers need a moment in its parameter's memory order, which may be channels last.
    order = sorted(range(thing.ndim), key=lambda axis: -thing.stride(axis))
    laid_out = thing.detach().permute(order)
    return ["dense", store(laid_out), str(thing.dtype), list(laid_out.shape), order, thing.is_cpu]


def bytes_of(tensor: torch.Tensor, copy: bool) -> NDArray[np.uint8]:
    values = tensor.resolve_conj().resolve_neg()
    if copy or not (values.is_cpu and values.is_contiguous()):
        if values.is_cuda:  # the optimizer may have run on another stream
            torch.cuda.synchronize(values.device)
        blob = np.empty(values.nbytes, np.uint8)  # numpy asks for huge pages, which fill twice as fast
        _view(blob, values.dtype, values.shape).copy_(values)
        return blob
    return as_numpy(values.as_strided([values.numel()], [1]).view(torch.uint8))


def _view(blob: NDArray[np.uint8], dtype: torch.dtype, shape: Any) -> torch.Tensor:
    if not len(blob):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(blob).view(dtype).view(shape)


def unpack(packed: list[Any], blobs: list[NDArray[np.uint8]], device: Any) -> Any:
    """A tensor that was not on the CPU goes to `device`."""
    match packed:
        case ["dtype", name]:
            return _DTYPES[name]
        case ["device", name]:
            return torch.device(name)
        case ["sparse", indices, values, shape]:
            parts = (unpack(part, blobs, device) for part in (indices, values))
            return torch.sparse_coo_tensor(*parts, shape, check_invariants=True)
    _, index, dtype, shape, order, was_on_cpu = packed
    # In memory of PyTorch's own, which can be resized and is aligned as kernels expect.
    tensor = _view(blobs[index], _DTYPES[dtype], shape).to("cpu" if was_on_cpu else device, copy=True)
    blobs[index] = np.empty(0, np.uint8)
    return tensor.permute([order.index(axis) for axis in range(len(order))])
