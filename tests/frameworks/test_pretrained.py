"""`syncline export` to a folder, which the real libraries then load."""

import os

import msgspec
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.cli_processes import cli, succeeded
from support.joining import serving

import syncline
from syncline.launch.cli.export import export
from syncline.nodes.adapters import pretrained
from syncline.protocol.pretrained import Pretrained

TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "store", keep=100, keep_every=1) as hub:
        yield hub


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def train(hub, model, **options):
    with hub.join(model, codec="raw", **options) as run:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) / 4
        run.step()
    return model


def exported(hub, folder, **options):
    export("model", f"{folder}/", broker=hub.address, **options)
    return folder


def assert_loads_as(folder, model):
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    assert_same_logits(loaded, model)
    return loaded


def assert_same_logits(loaded, model):
    torch.testing.assert_close(loaded.eval()(TOKENS).logits, model.eval()(TOKENS).logits, rtol=0, atol=0)


def test_a_live_run_a_kept_version_a_stopped_run_and_a_copy_give_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path / "copies"))
    model = tiny(tie_word_embeddings=True).to(torch.bfloat16)
    model.generation_config.max_length = 7
    with serving(tmp_path / "store", keep=100, keep_every=1) as hub:
        train(hub, torch.nn.DataParallel(model))
        model.config.note = "workers' configs need not agree"
        hub.join(model).close()
        exported(hub, tmp_path / "live")
        exported(hub, tmp_path / "kept", version=1)
    succeeded(cli("export", "model", "-o", f"{tmp_path}/stopped/", "--dir", tmp_path / "store"))
    export("model", str(tmp_path / "copy"), directories=[tmp_path / "copies"], pretrained=True)
    model.save_pretrained(tmp_path / "theirs")
    for source in ("live", "kept", "stopped", "copy"):
        assert sorted(os.listdir(tmp_path / source)) == sorted(os.listdir(tmp_path / "theirs"))
        np.testing.assert_equal(
            *(load_file(tmp_path / each / "model.safetensors") for each in (source, "theirs"))
        )
    loaded = assert_loads_as(tmp_path / "stopped", type(model).from_pretrained(tmp_path / "theirs"))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.dtype, loaded.generation_config.max_length) == (torch.bfloat16, 7)


def test_what_saving_renames_is_renamed_and_fused_experts_load(hub, tmp_path):
    model = train(hub, tiny("mixtral", num_key_value_heads=2, num_local_experts=2))
    assert_loads_as(exported(hub, tmp_path / "out"), model)
    assert "model.layers.0.block_sparse_moe.gate.weight" in load_file(tmp_path / "out/model.safetensors")


def test_a_tie_that_the_config_does_not_know_is_written_twice(hub, tmp_path):
    model = tiny(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    train(hub, model)
    assert_loads_as(exported(hub, tmp_path / "out"), model)


@pytest.mark.parametrize("check_frozen", [True, False])
def test_frozen_tensors_come_from_the_base_and_from_no_other(hub, tmp_path, check_frozen):
    model = tiny(tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path / "base")  # without the head's prefix
    model.model.embed_tokens.requires_grad_(False)
    train(hub, model, check_frozen=check_frozen)
    with pytest.raises(syncline.UsageError, match=r"embed_tokens.* frozen.* --base"):
        exported(hub, tmp_path / "out")
    with pytest.raises(syncline.UsageError, match="overwrite the base"):
        exported(hub, tmp_path / "base", base=tmp_path / "base")
    if check_frozen:
        tiny(initializer_range=1.0).save_pretrained(tmp_path / "other")
        with pytest.raises(syncline.MismatchError, match="that the workers trained with"):
            exported(hub, tmp_path / "out", base=tmp_path / "other")
    assert not (tmp_path / "out").exists()
    assert_loads_as(exported(hub, tmp_path / "out", base=tmp_path / "base"), model)


LORA = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "default": lambda: peft.LoraConfig(**LORA),
    "dora": lambda: peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["lm_head"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_written_as_peft_writes_it(hub, tmp_path, name):
    tiny().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapter = "mine" if name == "dora" else "default"
    model = train(hub, peft.get_peft_model(base, ADAPTERS[name](), adapter))
    exported(hub, tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    theirs = tmp_path / "theirs" / adapter.removeprefix("default")
    np.testing.assert_equal(
        *(load_file(each / "adapter_model.safetensors") for each in (tmp_path / "out", theirs))
    )
    assert peft.PeftConfig.from_pretrained(tmp_path / "out") == peft.PeftConfig.from_pretrained(theirs)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), model)
    with pytest.raises(syncline.UsageError, match=r"cannot lie beside .*config\.json"):
        exported(hub, tmp_path / "base")


def test_a_model_that_holds_its_adapter_inside_another_module_and_trains_its_base_too(hub, tmp_path, caplog):
    model = tiny()
    model.add_adapter(peft.LoraConfig(**LORA))
    model.model.norm.requires_grad_(True)
    train(hub, torch.nn.ModuleDict({"language": model, "head": torch.nn.Linear(1, 1)}))
    assert_same_logits(peft.PeftModel.from_pretrained(tiny(), exported(hub, tmp_path / "out")), model)
    assert "no place for 2 of the state's tensors, such as 'head.bias'" in caplog.text


def with_another_head():
    model = tiny()
    model.lm_head = torch.nn.Sequential(model.lm_head)
    return model


def with_an_encoded_prompt():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=2)
    return peft.get_peft_model(tiny(), config)


@pytest.mark.parametrize(
    "make, options, cause",
    [
        (lambda: torch.nn.Linear(1, 1), {}, "has no config"),
        (tiny, {"exclude": ["lm_head"]}, "'lm_head.weight' was excluded"),
        (with_another_head, {}, "'lm_head.0.weight' is not as its config would build it"),
        (with_an_encoded_prompt, {}, "runs its prompt's encoder"),
        (lambda: tiny(note="x" * 2**20), {}, "1,048,576 are stored"),
    ],
)
def test_what_would_not_load_as_it_was_trained_trains_but_is_only_a_file(hub, tmp_path, make, options, cause):
    train(hub, make(), **options)
    with pytest.raises(syncline.UsageError, match=f"{cause}.*the name of a file"):
        exported(hub, tmp_path / "out")
    export("model", str(tmp_path / "out"), broker=hub.address)


@pytest.mark.parametrize("stored", [b"\xc1", msgspec.msgpack.encode(Pretrained(tensors={"a": "absent"}))])
def test_a_description_that_makes_no_sense_is_refused(hub, tmp_path, monkeypatch, stored):
    monkeypatch.setattr(pretrained, "_describe", lambda *_: msgspec.Raw(stored))
    train(hub, tiny())
    with pytest.raises(syncline.UsageError, match=r"cannot be read|lacks 'absent'"):
        exported(hub, tmp_path / "out")


def test_a_folder_keeps_its_other_files_and_a_failed_write_changes_none(hub, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    model = train(hub, tiny())
    folder = tmp_path / "out"
    folder.mkdir()
    before = {"tokenizer.json": "mine", "model.safetensors": "earlier"}
    for name, text in before.items():
        (folder / name).write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(type(folder), "write_text", full)
        for target in (folder, tmp_path / "new"):
            with pytest.raises(syncline.StorageError, match="No space"):
                exported(hub, target)
    assert {file.name: file.read_text() for file in folder.iterdir()} == before
    assert sorted(os.listdir(tmp_path)) == ["out", "store"]
    export("model", str(folder), broker=hub.address)
    assert (folder / "tokenizer.json").read_text() == "mine"
    assert_loads_as(folder, model)
