"""`attach` on the real Lightning, in real processes."""

import os

import pytest
from support import ROOT
from support.attached import EXACT, Stage, agreed, history, last_logged
from support.joining import serving
from support.nursery import nursery


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    modules = (
        "lightning",
        "gcsfs",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "syncline.nodes.trainers.lightning_fit",
    )
    with nursery(tmp_path_factory.mktemp("logs"), *modules) as started:
        yield started


@pytest.fixture
def stage(imported, tmp_path):
    with imported.tidy():
        yield Stage(imported, "with_lightning.py", tmp_path)


def test_two_workers_of_which_one_is_killed_train_each_sample_once_and_end_alike(stage):
    how = {"args": {"val_check_interval": 0.5}, "loader": {"shuffle": True, "num_workers": 1}}
    plain = stage.start(None, cwd=stage.folder / "plain", args=how["args"])
    with serving() as hub:
        steady, restarted = stage.with_a_restart(hub, **how)
        assert hub.pull().weight == 3 * 96
        assert {"val_loss", "train_loss_epoch"} <= set(history(hub).names)
    stage.require_each_sample(96, times=3)
    for name in ("weights", "step", "best"):
        assert steady[name] == restarted[name]
    assert {*steady["epochs"], *restarted["epochs"]} >= {1, 2}
    assert list(agreed("validations", steady, restarted)) == [12, 24, 36, 48, 60, 72]
    assert all(each in plain.result()["rates"] for each in steady["rates"] + restarted["rates"])
    kept = {name for name in os.listdir(stage.folder / "checkpoints") if not name.startswith(".")}
    assert kept == {"last.ckpt", os.path.basename(steady["best"])}


@pytest.mark.parametrize(
    "args",
    [{"accumulate_grad_batches": 5}, {"max_steps": 40, "val_check_interval": 7, "limit_train_batches": 20}],
)
def test_one_worker_matches_the_plain_trainer(stage, args):
    plain = stage.start(None, cwd=stage.folder / "plain", args=args)
    with serving() as hub:
        attached = stage.start(hub, options=EXACT, args=args).result()
    plain = plain.result()
    assert os.path.basename(attached.pop("best")) == os.path.basename(plain.pop("best"))
    assert attached == plain


def test_early_stopping_on_a_stream_holds_for_all_and_for_a_restart(stage):
    how = {"stream": True, "early": 1, "sign": -1, "args": {"max_epochs": 30}}
    with serving() as hub:
        first, second = stage.with_a_restart(hub, **how)
        late = stage.start(hub, 1, 2, **how).result()
    epochs = 1 + max(first["epochs"] + second["epochs"])
    assert 3 <= epochs < 30 and first["step"] == 24 * epochs
    stage.require_each_sample(96, times=epochs)
    assert all(rate == 0.02 * 0.5**epoch for _, epoch, rate in first["rates"] + second["rates"])
    for name in ("weights", "step", "best"):
        assert first[name] == second[name] == late[name]


def test_a_plain_runs_checkpoint_starts_a_new_state_under_manual_optimization(stage):
    checkpoint = stage.start(None, manual=True, args={"max_epochs": 1}).result()["best"]
    with serving() as hub:
        workers = [stage.start(hub, rank, 2, manual=True, resume=checkpoint) for rank in range(2)]
        first, second = [worker.result() for worker in workers]
    stage.require_each_sample(96, times=3)
    assert first["weights"] == second["weights"] and first["step"] == 72


def test_a_ddp_group_is_one_worker_beside_a_plain_one(stage):
    with serving() as hub:
        how = {"loader": {"shuffle": True}}
        group = stage.group(hub, 0, 2, args={"strategy": "ddp", "devices": 2}, **how)
        plain = stage.start(hub, 1, 2, variables={"SYNCLINE_RUN": "run"}, **how)
        results = [worker.result() for worker in (*group, plain)]
        assert hub.pull().weight == 3 * 96
    stage.require_each_sample(96, times=3)
    assert len({(result["weights"], result["step"], result["best"]) for result in results}) == 1


def test_what_cannot_work_is_refused_before_training(stage):
    refused = stage.start(None, args={"strategy": "ddp_spawn", "devices": 2})
    assert refused.wait() == 1 and "cannot work with a strategy that pickles" in refused.said


def test_the_example_learns_on_two_workers(stage, imported):
    with serving() as hub:
        where = {"cwd": stage.folder, "hub": hub, "workers": 2}
        for worker in [
            imported.start(ROOT / "examples/lightning_mlp.py", rank=rank, **where) for rank in range(2)
        ]:
            worker.output()
        assert last_logged(hub, "accuracy") > 0.25


def test_a_worker_without_a_step_still_holds_each_meeting_and_a_resumed_run_has_the_lowered_rate(stage):
    """Each leg is one step. No loss counts as an improvement, so each epoch halves the rate."""
    how = {"size": 8, "plateau": True, "options": EXACT, "checkpoint": {"every_n_train_steps": 1}}
    with serving() as hub:
        first, second = [
            worker.result() for worker in [stage.start(hub, rank, 2, **how) for rank in range(2)]
        ]
        resumed = stage.start(hub, args={"max_epochs": 4}, **how).result()
    rates = sorted(first["rates"] + second["rates"] + resumed["rates"])
    assert rates == [[step, step // 2, 0.02 * 0.5 ** (step // 2)] for step in range(8)]
    assert first["best"] == second["best"] and first["best"].endswith("epoch=2-step=6.ckpt")
    assert [path.name for path in stage.folder.glob("checkpoints/*.ckpt")] == ["epoch=3-step=8.ckpt"]
