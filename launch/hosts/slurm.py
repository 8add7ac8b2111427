"""The nodes of a Slurm allocation, and how to start a process on one."""

import functools
import os
import re
import shlex
import subprocess

from ...protocol.errors import UsageError
from .hostfile import HostEntry

# srun would take these for the step's own, though they are about many tasks or nodes and the step has one.
_GPU_REQUESTS = (
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
)


def in_allocation() -> bool:
    return "SLURM_JOB_NODELIST" in os.environ


def allocated_hosts(with_slots: bool) -> list[HostEntry]:
    if (copies := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
        raise UsageError(f"srun started {copies} copies of this command. Leave srun out: syncline calls it.")
    names = _show("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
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
    hidden = {name: os.environ[name] for name in _GPU_REQUESTS if name in os.environ}
    gpus = _gpus_by_node(os.environ["SLURM_JOB_ID"]).get(node) if hidden else None
    if not gpus:
        return _step(node, argv)
    restore = shlex.join(["export", *(f"{name}={value}" for name, value in hidden.items())])
    task = ["/bin/sh", "-c", f'{restore}; exec "$@"', "sh", *argv]
    hide = [word for name in hidden for word in ("-u", name)]
    return ["env", *hide, *_step(node, [f"--gpus={gpus}", *task])]


def _step(node: str, words: list[str]) -> list[str]:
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
        *words,
    ]


@functools.cache
def _gpus_by_node(job: str) -> dict[str, int]:
    """No variable has these, and they may differ from node to node."""
    # The id of an array's last job also stands for the whole array.
    jobs = _show("job", job, "--details", "--oneliner").splitlines()
    details = next((line for line in jobs if line.startswith(f"JobId={job} ")), "")
    return {
        node: sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:(]+:)?(\d+)\(IDX", resources)))
        for nodes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", details)
        for node in _show("hostnames", nodes).split()
    }


def _show(*words: str) -> str:
    try:
        return subprocess.run(
            ["scontrol", "show", *words], stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(
            f"Cannot list the nodes of this Slurm allocation: {error}. To stay here, add --hosts localhost."
        ) from None
