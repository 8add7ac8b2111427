"""Arrays that share memory. Two different views of it would each get a patch, which would then land twice."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .errors import UsageError
from .scratch import Array


def refuse_shared_memory(arrays: Mapping[str, Array]) -> None:
    reaching: list[tuple[int, str]] = []
    for (start, end), name in sorted((byte_bounds(array), name) for name, array in arrays.items()):
        reaching = [entry for entry in reaching if entry[0] > start]
        for _, other in reaching:
            if np.shares_memory(arrays[name], arrays[other]):
                raise shared_memory_error(other, name)
        reaching.append((end, name))


def shared_memory_error(first: str, second: str) -> UsageError:
    return UsageError(
        f"The model's {first!r} and {second!r} are different views of the same memory. "
        "Keep one of them in the model, and take the view where it is used."
    )
