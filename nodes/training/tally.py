"""The steps that a training loop has taken since its last delta left, and the version that it holds."""

import math
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ...protocol.errors import UsageError
from ..adapters.arrays import begun, is_jax, is_mlx
from .progress import ProgressEstimate

_LOSSES_KEPT = 32  # a sync reports the mean loss of at most this many steps
# The weight of a sync with no step counted. At 0, a loop that only calls `sync` would lose all its training.
_UNCOUNTED = 1e-20


class Tally:
    def __init__(self) -> None:
        self.version = 0  # that the model last loaded
        self.merged = 0.0  # the samples of all workers, as of that version
        self.steps = 0
        self.samples = 0.0
        self.progress = ProgressEstimate()
        self.drops = 0
        self._earlier_steps = 0
        self._unsent: dict[int, float] = {}  # by tensor: earlier samples that left with other fragments only
        self._losses: deque[Any] = deque(maxlen=_LOSSES_KEPT)

    def count(self, samples: Any, loss: Any) -> float:
        """Returns the samples, as a number."""
        if type(samples) is not int or samples < 0:
            samples = as_count(samples)
        if loss is not None:
            self._losses.append(loss if type(loss) is float else _without_graph(loss))
        self.samples += samples  # first, or an interrupt here would leave a delta of no weight
        self.steps += 1
        self.progress.count(samples)
        return float(samples)

    @property
    def all_steps(self) -> int:
        return self._earlier_steps + self.steps

    @property
    def has_unsent(self) -> bool:
        return bool(self.steps or self._unsent)

    def weight(self, tensors: Collection[int]) -> float:
        """The samples since these tensors last left."""
        earlier = [samples for tensor, samples in self._unsent.items() if tensor in tensors]
        return self.samples + max(earlier, default=0.0) if self.steps or earlier else _UNCOUNTED

    def take_loss(self) -> float | None:
        """The mean of the finite losses since this was last called."""
        finite = []
        while self._losses:
            with suppress(RuntimeError):  # a CUDA graph, or a donation, takes the memory at the next step
                if math.isfinite(value := float(self._losses.popleft())):
                    finite.append(value)
        return sum(loss / len(finite) for loss in finite) if finite else None

    def note_version(self, version: int, merged: float) -> None:
        """The model has loaded it, and no delta is in flight."""
        if version != self.version:
            self.progress.land(merged, self.samples)
        self.version = version
        self.merged = merged

    def merge_alone(self) -> None:
        """What a sync comes to without a broker."""
        self._losses.clear()
        merged = self.merged + self.samples
        self.clear()
        self.note_version(self.version + 1, merged)

    def drop(self) -> None:
        """A rollback, or the guard's refusal, has overwritten these steps."""
        self.drops += 1
        self._losses.clear()
        self.clear()

    def clear(self, staying: Collection[int] = ()) -> None:
        """A delta has left, with all tensors but those."""
        self._unsent = {tensor: self._unsent.get(tensor, 0.0) + self.samples for tensor in staying}
        self._earlier_steps += self.steps
        self.steps = 0
        self.samples = 0.0


def as_count(samples: Any) -> float:
    try:
        count = float(samples)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise UsageError(f"samples={samples!r} is not a count. Pass the size of the batch, such as len(x).")
    return count


def _without_graph(loss: Any) -> Any:
    """A tensor stays on its device until a sync, since reading it would make every step wait for the GPU."""
    if (is_jax(loss) or is_mlx(loss)) and not loss.shape:
        return begun(loss)
    try:
        return loss.detach() if hasattr(loss, "detach") and loss.numel() == 1 else float(loss)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The loss is a {type(loss).__name__} that is not one number. Pass the batch's mean loss."
        ) from None
