"""What the checks need of a `ModelAdapter`'s tensors: a few of their values."""

import math
from typing import Any

import numpy as np

from ...protocol.layout import DTYPES
from .arrays import dtype_name, pick, to_numpy
from .custom import ModelAdapter
from .operations import Operations, Sample, as_pairs, positions


class BridgeOperations(Operations):
    """They only read. The tensors may be immutable, so no optimizer is searched for copies to overwrite."""

    def __init__(self, custom: ModelAdapter) -> None:
        self._custom = custom
        self.is_network = False

    def is_tensor(self, thing: object) -> bool:
        return False

    def is_parameter(self, tensor: Any) -> bool:
        return self.is_network

    def floats(self, tensor: Any) -> Any | None:
        return None if "complex" in dtype_name(tensor) else tensor

    def epsilon(self, tensor: Any) -> float:
        return float(np.spacing(np.ones((), DTYPES.get(dtype_name(tensor), np.float32))))

    def sample(self, tensor: Any, count: int) -> Sample:
        return self.fetch(self.pick(tensor, count))

    def pick(self, floats: Any, count: int) -> Any:
        places = positions(math.prod(floats.shape), count)
        if type(self._custom).to_numpy is ModelAdapter.to_numpy:
            return pick(floats, places)
        return self._custom.to_numpy(floats).flat[places]

    def fetch(self, picked: Any) -> Sample:
        return as_pairs(to_numpy(picked)).astype(np.float64).reshape(-1)
