"""`syncline broker`: its flags."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.errors import UsageError
from ...runtime.limits import Limits

SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str | int) -> int:
    size = SIZE.fullmatch(str(text).strip())
    if not size:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 1048576, 512MB or 2GiB.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index((size[2] or " ").lower()))


def _count(meaning: str) -> Any:
    return typer.Option(min=1, metavar="N", help=f"Limit: {meaning}.")


def _size(meaning: str) -> Any:
    return typer.Option(parser=parse_size, metavar="SIZE", help=f"Limit: {meaning}.")


KeepOption = Annotated[
    int | None, typer.Option(min=0, max=1000, metavar="N", help="Keep N versions to go back to. Default: 4.")
]
KeepEveryOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=10**9,
        metavar="K",
        help="The last whose number K divides. Default, or 0: spread over the run.",
    ),
]


def broker(
    bind: Annotated[
        str, typer.Option(metavar="ADDRESS", help="tcp://HOST:PORT or ipc://PATH. Port 0 takes a free one.")
    ] = "tcp://127.0.0.1:7700",
    directory: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Keep states here, so they survive a crash.")
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The key file, made if it is missing. Default: SYNCLINE_KEY."),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Serve beyond loopback with no key: anyone can join.")
    ] = False,
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="Lead N shards, this one included.")] = 1,
    leader: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Be a further shard of this leader.")
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="This shard's address as workers should dial it.")
    ] = None,
    replace: Annotated[
        int | None,
        typer.Option(
            min=0, max=1023, metavar="N", help="On a new --dir, be shard N, which is lost for good."
        ),
    ] = None,
    term: Annotated[int, typer.Option(min=0, max=2**62, hidden=True)] = 0,  # the launcher's
    used: Annotated[bool, typer.Option("--used", hidden=True)] = False,  # likewise
    announce_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="The port for hints; 0 takes a free one.")
    ] = 0,
    liveness: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop waiting for a worker that is silent this long.")
    ] = 15.0,
    metrics: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics; on loopback unless told a HOST."),
    ] = None,
    keep: KeepOption = None,
    keep_every: KeepEveryOption = None,
    max_frame_bytes: Annotated[int, _size("one message")] = Limits.frame_bytes,
    max_tensors: Annotated[int, _count("tensors in a state")] = Limits.tensors,
    max_name_length: Annotated[int, _count("the length of a name")] = Limits.name_length,
    max_states: Annotated[int, _count("states")] = Limits.states,
    max_workers: Annotated[int, _count("clients connected at once")] = Limits.workers,
    max_state_bytes: Annotated[int, _size("one state")] = Limits.state_bytes,
    max_staged_bytes: Annotated[int, _size("deltas that await their commit")] = Limits.staged_bytes,
    max_staged_memory_bytes: Annotated[
        int, _size("the part of those kept in memory")
    ] = Limits.staged_memory_bytes,
) -> None:
    """Serve states until SIGTERM, Ctrl-C or `syncline stop`."""
    from ...nodes.broker.service import Broker, expect_store, make_heir
    from .daemon import serve

    if metrics and leader:
        raise UsageError("The leader reports the metrics of all shards. Give --metrics to the leader alone.")
    limits = Limits(
        frame_bytes=max_frame_bytes,
        tensors=max_tensors,
        name_length=max_name_length,
        states=max_states,
        workers=max_workers,
        state_bytes=max_state_bytes,
        staged_bytes=max_staged_bytes,
        staged_memory_bytes=max_staged_memory_bytes,
    )
    server = Broker(
        directory,
        bind=bind,
        key=key or (None if insecure else os.environ.get("SYNCLINE_KEY") or None),
        insecure=insecure,
        shards=shards,
        leader=leader,
        advertise=advertise,
        announce_port=announce_port,
        limits=limits,
        liveness=liveness,
        keep=keep,
        keep_every=keep_every,
    )
    if replace is not None:
        make_heir(server, replace, term)
    if used:
        expect_store(server)
    serve(server, metrics)
