"""Places from the variables of launchers that the tests cannot run, and of launchers inside one another."""

import os
import subprocess
import sys
from unittest import mock

import pytest

import syncline
from syncline.launch.agent.environment import environment_for
from syncline.launch.agent.messages import Start


def ours(rank, local_rank, size):
    return f"SYNCLINE_RUN= SYNCLINE_RANK={rank} SYNCLINE_LOCAL_RANK={local_rank} SYNCLINE_WORLD_SIZE={size} "


def torchrun(rank, size, per_node=None):
    local = f"LOCAL_RANK={rank % (per_node or size)} LOCAL_WORLD_SIZE={per_node or size}"
    return f"TORCHELASTIC_RUN_ID=none RANK={rank} WORLD_SIZE={size} {local} "


def srun(rank, local_rank, size):
    return f"SLURM_PROCID={rank} SLURM_LOCALID={local_rank} SLURM_STEP_NUM_TASKS={size} "


def variables(text):
    return dict(word.split("=") for word in text.split())


def place(environment):
    with mock.patch.dict(os.environ, environment):
        return syncline.rank(), syncline.local_rank(), syncline.world_size()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("JOB_COMPLETION_INDEX=2 SYNCLINE_WORLD_SIZE=3", (2, 0, 3)),
        ("JOB_COMPLETION_INDEX=1 SYNCLINE_WORLD_SIZE=6 " + torchrun(1, 2), (3, 1, 6)),
        ("JOB_COMPLETION_INDEX=1 " + torchrun(2, 4, per_node=2), (2, 0, 4)),
        (srun(3, 1, 4) + "RANK=3 WORLD_SIZE=4", (3, 1, 4)),
        (srun(3, 1, 4) + "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (3, 1, 4)),
        (srun(1, 0, 2) + "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (3, 1, 4)),
        (srun(1, 0, 2) + torchrun(1, 2), (3, 1, 4)),
        (srun(1, 0, 2) + torchrun(2, 4, per_node=2), (2, 0, 4)),
        (srun(0, 0, 4) + "SLURM_PTY_PORT=1 " + torchrun(1, 2), (1, 1, 2)),
        (ours(1, 1, 2) + srun(0, 0, 1) + torchrun(1, 2), (3, 3, 4)),
        (ours(1, 1, 2) + "RANK=1 LOCAL_RANK=1 WORLD_SIZE=2", (1, 1, 2)),  # a script that starts DDP itself
        ("SYNCLINE_RANK=5 " + torchrun(1, 2), (5, 0, 1)),
        ("SYNCLINE_WORLD_SIZE=3", (0, 0, 3)),
    ],
)
def test_a_worker_finds_its_place(text, expected):
    assert place(variables(text)) == expected


@pytest.mark.parametrize("counts", [(2, 2), (4, 1, 2), (1, 8)])
@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_differ_whatever_number_each_torchrun_starts(counts, nodes):
    ranks = [
        place(variables(ours(host, 0, len(counts)) + torchrun(index, count * nodes, count)))[0]
        for host, count in enumerate(counts)
        for index in range(count)
    ]
    assert ranks[0] == 0
    assert len(set(ranks)) == sum(counts)


def test_a_torchrun_around_syncline_run_is_not_taken_for_one_inside_it():
    order = Start("rank 1", [], {name: text.encode() for name, text in variables(ours(1, 1, 3)).items()})
    with mock.patch.dict(os.environ, variables(torchrun(1, 2))):
        inherited = environment_for(order)
    assert place({os.fsdecode(name): os.fsdecode(text) for name, text in inherited.items()}) == (1, 1, 3)


def test_a_pod_of_an_indexed_job_has_its_index_and_is_told_once_how_to_learn_the_size():
    script = "import syncline as s; print(s.rank(), s.world_size(), s.world_size())"
    pod = os.environ | {"JOB_COMPLETION_INDEX": "2"}
    result = subprocess.run([sys.executable, "-c", script], env=pod, capture_output=True, text=True)
    assert result.stdout == "2 1 1\n"
    assert result.stderr.count("set SYNCLINE_WORLD_SIZE") == 1
