"""A `state_dict` as JSON and a list of byte arrays, and back. No name in it is ever imported or called."""

import sys
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Blob = NDArray[np.uint8]

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class UnsavableError(Exception):
    """Its text names what a state holds that only pickle could write."""


def _is_torch(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor | torch.dtype | torch.device)


def is_tensor(thing: object) -> bool:
    return isinstance(thing, np.ndarray) or (_is_torch(thing) and hasattr(thing, "shape"))


def outline(tree: Any) -> Any:
    """Its containers and plain values. A tensor of one number counts as that, and any other as None."""
    if is_tensor(tree):
        return tree.item() if tree.ndim == 0 else None
    if isinstance(tree, Mapping):
        return {key: outline(value) for key, value in tree.items()}
    return [outline(item) for item in tree] if isinstance(tree, list | tuple | deque) else tree


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | list | tuple | deque):
        return [
            leaf for item in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in leaves(item)
        ]
    return [tree]


class Packer:
    """Unless it `copies`, the blobs may be the tensors' own memory. Without `blobs` it only checks."""

    def __init__(self, blobs: list[Blob] | None, copies: bool = False) -> None:
        self._blobs = blobs
        self._copies = copies

    def pack(self, tree: Any) -> Any:
        """Whatever JSON lacks becomes an object with one key, which names its kind."""
        if isinstance(tree, np.ndarray | np.generic) and not isinstance(tree, str):
            return {"array" if isinstance(tree, np.ndarray) else "scalar": self._array(np.asarray(tree))}
        if tree is None or isinstance(tree, bool | int | float | str):
            return tree
        if isinstance(tree, list):
            return [self.pack(item) for item in tree]
        if isinstance(tree, Mapping):
            if any(map(is_tensor, tree)):
                raise UnsavableError("a dict whose keys are tensors")
            items = [[self.pack(key), self.pack(value)] for key, value in tree.items()]
            return {"counter" if isinstance(tree, Counter) else "dict": items}
        for name, kind in _SEQUENCES.items():
            if isinstance(tree, kind):
                return {name: self.pack(list(tree))}
        if isinstance(tree, deque):
            return {"deque": [self.pack(list(tree)), tree.maxlen]}
        if isinstance(tree, bytes):
            return {"bytes": tree.hex()}
        if isinstance(tree, complex):
            return {"complex": [tree.real, tree.imag]}
        if _is_torch(tree):
            from ...adapters import torch_states

            if packed := torch_states.pack(tree, self._tensor):
                return {"torch": packed}
        raise UnsavableError(f"a {type(tree).__name__}")

    def _array(self, array: NDArray[Any]) -> list[Any]:
        if array.dtype.kind not in "biufc" and array.dtype != ml_dtypes.bfloat16:
            raise UnsavableError(f"an array of {array.dtype}")
        if self._blobs is None:
            return []
        flat = array.astype(array.dtype.name, order="C", copy=self._copies).reshape(-1)
        self._blobs.append(flat.view(np.uint8))
        return [len(self._blobs) - 1, array.dtype.name, array.shape]

    def _tensor(self, tensor: Any) -> int:
        from ...adapters import torch_states

        if self._blobs is None:
            return 0
        self._blobs.append(torch_states.bytes_of(tensor, self._copies))
        return len(self._blobs) - 1


def unpack(packed: Any, blobs: list[Blob], device: Any) -> Any:
    """A tensor that was not on the CPU goes to `device`."""
    if isinstance(packed, list):
        return [unpack(item, blobs, device) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    match kind:
        case "array" | "scalar":
            index, dtype, shape = content
            array = blobs[index].view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case "dict" | "counter":
            items = dict(unpack(content, blobs, device))
            return items if kind == "dict" else Counter(items)
        case "deque":
            return deque(*unpack(content, blobs, device))
        case "bytes":
            return bytes.fromhex(content)
        case "complex":
            return complex(*content)
        case "torch":
            from ...adapters import torch_states

            return torch_states.unpack(content, blobs, device)
    return _SEQUENCES[kind](unpack(content, blobs, device))
