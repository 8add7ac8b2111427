"""What the user asked `syncline run` or `syncline check` to do."""

from msgspec import Struct

from .hostfile import HostEntry

SHUTDOWN_SECONDS = 60


class Plan(Struct, frozen=True, kw_only=True):
    hosts: list[HostEntry]  # each with its number of workers as slots; the leader's comes first
    may_lead_elsewhere: bool = (
        False  # the first is only the default. If it is to hold no shard, a last resort
    )
    command: list[bytes] = []  # bytes, since arguments and variables need not be UTF-8
    environment: dict[str, bytes] = {}
    slurm: bool = False
    ssh_config: str | None = None
    copy: bool = False
    invite: str | None = None  # of a broker that runs already: start only workers
    invite_source: str | None = None  # as it was given, which may be a file
    directory: str | None = None
    durable: bool = True
    restarts: int = 0
    shutdown_seconds: float = SHUTDOWN_SECONDS
    shards: int | None = None
    port: int | None = None
    tunnel: bool = False
    broker_options: list[str] = []

    def is_local(self, host: HostEntry) -> bool:
        return host.is_here and not self.slurm

    def shares_files(self, host: HostEntry) -> bool:
        """Whether a host sees the run directory."""
        return self.slurm or host.is_here

    @property
    def is_private(self) -> bool:
        """Whether nobody beyond this machine needs the broker."""
        alone = len(self.hosts) == 1 and self.is_local(self.hosts[0])
        return alone and self.port is None and self.hosts[0].address is None
