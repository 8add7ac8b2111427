"""Consensus stochastic gradient descent, and two ready gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...protocol.errors import UsageError
from .consensus import ConsensusLearner, Doubles, finite


class ConsensusSGD(ConsensusLearner):
    """Descends `gradient(w, x, y)` from `init`, at a constant `rate` or at `rate(t)` for t = 1, 2, ….

    `fit` stops early once `patience` samples in a row have each moved w by less than `tolerance`.
    """

    def __init__(
        self,
        gradient: Callable[[Doubles, Any, Any], ArrayLike],
        init: ArrayLike,
        *,
        rate: float | Callable[[int], float] = 0.01,
        tolerance: float = 0.0,
        patience: int = 10,
    ) -> None:
        if not tolerance >= 0 or not patience >= 1:
            raise UsageError(f"tolerance must be at least 0 and patience 1, not {tolerance} and {patience}.")
        super().__init__(finite(init, "init"))
        self._gradient = gradient
        self._rate = rate
        self._tolerance = tolerance
        self._patience = patience
        self._still = 0

    @property
    def converged(self) -> bool:
        return self._still >= self._patience

    def _step(self, x: ArrayLike, y: ArrayLike, t: int) -> Doubles:
        rate = self._rate(t) if callable(self._rate) else self._rate
        if not rate >= 0:
            raise UsageError(f"The rate must not be negative or NaN, but for sample {t} it is {rate}.")
        gradient = np.asarray(self._gradient(self.estimate.copy(), x, y), np.float64)
        if gradient.shape != self.estimate.shape:
            raise UsageError(f"The gradient has shape {gradient.shape}, but w has {self.estimate.shape}.")
        return -rate * gradient

    def _advance(self, estimate: Doubles) -> None:
        # One small step proves nothing: a sample may happen to fit already.
        self._still = self._still + 1 if np.linalg.norm(estimate - self.estimate) < self._tolerance else 0
        super()._advance(estimate)

    def _is_done(self) -> bool:
        return self.converged


def least_squares(w: Doubles, x: ArrayLike, y: ArrayLike) -> Doubles:
    """The gradient of ½(x·w − y)², for one sample or averaged over a batch."""
    rows, targets = _batch(w, x, y)
    gradient: Doubles = (rows @ w - targets) @ rows / len(rows)
    return gradient


def logistic(w: Doubles, x: ArrayLike, y: ArrayLike) -> Doubles:
    """The gradient of log(1 + exp(x·w)) − y·x·w, for y of 0 or 1, for one sample or averaged over a batch."""
    rows, targets = _batch(w, x, y)
    if targets.min() < 0 or targets.max() > 1:
        raise UsageError(f"Labels must be 0 or 1, but they run from {targets.min():g} to {targets.max():g}.")
    chances = (1 + np.tanh(rows @ w / 2)) / 2  # the sigmoid, in a form that cannot overflow
    gradient: Doubles = (chances - targets) @ rows / len(rows)
    return gradient


def _batch(w: Doubles, x: ArrayLike, y: ArrayLike) -> tuple[Doubles, Doubles]:
    rows = np.atleast_2d(finite(x, "x"))
    targets = finite(y, "y").ravel()
    if np.ndim(w) != 1 or not rows.size or rows.shape != (len(targets), len(w)):
        raise UsageError(
            f"w has shape {np.shape(w)}, x {np.shape(x)} and y {np.shape(y)}. "
            "w must be a vector, and each y needs one row of x that is as long as w."
        )
    return rows, targets
