"""Ranks for groups of workers that are about to start."""

from collections.abc import Iterable

from msgspec import structs

from ....protocol.claim import Claim


class Claims:
    """Owns the claims of connected launchers. A new one overlaps none of them, and no connected worker.

    Nothing is journalled: after a restart each launcher comes back with what it was granted.
    """

    def __init__(self) -> None:
        self.by_client: dict[int, Claim] = {}

    def grant(self, client: int, claim: Claim, connected_ranks: Iterable[int]) -> None:
        if claim.first_rank is None:
            others = list(self.by_client.values())
            ends = [(other.first_rank or 0) + other.workers for other in others]
            first = max([*ends, *(rank + 1 for rank in connected_ranks)], default=0)
            claim = structs.replace(
                claim,
                # A new id makes a state count its workers afresh, which latecomers must not do.
                run=others[0].run if others else "" if first else claim.run,
                first_rank=first,
                first_local_ranks={
                    machine: _lowest_gap(machine, count, others) for machine, count in claim.machines.items()
                },
            )
        self.by_client[client] = claim


def _lowest_gap(machine: str, count: int, others: list[Claim]) -> int:
    """A local rank picks a GPU, so those that a group has left are used again."""
    taken = [(each.first_local_ranks.get(machine, 0), each.machines.get(machine, 0)) for each in others]
    start = 0
    for first, length in sorted(taken):
        if first < start + count:
            start = max(start, first + length)
    return start
