"""`syncline rollback`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocol.errors import UsageError
from ...protocol.text import printable
from .export import LAST_VERSION, StateArgument
from .run import SshConfig
from .target import TIMEOUT, BrokerOption, KeyOption, TimeoutOption, named_broker

if TYPE_CHECKING:
    from ...protocol.messages import Rollback


def rollback(
    state: StateArgument,
    to: Annotated[
        int, typer.Option(min=0, max=LAST_VERSION, metavar="VERSION", help="A kept one; `status` lists them.")
    ],
    broker: BrokerOption = None,
    directories: Annotated[
        list[Path] | None,
        typer.Option("--dir", metavar="DIR", help="A run's directory, or each stopped shard's."),
    ] = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
    ssh_config: SshConfig = None,
) -> None:
    """Make a new version that is a kept one over again, on a live or a stopped run. Workers follow it."""
    import asyncio

    from ..run.directory import find_broker

    directory = directories[0] if directories else None
    if address := named_broker(broker, directory) or find_broker(directory):
        done = asyncio.run(_ask(address, key, timeout, state, to))
    else:
        done = _in_stopped(directories or [], state, to, str(ssh_config) if ssh_config else None)
    print(
        printable(f"version {done.version} of {state!r} is version {to} again, at {done.weight:,.0f} samples")
    )


async def _ask(address: str, key: Path | None, timeout: float, name: str, version: int) -> "Rollback":
    from ...nodes.worker.client import connect_as_operator, roll_back

    async with connect_as_operator(address, key=key, timeout=timeout) as client:
        return await roll_back(client, name, version)


def _in_stopped(directories: list[Path], name: str, version: int, ssh_config: str | None) -> "Rollback":
    import asyncio
    import logging

    from ...nodes.broker.stopped_versions import roll_back_stopped
    from ..run.directory import RunDirectory, choose_run
    from ..run.going_back import roll_back_run

    for directory in directories:
        if not directory.is_dir():
            raise UsageError(
                f"There is no directory {directory}. Give --dir a run's or a broker's directory."
            )
    if not directories:
        directories = [choose_run(None).path]
        logging.getLogger("syncline").info("Rolling back the newest run, in %s.", directories[0])
    if len(set(directories)) == 1 and (run := RunDirectory(directories[0])).exists():
        return asyncio.run(roll_back_run(run, name, version, ssh_config))
    return roll_back_stopped(directories, name, version)
