"""The rule that `auto=True` gives a new state.

`iso` goes several times as far in a round as `mean`, and most in the directions that the workers neglect.
That pays for a network whose matrices an element-wise optimizer trains. Anything else gets `mean`.
"""

import math
import re
from collections.abc import Sequence

from ...runtime.rules import Iso, Mean, Rule
from ..adapters.base import Adapter
from ..adapters.states import kind_of
from .checks.others import OtherOptimizers

# By class name, which libraries that reimplement an optimizer keep. Muon and Shampoo even out their steps
# themselves, and others find their own step length, which momentum would then overshoot.
_ELEMENT_WISE = re.compile(
    r"(Fused|Paged|Lightning)?(SGD|[NR]?AdamW?|Adamax|Adagrad|Adafactor|RMSprop)(\d+bit)?"
)
_MOST_MOMENTUM = 0.7  # more did not help eight workers


def choose_rule(adapter: Adapter, optimizers: Sequence[object], workers: int) -> tuple[Rule, str]:
    """The rule, and the reason for it as a clause for the log."""
    tensors = adapter.tensors()
    is_parameter = adapter.operations.is_parameter
    trained = [tensors[name].shape for name in adapter.weights if is_parameter(tensors[name])]
    frozen = [tensors[name].shape for name in adapter.frozen if is_parameter(tensors[name])]
    if not trained:  # they may be centroids, counts or variances, which must not be extrapolated
        return Mean(), "nothing shows that the model is a neural network"
    if sum(map(_is_matrix, trained)) < 2:
        return Mean(), "the model has fewer than two weight matrices"
    for kind in sorted(map(kind_of, optimizers or OtherOptimizers(adapter, ()).of_the_model())):
        if not _ELEMENT_WISE.fullmatch(kind):
            return Mean(), f"iso is not known to help the optimizer {kind}"
    momentum = _momentum(workers)
    if sum(map(math.prod, frozen)) > sum(map(math.prod, trained)):
        # Adapters such as LoRA's are few weights at a high rate, so noise soon limits them.
        return Iso(momentum=round(momentum / 2, 2)), "a small part of a neural network is trained"
    return Iso(momentum=round(momentum, 2)), "the model is a neural network that is trained whole"


def _is_matrix(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and min(shape[0], math.prod(shape[1:])) > 1


def _momentum(workers: int) -> float:
    """A mean of more deltas has less noise, and bears a longer step: 1 + workers / 2 times its own."""
    return min(_MOST_MOMENTUM, workers / (workers + 2))
