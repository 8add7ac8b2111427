"""Chooses the peers' settings on seeds that are not reported.

The peers' arithmetic runs in this one process, with no padding and no link. A run's cost is counted in
steps: its own, and those that it would spend waiting for all-reduces.
"""

import math
import statistics
from dataclasses import dataclass

import char_gpt
import numpy as np
import torch

from . import curves
from .fragments import deal
from .link import ALL_REDUCE_STEPS, WORKERS
from .results import WrongResult

SEEDS = (0, 1)  # one worker's rate is chosen on both, and the rest on the first
RATES = (0.00075, 0.0015, 0.003, 0.006, 0.012)


def ddp(text, seed, rate, every, workers=WORKERS):
    """Like the others, yields for each step (the merged model if it changed, the steps spent waiting)."""
    model = char_gpt.build_model(text, seed)
    optimizer = char_gpt.build_optimizer(model, rate)
    accumulated = []
    for step, batches in enumerate(_batches(text, seed, workers)):
        accumulated += batches
        if (step + 1) % every:
            yield None, 0
            continue
        char_gpt.warm_up(optimizer, step)
        char_gpt.train_step(model, optimizer, torch.cat(accumulated))
        accumulated.clear()
        yield model, ALL_REDUCE_STEPS


def post_local(text, seed, rate, every, workers=WORKERS):
    plain_mean = {"fragments": 1, "outer_rate": 1, "momentum": 0, "keep": 0}
    return diloco(text, seed, rate, every, **plain_mean, overlap=False, workers=workers)


def diloco(text, seed, rate, every, fragments, outer_rate, momentum, keep, overlap=True, workers=WORKERS):
    merged, *models = (char_gpt.build_model(text, seed) for _ in range(workers + 1))
    optimizers = [char_gpt.build_optimizer(model, rate) for model in models]
    outer = torch.optim.SGD(merged.parameters(), outer_rate, momentum, nesterov=momentum > 0)
    parts = list(zip(*(deal(model, fragments) for model in (merged, *models)), strict=True))
    turn = every // fragments
    delay = turn - 1 if overlap else 0
    for step, batches in enumerate(_batches(text, seed, workers)):
        for model, optimizer, batch in zip(models, optimizers, batches, strict=True):
            char_gpt.warm_up(optimizer, step)
            char_gpt.train_step(model, optimizer, batch)
        tensors = list(zip(*parts[step // turn % fragments], strict=True))
        if step % turn + 1 == turn - delay:
            for shared, *own in tensors:
                shared.grad = (shared - torch.stack(own).mean(0)).detach()
        if step % turn + 1 < turn:
            yield None, 0
            continue
        outer.step()
        outer.zero_grad()
        for shared, *own in tensors:
            for tensor in own:
                tensor.data.lerp_(shared.data, 1 - keep)
        yield merged, max(0, ALL_REDUCE_STEPS / fragments - delay)


def _batches(text, seed, workers):
    return zip(*(text.batches(seed, worker) for worker in range(workers)), strict=True)


@dataclass
class Sweep:
    """Each setting in turn moves along its values for as long as that lowers the cost."""

    train: object
    start: dict
    values: dict
    most_cost: int


SWEEPS = {
    "diloco": Sweep(
        diloco,
        {"rate": 0.003, "every": 110, "fragments": 10, "outer_rate": 0.7, "momentum": 0.6, "keep": 0.5},
        {
            "momentum": (0.0, 0.3, 0.6, 0.8, 0.9),
            "outer_rate": (0.4, 0.7, 1.0, 1.4),
            "rate": RATES,
            "every": (50, 80, 110, 160),
            "keep": (0.0, 0.25, 0.5, 0.75),
        },
        most_cost=2000,
    ),
    "post-local": Sweep(
        post_local, {"rate": 0.003, "every": 200}, {"every": (50, 100, 200, 400), "rate": RATES}, 3000
    ),
    "ddp": Sweep(ddp, {"rate": 0.003, "every": 8}, {"rate": RATES, "every": (1, 2, 4, 8, 16)}, 60_000),
}


def race(run, text, goal, most_cost):
    """Steps and cost to the goal, or None for both once the cost has passed `most_cost`."""
    steps, costs, losses = [], [], []
    cost = 0
    for step, (merged, waited) in enumerate(run, 1):
        cost += 1 + waited
        if merged and cost > most_cost / 4 and step >= 1.04 * max(steps, default=0):
            steps.append(step)
            costs.append(cost)
            losses.append(char_gpt.held_out_loss(merged, text))
            if reached := curves.steps_to(goal, steps, losses):
                return {"steps": round(reached), "cost": round(np.interp(reached, steps, costs))}
            if cost > most_cost:
                return {"steps": None, "cost": None}


def descend(cost_of, start, values):
    best = start
    for name, choices in values.items():
        for direction in (1, -1):
            origin = best
            while 0 <= (index := choices.index(best[name]) + direction) < len(choices):
                candidate = {**best, name: choices[index]}
                if cost_of(best) <= cost_of(candidate):
                    break
                best = candidate
            if best is not origin:
                break


def tune(results, methods):
    text = char_gpt.Text()

    def sweep(method, measure, start, values):
        def cost_of(settings):
            key = " ".join(f"{name}={value}" for name, value in sorted(settings.items()))
            if key not in results[f"tuning {method}"]:
                entry = measure(settings)
                results.save(f"tuning {method}", key, {"settings": settings, **entry})
                print(method, key, entry, flush=True)
            return results[f"tuning {method}"][key]["cost"] or math.inf

        descend(cost_of, start, values)

    def measure_alone(settings):
        goals = [_goal(text, seed, **settings) for seed in SEEDS]
        return {"goals": goals, "cost": round(statistics.mean(goals), 4)}

    sweep("one", measure_alone, {"rate": char_gpt.RATE}, {"rate": RATES})
    one = best(results, "one")
    for method in methods:
        peer = SWEEPS[method]

        def measure(settings, method=method, peer=peer):
            costs = [each["cost"] for each in results[f"tuning {method}"].values() if each["cost"]]
            run = peer.train(text, SEEDS[0], **settings)
            return race(run, text, one["goals"][0], min(costs, default=peer.most_cost))

        sweep(method, measure, peer.start, peer.values)


def best(results, method):
    """The entry of a sweep that had the least cost."""
    entries = [entry for entry in results[f"tuning {method}"].values() if entry["cost"]]
    if not entries:
        raise WrongResult(f"No settings of {method} are known to reach the goal. Run `speedup.py tune`.")
    return min(entries, key=lambda entry: entry["cost"])


def _goal(text, seed, rate):
    steps, losses = [], []
    last = curves.GOAL_STEPS * curves.MARGIN
    for step, (model, _) in zip(range(1, int(last)), ddp(text, seed, rate, 1, workers=1), strict=False):
        if step > 0.8 * curves.GOAL_STEPS and step >= 1.03 * max(steps, default=0):
            steps.append(step)
            losses.append(char_gpt.held_out_loss(model, text))
    return round(curves.goal_of(steps, losses), 4)
