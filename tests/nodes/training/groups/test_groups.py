"""DDP and FSDP2 groups as single workers, in real processes over gloo."""

import re
import signal
import sys
from pathlib import Path

import pytest
from support import ROOT
from support.attached import Stage, torchrun
from support.cli_processes import cli, succeeded
from support.joining import eventually, serving
from support.nursery import QUIET, nursery
from support.relay import Relay

LAUNCHED = {"SYNCLINE_RUN": "run"}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    modules = "torch.distributed.fsdp", "torch._dynamo", "syncline.nodes.training.groups.start"
    with nursery(tmp_path_factory.mktemp("logs"), *modules) as started:
        yield started


@pytest.fixture
def stage(imported, tmp_path):
    with imported.tidy():
        yield Stage(imported, Path(__file__).with_name("in_a_group.py"), tmp_path)


def alike(results, *names):
    return all(result[name] == results[0][name] for result in results for name in names)


@pytest.mark.parametrize("options", [{"auto": True}, {"every": 4, "fragments": 2}], ids=["auto", "fragments"])
def test_groups_of_either_kind_and_size_share_a_state_with_a_plain_worker(stage, options):
    # Timing decides who draws the batches, and a large group takes few steps for them. So many epochs.
    how = {"options": options, "size": 120, "epochs": 20, "evaluate": True}
    with serving() as hub:
        processes = [
            *stage.group(hub, 0, 3, 2, wrap="ddp", **how),
            *stage.group(hub, 1, 3, 3, wrap="fsdp2", **how),
            stage.start(hub, 2, 3, variables=LAUNCHED, **how),
        ]
        results = [process.result() for process in processes]
        assert sorted(hub.pull()) == ["1.bias", "1.weight", "2.bias", "2.weight"]
    assert alike(results, "weights", "version", "samples") and results[0]["samples"] == 20 * 120
    assert alike(results[:2], "synced") and alike(results[2:5], "synced")
    assert len({result["rank"] for result in results}) == 6
    assert results[0]["loss"] < 1
    for alarm in ("being undone", "were replaced", "does not travel", "same deltas", "Cannot save"):
        assert not any(alarm in process.said for process in processes)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_a_group_sends_and_receives_the_model_once(stage, wrap):
    def traffic(start):
        with serving() as hub, Relay(hub.address, record=True) as relay:
            hub.address = relay.address
            assert all(process.result()["version"] >= 4 for process in start(hub))
            return sum(map(len, relay.heard))

    how = {"steps": 8, "width": 500, "options": {"every": 2}}
    alone = traffic(lambda hub: [stage.start(hub, **how)])
    assert 1e6 < traffic(lambda hub: stage.group(hub, 0, 1, wrap=wrap, **how)) <= 1.1 * alone


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_losing_one_process_loses_its_worker_and_nothing_else(stage, wrap):
    how = {"options": {"every": 2}, "size": 96}
    with serving(liveness=2) as hub:
        plain = stage.start(hub, 1, 2, variables=LAUNCHED, **how)
        head, replica = stage.group(hub, 0, 2, wrap=wrap, signal="SIGKILL", signal_at=3, **how)
        assert (replica.wait(), head.wait()) == (-signal.SIGKILL, 1)
        assert plain.result()["samples"] == 3 * 96


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_sigterm_to_one_process_saves_all_and_the_group_resumes_to_the_bit(stage, wrap):
    how = {"wrap": wrap, "options": {"every": 4, "codec": "raw"}, "size": 97}
    whole = stage.group(None, 0, 1, **how)
    with serving() as hub:
        stopped = stage.group(hub, 0, 1, signal="SIGTERM", signal_at=9, **how)
        assert [process.wait() for process in stopped] == [-signal.SIGTERM] * 2
        assert hub.pull().weight == 10 * 8
        results = [process.result() for process in stage.group(hub, 0, 1, **how)]
    assert [result["moments"] for result in results] == [[10] * 4] * 2
    assert alike([*results, whole[0].result()], "weights")


def test_a_stop_ends_every_process_of_a_group(stage):
    with serving() as hub:
        group = stage.group(hub, 0, 1, wrap="ddp", epochs=10**6, options={"every": 2})
        eventually(lambda: any(state.version > 1 for state in hub.status().states))
        hub.stop()
        assert [process.has_result() for process in group] == [False, False]


@pytest.mark.parametrize("wrap", ["ddp", "later"])
def test_processes_that_count_as_a_worker_each_still_train_in_step(stage, wrap):
    """Their ranks are given one by one, so the state waits for two."""
    with serving() as hub:
        how = {"wrap": wrap, "steps": 40, "options": {"every": "20ms", "grace": 1000}}
        processes = [
            stage.start(hub, rank, 2, variables=own | {"SYNCLINE_LOCAL_RANK": rank}, **how)
            for rank, own in enumerate(torchrun(2, launched=False))
        ]
        results = [process.result() for process in processes]
    assert alike(results, "weights", "synced") and results[0]["samples"] == 2 * 40 * 4


@pytest.mark.parametrize(
    "how, complaint",
    [
        ({"wrap": "later"}, "Wrap the model before join()"),
        ({"wrap": "fsdp1"}, "FSDP2's fully_shard"),
        ({"wrap": "ddp", "stray": True}, "Process 0 of this group called step, but process 1 called sync"),
        ({"wrap": "fsdp2", "options": {"exclude": ["none"]}}, "matches none of the model's tensors"),
    ],
)
def test_every_process_hears_why_its_group_cannot_train(stage, how, complaint):
    with serving() as hub:
        for process in stage.group(hub, 0, 1, **how):
            assert process.wait() == 1 and complaint in process.said


def test_the_example_trains_under_the_real_torchrun_and_launcher(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]

    output = succeeded(cli("run", "-n", 1, *torchrun, ROOT / "examples/fsdp2.py", cwd=tmp_path, env=QUIET))
    (loss,) = set(re.findall(r"loss (\d\.\d{4})", output))
    assert float(loss) < 0.3
