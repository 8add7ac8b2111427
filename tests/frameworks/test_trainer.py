"""`attach` on the real `transformers.Trainer`, in real processes."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.attached import EXACT, Stage, agreed, history
from support.joining import eventually, in_background, serving
from support.nursery import nursery

MEETINGS = {"eval_strategy": "steps", "eval_steps": 10, "save_steps": 10, "load_best_model_at_end": True}
ALARMS = ("being undone", "were replaced", "does not travel", "same deltas", "did not count", "single sample")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    modules = "transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo"
    with nursery(
        tmp_path_factory.mktemp("logs"), *modules, "syncline.nodes.trainers.hugging_face"
    ) as started:
        yield started


@pytest.fixture
def stage(imported, tmp_path):
    first = len(imported.children)
    with imported.tidy():
        yield Stage(imported, "with_trainer.py", tmp_path)
        assert [alarm for child in imported.children[first:] for alarm in ALARMS if alarm in child.said] == []


def is_the_state(path, hub):
    final = hub.pull()
    return all(np.array_equal(values, final[name]) for name, values in load_file(path).items())


def test_two_workers_of_which_one_is_killed_train_each_sample_once_and_end_alike(stage):
    with serving() as hub:
        args = MEETINGS | {"gradient_accumulation_steps": 2, "warmup_steps": 4, "save_total_limit": 2}
        steady, restarted = stage.with_a_restart(hub, resume=True, size=94, args=args)
        assert hub.pull().weight == 3 * 94
        assert is_the_state(stage.folder / "out/model.safetensors", hub)
        assert {"eval_loss", "learning_rate"} <= set(history(hub).names)
    stage.require_each_sample(94, times=3)
    for name in ("weights", "step", "best", "final"):
        assert steady[name] == restarted[name]
    evaluations = agreed("evaluations", steady, restarted)
    assert {*steady["epochs"], *restarted["epochs"]} == {1, 2, 3} and steady["step"] == 36
    assert list(evaluations) == [10, 20, 30, 36] and steady["final"] == min(evaluations.values())
    assert (stage.folder / "saved").read_text().split() == ["10", "20", "30", "36"]
    for step, rate in steady["rates"] + restarted["rates"]:
        assert rate == pytest.approx(0.01 * min(step / 4, (36 - step) / 32))


@pytest.mark.parametrize(
    "how", [{"args": {}}, {"stream": True, "args": {"max_steps": 30}}], ids=["sized", "stream"]
)
def test_one_worker_matches_the_plain_trainer(stage, how):
    how = how | {"size": 90, "args": MEETINGS | {"gradient_accumulation_steps": 2} | how["args"]}
    plain = stage.start(None, cwd=stage.folder / "plain", **how)
    with serving() as hub:
        attached = stage.start(hub, options=EXACT, **how).result()
    plain = plain.result()
    if how.get("stream"):  # a stream's first batch is read with generators of its own, which shifts dropout
        assert attached["final"] == pytest.approx(plain["final"], rel=0.05)
        assert attached["rates"] == plain["rates"]
        assert [path.read_text() for path in stage.folder.glob("seen-*")] == [
            path.read_text() for path in stage.folder.glob("plain/seen-*")
        ]
    else:
        assert attached == plain


def test_early_stopping_and_the_best_model_hold_for_all_and_for_a_newcomer(stage):
    """The held-out data runs the other way, so training soon harms it. Each worker has a disk of its own."""
    args = {"eval_strategy": "epoch", "save_strategy": "best", "metric_for_best_model": "loss"}
    how = {"early": 1, "sign": -1, "args": args | {"num_train_epochs": 30, "load_best_model_at_end": True}}
    with serving() as hub:
        workers = [stage.start(hub, rank, 2, stage.folder / str(rank), **how) for rank in range(2)]
        first, second = [worker.result() for worker in workers]
        samples = hub.pull().weight
        late = stage.start(hub, 2, 2, stage.folder / "late", **how).result()
        assert is_the_state(stage.folder / "0/out/model.safetensors", hub)
        assert hub.pull().weight == samples == 4 * first["step"]
    assert first["best"] == first["step"] - 2 * 24 < 600
    assert first["final"] == agreed("evaluations", first, second)[first["best"]]
    for name in ("weights", "step", "best", "final"):
        assert first[name] == second[name] == late[name]


def test_a_stream_is_split_among_the_workers_and_begins_again_at_its_end(stage):
    with serving() as hub:
        args = {"max_steps": 24, "gradient_accumulation_steps": 2}
        first, second = stage.with_a_restart(hub, stream=True, size=92, args=args)
    stage.require_each_sample(92, times=2)
    assert first["weights"] == second["weights"] and first["step"] == 24


def test_a_plain_runs_checkpoint_starts_a_new_state_and_other_data_is_refused(stage):
    stage.start(None, args={"save_steps": 50}).result()
    with serving() as hub:
        resumed = stage.start(hub, resume="out/checkpoint-50").result()
        assert hub.pull().weight == 4 * (72 - 50)
        refused = stage.start(hub, args={"train_sampling_strategy": "sequential"})
        assert refused.wait() == 1 and "trained on other data, or in another order" in refused.said
    assert [step for step, _ in resumed["rates"]] == list(range(50, 72))


def test_compiling_mixed_precision_and_a_plateau_scheduler_work_together(stage):
    args = MEETINGS | {"bf16": True, "torch_compile_backend": "eager", "num_train_epochs": 2}
    args |= {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 1},
    }
    with serving() as hub:
        workers = [stage.start(hub, rank, 2, args=args, options={"every": 2}) for rank in range(2)]
        first, second = [worker.result() for worker in workers]
    assert first["weights"] == second["weights"]
    for step, rate in first["rates"] + second["rates"]:  # no loss counts as an improvement
        assert rate == pytest.approx(0.01 * 0.1 ** (step // 10))


def test_a_ddp_group_is_one_worker_beside_a_plain_one(stage):
    with serving() as hub:
        args = MEETINGS | {"ddp_backend": "gloo"}
        group = stage.group(hub, 0, 2, args=args)
        plain = stage.start(hub, 1, 2, variables={"SYNCLINE_RUN": "run"}, args=MEETINGS)
        results = [worker.result() for worker in (*group, plain)]
        assert hub.pull().weight == 3 * 96
        assert is_the_state(stage.folder / "out/model.safetensors", hub)
    stage.require_each_sample(96, times=3)
    assert len({(result["weights"], result["step"], result["best"]) for result in results}) == 1


def test_what_cannot_work_is_refused_before_training(stage):
    refused = stage.start(None, args={"auto_find_batch_size": True})
    assert refused.wait() == 1 and "cannot work with auto_find_batch_size" in refused.said
    staged = stage.start(None, later={"deepspeed": {"zero_optimization": {"stage": 3}}})
    assert staged.wait() == 1 and "cannot work with DeepSpeed: its stage 3" in staged.said
    misspelt = stage.start(None, options={"evry": 5})
    assert misspelt.wait() == 1 and "UsageError" in misspelt.said and "evry" in misspelt.said
    assert not list(stage.folder.glob("seen-*"))


@pytest.mark.parametrize("exits", [True, False])
def test_a_stopped_run_is_resumed_with_its_optimizer_and_saves_no_half_trained_model_as_final(stage, exits):
    how = {"resume": True, "options": EXACT | {"exit_on_stop": exits}, "args": MEETINGS}
    with serving(stage.folder / "run") as hub:
        worker = stage.start(hub, pause_at=14, **how)
        eventually((stage.folder / "paused").exists)
        stopping = in_background(hub.stop)
        eventually(lambda: hub.ask(is_stopping))
        (stage.folder / "paused").unlink()
        stopping.result()
        assert (worker.has_result()) == (stage.folder / "out/model.safetensors").exists() == (not exits)
    with serving(stage.folder / "run") as hub:
        steps = hub.pull().weight // 4
        resumed = stage.start(hub, **how)
        assert [step for step, _ in resumed.result()["rates"]] == list(range(int(steps), 72))
    assert 14 <= steps < 72 and "afresh" not in resumed.said
    stage.require_each_sample(96, times=3)


async def is_stopping(client):
    return client.stopping
