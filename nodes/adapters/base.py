"""What every adapter does, and the one for a dict of numpy arrays."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...protocol.errors import MismatchError, UsageError
from ...protocol.layout import specs_of
from ...protocol.overlap import refuse_shared_memory

log = logging.getLogger("syncline")

Arrays = dict[str, NDArray[Any]]


class Adapter(ABC):
    """One model. `read` looks its tensors up afresh each time, since training code may replace them."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.buffers: list[str] = []
        self.aliases: dict[str, str] = {}
        self.replicated = False  # other processes hold copies of the model and step in lock-step with it

    @abstractmethod
    def check(self) -> None:
        """Called once, before the first `read`: refuse what cannot be trained, and fix what travels."""

    @abstractmethod
    def read(self) -> Arrays:
        """The tensors that travel: the model's own memory, or copies that `write` puts back."""

    @abstractmethod
    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Overwrite the model's tensors, or raise before changing any."""

    def write(self) -> None:  # noqa: B027
        """Make the model hold what is now in the arrays of the last `read`.

        After an interrupt it is called again, so it must be safe to repeat from any point.
        """

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        """What must be equal on all workers but does not travel."""
        return {}

    def has_weights(self) -> bool:
        """False for a model that learns its shapes from its first batch and has not seen one."""
        return True

    def untrained(self) -> Arrays | None:
        """What such a model's weights were before that batch, if that is known."""
        return None

    def any_replica(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any replica. All replicas must call this at the same step."""
        return list(flags)


class DictAdapter(Adapter):
    def check(self) -> None:
        arrays, self.aliases = self._distinct()
        if not arrays:
            raise UsageError("The model is an empty dict. Put its arrays in it before join().")
        specs_of(arrays)  # so that a script that trains alone meets a bad name or dtype too

    def read(self) -> Arrays:
        arrays, aliases = self._distinct()
        if changed := aliases.items() ^ self.aliases.items():
            raise retied_error(*min(changed))
        return arrays

    def _distinct(self) -> tuple[Arrays, dict[str, str]]:
        arrays: Arrays = {}
        aliases: dict[str, str] = {}
        owners: dict[object, str] = {}
        for name in sorted(self.model, key=str):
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
            np.copyto(arrays[name], value, casting="unsafe")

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
        if tuple(tensor.shape) != value.shape or _is_float(tensor) != _is_float(value):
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
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def retied_error(name: str, owner: str) -> UsageError:
    return UsageError(
        f"The model's {name!r} and {owner!r} were tied or untied after join(). Tie them before it, for good."
    )


def _is_float(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return bool(tensor.dtype.kind == "f" or tensor.dtype == ml_dtypes.bfloat16)
    return bool(tensor.is_floating_point())
