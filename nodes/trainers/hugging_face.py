"""`attach` for `transformers.Trainer`, and so TRL's trainers."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from ...protocol.errors import UsageError
from ...runtime.ranks import rank
from .attachment import DEEPSPEED, Attachment, unfit, wrap
from .hugging_face_flow import TrainerFlow


def refuse(trainer: Any) -> None:
    args = trainer.args
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled or args.deepspeed:
        raise unfit(f"{DEEPSPEED}. Use DDP or FSDP2")
    if trainer.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) != 2:
        raise unfit("FSDP's first version, which flattens the weights. Use FSDP2")
    if any(getattr(trainer, f"get_{kind}_size", lambda: 1)() > 1 for kind in ("tp", "cp", "sp")):
        raise unfit(
            "tensor, context or sequence parallelism, whose processes share a batch. Use DDP or FSDP2"
        )
    if args.auto_find_batch_size:
        raise unfit("auto_find_batch_size, which starts training over. Give a batch size")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise unfit("the sampling strategy batch_rebalance, which deals batches itself. Use group_by_length")


def hook(trainer: Any, attachment: Attachment) -> None:
    def train(
        train: Callable[..., Any], resume_from_checkpoint: Any = None, trial: Any = None, **more: Any
    ) -> Any:
        refuse(trainer)
        if trial is not None:
            raise UsageError(
                "A hyperparameter search would train all its trials into one state. Search first."
            )
        if not resume_from_checkpoint:
            attachment.move_on()
        checkpoint = None if attachment.ignores(resume_from_checkpoint) else resume_from_checkpoint
        if checkpoint is True:  # the same script starts the run, and restarts a worker on a new host
            checkpoint = os.path.isdir(trainer.args.output_dir) and get_last_checkpoint(
                trainer.args.output_dir
            )
        with ExitStack() as until:
            TrainerFlow(trainer, attachment, until)
            output = train(checkpoint or None, **more)
        return output._replace(training_loss=output.metrics["train_loss"])

    def save_model(save: Callable[..., None], output_dir: Any = None, **more: Any) -> None:
        if more.get("_internal_call"):  # part of a checkpoint, whose writer is chosen already
            return save(output_dir, **more)
        path = Path(output_dir or trainer.args.output_dir, "model")
        attachment.write_from_head(path, partial(save, output_dir, **more), trainer.is_fsdp_enabled)

    def save_file(save: Callable[..., None], *args: Any, **more: Any) -> None:
        path = Path(trainer.args.output_dir, save.__name__)
        attachment.write_from_head(path, partial(save, *args, **more), takes_all=False)

    wrap(trainer, "train", train)
    wrap(trainer, "save_model", save_model)
    wrap(trainer, "save_state", save_file)
    wrap(trainer, "save_metrics", save_file)
    if rank():
        trainer.args.push_to_hub = False
