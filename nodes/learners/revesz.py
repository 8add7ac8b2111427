"""Révész's online kernel regression."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ...protocol.errors import UsageError
from .consensus import ConsensusLearner, Doubles, finite

# Functions of ‖u‖². Each peaks at 1, so that no step overshoots its sample.
KERNELS: dict[str, Callable[[Doubles], Doubles]] = {
    "exponential": lambda square: np.exp(-np.sqrt(square)),
    "gaussian": lambda square: np.exp(-square / 2),
    "epanechnikov": lambda square: np.maximum(1 - square, 0),
}


class Revesz(ConsensusLearner):
    """Estimates E[y | x] at fixed `points`, shaped [count] or [count, d], in constant memory.

    The bandwidth starts at 1 and shrinks with the samples, so scale x to fill about a unit cube.
    """

    def __init__(self, points: ArrayLike, kernel: str = "epanechnikov") -> None:
        if kernel not in KERNELS:
            raise UsageError(f"There is no kernel {kernel!r}. Choose from {', '.join(KERNELS)}.")
        queries = finite(points, "points")
        if queries.ndim not in (1, 2) or not queries.size:
            raise UsageError(f"points must have shape [count] or [count, d], not {list(queries.shape)}.")
        super().__init__(np.zeros(len(queries)))
        self._points = queries.reshape(len(queries), -1)
        self._kernel = KERNELS[kernel]

    def _step(self, x: ArrayLike, y: ArrayLike, t: int) -> Doubles:
        place = finite(x, "x").ravel()
        value = finite(y, "y").ravel()
        d = self._points.shape[1]
        if (place.size, value.size) != (d, 1):
            raise UsageError(f"A sample is {d} values of x and one y, not {place.size} and {value.size}.")
        bandwidth = t ** (-1 / (d + 2))
        nearness = self._kernel(np.square((self._points - place) / bandwidth).sum(axis=1))
        step: Doubles = (value - self.estimate) * nearness / (t * bandwidth**d)
        return step
