"""What a task gives the benchmark: one worker's model, and the body of its training loop."""

import math


def constant(progress):
    return 1


def linear(progress):
    return 1 - progress


def cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


class TorchLearner:
    """`batch_loss()` is the loss of a new batch, and `held_out_loss()` what a run is judged by."""

    def __init__(self, model, optimizer, schedule, batch_loss, held_out_loss, warm_up_steps=1):
        self.model = model
        self.optimizer = optimizer
        self.held_out_loss = held_out_loss
        self._schedule = schedule
        self._batch_loss = batch_loss
        self._warm_up_steps = warm_up_steps
        self._rate = optimizer.defaults["lr"]

    def train(self, step, steps):
        warmth = min(1, (step + 1) / self._warm_up_steps)
        self.optimizer.param_groups[0]["lr"] = self._rate * warmth * self._schedule(step / steps)
        self.optimizer.zero_grad()
        self._batch_loss().backward()
        self.optimizer.step()
