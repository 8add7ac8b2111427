"""LoRA fine-tuning of distilgpt2, with a cosine schedule over a token budget that all workers share.

    syncline run -n 2 --dir lora-run examples/lora.py    # `syncline stop` ends it; the same line resumes

Only the 147,456 LoRA parameters travel. The text is Python's language reference, unless --text names a file.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import syncline

BASE = "distilbert/distilgpt2"
PEAK_RATE = 2e-3


def parse(argv=None):
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 with LoRA.")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--tokens", type=int, default=200_000, help="the budget of all workers together")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--held-out", type=int, default=64, help="sequences kept back for the final loss")
    parser.add_argument("--auto", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--every", help="steps, or a time such as 10s")
    parser.add_argument("--codec")
    parser.add_argument("--name", default="model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a directory for the trained adapter")
    return parser.parse_args(argv)


def build_model(seed):
    torch.manual_seed(seed)
    lora = LoraConfig(
        r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    gpus = torch.cuda.device_count()
    device = f"cuda:{syncline.local_rank() % gpus}" if gpus else "cpu"
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora).to(device)


def load_sequences(args):
    """This worker's share of the text, and the held-out sequences, which are the same everywhere."""
    if args.text:
        text = args.text.read_text(encoding="utf-8-sig")
    else:  # the topics overlap, and a repeated paragraph could end up on both sides of the split
        paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
        text = "\n".join(dict.fromkeys(paragraphs))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(BASE)(text, verbose=False).input_ids)
    needed = (args.held_out + syncline.world_size()) * args.length
    if len(tokens) < needed:
        raise SystemExit(f"The text has {len(tokens)} tokens, but these settings need {needed}.")
    sequences = tokens.unfold(0, args.length, args.length)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]
    return sequences[args.held_out :][syncline.rank() :: syncline.world_size()], sequences[: args.held_out]


def join_options(args):
    """`auto` chooses whatever the command line leaves out."""
    given = {key: value for key in ("every", "codec") if (value := getattr(args, key))}
    return {"auto": args.auto, "name": args.name, **given}


def cosine(progress):
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


@torch.no_grad()
def mean_loss(model, sequences):
    batches = sequences.to(model.device).split(4)
    return sum(model(batch, labels=batch).loss.item() * len(batch) for batch in batches) / len(sequences)


def report(model, held_out, args):
    loss = mean_loss(model.eval(), held_out)
    with model.disable_adapter():
        print(f"held-out loss {loss:.4f}; without the adapter {mean_loss(model, held_out):.4f}")
    if args.save:
        model.save_pretrained(args.save)
    return loss


def main(argv=None):
    args = parse(argv)
    sequences, held_out = load_sequences(args)
    model = build_model(args.seed).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)

    torch.manual_seed(hash((args.seed, syncline.rank())))
    with syncline.join(model, optimizer, **join_options(args)) as run:
        print(f"starting at version {run.version}, {run.samples} tokens", flush=True)
        while run.progress < args.tokens:
            rate = optimizer.param_groups[0]["lr"] = PEAK_RATE * cosine(run.progress / args.tokens)
            batch = sequences[torch.randint(len(sequences), (args.batch,))].to(model.device)
            loss = model(batch, labels=batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if run.step(samples=batch.numel(), loss=loss):
                print(f"version {run.version}: {run.samples} tokens, rate {rate:.2e}", flush=True)

    if syncline.rank() == 0:
        return report(model, held_out, args)


if __name__ == "__main__":
    main()
