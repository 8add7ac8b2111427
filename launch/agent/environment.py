"""The variables of a process that the agent starts."""

import os
import sys
from collections.abc import Mapping

from ...runtime.cores import usable_cores, visible_cores
from ...runtime.ranks import OUTER_LAUNCHERS, launchers_in
from .messages import Start

GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def environment_for(order: Start) -> dict[bytes, bytes]:
    """What the order sets is final."""
    ordered = {name: os.fsdecode(value) for name, value in order.environment.items()}
    variables = dict(os.environ)
    # ssh does not activate the environment, whose programs lie beside its Python.
    if (programs := os.path.dirname(sys.executable)) not in os.get_exec_path():
        variables["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])
    if (threads := max(1, usable_cores() // order.neighbours)) < visible_cores() or order.neighbours > 1:
        # OpenBLAS, MKL and PyTorch all go by this one, and each has a name of its own that overrides it.
        variables.setdefault("OMP_NUM_THREADS", str(threads))
    if "SYNCLINE_LOCAL_RANK" in ordered and _slurm_binds_gpus(variables):
        index = int(ordered["SYNCLINE_LOCAL_RANK"]) % order.neighbours
        for name in variables.keys() & GPU_LISTS:
            variables[name] = ",".join(_share(variables[name].split(","), index, order.neighbours))
    variables |= ordered
    variables.pop("SYNCLINE_KEY", None)  # an invite has all that is needed
    if outer := launchers_in(variables):
        variables[OUTER_LAUNCHERS] = outer
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _slurm_binds_gpus(variables: Mapping[str, str]) -> bool:
    """Whether srun would show each task only its own GPUs. The agent is one task, and has them all."""
    return (
        "SLURM_GPUS_PER_TASK" in variables
        or "SLURM_NTASKS_PER_GPU" in variables
        or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")
        or any(kind in variables.get("SLURM_GPU_BIND", "") for kind in ("single:", "per_task:"))
    )


def _share(gpus: list[str], index: int, workers: int) -> list[str]:
    """Workers with neighbouring ranks share a GPU if there are too few."""
    start = index * len(gpus) // workers
    return gpus[start : max((index + 1) * len(gpus) // workers, start + 1)]
