"""One job on machines of its own, from their start to its entry in the results."""

import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import char_gpt
import numpy as np
import torch

from .hosts import BENCHMARKS, shaped_machines, start_directly, start_with_syncline
from .job import Mailbox, WorkerReport
from .results import WrongResult

PATIENCE_SECONDS = 600
MOST_OVERRUN = 0.03


class Trial:
    """Entering starts the workers. Then call `evaluate`, and then `finish`."""

    def __init__(self, job, verbose=False):
        self._job = job
        self._verbose = verbose

    def __enter__(self):
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._mailbox = Mailbox(directory)
            self._mailbox.write("job", self._job)
            log = stack.enter_context(self._mailbox.path("log").open("w"))
            self._machines = stack.enter_context(shaped_machines(directory, self._job.bits_per_second))
            start = start_with_syncline if self._job.method == "syncline" else start_directly
            self._started = time.monotonic()
            arguments = [BENCHMARKS / "speedup_worker.py", directory]
            self._processes = start(self._machines, arguments, None if self._verbose else log)
            for process in self._processes:
                stack.enter_context(process)
                stack.callback(process.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def show_status(self):
        """Prints `syncline status` when the goal should be near."""
        self._wait(lambda: all(self._mailbox.has(f"ready-{rank}") for rank in range(self._job.workers)))
        time.sleep(self._job.expected_steps * self._job.step_seconds[0])
        subprocess.run(self._machines[0].command(["syncline", "status"]))

    def wait_until_trained(self):
        self._wait(lambda: self._mailbox.has("trained"))

    def evaluate(self, text):
        self.wait_until_trained()
        model = char_gpt.build_model(text, self._job.seed)
        self._losses = {}
        for step, weights in torch.load(self._mailbox.path("weights")).items():
            torch.nn.utils.vector_to_parameters(weights, model.parameters())
            self._losses[step] = char_gpt.held_out_loss(model, text)

    def has_ended(self):
        return all(process.poll() is not None for process in self._processes)

    def finish(self):
        self._wait(self.has_ended)
        job = self._job
        reports = [self._mailbox.read(f"report-{rank}", WorkerReport) for rank in range(job.workers)]
        if len({report.checksum for report in reports}) > 1:
            raise WrongResult("The workers ended with different models.")
        start = min(report.began[0] for report in reports)
        moments = [reports[0].began[step] for step in self._losses]
        equals = [report for rank, report in enumerate(reports) if not job.is_hindered(rank)]
        shares = [sum(report.trained) / (report.began[-1] - start) for report in reports]
        # A worker that is ahead of the first has put more steps into the model.
        steps = np.max([np.searchsorted(report.began[1:], moments, "right") for report in equals], axis=0)
        return {
            "options": job.options,
            "rate": job.rate,
            "padded_to": job.step_seconds[0],
            "step_seconds": round(statistics.mean(statistics.mean(each.trained) for each in equals), 5),
            "training_shares": [round(share, 4) for share in shares],
            "start_up_seconds": round(start - self._started, 1),
            "ending_seconds": round(max(report.ended for report in reports) - reports[0].began[-1], 1),
            "steps": steps.tolist(),
            "seconds": [round(moment - start, 2) for moment in moments],
            "losses": [round(loss, 4) for loss in self._losses.values()],
        }

    def _wait(self, is_done):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            done = is_done()
            if any(process.poll() for process in self._processes) or time.monotonic() > deadline:
                raise WrongResult(f"A worker failed or hung:\n{self._mailbox.path('log').read_text()}")
            if done:
                return
            time.sleep(0.1)


def check_pace(entry):
    if entry["padded_to"] and entry["step_seconds"] > entry["padded_to"] * (1 + MOST_OVERRUN):
        raise WrongResult(
            f"Steps took {entry['step_seconds'] * 1e3:.1f} ms, not {entry['padded_to'] * 1e3:.0f}. "
            "The machine is too busy or too slow."
        )
