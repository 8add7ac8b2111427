"""TRL's `SFTTrainer` with LoRA on SmolLM2, which learns the first lines of Python's docstrings.

syncline run -n 2 --dir sft-run examples/sft.py    # `syncline stop` ends it; the same line resumes
syncline export model --dir sft-run -o adapter/
"""

import builtins

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import syncline

rows = [
    {"prompt": f"Python's {name}:", "completion": " " + thing.__doc__.splitlines()[0]}
    for name, thing in sorted(vars(builtins).items())
    if callable(thing) and thing.__doc__ and thing.__module__ == "builtins"
]
data = Dataset.from_list(rows).train_test_split(8, seed=0)

args = SFTConfig(
    "sft-smollm2",
    learning_rate=1e-3,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    bf16=False,  # which most CPUs lack
)
trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
syncline.attach(trainer)  # added
trainer.train()
trainer.save_model()
