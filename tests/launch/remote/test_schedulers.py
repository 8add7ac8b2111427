"""Workers placed by a real Slurm, torchrun and mpirun, each on test machines of its own."""

import os
import re
import stat
import time
from contextlib import ExitStack, contextmanager

import pytest
from support import ROOT
from support.cli_processes import succeeded
from support.launching import COUNT, counted, eventually, launched
from support.machines import machines, on
from support.needs import need_program

SBATCH = ROOT / "examples" / "slurm.sbatch"

SHOW_GPUS = 'echo "has $(hostname) $SYNCLINE_LOCAL_RANK $CUDA_VISIBLE_DEVICES"'
SHOW_PLACE = "import syncline as s; print(f'place {s.rank()} {s.local_rank()} {s.world_size()}\\n', end='')"

# It leaves a moment after the signal, so that a second copy would be seen.
NOTICE = """
import os, signal, sys, time
import numpy as np
import syncline

heard = []
signal.signal(signal.Signals[sys.argv[1]], lambda *_: heard.append(time.monotonic()))
with syncline.join({"w": np.zeros(1, np.float32)}, every=1) as run:
    run.step()
    print("ready")
    while not heard or time.monotonic() < heard[0] + 1.5:
        time.sleep(0.05)
print("heard", len(heard))
"""

SLURM_CONF = """
ClusterName=test
SlurmctldHost=desk({desk})
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=one NodeAddr={one} CPUs=4 Gres=gpu:fake:4
NodeName=two NodeAddr={two} CPUs=4 Gres=gpu:fake:4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)  # where every machine sees it
    with machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


@pytest.fixture
def slurm(hosts, tmp_path, monkeypatch, request):
    """Its parameter is how it tracks a step's processes, which decides whom it signals."""
    need_program("slurmctld", "slurm-wlm")
    need_program("munged", "munge")
    desk, one, two = hosts
    (tmp_path / "slurm.conf").write_text(
        SLURM_CONF.format(
            root=tmp_path,
            tracking=getattr(request, "param", "linuxproc"),
            **{m.name: m.address for m in hosts},
        )
    )
    for index in range(4):  # each is /dev/null under another name
        os.mknod(tmp_path / f"gpu{index}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    (tmp_path / "gres.conf").write_text(f"Name=gpu Type=fake Flags=nvidia_gpu_env File={tmp_path}/gpu[0-3]\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "munge.key").touch(0o600)
    (tmp_path / "munge.key").write_bytes(os.urandom(128))
    files = [f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:

        def start(machine, *argv):
            return stack.enter_context(launched(machine.command(argv)))

        munge = start(desk, "munged", "--foreground", "--force", f"--socket={tmp_path}/munge.socket", *files)
        munge.expect("Created .* work thread")
        controller = start(desk, "slurmctld", "-D", "-i")
        controller.expect("Running as primary controller")
        nodes = [start(machine, "slurmd", "-D") for machine in (one, two)]
        eventually(
            lambda: on(desk, "sinfo", "--noheader", "--format=%D %T").stdout == "2 idle\n",
            context=lambda: "\n".join(daemon.output for daemon in (controller, *nodes)),
        )
        yield desk


@contextmanager
def serving(desk, tmp_path):
    """A broker as a service would run it. Yields the variable that leads to it."""
    key, invite = ["--key", tmp_path / "key"], tmp_path / "invite"
    with launched(desk.command(["syncline", "broker", "--bind", "tcp://0.0.0.0:7700", *key])) as broker:
        broker.expect("listening on")
        succeeded(on(desk, "syncline", "invite", "--broker", f"{desk.address}:7700", *key, "-o", invite))
        yield f"SYNCLINE_BROKER={invite}"


def places(output):
    return sorted(re.findall(r"rank (\d+ of \d+ on \w+) is", output))


def test_the_sbatch_example_places_a_worker_for_each_task_and_resumes_when_requeued(slurm, tmp_path):
    def here(*argv):
        return succeeded(on(slurm, *argv, directory=tmp_path))

    def wait_for(condition):
        eventually(condition, context=log.read_text)

    def has_started_again():
        """Slurm puts a requeued job off for two minutes, and again if a node refuses so early a start."""
        if here("squeue", "--noheader", "--format=%T") == "PENDING\n":
            time.sleep(1)
            on(slurm, "scontrol", "release", job)
            on(slurm, "scontrol", "update", f"JobId={job}", "StartTime=now")
        return len(places(log.read_text())) == 8

    (log := tmp_path / "job.log").touch()
    job = here(
        "sbatch", "--parsable", "--output", log, "--open-mode=append", SBATCH, "count.py", "inf"
    ).strip()
    wait_for(lambda: "has version 3" in log.read_text())
    assert places(log.read_text()) == ["0 of 4 on one", "1 of 4 on one", "2 of 4 on two", "3 of 4 on two"]
    assert "with shards on one, two" in log.read_text()

    here("scontrol", "requeue", job)
    wait_for(has_started_again)
    assert all(int(start) >= 12 for start in re.findall(r"starts at (\d+)", log.read_text())[4:])

    here("syncline", "stop")
    wait_for(lambda: "JobState=COMPLETED" in here("scontrol", "show", "job"))
    here("syncline", "export", "model", "-o", "model")
    assert counted(tmp_path / "model") >= log.read_text().count("has version")


def test_workers_take_their_ranks_from_srun(slurm, tmp_path):
    with serving(slurm, tmp_path) as broker:
        result = on(slurm, "env", broker, "srun", "--nodes=2", "python", "count.py", 6, directory=tmp_path)
    assert places(succeeded(result)) == ["0 of 2 on one", "1 of 2 on two"]
    assert result.stdout.count("ends at 6") == 2


def test_workers_take_their_ranks_from_mpirun(hosts, tmp_path):
    need_program("mpirun", "openmpi-bin")
    mpirun = ["mpirun", "--allow-run-as-root", "--host", "one,two", "-x", "SYNCLINE_BROKER", "-x", "PATH"]
    with serving(hosts["desk"], tmp_path) as broker:
        result = on(hosts["desk"], "env", broker, *mpirun, "python", "count.py", 6, directory=tmp_path)
    assert places(succeeded(result)) == ["0 of 2 on one", "1 of 2 on two"]
    assert result.stdout.count("ends at 6") == 2


def test_workers_take_their_ranks_from_torchrun(hosts, tmp_path):
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    with serving(hosts["desk"], tmp_path) as broker:
        result = on(hosts["one"], "env", broker, *torchrun, "count.py", 6, directory=tmp_path)
    assert places(succeeded(result)) == ["0 of 2 on one", "1 of 2 on one"]
    assert result.stdout.count("ends at 6") == 2


def test_each_worker_sees_the_gpus_that_srun_would_give_its_task(slurm, tmp_path):
    jobs = {
        "--ntasks-per-node=4 --nodelist=one --gpus-per-task=1": "one 0 0; one 1 1; one 2 2; one 3 3",
        "--ntasks=3 --gpus-per-task=fake:2": "one 0 0,1; one 1 2,3; two 0 0,1",
        "--nodelist=one --gpus=2 --ntasks-per-gpu=2": "one 0 0; one 1 0; one 2 1; one 3 1",
        "--nodes=2 --gpus-per-node=1 --ntasks-per-gpu=2": "one 0 0; one 1 0; two 0 0; two 1 0",
        "--nodelist=one --ntasks=2 --gres=gpu:2 --gpu-bind=single:1": "one 0 0; one 1 1",
        # These do not bind GPUs to tasks.
        "--nodes=2 --ntasks=2 --gpus=8": "one 0 0,1,2,3; two 0 0,1,2,3",
        "--nodelist=one --ntasks=2 --gres=gpu:2": "one 0 0,1; one 1 0,1",
    }
    (tmp_path / "show").write_text(f"#!/bin/sh\n{SHOW_GPUS}\n")
    (tmp_path / "show").chmod(0o700)
    seen = {}
    for request in jobs:
        job = ["salloc", *request.split(), "syncline", "run", "--no-durable", "--shards=1", "./show"]
        result = on(slurm, *job, directory=tmp_path)
        seen[request] = "; ".join(sorted(re.findall("has (.*)", result.stdout))) or result.stderr
    assert seen == jobs


@pytest.mark.parametrize(
    ("slurm", "whom", "name"),
    [("linuxproc", [], "USR1"), ("pgid", [], "USR2"), ("linuxproc", ["--batch"], "USR1")],
    ids=["to every process", "to the task alone", "to the batch script"],
    indirect=["slurm"],
)
def test_slurms_signal_reaches_each_worker_once_and_ends_nothing(slurm, tmp_path, whom, name):
    def here(*argv):
        return succeeded(on(slurm, *argv, directory=tmp_path))

    (tmp_path / "notice.py").write_text(NOTICE)
    (log := tmp_path / "job.log").touch()
    job = here("sbatch", "--parsable", "--ntasks-per-node=1", "-o", log, SBATCH, "notice.py", f"SIG{name}")
    eventually(lambda: log.read_text().count("ready") == 2, context=log.read_text)
    # As sbatch's --signal does, but that is looked at only twice a minute.
    here("scancel", *whom, f"--signal={name}", job.strip())
    eventually(lambda: not here("squeue", "--noheader"), context=log.read_text)
    assert re.findall(r"heard (\d+)", log.read_text()) == ["1", "1"], log.read_text()
    assert not re.search("Lost|Restarting", log.read_text())
    assert "JobState=COMPLETED" in here("scontrol", "show", "job")


def shown_places(result):
    return sorted(re.findall(r"place (.*)", succeeded(result)))


def test_tasks_of_srun_with_pmi2_have_their_own_local_ranks(slurm):
    result = on(slurm, "srun", "--mpi=pmi2", "--nodes=2", "--ntasks-per-node=2", "python", "-c", SHOW_PLACE)
    assert shown_places(result) == ["0 0 4", "1 1 4", "2 0 4", "3 1 4"]


def test_the_processes_of_torchrun_under_syncline_run_are_all_workers(hosts, tmp_path):
    (tmp_path / "both.py").write_text(f"{SHOW_PLACE}\n{COUNT}")
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    flags = ["--hosts", "one,two", "--shards", 1]
    result = on(hosts["desk"], "syncline", "run", *flags, *torchrun, "both.py", 8, directory=tmp_path)
    assert shown_places(result) == ["0 0 4", "1 0 4", "2 1 4", "3 1 4"]
    assert result.stdout.count("ends at 8") == 4


def test_the_processes_of_mpirun_under_syncline_run_are_all_workers(hosts):
    need_program("mpirun", "openmpi-bin")
    # Two of Open MPI's launchers that start at once would both make its directory.
    own_directory = 'TMPDIR=$(mktemp -d) exec mpirun --allow-run-as-root --oversubscribe "$@"'
    (script := hosts["desk"].home / "mpi").write_text(f"#!/bin/sh\n{own_directory}\n")
    script.chmod(0o700)
    result = on(hosts["desk"], "syncline", "run", "-n", 2, "./mpi", "-n", 2, "python", "-c", SHOW_PLACE)
    assert shown_places(result) == ["0 0 4", "1 2 4", "2 1 4", "3 3 4"]
