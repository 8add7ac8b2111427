"""Single arrays of numpy, JAX, MLX and PyTorch. None of those is imported: a script that has one did so."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import UsageError

_DONATED = (
    "A JAX array was donated to a jitted function, and is gone. Put the function's result in its place, "
    "as in tree.value = step(tree.value), before run.step()."
)


def is_a(thing: object, module: str, kind: str) -> bool:
    """`isinstance`, for a class whose module may never have been imported."""
    return isinstance(thing, getattr(sys.modules.get(module), kind, ()))


def is_jax(thing: object) -> bool:
    return is_a(thing, "jax", "Array")


def is_mlx(thing: object) -> bool:
    return is_a(thing, "mlx.core", "array")


def is_array(thing: object) -> bool:
    """Whether `like` can make another."""
    is_numpy = isinstance(thing, np.ndarray | np.generic) and thing.dtype.kind not in "OSU"
    return is_numpy or is_jax(thing) or is_mlx(thing)


def is_typed_key(thing: Any) -> bool:
    return is_jax(thing) and str(thing.dtype).startswith("key<")


def dtype_name(tensor: Any) -> str:
    """Such as "float32", in any framework."""
    return str(getattr(tensor.dtype, "name", tensor.dtype)).rpartition(".")[2]


def to_numpy(tensor: Any) -> NDArray[Any]:
    """It may be the tensor's own memory."""
    if is_jax(tensor):
        if tensor.is_deleted():
            raise UsageError(_DONATED)
        return np.asarray(sys.modules["jax"].random.key_data(tensor) if is_typed_key(tensor) else tensor)
    if is_mlx(tensor) and dtype_name(tensor) == "bfloat16":
        bits = np.asarray(tensor.view(sys.modules["mlx.core"].uint16))
        return np.asarray(bits.view(ml_dtypes.bfloat16))
    if is_a(tensor, "torch", "Tensor"):
        from .torch_tensors import as_numpy

        return as_numpy(tensor.detach().resolve_conj().cpu())
    return np.asarray(tensor)


def like(old: Any, values: NDArray[Any]) -> Any:
    """A new array of `old`'s kind, dtype and place."""
    if is_jax(old):
        return _like_jax(old, values)
    if is_mlx(old):
        return as_mlx(values).astype(old.dtype)
    if isinstance(old, np.ndarray):
        return values.astype(old.dtype, copy=False)
    return values.astype(old.dtype)[()] if isinstance(old, np.generic) else values.item()


def _like_jax(old: Any, values: NDArray[Any]) -> Any:
    jax = sys.modules["jax"]
    if is_typed_key(old):
        return jax.random.wrap_key_data(values, impl=jax.random.key_impl(old))
    values = values.astype(old.dtype, copy=False)
    if old.committed or len(old.sharding.device_set) > 1:
        return jax.device_put(values, old.sharding)
    # Committing it to its device would make `jit` compile again, and refuse data that lies elsewhere.
    with jax.default_device(*old.sharding.device_set):
        return jax.device_put(values)


def as_mlx(values: NDArray[Any]) -> Any:
    mx = sys.modules["mlx.core"]
    if values.dtype == ml_dtypes.bfloat16:
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values, mx.float64 if values.dtype == np.float64 else None)


def pick(tensor: Any, places: NDArray[np.int64]) -> Any:
    """Some values of the flattened tensor. On one accelerator they stay there, and nothing waits."""
    if is_mlx(tensor):
        return begun(tensor.reshape(-1)[as_mlx(places)])
    if is_a(tensor, "torch", "Tensor"):
        return tensor.detach().reshape(-1)[sys.modules["torch"].from_numpy(places)]
    if is_jax(tensor) and not tensor.is_deleted():
        device, *others = tensor.devices()
        if device.platform != "cpu" and not others:
            return tensor.reshape(-1)[places]
    return to_numpy(tensor).flat[places]


def begun(array: Any) -> Any:
    """Until MLX has computed an array, that holds on to all that it is made from."""
    if is_mlx(array):
        sys.modules["mlx.core"].async_eval(array)
    return array
