"""A program written against a release keeps working: public names, signatures and flags are only added to.

fixtures/public-names.txt has one fact a line. Never remove or change one. To pin what you have added:
python tests/test_public_names.py
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

import syncline
from syncline.launch.cli import app
from syncline.protocol import status

PINNED = Path(__file__).parent / "fixtures/public-names.txt"
DOCUMENTED = {
    "syncline": syncline.__all__,
    "syncline.learners": syncline.learners.__all__,
    "syncline.protocol.codecs": ["CODECS", "Codec", "Q4"],
    "syncline.protocol.settings": ["check_setting"],
    "syncline.runtime.rules": ["RULES", "Rule"],
}
MADE_BY_SYNCLINE = {"Client", "Run", "Snapshot", "State"}


def facts_of_function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    kind = "async " * (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function))
    yield f"{name} is {kind}callable with ({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        where = (
            f"at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        )
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        yield f"{name} takes {parameter.name}, {where}" + f", default {default}" * (
            parameter.default is not parameter.empty
        )


def facts_of_class(name, cls):
    yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1] if base.__name__[0] != "_")
    if not issubclass(cls, Exception) and cls.__name__ not in MADE_BY_SYNCLINE:
        yield from facts_of_function(name, cls)
    if abstract := sorted(getattr(cls, "__abstractmethods__", ())):
        yield f"{name} needs a subclass to define {', '.join(abstract)}"
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name} exists" for field in dataclasses.fields(cls))
    own = {member for base in cls.__mro__ if base.__module__.startswith("syncline") for member in vars(base)}
    for member in own:
        if not member.startswith("_") or member in ("__enter__", "__aenter__", "__getitem__", "__iter__"):
            yield from facts_of(f"{name}.{member}", getattr(cls, member))


def facts_of(name, thing):
    yield f"{name} exists"
    if inspect.isclass(thing):
        yield from facts_of_class(name, thing)
    elif callable(thing):
        yield from facts_of_function(name, thing)
    elif isinstance(thing, dict):
        yield from (f"{name} has {key!r}" for key in thing)


def facts_of_command(name, command):
    yield f"`{name}` requires ({', '.join(p.name for p in command.params if p.required)})"
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        kind = (
            "a switch" if is_option and parameter.is_flag else "values" if parameter.multiple else "a value"
        )
        for flag in parameter.opts:
            yield f"`{name}` takes {flag}, {kind}, default {parameter.default}"
            if parameter.envvar:
                yield f"`{name}` reads {flag} from {parameter.envvar}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from facts_of_command(f"{name} {word}", subcommand)


def facts():
    found = set(facts_of_command("syncline", typer.main.get_command(app)))
    for module, names in DOCUMENTED.items():
        for name in names:
            found.update(facts_of(f"{module}.{name}", getattr(importlib.import_module(module), name)))
    for struct in (
        status.Status,
        status.StateStatus,
        status.ShardStatus,
        status.WorkerStatus,
        status.OutsizedStatus,
        status.TransferStatus,
    ):
        found.update(f"`syncline status --json` has {struct.__name__}.{f}" for f in struct.__struct_fields__)
    return found


def pinned():
    return set(PINNED.read_text().splitlines())


def test_nothing_public_was_removed_or_changed():
    assert sorted(pinned() - facts()) == []


def test_everything_public_is_pinned():
    assert sorted(facts() - pinned()) == []


def test_a_new_optional_argument_only_adds_and_any_other_change_is_seen():
    def broken(function):
        return set(facts_of_function("f", lambda a, b=1, *, c=2: 0)) - set(facts_of_function("f", function))

    assert not broken(lambda a, b=1, d=3, *, c=2, e=4: 0)
    assert broken(lambda a, d=3, b=1, *, c=2: 0)
    assert broken(lambda a, b=1, *, c=3: 0)
    assert broken(lambda a, b=1, *, c=2, e: 0)
    assert broken(lambda z, b=1, *, c=2: 0)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned() | facts())))
