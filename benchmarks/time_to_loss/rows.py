"""The table's rows, and the job that each stands for."""

import math
from dataclasses import dataclass, field

from . import curves, link, tuning
from .job import Job

STEP_SECONDS = 0.05
AUTO = {"auto": True}
DDP_TIMED_ROUNDS = 2


@dataclass(frozen=True)
class Row:
    label: str
    method: str
    workers: int = 4
    options: dict = field(default_factory=dict)
    rate: float | None = None  # without it, the one worker's; a peer's comes from its sweep
    expected_steps: float | None = None  # a peer's come from its sweep
    slowed: float = 1  # steps and links alike, so that two cores keep up; 0 is unpadded and unshaped
    last_step_factor: float = 1
    last_link_factor: float = 1
    side_by_side: bool = False  # whether its seeds leave each other enough of the cores

    def job(self, results, seed, parameters):
        is_peer = self.method in tuning.SWEEPS
        tuned = tuning.best(results, self.method if is_peer else "one")
        options = {**tuned["settings"], **self.options}
        rate = options.pop("rate")
        expected = self.expected_steps or tuned["steps"]
        whole = options["every"] if is_peer else 1  # so that a peer ends on a merge
        step_seconds = STEP_SECONDS * self.slowed
        bits = link.bits_per_second(parameters, step_seconds) if self.slowed else None
        others = self.workers - 1
        return Job(
            method=self.method,
            options=options,
            rate=self.rate or rate,
            seed=seed,
            steps=math.ceil(expected * curves.MARGIN / whole) * whole,
            expected_steps=expected,
            step_seconds=[step_seconds] * others + [step_seconds * self.last_step_factor],
            bits_per_second=[bits] * others + [bits and bits * self.last_link_factor],
        )


ROWS = {
    "one": Row("One worker", "one", 1, expected_steps=curves.GOAL_STEPS, side_by_side=True),
    "one-iso": Row(
        "One worker under `iso`",
        "syncline",
        1,
        {"rule": "iso", "every": 20, "codec": "raw"},
        expected_steps=curves.GOAL_STEPS,
        slowed=0,
        side_by_side=True,
    ),
    "auto": Row("**syncline, `auto=True`**", "syncline", 4, AUTO, expected_steps=500, slowed=2),
    "auto-8": Row("`auto=True`, 8 workers", "syncline", 8, AUTO, expected_steps=540, slowed=3),
    "slow-worker": Row(
        "`auto=True`, a fifth 5 times slower",
        "syncline",
        5,
        AUTO,
        expected_steps=500,
        slowed=2,
        last_step_factor=5,
    ),
    "slow-link": Row(
        "`auto=True`, a fifth on a tenth of the link",
        "syncline",
        5,
        AUTO,
        expected_steps=500,
        slowed=2,
        last_link_factor=0.1,
    ),
    "defaults": Row("syncline's defaults", "syncline", expected_steps=1200),
    "diloco": Row("torchft's Streaming DiLoCo", "diloco"),
    "post-local": Row("PyTorch's post-local SGD", "post-local"),
    "ddp": Row("DDP", "ddp", slowed=0),
}
