"""A whole adapter, made of a `ModelAdapter`. A sync works on copies, which then replace the tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...protocol.errors import Error, UsageError
from ...protocol.layout import DTYPES, MAX_MAGNITUDE
from .base import Adapter, Arrays, check_loadable, describe
from .bridge_operations import BridgeOperations
from .custom import ModelAdapter, TensorRole
from .operations import as_pairs, is_float, positions
from .states import BridgedState

_VERIFIED_WRITES = 4  # the first may change nothing
_VERIFIED_VALUES = 16


class Bridge(Adapter):
    """After `check`, each tensor travels, is frozen, or is excluded.

    No two are tied: immutable arrays are shared by chance, so a `ModelAdapter` gives a tied one only once.
    """

    operations: BridgeOperations

    def __init__(self, custom: ModelAdapter) -> None:
        super().__init__(custom.model)
        self.custom = custom
        self.operations = BridgeOperations(custom)
        self.optimizers: list[BridgedState] = []
        self._known: set[str] = set()  # the names whose roles have been asked for
        self._looked_up: dict[str, Any] | None = None  # from `read` to `write` or `release`
        self._lent: Arrays = {}
        self._moves: list[tuple[BridgedState, Arrays]] | None = None  # while a `write` is unfinished
        self._writes_to_verify = 0 if type(custom).__module__.startswith(__package__) else _VERIFIED_WRITES

    def check(self) -> None:
        tensors = self._all_tensors()
        included = self.include.among(tensors)
        self.excluded = self.exclude.among(tensors)
        travelling = {}
        for name, tensor in tensors.items():
            role = self._chosen_role(name, name in included)
            if role == "own":
                self.excluded.add(name)
            elif role != "frozen" and self._can_travel(name, tensor, role, name in included):
                travelling[name] = tensor
            else:
                self.frozen.append(name)
        if not travelling:
            raise UsageError(
                f"The {type(self.model).__name__} has no tensors to train. Build it before join(), "
                "and do not freeze or exclude them all."
            )
        self._known = set(tensors)
        self.fix_forms(travelling)
        self.operations.is_network = bool(self.custom.is_network or self.optimizers)

    def _chosen_role(self, name: str, is_included: bool) -> TensorRole:
        if name in self.excluded:
            return "own"
        role = self._role(name)
        if role == "weight" and self.optimizers and not any(each.trains(name) for each in self.optimizers):
            role = "frozen"
        return "buffer" if is_included and role != "weight" else role

    def _can_travel(self, name: str, tensor: Any, role: TensorRole, is_included: bool) -> bool:
        """If so, it is sorted in. A buffer such as a mask of -inf cannot be averaged."""
        values = self._values(name, tensor)
        reals = as_pairs(values)
        is_known = reals.dtype.name in DTYPES
        if role == "weight" and not is_known:
            raise UsageError(
                f"The model trains {name!r} as {describe(values)}. Use 16 bits or more, or freeze it."
            )
        if role == "buffer" and not (is_known and _is_bounded(reals)):
            if is_included:
                raise UsageError(f"include= names {name!r}, which cannot be averaged. Leave it out.")
            return False
        if values.dtype.kind == "c":
            self.complex.append(name)
        if is_float(reals):
            (self.weights if role == "weight" else self.buffers).append(name)
        return True

    def tensors(self) -> dict[str, Any]:
        """Without each worker's own, which may come and go as a cache does."""
        if self._looked_up is not None:
            return self._looked_up
        tensors = self._all_tensors()
        if self._known:
            self.excluded |= {name for name in tensors.keys() - self._known if self._role(name) == "own"}
            self._known |= self.excluded
        return {name: tensor for name, tensor in tensors.items() if name not in self.excluded}

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        tensors = self.tensors()
        present = [name for name in self.frozen if name in tensors]
        return {n: fingerprint_of(self._values(n, tensors[n])) if check_frozen else None for n in present}

    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        if not again:
            self._looked_up = None
        tensors = self._looked_up = self.tensors()
        if not again:
            self._require_unchanged(tensors)
        names = self._forms if only is None else only
        self._moves = None
        self._lent = {name: np.array(self._values(name, tensors[name]), order="C") for name in names}
        return {name: as_pairs(array) for name, array in self._lent.items()}

    def _require_unchanged(self, tensors: Mapping[str, Any]) -> None:
        self.require_same_forms(tensors)
        for name in sorted(tensors.keys() - self._forms.keys()):
            if self._chosen_role(name, is_included=False) == "weight":
                raise UsageError(
                    f"The model trains {name!r}, which was frozen, absent or no array at join(), so it would "
                    "never be synced. Join while it is trainable; freezing it afterwards is fine."
                )

    def write(self) -> None:
        if self._moves is None:
            self._moves = [(each, each.moved_copies(self._lent)) for each in self.optimizers]
        self._looked_up = None
        with self._calling("assign"):
            self.custom.assign(dict(self._lent))
        for optimizer, copies in self._moves:
            if copies:
                optimizer.put(copies)
        if self._writes_to_verify:
            self._verify_write()
            self._writes_to_verify -= 1

    def _verify_write(self) -> None:
        """A worker whose adapter drops the values would train on alone, and spoil the others' model."""
        tensors = self.tensors()
        self.require_same_forms(tensors)
        for name, given in self._lent.items():
            places = positions(given.size, _VERIFIED_VALUES)
            if self._values(name, tensors[name]).flat[places].tobytes() != given.flat[places].tobytes():
                raise self._fault("assign", f"did not give {name!r} its new values")

    def release(self) -> None:
        self._looked_up = None
        self._lent = {}
        self._moves = None

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        tensors = self._all_tensors()
        targets = {n: np.empty_like(self._values(n, tensors[n])) for n in values if n in tensors}
        check_loadable(values, targets, [name for name in tensors if self._role(name) == "weight"])
        for name, target in targets.items():
            np.copyto(as_pairs(target), as_pairs(values[name]), casting="unsafe")
        with self._calling("assign"):
            self.custom.assign(targets)

    # The adapter may be the script's own code, so nothing that it gives is taken on trust.

    def _all_tensors(self) -> dict[str, Any]:
        with self._calling("tensors"):
            tensors: object = self.custom.tensors()
        if not isinstance(tensors, Mapping):
            raise self._fault("tensors", f"gave a {type(tensors).__name__}, not a dict of names and tensors")
        for name, tensor in tensors.items():
            if not isinstance(name, str):
                raise self._fault("tensors", f"gave the name {name!r}, which is not a string")
            if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
                raise self._fault("tensors", f"gave {name!r} as a {type(tensor).__name__}, which is no array")
        return dict(tensors)

    def _role(self, name: str) -> TensorRole:
        with self._calling("role"):
            role = self.custom.role(name)
        if role not in get_args(TensorRole):
            raise self._fault("role", f"gave {role!r} for {name!r}, not one of {get_args(TensorRole)}")
        return role

    def _values(self, name: str, tensor: Any) -> NDArray[Any]:
        with self._calling("to_numpy"):
            values: object = self.custom.to_numpy(tensor)
        if not isinstance(values, np.ndarray) or values.dtype.hasobject or values.shape != (*tensor.shape,):
            raise self._fault("to_numpy", f"did not give {name!r} as numbers of shape {list(tensor.shape)}")
        return values

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise self._fault(method, f"raised {type(error).__name__}: {str(error).rstrip('.')}") from error

    def _fault(self, method: str, what: str) -> UsageError:
        return UsageError(
            f"{type(self.custom).__name__}.{method}() {what}. docs/adapters.md says what an adapter must do."
        )


def _is_bounded(values: NDArray[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return not (is_float(values) and values.size) or float(abs(values).max()) <= MAX_MAGNITUDE


def fingerprint_of(values: NDArray[Any]) -> str:
    """The same as that of a PyTorch tensor with these values."""
    digest = xxhash.xxh3_64(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return f"{describe(values)} with hash {digest.hexdigest()}"
