"""What a group's processes tell each other. Each call is an `Arrival` of all, errands, and an `Outcome`."""

from typing import Any

import msgspec

from ....protocol.errors import UsageError
from ...adapters.torch_head import Errand
from ..saving.saver import Footing


class Arrival(msgspec.Struct, array_like=True):
    call: str
    rank: int
    samples: float
    heard_sigterm: bool


class Restore(Errand):
    start: Footing
    is_namesake: bool  # its rank is another's too


class LeaveRun(Errand):
    """Ahead of the outcome, since the head may die of the signal as it leaves."""

    heard_sigterm: bool


class Outcome(Errand):
    """With all that a process shows of the run."""

    version: int
    merged: float
    progress: float
    own: float
    stopping: bool
    saves: int
    result: Any = None
    error: str = ""  # the name of its class
    text: str = ""


def broken_error() -> UsageError:
    return UsageError(
        "An earlier call on this run was cut short, so the processes of its group are out of step. "
        "Restart them all; the run goes on from its last version."
    )
