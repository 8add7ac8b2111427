"""Runs an example as it is, but for some of its trainer's arguments, and says what it ended with."""

import functools
import runpy

import transformers
import trl
import witness
from witness import SETTINGS

for module, name in ((transformers, "TrainingArguments"), (trl, "SFTConfig")):
    original = getattr(module, name)
    setattr(module, name, functools.partial(lambda make, *a, **k: make(*a, **k | SETTINGS["args"]), original))

trainer = runpy.run_path(SETTINGS["example"])["trainer"]
trained = [each.detach().numpy() for name, each in trainer.model.named_parameters() if "lora" in name]
history = trainer.state.log_history
evaluations = [[row["step"], row["eval_loss"]] for row in history if "eval_loss" in row]
witness.report(weights=witness.digest(trained), evaluations=evaluations, best=trainer.state.best_metric)
