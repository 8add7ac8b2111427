"""`syncline run`, `check` and `logs`: their flags."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.errors import UsageError
from ..hosts.plan import SHUTDOWN_SECONDS
from .broker import KeepEveryOption, KeepOption
from .target import RunOption

Command = Annotated[list[str] | None, typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)]
Module = Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module, as with python -m.")]
Workers = Annotated[
    int | None,
    typer.Option("-n", "--workers", min=1, metavar="N", help="Workers in all. Default: one for each slot."),
]
Hostfile = Annotated[Path | None, typer.Option(metavar="FILE", help="Hosts to reach over ssh, one a line.")]
Hosts = Annotated[str | None, typer.Option(metavar="A,B:2", help="The same in short; :2 is two slots.")]
SshConfig = Annotated[Path | None, typer.Option(metavar="FILE", help="For ssh, in place of ~/.ssh/config.")]
Copy = Annotated[bool, typer.Option("--copy", help="Copy the working directory to each host.")]
BrokerOption = Annotated[
    str | None,
    typer.Option(envvar="SYNCLINE_BROKER", metavar="INVITE", help="Only add workers to this running broker."),
]
Key = Annotated[
    Path | None, typer.Option(metavar="FILE", help="That broker's key, if --broker is a bare address.")
]
BrokerHostOption = Annotated[
    str | None,
    typer.Option(metavar="HOST", help="Start the broker there. Default: here if listed, else the first."),
]
Advertise = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Where others reach the broker's host.")
]
Port = Annotated[
    int | None, typer.Option("--port", min=1, max=65000, metavar="PORT", help="Default: a free one.")
]
TunnelOption = Annotated[
    bool, typer.Option("--tunnel", help="Reach the broker through ssh, opening no port.")
]
Shards = Annotated[
    int | None,
    typer.Option(
        min=1, max=256, metavar="N", help="Default: one on each host with a good link to the others."
    ),
]
NoShard = Annotated[str | None, typer.Option(metavar="A,B", help="Keep shards off hosts that may vanish.")]


def run(
    command: Command = None,
    module: Module = False,
    workers: Workers = None,
    directory: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Keep the run here, and resume it if it is here already."),
    ] = None,
    restarts: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="For each process's failures. Time without one refills it."),
    ] = 5,
    shutdown_timeout: Annotated[
        int,
        typer.Option(min=0, max=86_400, metavar="SECONDS", help="From a worker's SIGTERM to its SIGKILL."),
    ] = SHUTDOWN_SECONDS,
    detach: Annotated[bool, typer.Option("--detach", help="Go on in the background.")] = False,
    volatile: Annotated[bool, typer.Option("--no-durable", help="Keep the states in memory only.")] = False,
    keep: KeepOption = None,
    keep_every: KeepEveryOption = None,
    env: Annotated[
        list[str] | None,
        typer.Option("-x", "--env", metavar="NAME[=VALUE]", help="Forward or set a variable. Repeatable."),
    ] = None,
    hostfile: Hostfile = None,
    hosts: Hosts = None,
    ssh_config: SshConfig = None,
    copy: Copy = False,
    broker: BrokerOption = None,
    key: Key = None,
    broker_host: BrokerHostOption = None,
    advertise: Advertise = None,
    port: Port = None,
    tunnel: TunnelOption = False,
    shards: Shards = None,
    no_shard: NoShard = None,
    broker_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="A flag of `syncline broker`, as in metrics=9100. Repeatable."
        ),
    ] = None,
) -> None:
    """Start a broker and workers that run SCRIPT: here, over ssh, or in a Slurm allocation."""
    flags = dict(locals())
    del flags["detach"]
    from ..run import detached
    from ..run.launcher import Launcher
    from .flags import Flags, make_plan

    if not command:
        raise UsageError("Name the script to run, as in: syncline run -n 4 train.py")
    plan = make_plan(Flags(**flags))
    raise typer.Exit(detached.detach(plan) if detach else Launcher(plan).launch())


def check(
    parameters: Annotated[
        str | None,
        typer.Option(metavar="COUNT", help="Also check memory and disk, for a model such as 500M."),
    ] = None,
    directory: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="The same for this run's states and disk.")
    ] = None,
    **flags: Any,
) -> None:
    """List every host's problems: ssh, Python, syncline's version, SCRIPT, and the way to the broker."""
    import asyncio

    from .check import check_hosts
    from .flags import Flags, make_plan

    asyncio.run(check_hosts(make_plan(Flags(directory=directory, **flags)), parameters, flags["keep"]))


# `check` also takes the flags of `run`, but for those that matter only once something runs.
_RUN_ONLY = {"directory", "restarts", "shutdown_timeout", "detach", "env", "broker_option", "keep_every"}
check.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *(flag for name, flag in inspect.signature(run).parameters.items() if name not in _RUN_ONLY),
        *(flag for name, flag in inspect.signature(check).parameters.items() if name != "flags"),
    ]
)


def logs(
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this worker's output.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    directory: RunOption = None,
) -> None:
    """Print the output of a run. Default: the newest that was started here."""
    from ..run.directory import choose_run
    from ..transcript import EVERYTHING, log_file, replay, worker_name

    found = choose_run(directory)
    path = found.logs / EVERYTHING if rank is None else log_file(found.logs, worker_name(rank))
    if not replay(path, found.is_live if follow else lambda: False):
        who = "The run" if rank is None else f"Rank {rank} of the run"
        raise UsageError(f"{who} in {found.path} has printed nothing.")
