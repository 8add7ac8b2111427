"""A group's model as its head sees it: whole, while the other processes do as they are told."""

from collections.abc import Collection, Mapping

import msgspec
import torch

from .base import Arrays
from .pytorch import TorchAdapter
from .selection import with_ties
from .torch_groups import Group, is_distributed, reshard
from .torch_modules import tensors_of
from .torch_shards import Box, box_of, inside, local_part
from .torch_tensors import Tensors, fingerprint


class Errand(msgspec.Struct, tag=True, array_like=True):
    """What the head asks of the others, in the middle of a call that all have made."""


class TellBoxes(Errand):
    pass


class SendParts(Errand):
    names: list[str]


class TakeParts(Errand):
    names: list[str]
    afresh: bool


class ClearMoments(Errand):
    pass


def boxes_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Box]:
    return {name: box_of(name, tensor) for name, tensor in tensors.items() if is_distributed(tensor)}


class HeadAdapter(TorchAdapter):
    """Of a sharded model it keeps a CPU copy of what travels. No device ever holds more than its part."""

    is_grouped = True

    def __init__(self, model: torch.nn.Module, group: Group) -> None:
        super().__init__(model)
        self._group = group
        self._boxes: list[dict[str, Box]] = []  # of each process
        self._wholes: Tensors = {}  # they are current only inside a sync, and once they are `_collected`
        self._collected: set[str] = set()
        self._lent: list[str] = []

    def check(self) -> None:
        tensors = self._own_tensors()
        if self._group.is_sharded:
            own = boxes_of(tensors)
            self._group.tell_all(TellBoxes())
            self._boxes = [own, *(self._group.hear(dict[str, Box], other) for other in self._group.others)]
            included = with_ties(self.include.among(tensors), tensors)
            wholes = {
                id(tensor): torch.nn.Parameter(_empty_whole(tensor), tensor.requires_grad)
                for name, tensor in tensors.items()
                if name in own and (tensor.requires_grad or name in included)
            }
            self._wholes = {name: wholes[id(each)] for name, each in tensors.items() if id(each) in wholes}
            self._collect([name for name in included if name in own], self._wholes)
        super().check()

    def _own_tensors(self) -> Tensors:
        return self._with_parts()[0]

    def _with_parts(self) -> tuple[Tensors, set[str]]:
        if self._group.is_sharded:
            reshard(self.model)
        return tensors_of(self.model)

    def _look(self) -> tuple[Tensors, set[str]]:
        tensors, buffers = self._with_parts()
        for name in self._boxes[0].keys() & tensors.keys() if self._boxes else ():
            if name in self._wholes:
                tensors[name] = self._wholes[name]
            else:
                tensors[name] = torch.nn.Parameter(local_part(tensors[name]), tensors[name].requires_grad)
        return tensors, buffers

    def _fingerprint(self, name: str, tensor: torch.Tensor) -> str:
        if self._boxes and name in self._boxes[0]:
            tensor = _empty_whole(self._own_tensors()[name])
            self._collect([name], {name: tensor})
        return fingerprint(tensor)

    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        arrays = super().read(only, again)
        self._lent = list(arrays)
        if not again:
            self._collected = set()
        self._collect([n for n in arrays if n in self._wholes and n not in self._collected], self._wholes)
        self._collected.update(arrays)
        return arrays

    def _collect(self, names: list[str], wholes: Tensors) -> None:
        if names:
            tensors = self._own_tensors()
            self._group.tell_all(SendParts(names))
            for name in names:
                inside(wholes[name], self._boxes[0][name]).copy_(local_part(tensors[name]))
                for other in self._group.others:
                    self._group.receive(inside(wholes[name], self._boxes[other][name]), other)

    def note_moved(self, afresh: bool) -> None:
        tensors = self._own_tensors()
        self._group.tell_all(TakeParts(self._lent, afresh))
        for name in self._lent:
            if (whole := self._wholes.get(name)) is None:
                parts = [tensors[name].data.cpu()] * self._group.size
            else:
                parts = [inside(whole, boxes[name]) for boxes in self._boxes]
                local_part(tensors[name]).copy_(parts[0])
            for other in self._group.others:
                self._group.send(parts[other], other)

    def clear_moments(self) -> bool:
        self._group.tell_all(ClearMoments())
        return False

    def replica(self) -> None:
        """To the broker and to the run, the group is one plain worker."""

    def any_replica(self, *flags: bool) -> list[bool]:
        return list(flags)


def _empty_whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
