"""A `torch.nn.Module` as numpy arrays: views of its CPU tensors, and pinned copies of its CUDA tensors."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import torch
from numpy.typing import NDArray

from ...protocol.errors import UsageError
from ...protocol.overlap import shared_memory_error
from .base import Adapter, Arrays, among, check_loadable, describe, retied_error
from .operations import as_pairs
from .selection import with_ties
from .torch_loads import Loads
from .torch_modules import (
    declared_names,
    ignored_by_ddp,
    is_sharded,
    parallel_wrappers,
    tensors_of,
    unshaped_buffers,
)
from .torch_tensors import (
    FLOATS,
    Tensors,
    TorchOperations,
    as_numpy,
    as_tensor,
    copy_all,
    fingerprint,
    host_copies,
    is_dense,
    is_expanded,
    is_lazy_view,
    is_wrapper,
    plain,
    reach,
)

_LARGEST_AVERAGED = 1e18


class TorchAdapter(Adapter):
    """After `check`, each tensor travels, is an alias of one that does, is frozen, or is excluded."""

    operations = TorchOperations()

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._names: list[str] = []  # those that travel
        self._unaveraged: set[str] = set()  # the frozen ones that `include` could not make travel
        self._looked_up: Tensors | None = None  # from `read` to `release`
        self._checked: Tensors = {}  # those of them that travel
        self._on_device: Tensors = {}  # and whatever else numpy cannot view
        self._on_host: Tensors = {}
        self._loads: Loads | None = None
        self._wrappers: list[Any] | None = None

    def check(self) -> None:
        _refuse_sharded(self.model)
        tensors, buffers = self._look()
        included = with_ties(self.include.among(tensors), tensors)
        ignored = ignored_by_ddp(self.model)
        excluded = {name for name, tensor in tensors.items() if id(tensor) in ignored} - included
        self.excluded = with_ties(excluded | self.exclude.among(declared_names(self.model)), tensors)
        unshaped = unshaped_buffers(self.model)
        owners: dict[object, str] = {}
        for name, tensor in tensors.items():
            if name in self.excluded:
                continue
            _refuse_unusable(name, tensor)
            by_value = name in buffers or (name in included and not tensor.requires_grad)
            if by_value and (name in unshaped or not _can_be_averaged(tensor)):
                if name in included:
                    raise UsageError(f"include= names {name!r}. {_NOT_AVERAGED}")
                self._unaveraged.add(name)
                self.frozen.append(name)
            elif not (by_value or tensor.requires_grad):
                self.frozen.append(name)
            elif (owner := owners.setdefault(_place(tensor), name)) != name:
                self.aliases[name] = owner
            else:
                self._add_travelling(name, tensor, by_value)
        if not self._names:
            raise UsageError(
                "The model has no trainable parameters. Set requires_grad on some before join(), "
                "and do not exclude them all."
            )
        self.fix_forms({name: tensors[name] for name in self._names})
        self._travelling(tensors)

    def _add_travelling(self, name: str, tensor: torch.Tensor, by_value: bool) -> None:
        if tensor.is_floating_point() and tensor.dtype not in FLOATS:
            raise UsageError(
                f"The model trains {name!r} as {describe(tensor)}. Use 16 bits or more, or freeze it."
            )
        self._names.append(name)
        if tensor.is_complex():
            self.complex.append(name)
        if tensor.is_floating_point() or tensor.is_complex():
            (self.buffers if by_value else self.weights).append(name)

    def tensors(self) -> Tensors:
        return self._looked_up or self._look()[0]

    def _look(self) -> tuple[Tensors, set[str]]:
        return tensors_of(self.model)

    def _fingerprint(self, name: str, tensor: torch.Tensor) -> str:
        return fingerprint(tensor)

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        tensors = self.tensors()
        present = [name for name in self.frozen if name in tensors]
        return {name: self._fingerprint(name, tensors[name]) if check_frozen else None for name in present}

    def how_to_send(self, name: str) -> str:
        return _NOT_AVERAGED if name in self._unaveraged else super().how_to_send(name)

    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        if not again:
            self._looked_up = None
            found, _ = self._look()
            self._checked = self._travelling(found)
            away = {name: t for name, t in self._checked.items() if not t.is_cpu or is_lazy_view(t)}
            if away.keys() != self._on_host.keys():
                self._on_host = host_copies(away)
            self._looked_up = found
        wanted = among(self._checked, only)
        self._on_device = {name: tensor for name, tensor in wanted.items() if name in self._on_host}
        copy_all(self._on_device, self._on_host)
        return {name: as_numpy(plain(self._on_host.get(name, tensor))) for name, tensor in wanted.items()}

    def write(self) -> None:
        copy_all({name: self._on_host[name] for name in self._on_device}, self._on_device)
        self._on_device = {}  # a model that is moved off the GPU must free it

    def release(self) -> None:
        self._looked_up = None
        self._checked = {}
        self._on_device = {}

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        _refuse_sharded(self.model)
        tensors, buffers = tensors_of(self.model)
        targets = {name: tensors[name] for name in values if name in tensors}
        for name, tensor in targets.items():
            _refuse_unusable(name, tensor)
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad and name not in buffers]
        check_loadable(values, targets, trained)
        with torch.inference_mode():
            for name, value in values.items():
                source = as_tensor(as_pairs(value))
                if targets[name].is_complex():
                    source = torch.view_as_complex(source.double().contiguous())
                targets[name].data.copy_(source)

    def watch_loads(self) -> None:
        self._loads = Loads(self.model, {*self.weights})

    def loaded_by_script(self) -> list[str]:
        return self._loads.take() if self._loads else []

    def close(self) -> None:
        if self._loads:
            self._loads.close()

    # Replicas

    @property
    def _wrapper(self) -> Any:
        """Of a model that was wrapped only after `join`, so that each replica is a worker of its own."""
        if self._wrappers is None:
            self._wrappers = [each for each in parallel_wrappers(self.model) if each.process_group.size() > 1]
        return self._wrappers[-1] if self._wrappers else None

    def replica(self) -> int | None:
        return int(self._wrapper.process_group.rank()) if self._wrapper is not None else None

    def any_replica(self, *flags: bool) -> list[bool]:
        if self._wrapper is None:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=next(self._wrapper.parameters()).device)
        torch.distributed.all_reduce(votes, group=self._wrapper.process_group)
        return [count > 0 for count in votes.tolist()]

    def _travelling(self, tensors: Tensors) -> Tensors:
        known = {*self._names, *self.aliases}
        if gone := known - tensors.keys():
            raise UsageError(f"The model lost {min(gone)!r} after join(). Finish building it before join().")
        for name, tensor in tensors.items():
            left_out = name not in known and name not in self.excluded
            if left_out and isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                raise UsageError(
                    f"The model trains {name!r}, which was frozen or absent at join(), so it would never be "
                    "synced. Join while it requires gradients; freezing it afterwards is fine."
                )
        self.require_same_forms(tensors)
        for name in known:
            if is_wrapper(tensors[name]):
                raise UsageError(
                    f"The model's {name!r} became a {type(tensors[name]).__name__} after join(). "
                    "Quantize or shard the model after the run is closed."
                )
        for name, owner in self.aliases.items():
            if _place(tensors[name]) != _place(tensors[owner]):
                raise retied_error(name, owner)
        travelling = {name: tensors[name].data for name in self._names}
        # A buffer and its conjugate may both travel: each is overwritten, and with the same values.
        conjugates = {name for name in self.buffers if is_lazy_view(travelling[name])}
        _refuse_shared_memory({name: travelling[name] for name in travelling.keys() - conjugates})
        if conjugates:
            _refuse_shared_memory({name: travelling[name] for name in (*conjugates, *self.weights)})
        return travelling


_NOT_AVERAGED = (
    "It cannot be averaged: at join() it was sparse, quantized or an expanded view, or had no finite values "
    "or no final shape. If a forward pass gives it those, run one before join()."
)


def _refuse_sharded(model: torch.nn.Module) -> None:
    flattened = (
        name
        for name, tensor in model.named_parameters()
        if hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")
    )
    # FSDP's first version leaves plain tensors that hold a part, or no parameters at all, in the modules.
    name = next(flattened, None)
    if (name or not any(True for _ in model.parameters())) and any(map(is_sharded, parallel_wrappers(model))):
        raise _sharded_error(name or "weight")


def _sharded_error(name: str) -> UsageError:
    return UsageError(
        f"The model's {name!r} is sharded across processes. A worker needs the whole model: "
        "use DistributedDataParallel, or FSDP2's fully_shard and join the outermost module that it was given."
    )


def _refuse_unusable(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"The model's {name!r} is lazy and has no shape yet. Run one forward pass first.")
    if tensor.is_meta:
        raise UsageError(f"The model's {name!r} is on the meta device and has no values. Load it first.")
    if hasattr(tensor, "device_mesh"):
        raise _sharded_error(name)
    if tensor.requires_grad and not is_dense(tensor):
        kind = type(tensor).__name__ if is_wrapper(tensor) else "sparse tensor"
        raise UsageError(f"The model trains {name!r} as a {kind}. Make it dense, or freeze it.")


def _can_be_averaged(buffer: torch.Tensor) -> bool:
    """False for constants such as attention masks of -inf, sparse graphs and expanded views."""
    if not is_dense(buffer):
        return False
    if is_expanded(buffer):
        return not buffer.numel()
    values = plain(buffer.data.resolve_conj().resolve_neg())
    if not values.is_floating_point() or values.numel() == 0:
        return True
    return values.dtype in FLOATS and all(abs(float(end)) <= _LARGEST_AVERAGED for end in values.aminmax())


def _place(tensor: torch.Tensor) -> object:
    if tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, is_lazy_view(tensor)


def _refuse_shared_memory(tensors: Tensors) -> None:
    spans = [
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes, name)
        for name, tensor in tensors.items()
        if 0 < tensor.numel() == reach(tensor)  # tensors with gaps can interleave without sharing anything
    ]
    for (device, start, size, name), (next_device, next_start, _, next_name) in pairwise(sorted(spans)):
        if device == next_device and next_start < start + size:
            raise shared_memory_error(name, next_name)
