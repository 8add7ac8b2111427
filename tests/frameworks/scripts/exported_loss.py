"""The held-out loss of a folder that `from_pretrained` loads, on the data of examples/sft.py."""

from pathlib import Path

import torch
import witness
from transformers import AutoModelForCausalLM, AutoTokenizer
from witness import SETTINGS

example = {}
exec(Path(SETTINGS["example"]).read_text().partition("args = ")[0], example)
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
model = AutoModelForCausalLM.from_pretrained(SETTINGS["folder"], dtype=torch.float32)
losses = []
for row in example["data"]["test"]:
    tokens = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token, return_tensors="pt").input_ids
    with torch.no_grad():
        each = torch.nn.functional.cross_entropy(
            model(tokens).logits[0, :-1], tokens[0, 1:], reduction="none"
        )
    losses += each[len(tokenizer(row["prompt"]).input_ids) - 1 :].tolist()
witness.report(loss=sum(losses) / len(losses))
