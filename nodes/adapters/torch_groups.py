"""The processes that train one model under DDP or FSDP2, and a channel between their head and the others."""

import sys
import weakref
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from ...protocol.errors import UsageError
from .torch_modules import is_sharded, parallel_wrappers
from .torch_tensors import plain

# The others wait for as long as the head waits for the broker. A process that dies is noticed at once.
_PATIENCE = timedelta(days=30)
_FIRST_FRAME = 128  # bytes; a step's messages need no second
_LENGTH = 8

_channels: "weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]]" = weakref.WeakKeyDictionary()


def is_distributed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def reshard(model: torch.nn.Module) -> bool:
    """A forward pass may leave whole weights in the modules. Returns whether the model is under FSDP2."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    for module in modules:
        module.reshard()
    return bool(modules)


def group_of(model: torch.nn.Module) -> "Group | None":
    """All of its processes must call this."""
    if reshard(model):
        meshes = {each.device_mesh for each in model.parameters() if is_distributed(each)}
        if len(meshes) != 1:
            raise UsageError(
                "The model's weights are spread over several device meshes, as under tensor or expert "
                "parallelism. A worker may be a DDP or an FSDP2 group: use fully_shard alone."
            )
        return Group(meshes.pop().mesh.flatten().tolist(), is_sharded=True)
    wrappers = [each for each in parallel_wrappers(model) if each.process_group.size() > 1]
    if not wrappers or is_sharded(wrappers[-1]):
        return None
    return Group(dist.get_process_group_ranks(wrappers[-1].process_group), is_sharded=False)


class Group:
    """It uses gloo, apart from the script's own traffic: NCCL would end a process that waits for a round."""

    def __init__(self, ranks: list[int], is_sharded: bool) -> None:
        self.is_sharded = is_sharded
        self.size = len(ranks)
        known = _channels.setdefault(dist.group.WORLD, {})
        if (key := tuple(sorted(ranks))) not in known:
            is_part = self.size < dist.get_world_size()
            known[key] = dist.new_group(list(key), _PATIENCE, "gloo", use_local_synchronization=is_part)
        self._channel = known[key]
        self.number: int = self._channel.rank()
        self.others = range(1, self.size)

    def tell(self, message: object, to: int) -> None:
        body = msgspec.msgpack.encode(message)
        data = bytearray(len(body).to_bytes(_LENGTH, "little") + body).ljust(_FIRST_FRAME)
        frames = torch.frombuffer(data, dtype=torch.uint8)
        self.send(frames[:_FIRST_FRAME], to)
        self.send(frames[_FIRST_FRAME:], to)

    def tell_all(self, message: object) -> None:
        for other in self.others:
            self.tell(message, other)

    def hear(self, kind: Any, source: int) -> Any:
        first = self._bytes(_FIRST_FRAME, source).numpy().tobytes()
        end = _LENGTH + int.from_bytes(first[:_LENGTH], "little")
        rest = self._bytes(end - _FIRST_FRAME, source).numpy().tobytes() if end > _FIRST_FRAME else b""
        return msgspec.msgpack.decode((first + rest)[_LENGTH:end], type=kind)

    def send(self, tensor: torch.Tensor, to: int) -> None:
        if tensor.numel():
            values = plain(tensor.data.resolve_conj().resolve_neg()).cpu()
            self._channel.send([values.contiguous().view(-1).view(torch.uint8)], to, 0).wait()

    def receive(self, target: torch.Tensor, source: int) -> None:
        if target.numel():
            values = self._bytes(target.nbytes, source).view(target.dtype).view(target.shape)
            with torch.inference_mode():
                target.copy_(values)

    def _bytes(self, count: int, source: int) -> torch.Tensor:
        data = torch.empty(count, dtype=torch.uint8, device="cpu")
        self._channel.recv([data], source, 0).wait()
        return data
