"""What the entries of the results come to."""

from dataclasses import dataclass

import numpy as np

from . import curves
from .results import WrongResult
from .rows import STEP_SECONDS


@dataclass(frozen=True)
class Outcome:
    steps: float
    seconds: float | None  # None for a run whose time means nothing


def seconds_of(results, name, entry):
    """The time of each point, at STEP_SECONDS a step."""
    if name == "ddp":
        timed = results["link"]["ddp"]
        return np.array(entry["steps"]) * timed["seconds"][-1] / timed["steps"][-1]
    return np.array(entry["seconds"]) * STEP_SECONDS / entry["padded_to"] if entry["padded_to"] else None


def goal(results, seed):
    if str(seed) not in results["one"]:
        raise WrongResult(f"Seed {seed} has no goal yet. Run the row `one`.")
    one = results["one"][str(seed)]
    return curves.goal_of(one["steps"], one["losses"])


def outcome(results, name, entry, goal):
    steps = curves.steps_to(goal, entry["steps"], entry["losses"])
    if steps is None:
        last = f"{entry['losses'][-1]} after {entry['steps'][-1]} steps" if entry["steps"] else "no merge"
        raise WrongResult(f"It ended with {last}, short of {goal:.4f}. Give it more --steps.")
    seconds = seconds_of(results, name, entry)
    return Outcome(steps, None if seconds is None else float(np.interp(steps, entry["steps"], seconds)))


def describe(results, name, entry, goal):
    reached = outcome(results, name, entry, goal)
    line = f"{reached.steps:.0f} steps ({curves.GOAL_STEPS / reached.steps:.2f} times fewer)"
    if reached.seconds:
        speed = curves.GOAL_STEPS * STEP_SECONDS / reached.seconds
        line += f", {reached.seconds:.1f} s ({speed:.2f} times as fast)"
    return line


def describe_pace(entry):
    shares = " ".join(f"{share:.1%}" for share in entry["training_shares"])
    return (
        f"steps of {entry['step_seconds'] * 1e3:.1f} ms, training {shares}, "
        f"start-up {entry['start_up_seconds']} s, ending {entry['ending_seconds']} s"
    )
