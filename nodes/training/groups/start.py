"""Makes the run of one process of a group."""

from dataclasses import replace

from ...adapters.base import Adapter
from ...adapters.pytorch import TorchAdapter
from ...adapters.torch_groups import group_of
from ...adapters.torch_head import HeadAdapter
from ...adapters.torch_shards import LocalOptimizer
from ..run import Run, RunSettings
from .head import HeadRun
from .replica import ReplicaRun


def run_in_group(adapter: Adapter, settings: RunSettings) -> Run | None:
    """None if no other process trains this model."""
    if type(adapter) is not TorchAdapter or (group := group_of(adapter.model)) is None:
        return None
    if group.is_sharded:
        settings = replace(settings, optimizers=[LocalOptimizer(each) for each in settings.optimizers])
    if group.number:
        return ReplicaRun(adapter, settings, group)
    head = HeadAdapter(adapter.model, group)
    head.exclude = adapter.exclude
    head.include = adapter.include
    return HeadRun(head, settings, group)
