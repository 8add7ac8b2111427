"""`syncline history`."""

import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...protocol.errors import UsageError
from ...protocol.history import HistoryRows
from ...protocol.text import printable
from .run import SshConfig
from .target import TIMEOUT, BrokerOption, KeyOption, TimeoutOption, named_broker

if TYPE_CHECKING:
    from ..run.histories import HistoryQuery


def history(
    state: Annotated[
        str | None, typer.Argument(metavar="[STATE]", help="Default: the only state, else model.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON array.")] = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the curves there for TensorBoard.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="With --tensorboard: keep writing until the run ends.")
    ] = False,
    broker: BrokerOption = None,
    directory: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="A run's directory, or any stopped shard's.")
    ] = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
    ssh_config: SshConfig = None,
) -> None:
    """List a state's versions with their samples, loss and logged values, during or after the run."""
    import asyncio

    from ..board import Board
    from ..history_view import write_csv, write_json, write_table
    from ..run.histories import HistoryQuery

    if as_csv + as_json + (tensorboard is not None) > 1:
        raise UsageError("Give only one of --csv, --json and --tensorboard.")
    if watch and tensorboard is None:
        raise UsageError(
            "--watch needs --tensorboard DIR. For a live view here, use `syncline status --watch`."
        )
    query = HistoryQuery(state, watch, key, timeout, str(ssh_config) if ssh_config else None)
    found = _find(query, broker, directory)
    if tensorboard is None:
        write = write_csv if as_csv else write_json if as_json else write_table
        asyncio.run(_write_each(found, partial(write, out=sys.stdout)))
        return
    board = Board(tensorboard)
    asyncio.run(_write_each(found, board.write))
    print(printable(f"wrote {board.versions:,} versions to {tensorboard}; `tensorboard --logdir` shows them"))


async def _write_each(found: AsyncIterator[HistoryRows], write: Callable[[HistoryRows], None]) -> None:
    async for rows in found:
        write(rows)


async def _find(
    query: "HistoryQuery", broker: str | None, directory: Path | None
) -> AsyncIterator[HistoryRows]:
    from ...nodes.broker.archive import read_history
    from ..run.directory import RunDirectory, choose_run
    from ..run.histories import of_broker, of_run

    if address := named_broker(broker, directory):
        found = of_broker(address, query)
    elif directory is None or RunDirectory(directory).exists():
        found = of_run(choose_run(directory), query)
    elif directory.is_dir():
        yield read_history(directory, query.name)
        return
    else:
        raise UsageError(f"There is no directory {directory}. Give --dir a run's or a broker's directory.")
    async for rows in found:
        yield rows
