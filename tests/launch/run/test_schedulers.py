"""Workers placed by a real Slurm, torchrun and mpirun, each on test machines of its own."""

import os
import re
from contextlib import ExitStack, contextmanager

import pytest
from support import ROOT
from support.cli_processes import succeeded
from support.launching import COUNT, counted, eventually, launched
from support.machines import machines, on
from support.needs import need_program

SBATCH = ROOT / "examples" / "slurm.sbatch"

SLURM_CONF = """
ClusterName=test
SlurmctldHost=desk({desk})
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=one NodeAddr={one} CPUs=2
NodeName=two NodeAddr={two} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def hosts(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)  # where every machine sees it
    with machines(tmp_path, "desk", "one", "two") as hosts:
        yield hosts


@pytest.fixture
def slurm(hosts, tmp_path, monkeypatch):
    need_program("slurmctld", "slurm-wlm")
    need_program("munged", "munge")
    desk, one, two = hosts
    (tmp_path / "slurm.conf").write_text(
        SLURM_CONF.format(root=tmp_path, **{m.name: m.address for m in hosts})
    )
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

    (log := tmp_path / "job.log").touch()
    job = here(
        "sbatch", "--parsable", "--output", log, "--open-mode=append", SBATCH, "count.py", "inf"
    ).strip()
    wait_for(lambda: "has version 3" in log.read_text())
    assert places(log.read_text()) == ["0 of 4 on one", "1 of 4 on one", "2 of 4 on two", "3 of 4 on two"]
    assert "with shards on one, two" in log.read_text()

    here("scontrol", "requeue", job)
    wait_for(lambda: here("squeue", "--noheader", "--format=%T") == "PENDING\n")
    here("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: len(places(log.read_text())) == 8)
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
