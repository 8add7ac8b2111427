"""`syncline export`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocol.errors import StorageError, UnreachableError, UsageError
from ...protocol.text import printable
from ..terminal import show_bytes
from .run import Hostfile, SshConfig
from .target import TIMEOUT, BrokerOption, KeyOption, TimeoutOption, named_broker

if TYPE_CHECKING:
    from ...nodes.snapshot import Snapshot
    from ...protocol.layout import Array
    from ..run.finding import Query


LAST_VERSION = 2**63 - 1
StateArgument = Annotated[
    str, typer.Argument(metavar="STATE", help="The state's name; join() calls it model.")
]


def export(
    state: StateArgument,
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The file to write, or a FOLDER/ for from_pretrained."
        ),
    ],
    broker: BrokerOption = None,
    directories: Annotated[
        list[Path] | None,
        typer.Option(
            "--dir", metavar="DIR", help="A run's directory, a folder of copies, or each stopped shard's."
        ),
    ] = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
    hosts: Annotated[
        str | None, typer.Option(metavar="A,B", help="Look for the workers' copies on these hosts, over ssh.")
    ] = None,
    hostfile: Hostfile = None,
    ssh_config: SshConfig = None,
    model_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Which model, if copies of several are found.")
    ] = None,
    version: Annotated[
        int | None,
        typer.Option(
            "--version", min=0, max=LAST_VERSION, metavar="VERSION", help="A kept one; `status` lists them."
        ),
    ] = None,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Write a folder for from_pretrained, whatever -o looks like.")
    ] = False,
    base: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For that folder: a saved model with the frozen tensors."),
    ] = None,
) -> None:
    """Write a version of a state as safetensors, from its broker or from what survives of its run."""
    import asyncio

    from ..run.directory import RunDirectory, find_broker, find_run
    from ..run.finding import Query, read_live_run
    from .flags import Flags, hosts_to_search

    path = Path(output)
    as_folder = pretrained or str(output).endswith(("/", os.sep)) or os.path.isdir(path)
    _check(path, as_folder, base)
    listed = hosts_to_search(Flags(hosts=hosts, hostfile=hostfile, ssh_config=ssh_config, broker=broker))
    query = Query(state, listed, str(ssh_config) if ssh_config else None, model_id, version)
    directory = directories[0] if directories else None
    if listed and not directory:
        snapshot = _read(query, [])
    elif address := named_broker(broker, directory):
        snapshot = asyncio.run(_pull(query, address, key, timeout))
    elif (live := find_run(directory)) and (address := find_broker(live)):
        try:
            snapshot = asyncio.run(_pull(query, address, key, timeout))
        except UnreachableError as error:
            snapshot = asyncio.run(read_live_run(RunDirectory(live), query, error))
    else:
        snapshot = _read(query, directories or _newest_run())
    if version not in (None, snapshot.version):
        raise StorageError(
            f"Only version {snapshot.version} of {state!r} was found, and kept ones need all stores. "
            "Bring those back, or leave out --version."
        )
    if as_folder:
        path = _save_folder(snapshot, state, path, base)
    else:
        # A tied tensor is written under each of its names, which is what a strict load_state_dict needs.
        _save(snapshot, snapshot, state, path)
    size = show_bytes(path.stat().st_size)
    print(printable(f"wrote version {snapshot.version} of {state!r} to {output} ({size})"))


def _check(output: Path, as_folder: bool, base: Path | None) -> None:
    from .output import check_folder, check_output

    (check_folder if as_folder else check_output)(output)
    if base is None:
        return
    if not as_folder:
        raise UsageError("--base is for a folder that from_pretrained loads. End -o with /, or leave it out.")
    if not any(base.glob("*.safetensors")):
        raise UsageError(f"{base} has no *.safetensors. Give --base a folder that save_pretrained wrote.")
    if os.path.realpath(base) == os.path.realpath(output):
        raise UsageError(f"That would overwrite the base model in {base}. Give -o another folder.")


async def _pull(query: "Query", address: str, key: Path | None, timeout: float) -> "Snapshot":
    from ...nodes.worker.client import connect, pull_kept

    async with connect(address, key=key, timeout=timeout) as client:
        if query.version is not None:
            return await pull_kept(client, query.name, query.version)
        return await (await client.observe(query.name, wait=False)).pull()


def _newest_run() -> list[Path]:
    from ..run.directory import newest_first

    if runs := newest_first():
        logging.getLogger("syncline").info("Reading the newest run, in %s.", runs[0].path)
    return [run.path for run in runs[:1]]


def _read(query: "Query", directories: list[Path]) -> "Snapshot":
    import asyncio

    from ...nodes.copies import copies_in
    from ..run.directory import RunDirectory
    from ..run.finding import read_copies, read_stopped_run, read_stores

    for directory in directories:
        if not directory.is_dir():
            raise UsageError(
                f"There is no directory {directory}. Give --dir a run's or a broker's directory. "
                "If that is gone, give only --hosts."
            )
    if len(set(directories)) == 1 and (run := RunDirectory(directories[0])).exists():
        return asyncio.run(read_stopped_run(run, query))
    if all(map(copies_in, directories)):
        return asyncio.run(read_copies(directories, query))
    return read_stores(directories, query, directories[0])


def _save_folder(snapshot: "Snapshot", name: str, folder: Path, base: Path | None) -> Path:
    """Returns the file of the weights."""
    from .output import filling, replacing
    from .pretrained import contents_of

    contents = contents_of(snapshot, name, folder, base)
    with filling(folder) as unfinished:
        _save(contents.tensors, snapshot, name, unfinished / contents.weights_file)
        for file, text in contents.texts.items():
            with replacing(unfinished / file, 0o666) as new:
                new.write_text(text, "utf-8")
    return folder / contents.weights_file


def _save(arrays: Mapping[str, "Array"], snapshot: "Snapshot", name: str, path: Path) -> None:
    import numpy as np
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    from .output import replacing

    if "__metadata__" in arrays:
        raise UsageError(f"State {name!r} has a tensor named __metadata__, which safetensors reserves.")
    # safetensors scrambles any other order without an error.
    tensors = {tensor: np.asarray(array, order="C") for tensor, array in arrays.items()}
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
