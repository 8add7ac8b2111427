"""The examples that fine-tune a real pretrained model, in short form, as real processes."""

import re
import time

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors import safe_open
from support import ROOT
from support.attached import EXACT, Stage
from support.cli_processes import cli, succeeded
from support.joining import eventually, serving
from support.needs import need
from support.nursery import nursery

EXAMPLES = ROOT / "examples"
MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    try:
        for model in MODELS:
            snapshot_download(model, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except OSError:
        need(False, f"{' and '.join(MODELS)} from Hugging Face")
    modules = "trl.trainer.sft_trainer", "torch._dynamo", "syncline.nodes.trainers.hugging_face"
    with nursery(tmp_path_factory.mktemp("logs"), *modules) as started:
        yield started


@pytest.fixture
def processes(imported):
    first = len(imported.children)
    with imported.tidy():
        yield imported
        said = "".join(child.said for child in imported.children[first:])
        assert not re.search("being undone|were replaced|does not travel|same deltas", said)


def number_after(label, text):
    return float(re.search(rf"{label} ([\d.e-]+\d)", text)[1])


def has_counted(hub, samples):
    time.sleep(0.1)  # each question makes a connection
    return any(state.weight >= samples for state in hub.status().states)


def test_sft_is_stopped_resumed_exported_and_loaded_with_the_same_loss(processes, tmp_path):
    stage = Stage(processes, "shortened.py", tmp_path)
    args = {"max_steps": 12, "per_device_train_batch_size": 1, "eval_steps": 4, "save_steps": 4}
    how = {
        "example": str(EXAMPLES / "sft.py"),
        "args": args | {"eval_strategy": "steps", "save_strategy": "steps"},
    }
    with serving(tmp_path / "run") as hub:
        workers = [stage.start(hub, rank, 2, **how) for rank in range(2)]
        eventually(lambda: has_counted(hub, 4), seconds=400)
        hub.stop()
        assert not any(worker.has_result() for worker in workers)
    with serving(tmp_path / "run") as hub:
        assert 4 <= hub.pull().weight < 12
        first, second = [
            worker.result() for worker in [stage.start(hub, rank, 2, **how) for rank in range(2)]
        ]
        assert hub.pull().weight == 12
    assert (first["weights"], first["best"]) == (second["weights"], second["best"])
    succeeded(cli("export", "model", "--dir", tmp_path / "run", "-o", f"{tmp_path / 'adapter'}/"))
    loaded = Stage(processes, "exported_loss.py", tmp_path).start(
        None, example=how["example"], folder="adapter"
    )
    assert loaded.result()["loss"] == pytest.approx(first["best"], rel=1e-4)


def test_sft_trains_each_sample_once_through_a_kill_and_alone_matches_the_plain_trainer(processes, tmp_path):
    stage = Stage(processes, "with_trainer.py", tmp_path)
    how = {"sft": True, "size": 48, "args": {"eval_strategy": "epoch", "save_strategy": "epoch"}}
    with serving() as hub:
        steady, restarted = stage.with_a_restart(hub, **how)
    stage.require_each_sample(48, times=3)
    assert steady["weights"] == restarted["weights"]
    plain = stage.start(None, cwd=tmp_path / "plain", **how)
    with serving() as hub:
        assert stage.start(hub, cwd=tmp_path / "one", options=EXACT, **how).result() == plain.result()


def test_the_trainer_example_learns_on_two_workers(processes, tmp_path):
    stage = Stage(processes, "shortened.py", tmp_path)
    args = {"max_steps": 12, "per_device_train_batch_size": 1, "eval_on_start": True}
    with serving() as hub:
        how = {"example": str(EXAMPLES / "lora_trainer.py"), "args": args}
        first, second = [
            worker.result() for worker in [stage.start(hub, rank, 2, **how) for rank in range(2)]
        ]
    (_, before), (_, after) = first["evaluations"]
    assert first["weights"] == second["weights"] and after < before
    assert (tmp_path / "lora-distilgpt2/adapter_model.safetensors").exists()


def test_lora_in_a_loop_is_stopped_and_resumed_on_its_schedule(processes, tmp_path):
    def start(*arguments, **place):
        short = ("--batch", 1, "--length", 32, "--held-out", 8)
        return processes.start(EXAMPLES / "lora.py", *short, *arguments, cwd=tmp_path, hub=hub, **place)

    with serving(tmp_path / "run") as hub:
        workers = [start("--tokens", 10**9, rank=rank, workers=2) for rank in range(2)]
        eventually(lambda: has_counted(hub, 16 * 32), seconds=400)
        hub.stop()
        assert not any("held-out" in worker.output() for worker in workers)
    with serving(tmp_path / "run") as hub:
        stopped = hub.pull()
        assert sum(array.size for array in stopped.values()) == 147_456
        budget = int(stopped.weight) * 2
        output = start("--tokens", budget, "--save", "adapter").output()
        final = hub.pull()
    assert f"starting at version {stopped.version}, {stopped.weight:.0f} tokens" in output
    assert (
        0 < number_after("rate", output) <= 1e-3
    )  # half of the budget is spent, so half of the peak at most
    assert final.weight >= budget
    assert number_after("held-out loss", output) < number_after("without the adapter", output) - 0.02
    with safe_open(tmp_path / "adapter" / "adapter_model.safetensors", "np") as adapter:
        name = "base_model.model.transformer.h.0.attn.c_attn.lora_B"
        assert np.array_equal(adapter.get_tensor(f"{name}.weight"), final[f"{name}.default.weight"])
