"""The objects that are saved with a worker: its optimizers, and what `keep=` names."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ....protocol.errors import UsageError
from ...adapters.base import Adapter
from ...adapters.bridging import bridged
from ...adapters.states import BridgedState, kind_of
from .settings import with_changes
from .trees import Packer, UnsavableError, is_tensor, leaves, outline

log = logging.getLogger("syncline")

Entry = dict[str, Any]  # what a file holds of one object

_joined: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()


class KeptObject:
    """An object with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, thing: Any) -> None:
        self.name = name  # as a message shows it
        self.thing = thing
        self.kind = thing.kind if isinstance(thing, BridgedState) else type(thing).__name__
        self._at_join: Any = None  # the outline of its state, where its settings can be told from that

    def check(self) -> None:
        if not all(callable(getattr(self.thing, name, None)) for name in ("state_dict", "load_state_dict")):
            raise UnsavableError("it has no state_dict() and load_state_dict()")
        try:
            Packer(None).pack(self.thing.state_dict())
        except UnsavableError as error:
            raise UnsavableError(f"its state holds {error}, and syncline does not pickle") from None

    def note_joining(self) -> bool:
        """Returns whether this process has joined with it before, so that it is newer than any file."""
        thing = self.thing.thing if isinstance(self.thing, BridgedState) else self.thing
        is_known = id(thing) in _joined
        with suppress(TypeError):  # not every object has weak references
            _joined[id(thing)] = thing
        return is_known

    def entry(self, steps: int) -> Entry:
        """`steps` were counted since `join`."""
        return {"kind": self.kind, "state": self.thing.state_dict(), "at_join": self._at_join}

    def misfit(self, entry: Entry) -> str | None:
        return None if entry["kind"] == self.kind else f"is for {entry['kind']}, not {self.kind}"

    def restore(self, entry: Entry, changed: list[str] | None) -> None:
        """Given `changed`, the script's new settings win, and their names are added to it."""
        self.thing.load_state_dict(entry["state"])

    def note_restored(self) -> None:
        """Whether or not there was anything to restore."""


class KeptScheduler(KeptObject):
    """One of PyTorch's. A loop may step it after `run.step`, and so after the state was saved."""

    def note_joining(self) -> bool:
        self._at_join = outline(self.thing.state_dict())
        return super().note_joining()

    def note_restored(self) -> None:
        self._first_epoch = self.thing.last_epoch

    def entry(self, steps: int) -> Entry:
        is_behind = 0 < steps - 1 == self.thing.last_epoch - self._first_epoch
        return super().entry(steps) | {"is_behind": is_behind and not hasattr(self.thing, "patience")}

    def restore(self, entry: Entry, changed: list[str] | None) -> None:
        state = entry["state"]
        if changed is not None:
            state = with_changes(state, entry["at_join"], self.thing.state_dict(), "", changed)
        self.thing.load_state_dict(state)
        if entry["is_behind"]:
            self.thing.step()


class KeptOptimizer(KeptObject):
    def __init__(self, name: str, thing: Any, adapter: Adapter) -> None:
        super().__init__(name, thing)
        self.kind = kind_of(thing)
        self._adapter = adapter

    def note_joining(self) -> bool:
        self._at_join = outline(self.thing.state_dict())
        return super().note_joining()

    def groups(self) -> list[list[str]]:
        """What it trains. PyTorch matches a state to the parameters by their order alone."""
        names = {id(tensor): name for name, tensor in self._adapter.tensors().items()}
        return [
            [f"{names.get(id(each), '')}{list(getattr(each, 'shape', ()))}" for each in group["params"]]
            for group in getattr(self.thing, "param_groups", ())
            if isinstance(group, Mapping) and "params" in group
        ]

    def entry(self, steps: int) -> Entry:
        return super().entry(steps) | {"groups": self.groups()}

    def misfit(self, entry: Entry) -> str | None:
        if reason := super().misfit(entry):
            return reason
        if entry["groups"] != self.groups():
            return "has other parameters, or other groups of them"
        # NaN alone differs from itself. Restoring one would fail every restart of this worker.
        if any((leaf != leaf).any() for leaf in leaves(entry["state"]) if _is_dense(leaf)):
            return "holds NaN"
        return None

    def began_alike(self, entry: Entry) -> bool:
        """Whether it came to this `join` as it came to the last, apart from its settings."""
        return ascii(_memory(self._at_join)) == ascii(_memory(entry["at_join"]))

    def was_loaded_by_script(self, entry: Entry) -> bool:
        now, then = (len(leaves(_memory(each))) for each in (self._at_join, entry["at_join"]))
        return not self.began_alike(entry) and now >= then

    def restore(self, entry: Entry, changed: list[str] | None) -> None:
        state = entry["state"]
        if changed is not None and isinstance(state, dict) and "param_groups" in state:
            now = self.thing.state_dict()["param_groups"]
            groups = with_changes(state["param_groups"], entry["at_join"]["param_groups"], now, "", changed)
            state = state | {"param_groups": groups}
        self.thing.load_state_dict(state)
        self._undo_casts(state)

    def _undo_casts(self, state: Any) -> None:
        """PyTorch loads a state in its parameter's dtype, which would round float32 masters and moments."""
        with suppress(AttributeError, LookupError, TypeError):  # it is laid out in some other way
            for group, saved_group in zip(self.thing.param_groups, state["param_groups"], strict=False):
                for parameter, index in zip(group["params"], saved_group["params"], strict=False):
                    for key, saved in state["state"].get(index, {}).items():
                        loaded = self.thing.state[parameter][key]
                        if is_tensor(saved) and is_tensor(loaded) and loaded.dtype != saved.dtype:
                            self.thing.state[parameter][key] = saved.to(loaded.device)


def _is_dense(leaf: Any) -> bool:
    return is_tensor(leaf) and not getattr(leaf, "is_sparse", False)


def _memory(state: Any) -> Any:
    return {k: v for k, v in state.items() if k != "param_groups"} if isinstance(state, dict) else state


def kept_from(keep: object, adapter: Adapter) -> list[KeptObject]:
    """`join`'s argument, checked."""
    if keep is None:
        return []
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise UsageError(f"keep is a dict such as {{'scheduler': scheduler}}, not {keep!r:.40}.")
    found = []
    for name, thing in keep.items():
        state = bridged(thing, adapter, is_optimizer=False)
        is_scheduler = hasattr(state, "optimizer") and hasattr(state, "last_epoch")
        found.append((KeptScheduler if is_scheduler else KeptObject)(f"keep[{name!r}]", state))
        try:
            found[-1].check()
        except UnsavableError as error:
            raise UsageError(
                f"keep[{name!r}] ({type(thing).__name__}) cannot be saved: {error}. Keep an object whose "
                "state_dict() gives tensors, arrays, numbers and strings, in lists, tuples and dicts."
            ) from None
    return found


def savable_optimizers(optimizers: Sequence[object], adapter: Adapter) -> list[KeptObject]:
    """One that cannot be saved still has its copies moved, so it is no error."""
    found: list[KeptObject] = []
    for number, optimizer in enumerate(optimizers):
        kept = KeptOptimizer(f"optimizer {number + 1}" if number else "the optimizer", optimizer, adapter)
        try:
            kept.check()
            found.append(kept)
        except Exception as error:  # a sharded optimizer's state_dict() raises
            text = "Cannot save %s (%s), so it starts afresh after a restart: %s."
            log.warning(text, kept.name, kept.kind, str(error).rstrip("."))
    return found
