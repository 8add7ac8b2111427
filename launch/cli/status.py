"""`syncline status`."""

import json
import logging
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .target import TIMEOUT, BrokerOption, KeyOption, RunOption, TimeoutOption, locate, named_broker

if TYPE_CHECKING:
    from ...protocol.status import Status

FRAME_SECONDS = 0.25  # an async state can announce thousands of versions a second
RESTART_SECONDS = 600.0  # a live run brings its broker back


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each status.")] = False,
    timers: Annotated[bool, typer.Option("--timers", help="Add seconds and share per phase.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep updating, with loss curves.")] = False,
    broker: BrokerOption = None,
    directory: RunOption = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
) -> None:
    """Show each state, its workers, and whom its round is waiting for."""
    import asyncio

    from ...nodes.worker.client import connect_as_operator
    from ..run.directory import find_run

    if run := find_run(directory) if watch and named_broker(broker, directory) is None else None:
        directory = run
        timeout = max(timeout, RESTART_SECONDS)
    address = locate(broker, directory)

    async def statuses() -> AsyncIterator["Status"]:
        async with connect_as_operator(address, key=key, timeout=timeout) as client:
            if not watch:
                yield await client.status()
                return
            async for each in client.statuses():
                yield each
                await asyncio.sleep(FRAME_SECONDS)

    showing = _print_json(statuses()) if as_json else _show(statuses(), timers, watch)
    asyncio.run(_while_live(run, showing) if run else showing)


async def _while_live(run: Path, showing: Coroutine[None, None, None]) -> None:
    """A run that ends takes its broker with it, which is no failure of the view."""
    import asyncio

    from ..run.directory import find_run

    view = asyncio.create_task(showing)
    while not view.done() and find_run(run):
        await asyncio.wait([view], timeout=FRAME_SECONDS)
    if view.cancel():
        await asyncio.wait([view])
    else:
        view.result()
    logging.getLogger("syncline").info("The run has ended.")


async def _print_json(statuses: AsyncIterator["Status"]) -> None:
    import msgspec

    async for each in statuses:
        # msgspec turns NaN into null, and json escapes every character that a terminal would obey.
        print(json.dumps(json.loads(msgspec.json.encode(each))), flush=True)


async def _show(statuses: AsyncIterator["Status"], timers: bool, watch: bool) -> None:
    from rich.live import Live

    from ..status_view import make_console, render

    console = make_console()
    if watch and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            async for each in statuses:
                live.update(render(each, console, timers=timers, live=True), refresh=True)
        return
    async for each in statuses:
        console.print(render(each, console, timers=timers, live=watch))
        if watch:
            console.line()
