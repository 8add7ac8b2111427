"""The command line and the variables of each broker and worker of a run."""

import os
from collections.abc import Iterable
from pathlib import Path

from ...runtime.events import LOG_VARIABLE
from ...runtime.net.keys import Keys
from ..agent import messages
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from ..transcript import worker_name
from .survey import Survey


def broker_name(index: int) -> str:
    return f"shard {index}" if index else "broker"


class StartOrders:
    """Made anew for each start, since a host that comes back has a new agent, which lacks the secrets."""

    def __init__(self, plan: Plan, survey: Survey, keys: Keys | None, run_id: str) -> None:
        """There are no keys if the broker is private to this machine, or runs already."""
        self._plan = plan
        self._survey = survey
        self._keys = keys
        self._run_id = run_id
        self.joined_invite = plan.invite  # of a broker that runs already, which may move

    def invite(self, remote: Remote | None) -> str:
        """For a host, or given None for this machine."""
        if self.joined_invite:
            return self.joined_invite
        route = self._survey.routes[remote]
        return self._keys.invite(route) if self._keys else route

    async def for_broker(
        self, index: int, directory: Path | None, flags: Iterable[str] = ()
    ) -> messages.Start:
        shard = self._survey.shards[index]
        argv = ["-P", "-m", "syncline.launch", "broker", f"--bind={shard.bind}", *self._plan.broker_options]
        if index == 0:
            argv.append(f"--shards={len(self._survey.shards)}")
        else:
            argv = [word for word in argv if not word.startswith("--metrics")]
            argv += await self._address_flags(index)
        if directory:
            argv += [f"--dir={directory}", *flags]
        if self._keys:
            argv.append(f"--key={await shard.remote.write_secret('key', self._keys.to_text())}")
        command = [messages.PYTHON, *map(os.fsencode, argv)]
        environment = self._plan.environment | {LOG_VARIABLE: b"1"}
        return messages.Start(broker_name(index), command, environment, is_worker=False)

    async def rewrite_addresses(self, remote: Remote) -> None:
        """Processes are given addresses in files, which they read again when they have to dial anew."""
        await remote.write_secret("invite", self.invite(remote))
        for index, shard in enumerate(self._survey.shards):
            if index and shard.remote is remote:
                await self._address_flags(index)

    async def _address_flags(self, index: int) -> list[str]:
        shard = self._survey.shards[index]
        leader = await shard.remote.write_secret("leader", self._survey.routes[shard.remote])
        own = await shard.remote.write_secret(f"address-{index}", shard.advertise or shard.bind)
        return [f"--leader={leader}", f"--advertise={own}"]

    async def for_worker(
        self, remote: Remote, rank: int, local_rank: int, world_size: int, copies: messages.CopiesPlace | None
    ) -> messages.Start:
        variables = {
            "SYNCLINE_BROKER": await remote.write_secret("invite", self.invite(remote)),
            "SYNCLINE_RUN": self._run_id,
            "SYNCLINE_RANK": rank,
            "SYNCLINE_LOCAL_RANK": local_rank,
            "SYNCLINE_WORLD_SIZE": world_size,
        }
        own = {name: os.fsencode(str(value)) for name, value in variables.items()}
        return messages.Start(
            worker_name(rank),
            remote.argv,
            self._plan.environment | own,
            remote.host.slots or 1,
            copies=copies,
        )
