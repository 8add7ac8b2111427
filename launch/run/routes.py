"""Keep a run's addresses true while it lasts. Its processes follow the files that `StartOrders` writes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...protocol.errors import Error, UnreachableError
from ...runtime.net.addresses import is_local, split_address, tcp_address
from ...runtime.net.keys import parse_target
from ...runtime.net.locator import Locator
from ..agent import messages
from ..agent.knock import KNOCK_SECONDS, knock
from ..agent.probe import LOOPBACK
from ..hosts.plan import Plan
from ..hosts.remote import Remote
from ..hosts.tunnel import Tunnel
from .orders import StartOrders
from .supervision import address_for_all
from .supervisor import Supervisor
from .survey import ShardAddress, Survey

REVIEW_SECONDS = 1.0
RETRY_SECONDS = 5.0


class Routes:
    """Owns the survey's routes and advertised addresses once the brokers serve.

    An address is in doubt when its host has been away, or no longer has the number that it had. It stays so
    until the broker there has been seen to answer, and is only replaced by one at which it did.
    """

    def __init__(
        self,
        plan: Plan,
        survey: Survey,
        orders: StartOrders,
        supervisor: Supervisor,
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._survey = survey
        self._orders = orders
        self._supervisor = supervisor
        self._say = say
        self._doubted_routes: set[Remote | None] = set()  # those who may not reach the leader
        self._doubted_hosts: set[Remote] = set()  # those whose further shards workers may not reach
        self._watched: set[Remote] = set()
        self._own_numbers: dict[Remote, str | None] = {}
        self._outdated: set[Remote | None] = set()  # those whose files lag behind

    def keep(self, publish: Callable[[str], None]) -> None:
        """`publish` takes this machine's new invite."""
        if self._plan.invite:
            work = [self._follow_invite(self._plan.invite)]
        else:
            self._watched = {shard.remote for shard in self._survey.shards}
            work = [self._mend_doubted(), *map(self._watch, self._watched)]
        for each in [*work, self._rewrite_files(publish)]:
            self._supervisor.spawn(each)

    async def rejoin(self, remote: Remote) -> None:
        """Before a host counts as back. Workers that could not reach the broker would fail the run."""
        survey = self._survey
        if self._plan.invite:
            return
        self._doubt(remote)
        if tunnel := survey.tunnels.get(remote):
            if not tunnel.is_open:
                raise UnreachableError(f"its tunnel is not open. {tunnel.problem}".strip())
        elif not self._supervisor.serves(survey.leader):
            self._doubted_routes.add(remote)
        elif not await self._find_leader(remote):
            port = split_address(survey.routes[remote])[1]
            raise UnreachableError(
                f"it cannot reach the broker on {survey.leader.name} at port {port}. Check the network."
            )

    def moved(self, index: int, address: str) -> None:
        """A broker is about to start on another host, which the others last reached by this address."""
        survey = self._survey
        host = survey.shards[index].remote
        if index == 0:
            survey.leader = host
            for caller in survey.routes:
                self._set_route(caller, address)
            if tunnel := survey.tunnels.pop(None, None):
                self._supervisor.spawn(self._tunnel_anew(tunnel, split_address(address)[1]))
        self._doubt(host) if index == 0 else self._doubted_hosts.add(host)
        if host not in self._watched:
            self._watched.add(host)
            self._supervisor.spawn(self._watch(host))

    async def _tunnel_anew(self, old: Tunnel, port: int) -> None:
        """This machine reached the last leader only through ssh."""
        await old.close()
        if self._survey.leader.over_ssh:
            with suppress(Error):
                await self._survey.tunnel_here(port)
                self._outdated.add(None)

    def _doubt(self, owner: Remote) -> None:
        self._doubted_hosts.add(owner)
        if owner is self._survey.leader:
            self._doubted_routes.update(self._survey.routes)

    async def _watch(self, owner: Remote) -> None:
        """An address may change while ssh goes on, on another network, or on this machine without any."""
        survey = self._survey
        while shard := next((shard for shard in survey.shards if shard.remote is owner), None):
            if is_local(address := shard.advertise or survey.routes[owner]):
                break
            with suppress(Error):
                number = await owner.pipe.tell(messages.OwnNumber(split_address(address)[0]))
                if self._own_numbers.setdefault(owner, number) != number:
                    self._own_numbers[owner] = number
                    self._doubt(owner)
            await asyncio.sleep(REVIEW_SECONDS)
        self._watched.remove(owner)

    async def _mend_doubted(self) -> None:
        survey = self._survey
        while True:
            for remote, tunnel in survey.tunnels.items():
                if tunnel.is_open:
                    self._set_route(remote, tcp_address(LOOPBACK, tunnel.entrance))
            callers = list(filter(self._can_ask, self._doubted_routes))
            callers = callers if self._supervisor.serves(survey.leader) else []
            owners = list(filter(self._supervisor.serves, self._doubted_hosts))
            # Taken out first, so that a doubt that arises meanwhile is not lost.
            self._doubted_routes.difference_update(callers)
            self._doubted_hosts.difference_update(owners)
            mended = await asyncio.gather(*map(self._mend_route, callers), *map(self._mend_shards, owners))
            await asyncio.sleep(REVIEW_SECONDS if all(mended) else RETRY_SECONDS)

    async def _mend_route(self, caller: Remote | None) -> bool:
        if not (is_found := await self._find_leader(caller)):
            self._doubted_routes.add(caller)
        return is_found

    async def _find_leader(self, caller: Remote | None) -> bool:
        survey = self._survey
        route = survey.routes[caller]
        if is_local(route):
            return True
        found = await self._knock(caller, survey.leader, [route, *survey.routes.values()])
        if address := address_for_all(route, [found or []]):
            self._set_route(caller, address)
        return address is not None

    def _set_route(self, caller: Remote | None, address: str) -> None:
        routes = self._survey.routes
        if address != routes[caller]:
            if address not in routes.values() and not is_local(address):
                self._say(f"The broker on {self._survey.leader.name} is now at {address}.")
            routes[caller] = address
            self._outdated.add(caller)

    async def _mend_shards(self, owner: Remote) -> bool:
        shards = [shard for shard in self._survey.shards if shard.remote is owner]
        if not (is_found := all(await asyncio.gather(*map(self._find_shard, shards)))):
            self._doubted_hosts.add(owner)
        return is_found

    async def _find_shard(self, shard: ShardAddress) -> bool:
        if not (before := shard.advertise) or is_local(before):
            return True
        callers = [remote for remote in self._survey.remotes if remote.host.slots and self._can_ask(remote)]
        answers = await asyncio.gather(*(self._knock(caller, shard.remote, [before]) for caller in callers))
        address = address_for_all(before, [found for found in answers if found is not None])
        if address and address != before:
            self._say(f"The shard on {shard.remote.name} is now at {address}.")
            shard.advertise = address
            self._outdated.add(shard.remote)
        return address is not None

    def _can_ask(self, caller: Remote | None) -> bool:
        return caller is None or self._supervisor.is_connected(caller)

    async def _knock(self, caller: Remote | None, owner: Remote, known: list[str]) -> list[str] | None:
        """Where a broker answers, on the port of the first known address. None if the caller is silent."""
        port = split_address(known[0])[1]
        with suppress(Error, TimeoutError):
            names = [split_address(address)[0] for address in known] + await self._survey.names_of(owner)
            if (number := self._own_numbers.get(owner)) and not owner.host.address:
                names.append(number)
            order = messages.Knock(list(dict.fromkeys(names)), port, self._orders.invite(caller))
            if caller:
                numbers = await asyncio.wait_for(caller.pipe.ask(order, list[str]), KNOCK_SECONDS + 5)
            else:
                numbers = await asyncio.to_thread(knock, order)
            return [tcp_address(number, port) for number in numbers]
        return None

    async def _follow_invite(self, invite: str) -> None:
        """Of a broker that is not ours, for the workers that start later."""
        locator = Locator(self._plan.invite_source or invite)
        target = parse_target(invite)
        while True:
            if (address := locator.locate(target.address)) != target.address:
                self._say(f"The broker is now at {address}.")
                target = replace(target, address=address)
                self._orders.joined_invite = target.to_text()
                self._outdated.update([None, *self._survey.remotes])
            await asyncio.sleep(RETRY_SECONDS)

    async def _rewrite_files(self, publish: Callable[[str], None]) -> None:
        async def rewrite(remote: Remote | None) -> None:
            self._outdated.remove(remote)
            try:
                if remote:
                    await asyncio.wait_for(self._orders.rewrite_addresses(remote), RETRY_SECONDS)
                else:
                    publish(self._orders.invite(None))
            except (Error, TimeoutError):
                self._outdated.add(remote)

        while True:
            await asyncio.gather(*map(rewrite, list(filter(self._can_ask, self._outdated))))
            await asyncio.sleep(REVIEW_SECONDS / 4)
