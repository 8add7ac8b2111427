"""What every adapter does, and the one for a dict of numpy arrays."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import MismatchError, UsageError
from ...protocol.layout import specs_of
from ...protocol.overlap import refuse_shared_memory
from .operations import Operations, as_pairs, is_float
from .selection import Selection, with_ties

log = logging.getLogger("syncline")

Arrays = dict[str, NDArray[Any]]
T = TypeVar("T")


class Adapter(ABC):
    """One model. `read` looks its tensors up afresh each time, since training code may replace them."""

    operations = Operations()
    is_grouped = False  # other processes hold the model too, and follow this one

    def __init__(self, model: Any) -> None:
        self.model = model
        self.exclude = Selection("exclude")
        self.include = Selection("include")
        # `check` sorts the names:
        self.weights: list[str] = []  # floats that travel as deltas
        self.buffers: list[str] = []  # floats that travel by value
        self.complex: list[str] = []  # those of both that travel as pairs of reals
        self.aliases: dict[str, str] = {}
        self.frozen: list[str] = []  # they do not travel, and so must not change
        self.excluded: set[str] = set()
        self._replicated: bool | None = None
        self._forms: dict[str, tuple[Any, Any]] = {}
        self._descriptions: dict[str, str] = {}

    @abstractmethod
    def check(self) -> None:
        """Called once, before the first `read`: refuse what cannot be trained, and fix what travels."""

    @abstractmethod
    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        """The tensors that travel, or some: the model's own memory, or copies that `write` puts back.

        `again` says that the script has not run since the last call, so the model need not be checked.
        """

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """All of the model's tensors, as its framework holds them. Nothing is copied."""

    @abstractmethod
    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Overwrite the model's tensors, or raise before changing any."""

    def write(self) -> None:  # noqa: B027
        """Make the model hold what is now in the arrays of the last `read`.

        After an interrupt it is called again, so it must be safe to repeat from any point.
        """

    def note_moved(self, afresh: bool) -> None:  # noqa: B027
        """After `write`. `afresh` says that the values were overwritten."""

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        """What must be equal on all workers but does not travel."""
        return {}

    def how_to_send(self, name: str) -> str:
        """The remedy for a frozen tensor that changes."""
        return f"To average it like a buffer, pass include=[{name!r}] to join()."

    def fix_forms(self, travelling: Mapping[str, Any]) -> None:
        self._forms = {name: (tensor.shape, tensor.dtype) for name, tensor in travelling.items()}
        self._descriptions = {name: describe(tensor) for name, tensor in travelling.items()}

    def require_same_forms(self, tensors: Mapping[str, Any]) -> None:
        for name, form in self._forms.items():
            tensor = tensors.get(name)
            if tensor is None or (tensor.shape, tensor.dtype) != form:
                found = "nothing" if tensor is None else describe(tensor)
                if found != self._descriptions[name]:  # the byte order is free to change
                    raise MismatchError(
                        f"The model's {name!r} changed after join(), from {self._descriptions[name]} to "
                        f"{found}. Resize or convert it before join(), or keep it each worker's own with "
                        f"exclude=[{name!r}]."
                    )

    def watch_loads(self) -> None:  # noqa: B027
        """From now until `close`, notice what `loaded_by_script` reports."""

    def loaded_by_script(self) -> list[str]:
        """The weights that the framework's own loading has changed since the last call."""
        return []

    def clear_moments(self) -> bool:
        """Of an optimizer that is part of the model. Returns whether there is one."""
        return False

    def release(self) -> None:  # noqa: B027
        """The sync is over, and the script may replace tensors again."""

    def close(self) -> None:  # noqa: B027
        """Leave nothing of syncline in the model."""

    def has_weights(self) -> bool:
        """False for a model that learns its shapes from its first batch and has not seen one."""
        return True

    def untrained(self) -> Arrays | None:
        """What such a model's weights were before that batch, if that is known."""
        return None

    def replica(self) -> int | None:
        """This process's number, if others hold copies of the model and step in lock-step with it."""
        return None

    @property
    def replicated(self) -> bool:
        # Not a cached_property: an interrupt can leave its lock, which all instances share, held for ever.
        if self._replicated is None:
            self._replicated = self.replica() is not None
        return self._replicated

    def any_replica(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any replica. All replicas must call this at the same step."""
        return list(flags)


class DictAdapter(Adapter):
    def check(self) -> None:
        if not self.model:
            raise UsageError("The model is an empty dict. Put its arrays in it before join().")
        names = [str(name) for name in self.model]
        self.include.among(names)
        self.excluded = with_ties(self.exclude.among(names), self.tensors())
        arrays, self.aliases = self._distinct()
        if not arrays:
            raise UsageError("exclude= names every array of the model. Leave it something to train.")
        self.fix_forms(arrays)
        self.complex = [name for name, array in arrays.items() if array.dtype.kind == "c"]
        self.weights = [name for name, array in arrays.items() if is_float(as_pairs(array))]
        specs_of(self.read())  # so that a script that trains alone meets a bad name or dtype too

    def tensors(self) -> Arrays:
        return {name: array for name, array in self.model.items() if isinstance(array, np.ndarray)}

    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        arrays, aliases = self._distinct()
        if changed := aliases.items() ^ self.aliases.items():
            raise retied_error(*min(changed))
        self.require_same_forms(arrays)
        if added := arrays.keys() - self._forms.keys():
            raise MismatchError(
                f"The model got {min(added, key=str)!r} after join(). Finish building it before join()."
            )
        return {name: as_pairs(array) for name, array in among(arrays, only).items()}

    def _distinct(self) -> tuple[Arrays, dict[str, str]]:
        arrays: Arrays = {}
        aliases: dict[str, str] = {}
        owners: dict[object, str] = {}
        for name in sorted(self.model.keys() - self.excluded, key=str):
            array = self._array(name)
            place = (array.ctypes.data, array.shape, array.strides, array.dtype) if array.size else name
            owner = owners.setdefault(place, name)
            if owner == name:
                arrays[name] = array
            else:
                aliases[name] = owner
        refuse_shared_memory(arrays)
        return arrays, aliases

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        arrays = {name: self._array(name) for name in self.model}
        check_loadable(values, arrays, trained=arrays)
        for name, value in values.items():
            np.copyto(as_pairs(arrays[name]), as_pairs(value), casting="unsafe")

    def _array(self, name: str) -> NDArray[Any]:
        array = self.model[name]
        if isinstance(array, np.generic) and isinstance(self.model, MutableMapping):
            # Arithmetic on a 0-d array gives a scalar, which cannot be written to.
            array = self.model[name] = np.array(array)
        if not isinstance(array, np.ndarray):
            raise UsageError(
                f"The model's {name!r} is a {type(array).__name__}, not a numpy array. "
                "Pass a dict of numpy arrays, or the torch.nn.Module itself."
            )
        if not array.flags.writeable:
            raise UsageError(f"The model's {name!r} is read-only, but it is updated in place. Pass a copy.")
        return array


def among(tensors: dict[str, T], only: Collection[str] | None) -> dict[str, T]:
    return tensors if only is None else {name: tensors[name] for name in only}


def check_loadable(
    values: Mapping[str, NDArray[Any]], tensors: Mapping[str, Any], trained: Collection[str]
) -> None:
    """Raise unless each value has a tensor of its shape. Precision may differ, as in `load_state_dict`."""
    for name, value in values.items():
        if name not in tensors:
            raise MismatchError(
                f"The snapshot has {name!r}, but this model does not. Build the model that was trained."
            )
        tensor = tensors[name]
        if _as_reals(tensor) != _as_reals(value):
            raise MismatchError(
                f"The snapshot has {name!r} as {describe(value)}, but this model has {describe(tensor)}. "
                "Build the model that was trained."
            )
    if missing := [name for name in trained if name not in values]:
        log.warning(
            "the snapshot lacks %d of this model's tensors, such as %r; they keep their values",
            len(missing),
            missing[0],
        )


def describe(tensor: Any) -> str:
    dtype = getattr(tensor.dtype, "name", None) or str(tensor.dtype).removeprefix("torch.")
    return f"{dtype}{list(tensor.shape)}"


def retied_error(name: str, owner: str) -> UsageError:
    return UsageError(
        f"The model's {name!r} and {owner!r} were tied or untied after join(). Tie them before it, for good."
    )


def _as_reals(tensor: Any) -> tuple[tuple[int, ...], bool]:
    """The shape, with complex numbers as pairs, and whether it holds floats."""
    if isinstance(tensor, np.ndarray):
        return as_pairs(tensor).shape, is_float(as_pairs(tensor))
    if tensor.is_complex():
        return (*tensor.shape, 2), True
    return tuple(tensor.shape), bool(tensor.is_floating_point())
