"""What the ledger knows of a state's kept versions. Their arrays are in files, on each shard's shelf."""

from msgspec import Struct

from ...protocol.batches import Batches
from ...protocol.errors import UsageError
from ...protocol.messages import Keeping, Rollback

DEFAULT_COUNT = 4
_REMEMBERED_ROLLBACKS = 16
_MOST_LISTED = 20


class KeptVersion(Struct):
    """All of a version that a rollback puts back, apart from the arrays."""

    version: int
    weight: float
    rule: str  # whose memory its files hold
    round_size: int
    position: Batches | None = None  # of the sampler
    largest_change: float = 0.0


class KeptVersions(Struct):
    """A version stays in `versions` until every shard has written enough newer ones."""

    versions: list[KeptVersion] = []  # oldest first
    count: int = DEFAULT_COUNT
    every: int = 0  # 0 leaves the spacing to the leader
    rollbacks: list[Rollback] = []  # the latest, so that a request that comes again is known
    loss: str = ""  # why earlier ones are gone, if that was not for their age

    @property
    def offered(self) -> list[int]:
        versions = [kept.version for kept in self.versions]
        return versions[max(0, len(versions) - self.count) :] if self.every else versions

    @property
    def rollback(self) -> Rollback | None:
        return self.rollbacks[-1] if self.rollbacks else None

    def get(self, version: int) -> KeptVersion:
        return next(kept for kept in self.versions if kept.version == version)

    def require(self, name: str, version: int) -> KeptVersion:
        if version in (offered := self.offered):
            return self.get(version)
        listed = ", ".join(map(str, offered[-_MOST_LISTED:])) or "none"
        if len(offered) > _MOST_LISTED:
            listed = f"{len(offered) - _MOST_LISTED} from {offered[0]} on, and {listed}"
        advice = self.loss or "A broker with a directory keeps those that --keep and --keep-every name."
        raise UsageError(f"Version {version} of state {name!r} was not kept. Kept: {listed}. {advice}")

    def set(self, entry: Keeping) -> None:
        self.count = entry.count
        self.every = entry.every

    def forget(self, versions: list[int]) -> None:
        self.versions = [kept for kept in self.versions if kept.version not in versions]

    def lose(self, why: str) -> None:
        if self.versions:
            self.versions = []
            self.loss = why

    def note(self, rollback: Rollback) -> None:
        self.rollbacks = [*self.rollbacks, rollback][-_REMEMBERED_ROLLBACKS:]
