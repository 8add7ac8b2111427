"""The PyTorch examples in short form, as real processes, on real data and a real pretrained model."""

import re
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from support import ROOT
from support.joining import serving
from support.needs import need, need_fashion_mnist

EXAMPLES = ROOT / "examples"
SHORT = ("--batch", 1, "--length", 32, "--held-out", 8)

pytestmark = pytest.mark.timeout(400)


@contextmanager
def two_workers(hub, script, *arguments):
    with ExitStack() as stack:
        yield [
            stack.enter_context(hub.start(EXAMPLES / script, *arguments, rank=rank, workers=2))
            for rank in range(2)
        ]


def number_after(label, text):
    return float(re.search(rf"{label} ([\d.e-]+\d)", text)[1])


@pytest.fixture(autouse=True)
def no_false_alarm(capfd):
    """In the workers, which write to this process's stderr."""
    yield
    assert not re.search("being undone|were replaced|does not travel|same deltas", capfd.readouterr().err)


@pytest.fixture(scope="module")
def pretrained():
    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        need(False, "distilbert/distilgpt2 from Hugging Face")


def test_the_cnn_learns_and_the_evaluator_keeps_its_best_version(tmp_path):
    need_fashion_mnist()
    best = tmp_path / "best.safetensors"
    with serving() as hub, hub.start(EXAMPLES / "evaluator.py", "-o", best) as evaluator:
        evaluator.read_until("waiting")
        with two_workers(hub, "cnn.py", "--samples", 10_240) as workers:
            first, _ = [worker.output() for worker in workers]
        report = evaluator.output()
        final = hub.pull()
    assert number_after("test accuracy", first) > 0.75

    scores = dict(re.findall(r"version (\d+): validation accuracy (\S+)", report))
    assert list(scores)[-1] == str(final.version)
    with safe_open(best, "np") as kept:
        assert scores[kept.metadata()["version"]] == max(scores.values())
        assert 0 < kept.get_tensor("0.1.num_batches_tracked") <= final["0.1.num_batches_tracked"]


def test_lora_is_stopped_and_resumed_on_its_schedule(tmp_path, pretrained):
    directory = tmp_path / "run"
    with serving(directory) as hub, two_workers(hub, "lora.py", *SHORT, "--tokens", 10**9) as workers:
        workers[0].read_until("version 2:")
        hub.stop()
        assert not any("held-out" in worker.output() for worker in workers)

    with serving(directory) as hub:
        stopped = hub.pull()
        assert sum(array.size for array in stopped.values()) == 147_456
        budget = int(stopped.weight) * 2
        arguments = (*SHORT, "--tokens", budget, "--save", tmp_path / "adapter")
        with hub.start(EXAMPLES / "lora.py", *arguments) as worker:
            output = worker.output()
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


def test_a_trainer_callback_shares_one_token_budget(pretrained):
    with serving() as hub, two_workers(hub, "lora_trainer.py", *SHORT, "--tokens", 640) as workers:
        first, second = [worker.output() for worker in workers]
        final = hub.pull()
    steps = sum(int(re.search(r"took (\d+) steps", output)[1]) for output in (first, second))
    assert 640 <= final.weight == 32 * steps
    assert number_after("held-out loss", first) < number_after("without the adapter", first) - 0.02


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainer_that_resumes_from_an_old_checkpoint_after_join_is_reported(tmp_path, caplog):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Stepping(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            run.step()

    tokens = torch.randint(20, (16, 8))
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    settings = TrainingArguments(tmp_path, max_steps=6, save_steps=2, report_to="none", disable_tqdm=True)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    with serving() as hub:
        for checkpoint, warnings in ((None, 0), (str(tmp_path / "checkpoint-2"), 1)):
            model = GPT2LMHeadModel(config)
            with hub.join(model, every=2) as run:
                Trainer(model, settings, train_dataset=data, callbacks=[Stepping()]).train(checkpoint)
            said = [record.message for record in caplog.records if record.name == "syncline"]
            assert ["resume_from_checkpoint" in text for text in said] == [True] * warnings
