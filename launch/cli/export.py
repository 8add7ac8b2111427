"""`syncline export`."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocol.errors import StorageError, UsageError
from ...protocol.text import printable
from ..terminal import show_bytes
from .target import TIMEOUT, BrokerOption, KeyOption, TimeoutOption, named_broker

if TYPE_CHECKING:
    from ...nodes.snapshot import Snapshot


def export(
    state: Annotated[str, typer.Argument(metavar="STATE", help="The state's name; join() calls it model.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    broker: BrokerOption = None,
    directories: Annotated[
        list[Path] | None,
        typer.Option("--dir", metavar="DIR", help="A run's directory, or a stopped broker's: one per shard."),
    ] = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
) -> None:
    """Write a state's newest version as safetensors."""
    import asyncio

    from ..run.directory import find_broker
    from .output import check_output

    check_output(output)
    directory = directories[0] if directories else None
    if address := named_broker(broker, directory) or find_broker(directory):
        snapshot = asyncio.run(_pull(state, address, key, timeout))
    else:
        snapshot = _read(state, directories or [_newest_run()])
    _save(snapshot, state, output)
    size = show_bytes(output.stat().st_size)
    print(printable(f"wrote version {snapshot.version} of {state!r} to {output} ({size})"))


async def _pull(name: str, address: str, key: Path | None, timeout: float) -> "Snapshot":
    from ...nodes.worker.client import connect

    async with connect(address, key=key, timeout=timeout) as client:
        return await (await client.observe(name, wait=False)).pull()


def _newest_run() -> Path:
    from ..run.directory import newest_first

    if not (runs := newest_first()):
        raise UsageError("No run was started from here. Give --broker with an address, or --dir.")
    logging.getLogger("syncline").info("Reading the newest run, in %s.", runs[0].path)
    return runs[0].path


def _read(name: str, directories: list[Path]) -> "Snapshot":
    from ...nodes.broker.archive import read_states
    from ..run.stores import store_directories

    for directory in directories:
        if not directory.is_dir():
            raise UsageError(
                f"There is no directory {directory}. Give --dir a run's or a broker's directory."
            )
    with ExitStack() as stack:
        found = [stack.enter_context(store_directories(directory)) for directory in directories]
        states = read_states([store for stores in found for store in stores])
    if name not in states:
        known = ", ".join(map(repr, sorted(states)[:20])) or "none"
        raise UsageError(f"{directories[0]} has no state {name!r}. Its states: {known}.")
    return states[name]


def _save(snapshot: "Snapshot", name: str, path: Path) -> None:
    import numpy as np
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    from .output import replacing

    if "__metadata__" in snapshot:
        raise UsageError(f"State {name!r} has a tensor named __metadata__, which safetensors reserves.")
    # safetensors scrambles any other order without an error. A tied tensor is written under each of its
    # names, which is what a strict load_state_dict needs.
    tensors = {tensor: np.asarray(array, order="C") for tensor, array in snapshot.items()}
    for tensor, array in tensors.items():
        if array.dtype == np.complex128:
            tensors[tensor] = array.astype(np.complex64)
            logging.getLogger("syncline").warning(
                "safetensors has no complex128, so %r is rounded to complex64. A snapshot keeps every bit.",
                tensor,
            )
    metadata = {
        "format": "pt",
        "state": name,
        "version": str(snapshot.version),
        "weight": str(snapshot.weight),
    }
    with replacing(path, 0o666) as unfinished:
        try:
            save_file(tensors, unfinished, metadata)
        except SafetensorError as error:
            raise StorageError(f"Cannot write {path}: {error}.") from None
