"""Which of a model's tensors `exclude=` and `include=` name."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from ...protocol.errors import UsageError


class Selection:
    """The patterns of one argument. Each is a tensor's name, a module's name, or a glob of either."""

    def __init__(self, argument: str, patterns: Any = ()) -> None:
        self._argument = argument
        given = list(patterns) if isinstance(patterns, Iterable) else [patterns]
        self._patterns = [patterns] if isinstance(patterns, str) else [] if patterns is None else given
        for pattern in self._patterns:
            if not isinstance(pattern, str):
                raise UsageError(
                    f"{argument}= takes names, such as ['queue', '*.mask'], not a {type(pattern).__name__}."
                )

    def among(self, names: Collection[str]) -> set[str]:
        """A pattern that matches nothing is refused: the tensor that was meant would be treated wrongly."""
        selected: set[str] = set()
        for pattern in self._patterns:
            if pattern in names:
                selected.add(pattern)
            elif found := {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}:
                selected |= found
            else:
                endings = [name for name in names if name.endswith(pattern)]
                nearest = endings[:3] or get_close_matches(pattern, names, cutoff=0)
                raise UsageError(
                    f"{self._argument}= has {pattern!r}, which matches none of the model's tensors. Use a "
                    f"whole name, without a wrapper's prefix, or a glob. The nearest names are {nearest}."
                )
        return selected


def with_ties(names: Collection[str], tensors: Mapping[str, Any]) -> set[str]:
    """What is said of one name of a tensor holds for its others."""
    chosen = {id(tensors[name]) for name in names if name in tensors}
    return {*names, *(name for name, tensor in tensors.items() if id(tensor) in chosen)}
