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


class Witnessed(Trainer):
    def training_step(self, model, inputs, *args):
        witness.saw(inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *args)


class Events(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        witness.joined()

    def on_step_begin(self, args, state, control, optimizer, **_):
        events["rates"].append([state.global_step, optimizer.param_groups[0]["lr"]])

    def on_epoch_end(self, args, state, control, **_):
        events["epochs"].append(state.epoch)

    def on_save(self, args, state, control, **_):
        events["saved"].append(state.global_step)


def weights():
    return witness.digest(getattr(p, "full_tensor", p.detach)().detach().numpy() for p in model.parameters())


events = {"rates": [], "epochs": [], "saved": []}
torch.manual_seed(SETTINGS.get("seed", 0))
model = GPT2LMHeadModel(GPT2Config(vocab_size=SIZE, n_positions=8, n_embd=16, n_layer=1, n_head=1))
arguments = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.01,
    "logging_steps": 6,
}
trainer = Witnessed(
    model,
    TrainingArguments(
        **{"output_dir": "out", "disable_tqdm": True, "use_cpu": True} | arguments | SETTINGS.get("args", {})
    ),
    default_data_collator,
    Stream() if SETTINGS.get("stream") else [sample(index) for index in range(SIZE)],
    [sample(index, SETTINGS.get("sign", 1)) for index in range(8)],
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
