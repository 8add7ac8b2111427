"""`syncline demo`: plan the training, run the workers, and judge the model on images they never saw."""

import math
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from ...nodes.learners.datasets import Dataset
from ...nodes.learners.mlp import MLP
from ...protocol.codecs import make_codec
from ...protocol.errors import UsageError
from ...protocol.text import printable
from ...runtime.events import DemoProgress, ProcessEvent
from ..hosts.hostfile import HostEntry
from ..hosts.plan import Plan
from ..run.launcher import Launcher
from ..status_view import make_console, timer_table
from ..terminal import show_bytes
from .worker import DemoPlan, DemoReport

HIDDEN = [256, 128, 100]


def run_demo(workers: int, source: Path | None, codec: str, epochs: int) -> int:
    """Returns the exit code."""
    started = time.monotonic()
    make_codec(codec)
    data = Dataset.read(source) if source else Dataset.generate(train=30_000)
    plan = _plan(data, workers, codec, epochs)
    origin = printable(str(source)) if source else "generated (random patterns in noise)"
    print(
        f"data      {origin}: {len(data.train_labels):,} training and {len(data.test_labels):,} test images"
    )
    print(f"model     MLP {'-'.join(map(str, plan.sizes))}, rule iso, codec {codec}")
    print(f"workers   {workers}, under auto=True, for {plan.samples:,} samples in all", flush=True)

    model = MLP(plan.sizes)
    with tempfile.TemporaryDirectory(prefix="syncline-demo-") as temporary:
        directory = Path(temporary)
        (directory / "plan.json").write_bytes(msgspec.json.encode(plan))
        np.save(directory / "images.npy", data.train_images)
        np.save(directory / "labels.npy", data.train_labels)
        if code := _train(directory, workers):
            return code
        files = (directory / f"report-{rank}.json" for rank in range(workers))
        reports = [msgspec.json.decode(file.read_bytes(), type=DemoReport) for file in files]
        with np.load(directory / "model.npz") as trained:
            for name, array in model.parameters.items():
                array[...] = trained[name]

    accuracy = np.mean(model.predict(plan.standardise(data.test_images)) == data.test_labels)
    _summarise(reports, time.monotonic() - started)
    print(f"test accuracy {accuracy:.4f}")
    return 0


def _plan(data: Dataset, workers: int, codec: str, epochs: int) -> DemoPlan:
    images = data.train_images
    if len(images) < workers:
        raise UsageError(f"{len(images)} training images are too few for {workers} workers. Lower -n.")
    sample = images[:: math.ceil(len(images) / 2000)]
    return DemoPlan(
        sizes=[images[0].size, *HIDDEN, int(data.train_labels.max()) + 1],
        codec=codec,
        samples=epochs * len(images),
        pixel_mean=float(sample.mean()),
        pixel_deviation=float(sample.std()) or 1.0,
    )


def _train(directory: Path, workers: int) -> int:
    console = make_console(stderr=True)
    with _progress_bar(console) as bar:
        task = bar.add_task("training", total=100, loss="")

        def show(event: ProcessEvent) -> None:
            if isinstance(event, DemoProgress):
                before = bar.tasks[0].completed
                done = min(100, int(100 * event.done))
                loss = f"loss {math.nan if event.loss is None else event.loss:.3f}"
                bar.update(task, completed=done, loss=loss)
                if bar.disable and done // 10 > before // 10:
                    print(f"{done}% done, {loss}", file=sys.stderr)

        # -P keeps the current directory, which may hold a folder named syncline, off the workers' path.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(directory)]
        plan = Plan(
            hosts=[HostEntry("localhost", workers)],
            command=list(map(os.fsencode, command)),
            directory=str(directory / "run"),
            durable=False,
        )
        launcher = Launcher(plan, verbose=False)
        launcher.on_event = show
        return launcher.launch()


def _progress_bar(console: Console) -> Progress:
    return Progress(
        TextColumn("training "),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[loss]}"),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        disable=not console.is_interactive,
    )


def _summarise(reports: list[DemoReport], seconds: float) -> None:
    moved = sum(report.bytes_in_all for report in reports)
    # Joining is lossless under every codec; after it, raw moves 4 bytes up and 4 down for each value.
    raw = sum(report.bytes_to_join + 8 * report.synced_elements for report in reports)
    waiting = fmean(report.timers["wait"] for report in reports)
    share = waiting / fmean(sum(report.timers.values()) for report in reports)
    rows = [(f"rank {rank}", report.timers) for rank, report in enumerate(reports)]
    print()
    make_console().print(timer_table([*rows, ("broker", reports[0].broker_timers)]))
    print()
    print(f"time      {seconds:.1f} s in all")
    print(f"waiting   {waiting:.1f} s a worker, {share:.0%} of its time")
    print(f"bytes     {show_bytes(moved)} both ways, against {show_bytes(raw)} raw: {raw / moved:.2f}x fewer")
