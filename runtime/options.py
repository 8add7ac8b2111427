"""A state's options: from the user's words to the wire, and from the wire to working objects."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from msgspec import UNSET, structs

from ..protocol.codecs import Codec, make_codec
from ..protocol.errors import MismatchError, UsageError
from ..protocol.messages import Choice, Options
from .rules import RULES, Rule, make_rule

_NAMES = Options.__struct_fields__
DEFAULTS = Options(Choice("mean"), Choice("raw"), "rounds", 1, 120.0, None)


@dataclasses.dataclass(frozen=True)
class Settings:
    rule: Rule
    codec: Codec
    mode: str
    workers: int
    grace: float
    staleness: int | None


def _checked(name: str, value: Any) -> Any:
    """One option in its working form, from the user's or the wire's."""
    if name in ("rule", "codec"):
        kind, make = (Rule, make_rule) if name == "rule" else (Codec, make_codec)
        if isinstance(value, str | Choice):
            return make(value) if isinstance(value, str) else make(value.name, value.settings)
        valid = isinstance(value, kind)
        wanted = f"a name or a {name} object, such as a class called with its settings"
    elif name == "mode":
        valid = isinstance(value, str) and value in ("rounds", "async")
        wanted = "'rounds' or 'async'"
    elif name == "grace":
        valid = isinstance(value, Real) and float(value) >= 0
        wanted = "a number of seconds, 0 or more"
        value = float(value) if valid else value
    elif name == "staleness" and value is None:
        return None
    elif name in ("workers", "staleness"):
        least = int(name == "workers")
        valid = isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) < 2**31
        wanted = f"a whole number from {least} up"
        value = int(value) if valid else value
    else:
        raise UsageError(f"Unknown option {name!r}. The options are {', '.join(_NAMES)}.")
    if not valid:
        raise UsageError(f"Option {name} must be {wanted}, not {value!r}.")
    return value


def _given(options: Options) -> dict[str, Any]:
    return {name: value for name, value in structs.asdict(options).items() if value is not UNSET}


def to_wire(options: Mapping[str, Any]) -> Options:
    values = {name: _checked(name, value) for name, value in options.items()}
    for name in {"rule", "codec"} & values.keys():
        settings = {key: float(value) for key, value in dataclasses.asdict(values[name]).items()}
        values[name] = Choice(values[name].name, settings)
    return Options(**values)


def resolve(*layers: Options) -> Settings:
    """Combine options, the later winning, over the defaults; refuse what cannot work together."""
    values = _given(DEFAULTS)
    for layer in layers:
        values |= _given(layer)
    settings = Settings(**{name: _checked(name, value) for name, value in values.items()})
    if settings.mode == "async" and not settings.rule.linear:
        linear = " or ".join(repr(name) for name, rule in RULES.items() if rule.linear)
        raise UsageError(
            f"Rule {settings.rule.name!r} works on a whole round of deltas, but in mode 'async' each delta "
            f"is a version of its own. Use rule {linear}, or mode 'rounds'."
        )
    if settings.mode == "rounds" and settings.staleness is not None:
        raise UsageError("Option staleness bounds mode 'async' only. Add mode='async', or leave it out.")
    return settings


def frozen(settings: Settings) -> Options:
    """Every option spelled out, so that a stored state does not change when a default does."""
    return to_wire({name: getattr(settings, name) for name in _NAMES})


def require_same(state: str, settings: Settings, asked: Options) -> None:
    for name, value in _given(asked).items():
        theirs = getattr(settings, name)
        ours = _checked(name, value)
        if theirs != ours:
            raise MismatchError(
                f"State {state!r} has {name}={describe(theirs)}, but this worker asked for {describe(ours)}. "
                f"Leave {name} out to inherit it, or use another state name."
            )


def describe(value: Any) -> str:
    if isinstance(value, Rule | Codec):
        changed = [
            f"{field.name}={getattr(value, field.name):g}"
            for field in dataclasses.fields(value)
            if getattr(value, field.name) != field.default
        ]
        return value.name + (f"({', '.join(changed)})" if changed else "")
    return f"{value:g}" if isinstance(value, float) and math.isfinite(value) else str(value)
