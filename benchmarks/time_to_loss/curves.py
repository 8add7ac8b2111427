"""Held-out loss along a run, and where it reaches a goal."""

import numpy as np

GOAL_STEPS = 1500  # the goal is one worker's loss after this many
SMOOTHING = 0.15  # a point is judged with all that lie within this share of its steps
MARGIN = 1.2  # how far a run goes on past the step at which the goal is expected


def is_worth_a_point(step, last_point, expected_goal):
    """Points are dense where the goal may be, since each costs an evaluation."""
    growth = 1.03 if step > expected_goal * 0.55 else 1.25
    return step >= max(last_point * growth, last_point + 5)


def smooth(steps, losses):
    """Each loss as a line through its neighbours gives it, so that one lucky dip reaches no goal."""
    logs = np.log(steps)
    losses = np.array(losses)
    smoothed = losses.copy()
    for i, here in enumerate(logs):
        near = abs(logs - here) <= SMOOTHING
        if near.sum() >= 3:
            smoothed[i] = np.polyfit(logs[near] - here, losses[near], 1)[1]
    return smoothed


def goal_of(steps, losses):
    """The goal that one worker's curve sets."""
    return float(np.interp(GOAL_STEPS, steps, smooth(steps, losses)))


def steps_to(goal, steps, losses):
    """Where the smoothed curve first falls to the goal. None unless it also ends below it."""
    smoothed = smooth(steps, losses)
    if not (len(steps) and smoothed[-1] < goal):
        return None
    i = int(np.argmax(smoothed <= goal))
    if i == 0:
        return float(steps[0])
    return float(np.interp(goal, [smoothed[i], smoothed[i - 1]], [steps[i], steps[i - 1]]))
