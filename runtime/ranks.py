"""A worker's place in its run, as told by whatever started it."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from ..protocol.errors import UsageError

log = logging.getLogger("syncline")

# Set by `syncline run` when it runs inside torchrun or mpirun, whose variables its workers inherit.
OUTER_LAUNCHERS = "SYNCLINE_OUTER_LAUNCHERS"


class _Variables(NamedTuple):
    """The names that one launcher uses. "" is what it does not tell."""

    rank: str
    local_rank: str
    size: str
    local_size: str = ""


class _Place(NamedTuple):
    rank: int
    local_rank: int
    size: int | None
    is_nested: bool = False


_OURS = _Variables("SYNCLINE_RANK", "SYNCLINE_LOCAL_RANK", "SYNCLINE_WORLD_SIZE")
_TORCHRUN = _Variables("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_KUBERNETES = _Variables("JOB_COMPLETION_INDEX", "", "")
# The innermost comes first: torchrun may run under srun.
_OTHERS = (
    _TORCHRUN,
    _Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))),
    _Variables("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_PROCID too, but only tasks of srun have a step.
    _Variables("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    _KUBERNETES,
)


def rank() -> int:
    """This worker's number in the run, from 0."""
    return _place().rank


def local_rank() -> int:
    """This worker's number on its machine, from 0."""
    return _place().local_rank


def world_size() -> int:
    """How many workers the run started."""
    place = _place()
    if place.size is None:
        _warn_of_unknown_size()
    return place.size or 1


def is_nested() -> bool:
    """Whether `world_size` is only this host's processes times the workers that `syncline run` started."""
    return _place().is_nested


def launchers_in(environment: Mapping[str, str]) -> str:
    """The value of OUTER_LAUNCHERS for workers that inherit this environment."""
    return " ".join(each.rank for each in _OTHERS if each.local_size and each.local_size in environment)


def _place() -> _Place:
    found = [each for each in _OTHERS if all(name in os.environ for name in (each.rank, each.size) if name)]
    if _OURS.rank in os.environ:
        place = _read(_OURS)
        outer = os.environ.get(OUTER_LAUNCHERS, "").split()
        inner = [each for each in found if each.local_size in os.environ and each.rank not in outer]
        # Without SYNCLINE_RUN the rank was set by hand, and is final.
        return _nest(place, inner[0]) if inner and "SYNCLINE_RUN" in os.environ else place
    if len(found) > 1 and _is_standalone_torchrun():
        place = _nest(_told_by(found[1:]), _TORCHRUN)
    else:
        place = _told_by(found)
    size = _number(_OURS.size, 1) if _OURS.size in os.environ else place.size
    return _Place(place.rank, _number(_OURS.local_rank, 0, place.local_rank), size)


def _told_by(launchers: list[_Variables]) -> _Place:
    if not launchers:
        return _Place(0, 0, 1)
    place = _read(launchers[0])
    # `srun --mpi=pmi2` gives PMI's rank and no local rank, but Slurm's own variables tell of the same task.
    for each in launchers:
        if each.local_rank in os.environ and _read(each).rank == place.rank:
            return place._replace(local_rank=_read(each).local_rank)
    return place


def _is_standalone_torchrun() -> bool:
    """Whether torchrun knows only of its own processes, though srun or the like may have started several."""
    is_alone = os.environ.get(_TORCHRUN.size) == os.environ.get(_TORCHRUN.local_size)
    # The shell of `srun --pty` is the only one of its step's tasks that runs what is typed.
    return is_alone and "TORCHELASTIC_RUN_ID" in os.environ and "SLURM_PTY_PORT" not in os.environ


def _nest(outer: _Place, inner: _Variables) -> _Place:
    """Each process of the outer launcher starts a group of workers on its machine."""
    index = _number(inner.local_rank, 0)
    count = _number(inner.local_size, 1)
    local = outer.local_rank * count + index
    if outer.size is None:
        return _Place(outer.rank * count + index, local, None)
    # Dealt in turn, so that ranks differ even where one group is larger than another.
    return _Place(index * outer.size + outer.rank, local, outer.size * count, is_nested=True)


def _read(names: _Variables) -> _Place:
    size = _number(names.size, 1) if names.size else None
    return _Place(_number(names.rank, 0), _number(names.local_rank, 0), size)


def _number(name: str, least: int, default: int | None = None) -> int:
    text = os.environ.get(name, str(default or least)).strip()
    if not text.isdecimal() or int(text) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {text!r}.")
    return int(text)


@functools.cache
def _warn_of_unknown_size() -> None:
    log.warning(
        "Kubernetes does not tell a pod how many there are, so world_size() is 1; "
        "set SYNCLINE_WORLD_SIZE to the number of workers in the Job"
    )
