"""Finds objects that syncline was not given, such as the wrapper around a module. It takes some 50 ms."""

import gc
from collections.abc import Iterable
from typing import Any


def subclasses(bases: Iterable[type]) -> list[type]:
    """With the bases themselves."""
    found = {id(base): base for base in bases}
    queue = list(found.values())
    for base in queue:
        children: list[type] = type.__subclasses__(base)
        for kind in children:
            if id(kind) not in found:
                found[id(kind)] = kind
                queue.append(kind)
    return queue


def instances(kinds: list[type]) -> list[Any]:
    """The live objects of exactly these classes."""
    # Not gc.get_objects(): holding a tuple that another thread is still building makes that thread fail.
    wanted = set(map(id, kinds))
    return [thing for thing in gc.get_referrers(*kinds) if id(type(thing)) in wanted] if kinds else []
