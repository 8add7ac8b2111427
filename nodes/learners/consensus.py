"""Online learners that now and then average with whatever their peers have published since."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...protocol.errors import MismatchError, UsageError
from ...runtime.ranks import rank

if TYPE_CHECKING:
    from ..worker.client import Client

Doubles = NDArray[np.float64]
Sample = tuple[ArrayLike, ArrayLike]
Item = TypeVar("Item")


def finite(values: ArrayLike, what: str) -> Doubles:
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} must be numbers: {error}") from None
    if not np.isfinite(array).all():
        raise UsageError(f"{what} must be finite, but there is a NaN or an infinity.")
    return array


class ConsensusLearner(ABC):
    """estimate ← c + step, where c is the estimate itself or its mean with the peers' fresh ones."""

    def __init__(self, estimate: Doubles) -> None:
        self.estimate = estimate
        self.samples = 0

    @abstractmethod
    def _step(self, x: ArrayLike, y: ArrayLike, t: int) -> Doubles:
        """What the t-th sample adds, worked out from this worker's own estimate."""

    def _advance(self, estimate: Doubles) -> None:
        self.estimate = estimate
        self.samples += 1

    def _is_done(self) -> bool:
        return False

    def update(self, x: ArrayLike, y: ArrayLike, others: Iterable[ArrayLike] = ()) -> None:
        """Learn from one sample, averaging with the estimates in `others`. A bad one changes nothing."""
        estimates = [self.estimate, *(finite(other, "Another worker's estimate") for other in others)]
        for other in estimates:
            if other.shape != self.estimate.shape:
                raise MismatchError(
                    f"Another worker's estimate has shape {other.shape}, but this one has "
                    f"{self.estimate.shape}. Use the same learner on every worker, or another name."
                )
        with np.errstate(all="ignore"):
            estimate = sum(estimates) / len(estimates) + self._step(x, y, self.samples + 1)
        if not np.isfinite(estimate).all():
            raise UsageError(
                f"Sample {self.samples + 1} would make the estimate NaN or infinite, and was not applied. "
                "Check the data and its scale, or lower the rate."
            )
        self._advance(estimate)

    async def fit(
        self,
        stream: Iterable[Sample] | AsyncIterable[Sample],
        client: "Client | None" = None,
        *,
        tau: int | None = 10,
        name: str = "estimate",
        worker: int | str | None = None,
    ) -> None:
        """Learn from a stream of (x, y), averaging on every `tau`-th sample, or never if it is None.

        The estimate is published as the state `name/worker` before each average and at the end. `worker`
        defaults to the rank. No worker ever waits for another. Without a client, this one learns alone.
        """
        if tau is not None and not (isinstance(tau, int | np.integer) and tau > 0):
            raise UsageError(f"tau must be a positive integer, or None for never averaging, not {tau!r}.")
        peers = None if client is None else _Peers(client, name, rank() if worker is None else worker)
        async for x, y in stream if isinstance(stream, AsyncIterable) else _asynchronous(stream):
            if peers and tau and (self.samples + 1) % tau == 0:
                await peers.publish(self.estimate)
                self.update(x, y, await peers.fresh())
            else:
                self.update(x, y)
            if self._is_done():
                break
        if peers:
            await peers.publish(self.estimate)


class _Peers:
    def __init__(self, client: "Client", name: str, worker: int | str) -> None:
        if "/" in str(worker):
            raise UsageError(f"worker must not contain a slash, but it is {worker!r}.")
        self._client = client
        self._prefix = f"{name}/"
        self._own = f"{name}/{worker}"
        self._seen: dict[str, int] = {}

    async def publish(self, estimate: Doubles) -> None:
        version = await self._client.publish(self._own, {"estimate": estimate})
        if version != self._seen.get(self._own, version - 1) + 1:
            raise UsageError(f"Another learner also publishes as {self._own!r}. Give each its own `worker`.")
        self._seen[self._own] = version

    async def fresh(self) -> list[ArrayLike]:
        """The other workers' estimates that are newer than those already averaged."""
        snapshots = await self._client.newer(self._seen, self._prefix)
        snapshots.pop(self._own, None)
        self._seen |= {name: snapshot.version for name, snapshot in snapshots.items()}
        return [
            snapshot["estimate"]
            for name, snapshot in sorted(snapshots.items())
            if "estimate" in snapshot and "/" not in name.removeprefix(self._prefix)
        ]


async def _asynchronous(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
