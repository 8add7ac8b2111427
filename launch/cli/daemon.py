"""Run a broker as the whole of a process."""

import asyncio
import logging
import os
import resource
import signal
from contextlib import ExitStack, suppress

from ...nodes.broker.service import Broker, absent_at_stop, standing
from ...protocol.errors import Error
from ...runtime.events import EVENTS_VARIABLE, Listening, StopDone, Stopping, tell_launcher
from ..agent.notices import NOTICES
from .heap import tune_heap

logger = logging.getLogger("syncline")

# A worker costs a descriptor for each link, and the usual soft limit is 1,024.
OPEN_FILES = 65_536
_MACOS_OPEN_MAX = 10_240
STANDING_SECONDS = 0.1  # a worker that has not been reported cannot stand in for a lost leader's shard


def serve(broker: Broker, metrics: str | None) -> None:
    """Return after SIGTERM or a client's stop. SIGINT ends it as cleanly, in KeyboardInterrupt."""
    tune_heap()
    _allow_open_files()
    if asyncio.run(_serve(broker, metrics)) == signal.SIGINT:
        raise KeyboardInterrupt


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        # Older macOS has no hard limit, and yet refuses more than its OPEN_MAX.
        for limit in (wanted, max(soft, min(wanted, _MACOS_OPEN_MAX))):
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


async def _serve(broker: Broker, metrics: str | None) -> signal.Signals | None:
    task = asyncio.current_task()
    assert task is not None
    received: signal.Signals | None = None
    closing = False

    def stop(number: signal.Signals) -> None:
        nonlocal received
        # Once closing has begun, a signal must not cut the last checkpoint short.
        if received is None and not closing:
            received = number
            logger.info("Stopping on %s.", number.name)
            task.cancel()

    for number in NOTICES:  # Slurm may send the workers' signal to every process of the job
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with suppress(asyncio.CancelledError), ExitStack() as stack:
        if metrics is not None:
            from .metrics import MetricsServer

            # Bound first, so that a busy port is reported before a long recovery.
            exporter = stack.enter_context(MetricsServer(metrics))
        async with broker:
            if metrics is not None:
                exporter.report(broker.status)
            print(f"listening on {broker.address}", flush=True)
            tell_launcher(Listening())
            stack.callback(asyncio.create_task(_report_a_stop(broker)).cancel)
            if os.environ.get(EVENTS_VARIABLE):
                stack.callback(asyncio.create_task(_report_standing(broker)).cancel)
            try:
                await broker.wait_stopped()
                tell_launcher(StopDone(absent_at_stop(broker) or []))
                with suppress(OSError, Error):  # whoever read the first line may have gone
                    print("stopped by a client", flush=True)
            except asyncio.CancelledError:
                task.uncancel()
            finally:
                closing = True
    return received


async def _report_standing(broker: Broker) -> None:
    told: dict[type, object] = {}
    while True:
        for event in await standing(broker):
            if told.get(type(event)) != event:
                told[type(event)] = event
                tell_launcher(event)
        await asyncio.sleep(STANDING_SECONDS)


async def _report_a_stop(broker: Broker) -> None:
    told = None
    while True:
        if (absent := absent_at_stop(broker)) is not None and absent != told:
            told = absent
            tell_launcher(Stopping(absent))
        await asyncio.sleep(0.5)
