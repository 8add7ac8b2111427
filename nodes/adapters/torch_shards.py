"""One process's part of a tensor that FSDP2 has sharded, and of an optimizer's state for such tensors."""

from typing import Any

import torch

from ...protocol.errors import UsageError
from .torch_groups import is_distributed

Box = list[tuple[int, int]]  # the start and the stop along each axis


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory."""
    if not is_distributed(tensor):
        return tensor.data
    with torch.no_grad():
        return tensor.to_local().data


def box_of(name: str, tensor: torch.Tensor) -> Box:
    box = [(0, size) for size in tensor.shape]
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement).__name__ == "Shard":  # cut as by torch.chunk
            start, stop = box[placement.dim]
            length = -(-(stop - start) // mesh.size(axis))
            start = min(stop, start + length * mesh.get_local_rank(axis))
            box[placement.dim] = start, min(stop, start + length)
        elif not placement.is_replicate():
            raise UsageError(
                f"The model's {name!r} is placed as {placement!r}, as under tensor parallelism. A worker "
                "may be a DDP or an FSDP2 group: use fully_shard alone."
            )
    return box


def inside(whole: torch.Tensor, box: Box) -> torch.Tensor:
    return whole.data[tuple(slice(*span) for span in box)]


class LocalOptimizer:
    """Stands for an optimizer of sharded parameters when it is saved, so that each process saves its part."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        whole = self.optimizer.state_dict()
        state = {
            index: {key: {"part": local_part(v)} if is_distributed(v) else v for key, v in own.items()}
            for index, own in whole["state"].items()
        }
        return {**whole, "state": state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        state = {
            index: {key: _as_part_of(parameters[index], value) for key, value in own.items()}
            for index, own in saved["state"].items()
        }
        self.optimizer.load_state_dict({**saved, "state": state})


def _as_part_of(parameter: torch.Tensor, saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    whole = torch.empty_like(parameter, dtype=saved["part"].dtype)
    if local_part(whole).shape != saved["part"].shape:
        raise ValueError("it is of a group of another size")
    local_part(whole).copy_(saved["part"])
    return whole
