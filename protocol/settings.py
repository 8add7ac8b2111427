"""Checks shared by rules and codecs, whose settings come from users and from the wire."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Any, TypeVar

from .errors import UsageError

T = TypeVar("T")


def check_setting(owner: Any, setting: str, low: float, high: float) -> None:
    """Refuse a frozen dataclass's setting outside its range, and make it a plain float."""
    value = getattr(owner, setting)
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
        raise UsageError(
            f"{owner.name}'s {setting} must be a number from {low:g} to {high:g}, not {value!r:.40}."
        )
    # A numpy scalar would change the precision that the numpy kernels work in.
    object.__setattr__(owner, setting, float(value) + 0.0)


def make(what: str, registry: Mapping[str, type[T]], name: str, settings: Mapping[str, float]) -> T:
    chosen: Any = registry.get(name) if isinstance(name, str) else None
    if chosen is None:
        raise UsageError(f"There is no {what} {name!r:.40}. Choose from {', '.join(registry)}.")
    known = [field.name for field in fields(chosen)]
    for setting in settings:
        if setting not in known:
            raise UsageError(f"{name} has no setting {setting!r:.40}. It takes {', '.join(known) or 'none'}.")
    made: T = chosen(**settings)
    return made
