"""`syncline invite`."""

import logging
import os
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

import typer

from ...protocol.errors import UsageError
from .target import BrokerOption, KeyOption, RunOption, locate, named_broker


def invite(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write it to a private file instead."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where the worker reaches the broker, if that differs."),
    ] = None,
    broker: BrokerOption = None,
    directory: RunOption = None,
    key: KeyOption = None,
) -> None:
    """Print the one line that a worker needs to join: the broker's address and keys."""
    from ...runtime.net.keys import Target, load_credentials, parse_target
    from ..run.directory import RunDirectory, find_run
    from .output import check_output, replacing

    if output:
        check_output(output)
    address = parse_target(locate(broker, directory)).address
    if named_broker(broker, directory) is None and (run := find_run(directory)):
        if address.startswith("ipc://"):
            raise UsageError(
                f"The run in {run} is private to this machine. Start it with --port to let others join."
            )
        key = RunDirectory(run).key
    key_file = key or os.environ.get("SYNCLINE_KEY", "").strip()
    if not key_file:
        raise UsageError("An invite is made from the broker's key file. Give it with --key.")
    credentials = load_credentials(key_file)
    line = Target(_for_workers(address, advertise), credentials).to_text()
    if output is None:
        print(line)
    elif output.exists() and output.samefile(key_file):
        raise UsageError(f"{output} is the broker's key file. Give -o another name.")
    else:
        with replacing(output, 0o600) as unfinished:
            unfinished.write_text(line + "\n")


def _for_workers(address: str, advertise: str | None) -> str:
    from ...runtime.net.addresses import is_ipv6, normal_address, split_address
    from ...runtime.net.names import numbers_of

    if advertise:
        advertise = f"[{advertise}]" if is_ipv6(advertise) else advertise
        has_port = ":" in advertise.removeprefix("tcp://").rpartition("]")[2]
        address = normal_address(advertise if has_port else f"{advertise}:{address.rpartition(':')[2]}")
    remedy = "Give --advertise with the name or address by which the worker reaches the broker."
    if address.startswith("ipc://"):
        raise UsageError(f"{address} cannot be reached from another machine. Bind the broker to tcp://.")
    host, port = split_address(address)
    # There may be none: the name need only resolve on the worker's side.
    meanings = list(map(ip_address, numbers_of("0.0.0.0" if host == "*" else host)))
    if any(meaning.is_unspecified for meaning in meanings):
        raise UsageError(f"{address} means every interface, which a worker cannot dial. {remedy}")
    if not port:
        raise UsageError("Port 0 cannot be dialled. Give the port in the broker's `listening on` line.")
    if any(meaning.is_loopback for meaning in meanings):
        logging.getLogger("syncline").warning(
            "%s is a loopback address here, so this invite may work on this machine only. %s", host, remedy
        )
    return address
