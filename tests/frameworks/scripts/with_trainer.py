"""A `transformers.Trainer` script, as its tutorial has it, on a model that is small enough for many runs."""

import torch
import witness
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)
from witness import SETTINGS, SIZE

import syncline


def sample(index, sign=1):
    tokens = torch.tensor([index, *((index + sign * step) % 16 for step in range(7))])
    return {"input_ids": tokens, "labels": tokens}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(SIZE))


def as_given(rows):
    return rows


if SETTINGS.get("sft"):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig as TrainingArguments
    from trl import SFTTrainer as Trainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(SIZE)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    MORE = {"processing_class": tokenizer}

    def as_given(rows):
        return Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
else:
    MORE = {"data_collator": default_data_collator}


class Witnessed(Trainer):
    def training_step(self, model, inputs, *args):
        witness.saw(inputs["input_ids"][:, 0].tolist(), self.state.epoch)
        return super().training_step(model, inputs, *args)


class Events(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        witness.joined()

    def on_step_begin(self, args, state, control, optimizer, **_):
        events["rates"].append([state.global_step, optimizer.param_groups[0]["lr"]])

    def on_epoch_end(self, args, state, control, **_):
        events["epochs"].append(state.epoch)

    def on_save(self, args, state, control, **_):
        with open("saved", "a") as file:
            print(state.global_step, file=file)


def weights():
    return witness.digest(getattr(p, "full_tensor", p.detach)().detach().numpy() for p in model.parameters())


events = {"rates": [], "epochs": []}
torch.manual_seed(SETTINGS.get("seed", 0))
model = GPT2LMHeadModel(GPT2Config(vocab_size=SIZE, n_positions=8, n_embd=16, n_layer=1, n_head=1))
arguments = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.01,
    "logging_steps": 6,
    "bf16": False,
}
trainer = Witnessed(
    model,
    TrainingArguments(
        **{"output_dir": "out", "disable_tqdm": True, "use_cpu": True} | arguments | SETTINGS.get("args", {})
    ),
    train_dataset=Stream() if SETTINGS.get("stream") else as_given([sample(index) for index in range(SIZE)]),
    eval_dataset=as_given([sample(index, SETTINGS.get("sign", 1)) for index in range(8)]),
    **MORE,
    callbacks=[Events(), *[EarlyStoppingCallback(2)] * SETTINGS.get("early", 0)],
)
vars(trainer.args).update(SETTINGS.get("later", {}))  # DeepSpeed is not installed
syncline.attach(trainer, **SETTINGS.get("options", {}))
output = trainer.train(resume_from_checkpoint=SETTINGS.get("resume"))
trainer.save_model()
witness.report(
    weights=weights(),
    step=output.global_step,
    loss=output.training_loss,
    evaluations=[[row["step"], row["eval_loss"]] for row in trainer.state.log_history if "eval_loss" in row],
    losses=[row["loss"] for row in trainer.state.log_history if "loss" in row],
    best=trainer.state.best_global_step,
    final=trainer.evaluate()["eval_loss"],
    **events,
)
