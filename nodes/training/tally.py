"""The steps that a training loop has taken since its last delta left."""

import math
from collections import deque
from contextlib import suppress
from typing import Any

from ...protocol.errors import UsageError

_LOSSES_KEPT = 32  # a sync reports the mean loss of at most this many steps
# The weight of a sync with no step counted. At 0, a loop that only calls `sync` would lose all its training.
_UNCOUNTED = 1e-20


class Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.samples = 0.0
        self._earlier_steps = 0
        self._losses: deque[Any] = deque(maxlen=_LOSSES_KEPT)

    def count(self, samples: Any, loss: Any) -> None:
        if type(samples) is not int or samples < 0:
            samples = _as_count(samples)
        if loss is not None:
            self._losses.append(loss if type(loss) is float else _without_graph(loss))
        self.samples += samples  # first, or an interrupt here would leave a delta of no weight
        self.steps += 1

    @property
    def all_steps(self) -> int:
        return self._earlier_steps + self.steps

    @property
    def weight(self) -> float:
        return self.samples if self.steps else _UNCOUNTED

    def take_loss(self) -> float | None:
        """The mean of the finite losses since this was last called."""
        finite = []
        while self._losses:
            with suppress(RuntimeError):  # a CUDA graph takes its output's memory back at the next step
                if math.isfinite(value := float(self._losses.popleft())):
                    finite.append(value)
        return sum(loss / len(finite) for loss in finite) if finite else None

    def clear(self) -> None:
        self._earlier_steps += self.steps
        self.steps = 0
        self.samples = 0.0


def _as_count(samples: Any) -> float:
    try:
        count = float(samples)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise UsageError(f"samples={samples!r} is not a count. Pass the size of the batch, such as len(x).")
    return count


def _without_graph(loss: Any) -> Any:
    """A tensor stays on its device until a sync, since reading it would make every step wait for the GPU."""
    try:
        return loss.detach() if hasattr(loss, "detach") and loss.numel() == 1 else float(loss)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The loss is a {type(loss).__name__} that is not one number. Pass the batch's mean loss."
        ) from None
