"""One worker of speedup.py. Its argument is a trial's directory, which every host sees."""

import os
import sys
import time
from itertools import count
from pathlib import Path

import char_gpt
import torch
from time_to_loss import curves
from time_to_loss.job import Job, Mailbox, WorkerReport
from time_to_loss.methods import METHODS

import syncline


class Pace:
    """Makes the computing of each step last as long as an accelerator's would, and counts that time."""

    def __init__(self, step_seconds):
        self._step_seconds = step_seconds
        self.began = []
        self.trained = []  # seconds of computing and padding, for each step

    def begin(self):
        self.began.append(time.monotonic())

    def pad(self):
        time.sleep(max(0, self.began[-1] + self._step_seconds - time.monotonic()))
        self.trained.append(time.monotonic() - self.began[-1])


def main(mailbox):
    torch.set_num_threads(1)
    job = mailbox.read("job", Job)
    rank = syncline.rank()
    if mailbox.has(f"ready-{rank}"):
        sys.exit("This worker was restarted, so its times would mean nothing.")
    text = char_gpt.Text()
    batches = text.batches(job.seed, rank)
    model = char_gpt.build_model(text, job.seed)
    model(text.held_out[: char_gpt.BATCH]).backward()  # PyTorch's first call is slow
    model.zero_grad()
    optimizer = char_gpt.build_optimizer(model, job.rate)
    pace = Pace(job.step_seconds[rank])
    method = METHODS[job.method](model, optimizer, pace.pad, **job.options)

    mailbox.write(f"ready-{rank}", time.monotonic())
    while not all(mailbox.has(f"ready-{each}") for each in range(job.workers)):
        time.sleep(0.005)

    kept = {}  # step -> the merged model as that step began
    merges = method.merges()
    for step in count():
        # Keeping weights is no method's cost, so it happens in the time that padding would fill.
        pace.begin()
        if rank == 0 and method.merges() != merges:
            merges = method.merges()
            if step == job.steps or curves.is_worth_a_point(step, max(kept, default=0), job.expected_steps):
                kept[step] = flatten(method.merged())
        if step == job.steps or (job.is_hindered(rank) and mailbox.has("trained")):
            break
        char_gpt.warm_up(optimizer, step)
        method.step(next(batches))

    if rank == 0:
        torch.save(kept, mailbox.path("weights"))
        mailbox.write("trained", True)
    method.close()
    ended = time.monotonic()
    checksum = flatten(method.merged()).double().sum().item()
    mailbox.write(f"report-{rank}", WorkerReport(pace.began, pace.trained, ended, checksum))
    os._exit(0)  # freeing a DDP wrapper can hang


def flatten(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])))
