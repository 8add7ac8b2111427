"""`syncline demo`: its flags."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    workers: Annotated[
        int, typer.Option("--workers", "-n", min=1, max=64, metavar="N", help="Worker processes.")
    ] = 4,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="MNIST-format IDX files, gzipped or not. Default: generated images."
        ),
    ] = None,
    codec: Annotated[str, typer.Option(metavar="NAME", help="How deltas are compressed.")] = "q4",
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Passes over the data, in all. Default: 15, or 8 if generated."
        ),
    ] = None,
) -> None:
    """Train a small network on several processes, and say what it cost."""
    from ..demo.train import run_demo

    raise typer.Exit(run_demo(workers, data, codec, epochs or (15 if data else 8)))
