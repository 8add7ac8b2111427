"""LoRA on distilgpt2 with `transformers.Trainer`. The text is Python's language reference.

syncline run -n 2 examples/lora_trainer.py
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import syncline

BASE = "distilbert/distilgpt2"

tokens = torch.tensor(
    AutoTokenizer.from_pretrained(BASE)("\n".join(topics.values()), verbose=False).input_ids
)
data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)[:2008]]
lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)

args = TrainingArguments("lora-distilgpt2", num_train_epochs=1, learning_rate=1e-3, eval_strategy="epoch")
trainer = Trainer(model, args, train_dataset=data[8:], eval_dataset=data[:8])
syncline.attach(trainer)  # added
trainer.train()
trainer.save_model()
