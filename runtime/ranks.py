"""A worker's place in its run, as told by whatever started it."""

import os

from ..protocol.errors import UsageError

# Rank, local rank and world size. The innermost launcher comes first: torchrun may run under srun.
_LAUNCHERS = (
    ("SYNCLINE_RANK", "SYNCLINE_LOCAL_RANK", "SYNCLINE_WORLD_SIZE"),
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    # A batch script has SLURM_PROCID too, but only tasks of srun have a step.
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
)


def _read(column: int, default: int) -> int:
    for names in _LAUNCHERS:
        ours = names is _LAUNCHERS[0] and any(name in os.environ for name in names)
        if ours or (names[0] in os.environ and names[2] in os.environ):
            text = os.environ.get(names[column], str(default)).strip()
            if not text.isdecimal() or int(text) < default:
                raise UsageError(f"{names[column]} must be a whole number from {default} up, not {text!r}.")
            return int(text)
    return default


def rank() -> int:
    """This worker's number in the run, from 0."""
    return _read(0, 0)


def local_rank() -> int:
    """This worker's number on its machine, from 0."""
    return _read(1, 0)


def world_size() -> int:
    """How many workers the run started."""
    return _read(2, 1)
