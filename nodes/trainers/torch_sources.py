"""A `DataLoader` as a source of batches."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ...protocol.errors import UsageError
from .sources import BatchSource, IndexedSource, StreamSource, seeded

_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def source_of(loader: Any, processes: int = 1, most: int | None = None) -> BatchSource:
    """`most` limits the batches that each of a group's processes would train in an epoch."""
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not is_plain or isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise UsageError(
                f"The training data's {type(loader).__name__} has a DistributedSampler that syncline cannot "
                "replace. Use a plain DataLoader with a batch_size, and leave the splitting to syncline."
            )
        return StreamSource(loader, getattr(loader, "batch_size", None), most)
    batches = loader.batch_sampler
    first = _first_items(loader.dataset)
    if type(batches) is BatchSampler:
        whole = batches.batch_size * processes if batches.drop_last else 1
        source = IndexedSource(
            partial(_order, batches.sampler), _Fetcher(loader), first, batches.batch_size, whole
        )
    else:
        source = IndexedSource(partial(_listed, batches), _Fetcher(loader, whole_batches=True), first, 1)
    if most is not None:
        source.size = min(source.size, most * source.batch_size * processes)
    return source


def _first_items(dataset: Any) -> list[Any]:
    try:
        with seeded(0):
            return [dataset[index] for index in range(min(2, len(dataset)))]
    except (LookupError, TypeError, NotImplementedError):  # its keys are not numbers
        return []


def _order(sampler: Any, seed: int, epoch: int) -> Any:
    """The usual ones come out alike, whether or not a framework has split them among a group."""
    if type(sampler) is DistributedSampler:
        size, is_shuffled = len(sampler.dataset), sampler.shuffle
    elif type(sampler) is SequentialSampler:
        size, is_shuffled = len(sampler), False
    elif (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        size, is_shuffled = len(sampler), True
    else:
        return np.array(_listed(sampler, seed, epoch))
    generator = torch.Generator().manual_seed(seed + epoch)
    return torch.randperm(size, generator=generator, device="cpu").numpy() if is_shuffled else range(size)


def _listed(sampler: Any, seed: int, epoch: int) -> list[Any]:
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.rank = 0
        sampler.num_replicas = 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    for part in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(seed + epoch)
        if callable(set_epoch := getattr(part, "set_epoch", None)):
            set_epoch(epoch)
    with seeded(seed + epoch):
        return list(sampler)


class _Fetcher:
    """The batch sampler of a loader that is otherwise the script's own. One serves all passes, so that its
    processes may persist."""

    def __init__(self, loader: Any, whole_batches: bool = False) -> None:
        self._whole_batches = whole_batches
        self._wanted: Iterator[list[Any]] = iter(())
        settings = {name: getattr(loader, name) for name in _SETTINGS}
        self._loader = DataLoader(loader.dataset, batch_sampler=self, **settings)

    def __iter__(self) -> Iterator[list[Any]]:
        return (items[0] for items in self._wanted) if self._whole_batches else self._wanted

    def __call__(self, wanted: Iterator[list[Any]]) -> Iterator[Any]:
        self._wanted = wanted
        loaded: Iterator[Any] = iter(self._loader)
        return loaded
