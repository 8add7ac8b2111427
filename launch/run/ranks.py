"""Which rank and local rank each worker of a launcher has."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ...protocol.claim import Claim
from ...protocol.errors import Error
from ..agent import messages
from ..agent.claim import ClaimHolder
from ..agent.environment import GPU_LISTS
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from .survey import Survey


class Places:
    """Holds a claim at the broker, so that a group that joins gets other ranks, even before ours connect."""

    def __init__(self, plan: Plan, survey: Survey) -> None:
        self._plan = plan
        self._survey = survey
        machines: dict[str, int] = {}
        for remote in survey.remotes:
            machine = self._machine(remote)
            machines[machine] = max(machines.get(machine, 0), remote.host.slots or 0)
        workers = sum(remote.host.slots or 0 for remote in survey.remotes)
        self._claim = Claim(secrets.token_hex(8), workers, machines, None if plan.invite else 0)

    @property
    def run_id(self) -> str:
        return self._claim.run

    @property
    def first_rank(self) -> int:
        return self._claim.first_rank or 0

    @property
    def world_size(self) -> int:
        return self.first_rank + self._claim.workers

    def __iter__(self) -> Iterator[tuple[Remote, int]]:
        """Each worker's host and local rank, in the order of their ranks."""
        for remote in self._survey.remotes:
            first = self._claim.first_local_ranks.get(self._machine(remote), 0)
            yield from ((remote, first + index) for index in range(remote.host.slots or 0))

    async def claim_through(self, remote: Remote) -> None:
        """At a broker that runs already. The first host holds it, since this machine may not reach it."""
        if self._plan.invite and remote is self._survey.remotes[0]:
            granted = await remote.pipe.tell(messages.HoldClaim(self._plan.invite, self._claim))
            if granted:
                self._claim = msgspec.convert(granted, Claim)
            else:
                taken = self._survey.taken_ranks
                self._claim.first_rank = max(taken, default=-1) + 1
                self._claim.run = "" if taken else self._claim.run

    async def hold_here(self, invite: str) -> None:
        """At our own broker, until cancelled."""
        holder = ClaimHolder()
        try:
            with suppress(Error):  # the run does not depend on it
                await asyncio.to_thread(holder.hold, invite, self._claim)
            await asyncio.Event().wait()
        finally:
            holder.close()

    def _machine(self, remote: Remote) -> str:
        chosen = [self._plan.environment.get(name) for name in GPU_LISTS]
        return hashlib.sha256(ascii([remote.pipe.hello.machine, chosen]).encode()).hexdigest()[:16]
