"""`syncline stop`."""

import logging

from ...protocol.errors import Error, UnreachableError
from .target import TIMEOUT, BrokerOption, KeyOption, RunOption, TimeoutOption, locate, named_broker

RUN_END_SECONDS = 80  # the launcher ends workers that linger for a minute


def stop(
    broker: BrokerOption = None,
    directory: RunOption = None,
    key: KeyOption = None,
    timeout: TimeoutOption = TIMEOUT,
) -> None:
    """Let the workers flush and leave, then checkpoint and end the broker."""
    import asyncio

    from ...nodes.worker.client import connect_as_operator
    from ..run.directory import RunDirectory, find_run, wait_until_ended

    if named_broker(broker, directory) is None:
        directory = find_run(directory) or directory  # once it has ended, another run is the newest
    address = locate(broker, directory)

    async def ask() -> UnreachableError | None:
        """Returns what went wrong after the broker was asked."""
        async with connect_as_operator(address, key=key, timeout=timeout) as client:
            logging.getLogger("syncline").info("Asking the workers to flush and leave.")
            try:
                await client.stop()
            except UnreachableError as error:
                return error
        return None

    error = asyncio.run(ask())
    has_ended = directory is None or wait_until_ended(directory, RUN_END_SECONDS)
    # A launcher knows more: whether the workers and the last checkpoints succeeded.
    if directory and (failure := RunDirectory(directory).failure()):
        raise Error(failure)
    if error:
        raise error
    if not has_ended:
        raise Error(
            f"The broker stopped {RUN_END_SECONDS} s ago, but the run in {directory} still has processes. "
            "`syncline logs` shows what they are doing."
        )
    print("stopped")
