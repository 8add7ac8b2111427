"""`join`: the three added lines that make a training loop one worker of many."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

from ...runtime.net.keys import require_text
from ...runtime.options import to_wire
from ..adapters.detect import adapt
from ..adapters.optimizers import as_optimizers
from ..adapters.selection import Selection
from .cadence import Cadence
from .run import Run, RunSettings

_open_runs: "weakref.WeakValueDictionary[tuple[int, str, str | None], Run]" = weakref.WeakValueDictionary()


def join(
    model: object,
    optimizer: object = None,
    *,
    every: int | str = "10s",
    name: str = "model",
    overlap: bool = False,
    check_frozen: bool = True,
    broker: str | os.PathLike[str] | None = None,
    wait: bool = True,
    exclude: Iterable[str] = (),
    include: Iterable[str] = (),
    **options: Any,
) -> Run:
    """Make this process a worker on the state `name`, and load its newest version into `model`.

    `model` is a dict of numpy arrays, a `torch.nn.Module` or a scikit-learn linear or MLP estimator.
    `optimizer` is one optimizer or a list; its own copies of the weights then follow each sync. `exclude`
    names tensors that stay each worker's own, and `include` frozen ones that travel like buffers.
    `every` is a number of steps, or a time such as "10s". With `overlap`, training goes on while a sync
    travels. `check_frozen=False` skips comparing frozen parameters with the other workers'. `broker`
    defaults to SYNCLINE_BROKER; with neither, the script trains alone. With `wait=False`, closing does not
    wait for the other workers. `options` are those of `Client.open`.
    """
    cadence = Cadence(every)
    to_wire(options)  # so that a script that trains alone meets a bad option too
    adapter = adapt(model)
    adapter.exclude = Selection("exclude", exclude)
    adapter.include = Selection("include", include)
    optimizers = as_optimizers(optimizer)
    require_text(broker=broker)
    address = os.fspath(broker) if broker else os.environ.get("SYNCLINE_BROKER", "").strip() or None
    # A notebook cell that is run again must not leave its earlier self holding up the rounds.
    if earlier := _open_runs.get((id(model), name, address)):
        earlier._leave()
    run = Run(adapter, cadence, RunSettings(name, address, overlap, check_frozen, wait, options, optimizers))
    _open_runs[id(model), name, address] = run
    return run
