"""Workers that train on the same batches. Each sends one sketch of its first steps."""

import math

from ....protocol.messages import Notice
from .roster import Roster, Sender

_ALIKE = 1e-4  # a GPU's rounding stays under it, and other batches do not


def compare_sketches(roster: Roster, sender: Sender, sketch: list[float]) -> None:
    """Tell each worker, once, that another has taken the same steps."""
    if sender.sketch or not sketch:
        return
    sender.sketch = sketch
    limit = _ALIKE * math.hypot(*sketch)
    for other in roster.senders.values():
        comparable = other is not sender and len(other.sketch) == len(sketch)
        # A restarted worker may repeat itself before its earlier self is known to be gone.
        if comparable and other.seat != sender.seat and math.dist(other.sketch, sketch) < limit:
            _tell(roster, sender, other)
            _tell(roster, other, sender)
            return


def _tell(roster: Roster, sender: Sender, other: Sender) -> None:
    if not sender.was_told_of_same_deltas:
        sender.was_told_of_same_deltas = True
        text = (
            f"This worker and {other.peer.hello.name} send the same deltas, so they seem to draw the same "
            "batches, and the second adds nothing. Give each worker its own data, or seed it with "
            "syncline.rank()."
        )
        roster.tell(sender.id, Notice(text))
