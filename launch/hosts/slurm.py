"""The nodes of a Slurm allocation, and how to start a process on one."""

import os
import re
import subprocess

from ...protocol.errors import UsageError
from .hostfile import HostEntry


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def allocated_hosts(with_slots: bool) -> list[HostEntry]:
    if (copies := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
        raise UsageError(f"srun started {copies} copies of this command. Leave srun out: syncline calls it.")
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    try:
        names = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(
            f"Cannot list the nodes of this Slurm allocation: {error}. To stay here, add --hosts localhost."
        ) from None
    # A job that asked for no tasks has its CPUs in SLURM_TASKS_PER_NODE.
    if not with_slots or not {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"} & set(os.environ):
        return [HostEntry(name) for name in names]
    tasks = tasks_per_node(os.environ.get("SLURM_TASKS_PER_NODE", ""))
    return [HostEntry(name, tasks[index] if index < len(tasks) else None) for index, name in enumerate(names)]


def tasks_per_node(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as "2(x3),1"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def srun(node: str, argv: list[str]) -> list[str]:
    """One step that has all of the job's CPUs and GPUs on a node."""
    return [
        "srun",
        f"--nodelist={node}",
        "--nodes=1",
        "--ntasks=1",
        "--ntasks-per-node=1",
        "--whole",
        "--overlap",
        "--cpu-bind=none",
        "--mpi=none",
        "--export=ALL",
        "--job-name=syncline",
        *argv,
    ]
