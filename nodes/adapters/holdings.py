"""Every tensor that an optimizer holds, wherever it keeps it."""

import re
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .operations import Operations

Path = tuple[Hashable, ...]

# Values decide what is a copy. But a gradient can equal the weights, so what is named after one never is.
_STATISTIC = re.compile(r"moment|^exp_|square|velocity|(^|_)grad(ient)?s?($|_)|^(sum|prev|step|step_size)$")
_DEEPEST = 24
_LONGEST = 100_000  # a longer list is data
_NOT_HOLDERS = (type, ModuleType, FunctionType, MethodType)


class Whereabouts(NamedTuple):
    path: Path = ()
    role: Path = ()  # the path, less whatever tells one weight from another
    owner: str | None = None  # the model's tensor that it is filed under
    key: int | None = None  # the id of a tensor outside the model that it is filed under
    outside: bool = False  # in an object that is no optimizer, whose own objects are not entered

    def at(self, step: Hashable, role: Hashable) -> "Whereabouts":
        return Whereabouts((*self.path, step), (*self.role, role), self.owner, self.key, self.outside)


@dataclass
class Holding:
    place: Whereabouts
    tensor: Any
    trained: bool = False  # it is in a parameter group
    rivals: frozenset[str] = field(default_factory=frozenset)  # weights that it cannot be a copy of


def is_optimizer(thing: object) -> bool:
    kind = type(thing)
    return hasattr(kind, "step") or hasattr(kind, "param_groups") or "param_groups" in _attributes(thing)


class Holdings:
    """One look through attributes, containers and wrapped optimizers. It runs none of their code."""

    def __init__(self, optimizers: Iterable[object], own: Mapping[str, Any], operations: Operations) -> None:
        self.held: list[Holding] = []  # those that are not the model's own
        self.order: dict[str, None] = {}  # the model's own, as they were met
        self._own = own
        self._names = {id(tensor): name for name, tensor in reversed(list(own.items()))}
        self._is_tensor = operations.is_tensor
        self._seen: set[int] = set()
        self._rivals: dict[int, frozenset[str]] = {}
        for number, optimizer in enumerate(optimizers):
            self._visit(optimizer, Whereabouts((number,), (number,)))
        self._note_trained(optimizers)
        for held in self.held:
            held.trained = id(held.tensor) in self._rivals
            held.rivals = self._rivals.get(held.place.key or id(held.tensor), frozenset())

    def _note_trained(self, optimizers: Iterable[object]) -> None:
        """What is trained side by side with a weight belongs to another model, however alike they are."""
        trained = [
            id(tensor)
            for optimizer in optimizers
            if isinstance(groups := _attributes(optimizer).get("param_groups"), list)
            for group in groups
            if isinstance(group, dict)
            for tensor in group.get("params", ())
        ]
        if others := [each for each in trained if each not in self._names]:
            rivals = frozenset(self._names[each] for each in trained if each in self._names)
            self._rivals |= dict.fromkeys(others, rivals)

    def _visit(self, thing: object, place: Whereabouts) -> None:
        if id(thing) in self._names:
            self.order[self._names[id(thing)]] = None
        elif self._is_tensor(thing):
            self.held.append(Holding(place, thing))
        elif id(thing) not in self._seen and len(place.path) < _DEEPEST:
            self._seen.add(id(thing))
            if isinstance(thing, dict):
                self._visit_items(thing, place)
            elif isinstance(thing, list | tuple | deque):
                for index, item in enumerate(list(thing) if len(thing) < _LONGEST else ()):
                    if id(item) in self._names:
                        self.order[self._names[id(item)]] = None
                    else:
                        self._visit(item, place.at(index, index if place.owner else None))
            elif attributes := _attributes(thing):
                self._visit_object(thing, attributes, place)

    def _visit_object(self, thing: object, attributes: Mapping[Any, Any], place: Whereabouts) -> None:
        if is_optimizer(thing):
            self._note_trained([thing])
            self._visit_items(attributes, place._replace(outside=False))
        elif not place.outside or "_parameters" in attributes:  # a module, such as a float32 twin
            self._visit_items(attributes, place._replace(outside=len(place.path) > 1))

    def _visit_items(self, items: Mapping[Any, Any], place: Whereabouts) -> None:
        for key, item in list(items.items()) if len(items) < _LONGEST else ():
            if isinstance(key, str) and key not in self._own:
                if not _is_statistic(key) or (not self._is_tensor(item) and is_optimizer(item)):
                    self._visit(item, place.at(key, key))
            elif (
                owner := key
                if isinstance(key, str)
                else self._names.get(key if type(key) is int else id(key))
            ):
                self._visit(
                    item, Whereabouts((*place.path, owner), (*place.role, None), owner, None, place.outside)
                )
            elif self._is_tensor(key):
                self._visit(item, place.at(id(key), None)._replace(key=id(key)))
            else:
                self._visit(item, place.at(key, None))


def _attributes(thing: object) -> Mapping[str, Any]:
    if issubclass(type(thing), _NOT_HOLDERS) or not type(thing).__dictoffset__:
        return {}
    return vars(thing)


@lru_cache(maxsize=1024)
def _is_statistic(key: str) -> bool:
    return bool(_STATISTIC.search(key))
