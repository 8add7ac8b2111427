"""The fine-tuning of lora.py, through a callback of `transformers.Trainer`.

syncline run -n 2 examples/lora_trainer.py
"""

import tempfile

import torch
from lora import PEAK_RATE, build_model, cosine, join_options, load_sequences, parse, report
from transformers import Trainer, TrainerCallback, TrainingArguments

import syncline


class SynclineCallback(TrainerCallback):
    def __init__(self, run, tokens_per_step, budget):
        self.run, self.tokens_per_step, self.budget = run, tokens_per_step, budget
        self.loss = None

    def on_log(self, args, state, control, logs, **kwargs):
        self.loss = logs.get("loss", self.loss)

    def on_step_end(self, args, state, control, **kwargs):
        if self.run.step(samples=self.tokens_per_step, loss=self.loss):
            print(f"version {self.run.version}: {self.run.samples} tokens", flush=True)
        if self.run.samples >= self.budget:
            control.should_training_stop = True


def main():
    args = parse()
    sequences, held_out = load_sequences(args)
    model = build_model(args.seed)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], PEAK_RATE, weight_decay=0
    )

    with (
        tempfile.TemporaryDirectory() as scratch,
        syncline.join(model, optimizer, **join_options(args)) as run,
    ):
        print(f"starting at version {run.version}, {run.samples} tokens", flush=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: cosine(run.samples / args.tokens))
        settings = TrainingArguments(
            scratch,
            per_device_train_batch_size=args.batch,
            max_steps=10**9,  # the shared budget ends training
            seed=hash((args.seed, syncline.rank(), run.version)) % 2**32,
            dataloader_drop_last=True,
            dataloader_pin_memory=False,
            logging_steps=5,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in sequences],
            optimizers=(optimizer, schedule),
            callbacks=[SynclineCallback(run, settings.train_batch_size * args.length, args.tokens)],
        )
        if run.samples < args.tokens:
            print(f"took {trainer.train().global_step} steps")

    if syncline.rank() == 0:
        report(model, held_out, args)


if __name__ == "__main__":
    main()
