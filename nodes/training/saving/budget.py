"""When the next save is due. It is told the time, and has no clock."""

SHARE = 0.01  # of the time, for reading the state and for the processor's part in writing it
_GUESSED_SECONDS_PER_BYTE = 3e-9  # of the model, with Adam's two moments
_CREDIT_SECONDS = 10.0  # so that a small state is saved at each of its first syncs
_OLD_RUN_PAUSE_SECONDS = 60.0  # or a tenth of the run so far. More saves would only wear the disk


class SavingBudget:
    """Each save puts the next off until its cost is `SHARE` of the time."""

    def __init__(self, model_bytes: int, now: float) -> None:
        self._began = now
        self._due = now - _CREDIT_SECONDS + model_bytes * _GUESSED_SECONDS_PER_BYTE / SHARE

    def allows(self, now: float) -> bool:
        return now >= self._due

    def spend(self, seconds: float, now: float) -> None:
        pause = max(seconds / SHARE, min((now - self._began) / 10, _OLD_RUN_PAUSE_SECONDS))
        self._due = max(self._due, now - _CREDIT_SECONDS) + pause
