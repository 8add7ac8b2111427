"""`attach`: the one added line for a script that does not write its own loop."""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

from ...protocol.errors import UsageError
from ...runtime.options import to_wire
from ..training.join import join
from .attachment import Attachment

log = logging.getLogger("syncline")


def attach(trainer: object, **options: Any) -> None:
    """Make this process a worker whenever `trainer` trains.

    `trainer` is a `transformers.Trainer`, such as TRL's, a Lightning `Trainer`, or a Keras model. `options`
    are those of `join`, and `auto` is on unless it is given. With no broker, the trainer is left as it is.
    """
    if "optimizer" in options:
        raise UsageError("attach() takes the optimizer from the trainer. Leave out optimizer=.")
    own = inspect.signature(join).parameters
    to_wire({name: value for name, value in options.items() if name not in own})
    attachment = Attachment({"auto": True, **options})
    refuse, hook = _hooks_for(trainer)
    refuse(trainer)
    if attachment.address:
        hook(trainer, attachment)
    else:
        log.warning("no broker is configured, so this script trains alone; `syncline run` starts one")


def _hooks_for(trainer: object) -> tuple[Callable[[Any], None], Callable[[Any, Attachment], None]]:
    def is_a(module: str, name: str) -> bool:
        return module in sys.modules and isinstance(trainer, getattr(sys.modules[module], name))

    if is_a("transformers.trainer", "Trainer"):
        from . import hugging_face

        return hugging_face.refuse, hugging_face.hook
    if is_a("lightning.pytorch", "Trainer") or is_a("pytorch_lightning", "Trainer"):
        from . import lightning_fit

        return lightning_fit.refuse, lightning_fit.hook
    if is_a("keras", "Model"):
        from . import keras_fit

        return keras_fit.refuse, keras_fit.hook
    raise UsageError(
        f"attach() takes a transformers or TRL Trainer, a Lightning Trainer or a Keras model, not a "
        f"{type(trainer).__name__}. For a loop of your own, use syncline.join(model, optimizer)."
    )
