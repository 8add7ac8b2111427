"""The leaves of nested containers, by name. JAX's registered nodes are entered if JAX is in use."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any

from numpy.typing import NDArray

from ...protocol.errors import UsageError
from .arrays import is_array, like


def map_leaves(tree: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A new tree of `change(name, leaf)`. The names are the same with JAX and without."""
    if isinstance(tree, dict):
        changed = copy(tree)
        changed.update({key: map_leaves(item, change, joined(name, [key])) for key, item in tree.items()})
        return changed
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        keys = getattr(tree, "_fields", range(len(tree)))
        items = [map_leaves(item, change, joined(name, [key])) for key, item in zip(keys, tree, strict=True)]
        return getattr(tree, "_make", type(tree))(items)
    if "jax" in sys.modules and not is_array(tree):
        map_with_path = sys.modules["jax"].tree_util.tree_map_with_path
        return map_with_path(lambda path, leaf: change(jax_name(name, path), leaf), tree)
    return change(name or "value", tree)


def joined(name: str, keys: Iterable[object]) -> str:
    return ".".join([name] * bool(name) + [str(key) for key in keys])


def jax_name(name: str, path: Iterable[Any]) -> str:
    keys = (getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for key in path)
    return joined(name, keys) or "value"


def named_leaves(tree: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(name: str, leaf: Any) -> Any:
        if name in found:
            raise UsageError(f"Two leaves of the tree are called {name!r}. Take the dot out of one's key.")
        found[name] = leaf
        return leaf

    map_leaves(tree, note, name)
    return found


def with_values(tree: Any, values: Mapping[str, NDArray[Any]], name: str = "") -> Any:
    return map_leaves(tree, lambda name, leaf: like(leaf, values[name]) if name in values else leaf, name)
