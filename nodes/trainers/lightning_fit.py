"""`attach` for Lightning's `Trainer`."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from ...runtime.ranks import rank
from .attachment import DEEPSPEED, Attachment, unfit, wrap
from .lightning_flow import LightningFlow

log = logging.getLogger("syncline")

_UNFIT = {
    "DeepSpeedStrategy": f"{DEEPSPEED}. Use strategy='ddp', or FSDP2 by ModelParallelStrategy",
    "FSDPStrategy": "FSDP's first version, which flattens the weights. Use FSDP2, by ModelParallelStrategy",
    "_MultiProcessingLauncher": "a strategy that pickles or forks the trainer. Use strategy='ddp'",
    "_XLALauncher": "XLA, whose weights cannot be written in place",
    "BatchSizeFinder": "BatchSizeFinder, whose trials would count as training. Tune before attach()",
    "LearningRateFinder": "LearningRateFinder, whose trials would count as training. Tune before attach()",
    "GradientAccumulationScheduler": "a step size that changes. Give accumulate_grad_batches one number",
    "WeightAveraging": "WeightAveraging, whose average would be each worker's own",
    "BaseFinetuning": "a callback that unfreezes layers in mid-run. Fit in stages, each under its own name=",
    "StochasticWeightAveraging": "StochasticWeightAveraging, whose average would be each worker's own",
}


def refuse(trainer: Any) -> None:
    for part in (trainer.strategy, trainer.strategy.launcher, *trainer.callbacks):
        for kind in type(part).__mro__:
            if reason := _UNFIT.get(kind.__name__):
                raise unfit(reason)
    if trainer.reload_dataloaders_every_n_epochs:
        raise unfit(
            "reload_dataloaders_every_n_epochs, since all epochs are dealt as one order. Leave it at 0"
        )


def hook(trainer: Any, attachment: Attachment) -> None:
    def fit(fit: Callable[..., None], *args: Any, ckpt_path: Any = None, **more: Any) -> None:
        refuse(trainer)
        if trainer.fast_dev_run:
            log.warning("fast_dev_run trains alone, and leaves the shared model as it is")
            return fit(*args, ckpt_path=ckpt_path, **more)
        with ExitStack() as until:
            LightningFlow(trainer, _package(trainer, "callbacks"), attachment, until)
            try:
                fit(*args, ckpt_path=None if attachment.ignores(ckpt_path) else ckpt_path, **more)
            except SystemExit:
                if trainer.received_sigterm:  # with a code, the run does not wait for the other workers
                    raise SystemExit(143) from None
                raise

    def save_checkpoint(save: Callable[..., None], filepath: Any, *args: Any, **more: Any) -> None:
        if trainer.interrupted:  # no sync may follow an exception
            return save(filepath, *args, **more)
        attachment.write_once(filepath, lambda: save(filepath, *args, **more))

    wrap(trainer, "fit", fit)
    wrap(trainer, "save_checkpoint", save_checkpoint)
    if rank() and trainer.loggers:  # one writer of each log, and one run in each tracker
        silent = _package(trainer, "loggers.logger").DummyLogger
        folder = f"{trainer.log_dir}-rank-{rank()}"  # for what the script itself writes there
        trainer.loggers = [type("SilentLogger", (silent,), {"save_dir": folder, "log_dir": folder})()]


def _package(trainer: Any, name: str) -> Any:
    """Lightning comes under two names, whose classes are not the same."""
    new = "lightning.pytorch"
    is_new = new in sys.modules and isinstance(trainer, sys.modules[new].Trainer)
    return import_module(f"{new if is_new else 'pytorch_lightning'}.{name}")
