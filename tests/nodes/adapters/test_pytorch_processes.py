"""`join` beside PyTorch's own processes: DataLoader workers and DDP replicas."""

import sys
import textwrap
from contextlib import contextmanager

import pytest
from support.joining import serving

LOADERS = """
    import torch, syncline
    from torch.utils.data import DataLoader, TensorDataset

    if __name__ == "__main__":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = torch.nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        data = TensorDataset(torch.linspace(-1, 1, 80)[:, None])
        with syncline.join(model, every=3) as run:
            for method in ("fork", "spawn", "fork"):
                for (x,) in DataLoader(data, 8, True, num_workers=1, multiprocessing_context=method):
                    loss = (model(x.to(device)) - 3).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    run.step(len(x), loss)
"""

REPLICAS = """
    import sys, time, torch, syncline

    rank = syncline.rank()
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    ways = {
        "steps": {"every": 5},
        "time": {"every": "20ms"},
        "overlap": {"every": "20ms", "overlap": True},
        "fragments": {"every": 5, "fragments": 2},
        "auto": {"auto": True, "rule": "mean", "codec": "q4"},
    }
    for name, way in ways.items():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with syncline.join(model, name=name, **way) as run:
            synced = []
            while run.samples < 100:
                optimizer.zero_grad()
                (model(torch.zeros(1)) - 2 * rank).square().sum().backward()
                optimizer.step()
                time.sleep(0.003 * rank)  # so that the replicas' clocks disagree about when a sync is due
                synced.append(run.step())
        print(synced, run.samples, model.module.bias.item())
    torch.distributed.destroy_process_group()
"""


def test_dataloader_workers_under_fork_and_spawn_leave_the_run_alone(tmp_path):
    path = tmp_path / "loaders.py"
    path.write_text(textwrap.dedent(LOADERS))
    with serving() as hub, hub.start(path) as script:
        script.output()
        final = hub.pull()
    assert (final.version, final.weight) == (10, 240)
    assert final["bias"][0] == pytest.approx(3, abs=0.01)


@contextmanager
def two_replicas(script, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    argv = ("-c", textwrap.dedent(script), tmp_path / "rendezvous")
    with (
        serving() as hub,
        hub.start(*argv, rank=0, workers=2) as first,
        hub.start(*argv, rank=1, workers=2) as second,
    ):
        yield hub, first, second


def test_ddp_replicas_sync_at_the_same_steps_and_drop_the_wrappers_prefix(tmp_path, monkeypatch):
    with two_replicas(REPLICAS, tmp_path, monkeypatch) as (hub, first, second):
        assert first.output() == second.output()
        for name in ("steps", "time", "overlap", "fragments", "auto"):
            final = hub.pull(name)
            assert sorted(final) == ["bias", "weight"]
            assert final["bias"][0] == pytest.approx(1, abs=0.01)


WRAPPED = """
    import logging, sys, time, torch, syncline
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
    from torch.nn.parallel import DistributedDataParallel as DDP

    logging.basicConfig(stream=sys.stdout)
    rank = syncline.rank()
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)

    for original in (False, True):
        inner = torch.nn.Sequential(torch.nn.Linear(4, 4))
        wrapper = FSDP(inner, device_id=torch.device("cpu"), use_orig_params=original)
        before = [weight.clone() for weight in wrapper.parameters()]
        for model in (wrapper, inner, inner[0], fully_shard(torch.nn.Linear(4, 4))):
            try:
                syncline.join(model, name="sharded").close()
            except syncline.UsageError as error:
                print("refused:", "A worker needs the whole model" in str(error))
        assert all(map(torch.equal, before, wrapper.parameters()))

    for name in ("inside", "wrapped later"):
        torch.manual_seed(rank)
        model = torch.nn.Linear(4, 1)
        wrapper = DDP(model) if name == "inside" else None
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with syncline.join(model, optimizer, name=name, every="20ms", grace=1000) as run:
            wrapper = wrapper or DDP(model)
            synced = []
            while run.samples < 100:
                optimizer.zero_grad()
                (wrapper(torch.randn(8, 4)) - 2 * rank).square().mean().backward()
                optimizer.step()
                time.sleep(0.003 * rank)
                synced.append(run.step())
        print(synced, model.bias.item())
    torch.distributed.destroy_process_group()
"""


def test_fsdp_is_refused_untouched_and_a_module_inside_ddp_keeps_its_replicas_in_step(tmp_path, monkeypatch):
    with two_replicas(WRAPPED, tmp_path, monkeypatch) as (hub, first, second):
        output = first.output()
        assert output == second.output()
        assert output.count("refused: True") == 8 and "WARNING" not in output
        assert sorted(state.name for state in hub.status().states) == ["inside", "wrapped later"]
        assert hub.pull("inside")["bias"][0] == pytest.approx(1, abs=0.2)
