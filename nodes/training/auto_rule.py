"""The rule that `auto=True` gives a new state."""

from collections.abc import Sequence

from ...runtime.rules import Mean, Rule
from ..adapters.base import Adapter


def choose_rule(adapter: Adapter, optimizers: Sequence[object], workers: int) -> tuple[Rule, str]:
    """The rule, and the reason for it as a clause for the log."""
    return Mean(), "it suits every model"
