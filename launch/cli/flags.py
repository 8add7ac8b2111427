"""From the flags of `syncline run` and `check` to a plan, refusing those that cannot go together."""

import inspect
import os
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ...protocol.errors import UsageError
from ...runtime.system import ASK_INSTEAD, require_posix
from ..hosts import slurm
from ..hosts.hostfile import HostEntry, check_address, deal_workers, parse_hosts, read_hostfile
from ..hosts.plan import SHUTDOWN_SECONDS, Plan
from .broker import broker as broker_command

HERE = HostEntry("localhost")
_LAUNCHERS_OPTIONS = {
    "bind",
    "directory",
    "key",
    "insecure",
    "shards",
    "leader",
    "advertise",
    "replace",
    "term",
    "used",
    "keep",
    "keep_every",
}
_LAUNCHERS_VARIABLES = re.compile(r"SYNCLINE_(BROKER|KEY|RUN|RANK|LOCAL_RANK|WORLD_SIZE)")


@dataclass(kw_only=True)
class Flags:
    command: list[str] | None = None
    module: bool = False
    workers: int | None = None
    directory: Path | None = None
    restarts: int = 0
    shutdown_timeout: int = SHUTDOWN_SECONDS
    volatile: bool = False
    keep: int | None = None
    keep_every: int | None = None
    env: list[str] | None = None
    hostfile: Path | None = None
    hosts: str | None = None
    ssh_config: Path | None = None
    copy: bool = False
    broker: str | None = None
    key: Path | None = None
    broker_host: str | None = None
    advertise: str | None = None
    port: int | None = None
    tunnel: bool = False
    shards: int | None = None
    no_shard: str | None = None
    broker_option: list[str] | None = None


def make_plan(flags: Flags) -> Plan:
    in_slurm = slurm.in_allocation() and flags.hostfile is None and flags.hosts is None
    _refuse_conflicts(flags, in_slurm)
    hosts = deal_workers(_listed_hosts(flags, in_slurm), flags.workers)
    if flags.broker is None:
        hosts = _with_leader_first(hosts, flags, in_slurm)
    words = ["-m", *flags.command] if flags.module and flags.command else flags.command or []
    return Plan(
        hosts=[host for host in hosts if host.slots or flags.broker is None],
        may_lead_elsewhere=_may_lead_elsewhere(flags, in_slurm),
        command=list(map(os.fsencode, words)),
        environment=dict(map(_variable, flags.env or [])),
        slurm=in_slurm,
        ssh_config=str(flags.ssh_config.absolute()) if flags.ssh_config else None,
        copy=flags.copy,
        invite=None if flags.broker is None else _invite(flags.broker, flags.key),
        invite_source=flags.broker,
        directory=str(flags.directory.expanduser()) if flags.directory else None,
        durable=not flags.volatile,
        restarts=flags.restarts,
        shutdown_seconds=flags.shutdown_timeout,
        shards=flags.shards,
        port=flags.port,
        tunnel=flags.tunnel,
        broker_options=[*map(_broker_option, flags.broker_option or []), *_keep_options(flags)],
    )


def _keep_options(flags: Flags) -> list[str]:
    given = {"--keep": flags.keep, "--keep-every": flags.keep_every}
    for flag, value in given.items():
        if value and flags.volatile:
            raise UsageError(f"Versions are kept on disk. Leave out {flag} or --no-durable.")
    return [f"{flag}={value}" for flag, value in given.items() if value is not None]


def hosts_to_search(flags: Flags) -> list[HostEntry]:
    """For `export`, which starts no workers."""
    _refuse_conflicts(flags, in_slurm=False)
    if flags.hostfile is None and flags.hosts is None:
        return []
    if flags.broker is not None:
        raise UsageError("Give --broker or hosts to search, not both.")
    require_posix("Searching hosts over ssh", ASK_INSTEAD)
    return [structs.replace(host, slots=0) for host in _listed_hosts(flags, in_slurm=False)]


def _refuse_conflicts(flags: Flags, in_slurm: bool) -> None:
    if flags.hostfile is not None and flags.hosts is not None:
        raise UsageError("Give --hostfile or --hosts, not both.")
    if flags.ssh_config and not flags.ssh_config.exists():
        raise UsageError(f"There is no {flags.ssh_config}. Give --ssh-config an ssh configuration file.")
    if flags.tunnel and (flags.shards or 1) > 1:
        raise UsageError("A tunnel leads to one broker. Leave out --tunnel or --shards.")
    if flags.tunnel and in_slurm:
        raise UsageError("A tunnel needs ssh, and inside a Slurm allocation syncline uses srun.")
    if flags.broker is None:
        if flags.key:
            raise UsageError("--key goes with --broker. A run that starts its own broker makes its own key.")
        return
    for name in (
        "broker_host",
        "advertise",
        "port",
        "tunnel",
        "shards",
        "no_shard",
        "broker_option",
        "keep",
        "keep_every",
    ):
        if getattr(flags, name):
            raise UsageError(
                f"--{name.replace('_', '-')} is for a new broker, but --broker or SYNCLINE_BROKER names one "
                "that runs already. Leave one of them out."
            )


def _listed_hosts(flags: Flags, in_slurm: bool) -> list[HostEntry]:
    if flags.hostfile is not None:
        return read_hostfile(flags.hostfile)
    if flags.hosts is not None:
        return parse_hosts(flags.hosts)
    return slurm.allocated_hosts(with_slots=flags.workers is None) if in_slurm else [HERE]


def _with_leader_first(hosts: list[HostEntry], flags: Flags, in_slurm: bool) -> list[HostEntry]:
    for named in parse_hosts(flags.no_shard, "--no-shard") if flags.no_shard else []:
        if not (host := _find(hosts, named)):
            raise UsageError(f"--no-shard names {named.name}, which is not among the hosts.")
        hosts[hosts.index(host)] = structs.replace(host, shard=False)
    if flags.broker_host is None:
        wanted = _find(hosts, HERE) or (hosts[0] if in_slurm else HERE)
    else:
        wanted, *more = parse_hosts(flags.broker_host, "--broker-host")
        if more:
            raise UsageError("--broker-host takes one host. The other shards go on the listed hosts.")
    leader = _find(hosts, wanted)
    if leader is None and in_slurm:
        raise UsageError(f"--broker-host names {wanted.name}, which is not in this Slurm allocation.")
    others = [host for host in hosts if host is not leader]
    leader = leader or structs.replace(wanted, slots=0)
    if leader.shard is False:
        raise UsageError(f"{leader.name} is to hold no shard, but the broker is one. Give --broker-host.")
    if flags.advertise is not None:
        leader = structs.replace(leader, address=check_address(flags.advertise))
    if _is_known_by_address(flags):
        leader = structs.replace(leader, shard=True)
    elif len(others) == len(hosts) and _may_lead_elsewhere(flags, in_slurm):  # this machine only launches
        leader = structs.replace(leader, shard=False)
    return [leader, *others]


def _is_known_by_address(flags: Flags) -> bool:
    """Whether others will look for the broker where it starts."""
    has_metrics = any(_broker_option(text).startswith("--metrics=") for text in flags.broker_option or [])
    return flags.advertise is not None or has_metrics


def _may_lead_elsewhere(flags: Flags, in_slurm: bool) -> bool:
    is_placed = flags.broker_host is not None or flags.port or flags.tunnel or flags.shards or in_slurm
    return not (is_placed or _is_known_by_address(flags))


def _find(hosts: list[HostEntry], wanted: HostEntry) -> HostEntry | None:
    same = (host for host in hosts if host.is_called(wanted.name) or (host.is_here and wanted.is_here))
    return next(same, None)


def _variable(text: str) -> tuple[str, bytes]:
    name, is_set, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise UsageError(f"{name!r} is not the name of a variable. Write -x NAME or -x NAME=VALUE.")
    if _LAUNCHERS_VARIABLES.fullmatch(name):
        raise UsageError(f"syncline run sets {name} itself. Leave out -x {name}.")
    if not is_set and name not in os.environ:
        raise UsageError(
            f"{name} is not set here, so it cannot be forwarded. Export it, or write -x {name}=VALUE."
        )
    return name, os.fsencode(value if is_set else os.environ[name])


def _broker_option(text: str) -> str:
    parameters = inspect.signature(broker_command).parameters
    known = [name.replace("_", "-") for name in parameters if name not in _LAUNCHERS_OPTIONS]
    name, _, value = text.lstrip("-").partition("=")
    if name not in known or not value:
        raise UsageError(f"--broker-option takes NAME=VALUE, not {text!r}. The names: {', '.join(known)}.")
    return f"--{name}={value}"


def _invite(broker: str, key: Path | None) -> str:
    from ...runtime.net.keys import parse_target

    return parse_target(broker, key or os.environ.get("SYNCLINE_KEY", "").strip()).to_text()
