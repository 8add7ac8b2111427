"""`join`: the three added lines that make a training loop one worker of many."""

import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from numbers import Integral
from typing import Any, ParamSpec

from ...protocol.errors import UsageError
from ...protocol.fragments import MOST_FRAGMENTS
from ...protocol.messages import Given
from ...runtime.events import AUTO_HINT, EVENTS_VARIABLE, JoinedWithoutAuto, tell_launcher
from ...runtime.net.keys import require_text
from ...runtime.options import to_wire
from ..adapters.base import Adapter
from ..adapters.detect import with_adapter
from ..adapters.optimizers import as_optimizers
from ..adapters.selection import Selection
from .cadence import parse_interval
from .run import Run, RunSettings
from .saving.kept import kept_from

log = logging.getLogger("syncline")

P = ParamSpec("P")

_open_runs: "weakref.WeakValueDictionary[tuple[int, str, str | None], Run]" = weakref.WeakValueDictionary()


def _told_what_was_given(function: Callable[P, Run]) -> Callable[P, Run]:
    """`auto` must tell an argument that was left out from one that was given its default.

    It also finds the model's adapter, of which there may be a second to try.
    """

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> Run:
        keywords["_given"] = set(keywords)
        model = args[0] if args else keywords.get("model")
        return with_adapter(model, lambda adapter: function(*args, **keywords, _adapter=adapter))  # type: ignore[arg-type]

    return call


@_told_what_was_given
def join(
    model: object,
    optimizer: object = None,
    *,
    auto: bool = False,
    every: int | str = "10s",
    name: str = "model",
    overlap: bool = False,
    fragments: int = 1,
    check_frozen: bool = True,
    broker: str | os.PathLike[str] | None = None,
    wait: bool = True,
    exclude: Iterable[str] = (),
    include: Iterable[str] = (),
    fresh: bool = False,
    keep: Mapping[str, object] | None = None,
    exit_on_stop: bool = True,
    **options: Any,
) -> Run:
    """Make this process a worker on the state `name`, and load its newest version into `model`.

    `model` is a dict of numpy arrays, a `torch.nn.Module`, a Keras, Flax NNX or MLX model, a `Tree`,
    a scikit-learn linear or MLP estimator, or of a class that was given to `register_adapter`.
    `optimizer` is one optimizer or a list; its own copies of the weights then follow each sync. `exclude`
    names tensors that stay each worker's own, and `include` frozen ones that travel like buffers.
    The optimizer, and the objects in `keep`, are saved on this worker's disk and restored here.
    With `auto`, syncline chooses whichever of `every`, `rule`, `codec`, `overlap` and `fragments` are not
    given. `every` is a number of steps, or a time such as "10s". With `overlap`, training goes on while a
    sync travels. With `fragments`, it does too, and the model syncs in that many parts, in turn.
    `check_frozen=False` skips comparing frozen parameters with the other workers'. `broker`
    defaults to SYNCLINE_BROKER; with neither, the script trains alone. With `wait=False`, closing does not
    wait for the other workers. With `fresh`, the state is discarded, and starts anew from this model.
    With `exit_on_stop=False`, a stop only sets `run.stopping`.
    `options` are those of `Client.open`.
    """
    named = options.pop("_given")
    adapter = options.pop("_adapter")
    steps, seconds = parse_interval(every)
    _check(auto, fresh, fragments)
    to_wire(options)  # so that a script that trains alone meets a bad option too
    adapter.exclude = Selection("exclude", exclude)
    adapter.include = Selection("include", include)
    optimizers = as_optimizers(optimizer, adapter)
    kept = kept_from(keep, adapter)
    address = broker_address(broker)
    timed = not (auto and address) or "every" in named
    given = Given(
        every_steps=steps if timed else 0,
        every_seconds=seconds if timed else 0.0,
        fragments=int(fragments) if "fragments" in named else 0,
        overlap=bool(overlap) if "overlap" in named else None,
        codec="codec" in named,
    )
    if address and "auto" not in named:
        _mention_auto()
    # A notebook cell that is run again must not leave its earlier self holding up the rounds.
    for (owner, *state), earlier in list(_open_runs.items()):
        if state == [name, address] and (owner == id(model) or (fresh and earlier._is_this_threads())):
            earlier._leave()
    settings = RunSettings(
        name, address, given, auto, check_frozen, wait, options, optimizers, fresh, kept, bool(exit_on_stop)
    )
    run = _run_in_group(adapter, settings) or Run(adapter, settings)
    _open_runs[id(model), name, address] = run
    return run


def broker_address(broker: str | os.PathLike[str] | None) -> str | None:
    require_text(broker=broker)
    return os.fspath(broker) if broker else os.environ.get("SYNCLINE_BROKER", "").strip() or None


def _run_in_group(adapter: Adapter, settings: RunSettings) -> Run | None:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    from .groups.start import run_in_group

    return run_in_group(adapter, settings)


def _check(auto: object, fresh: object, fragments: object) -> None:
    for name, flag in {"auto": auto, "fresh": fresh}.items():
        if not isinstance(flag, bool):
            raise UsageError(f"{name} is True or False, not {flag!r:.40}.")
    if (
        isinstance(fragments, bool)
        or not isinstance(fragments, Integral)
        or not 1 <= int(fragments) <= MOST_FRAGMENTS
    ):
        raise UsageError(
            f"fragments is a whole number from 1 to {MOST_FRAGMENTS}, such as 5, not {fragments!r:.40}."
        )


@cache
def _mention_auto() -> None:
    if os.environ.get(EVENTS_VARIABLE):
        tell_launcher(JoinedWithoutAuto())
    else:
        log.info(AUTO_HINT)
