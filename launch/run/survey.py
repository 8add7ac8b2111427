"""Before anything starts: check every host at once, and find out who reaches whom."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ...protocol.errors import Error, UnreachableError
from ..agent import messages, probe
from ..agent.probe import LOOPBACK
from ..agent.transfer import working_files
from ..hosts import ssh
from ..hosts.plan import Plan
from ..hosts.remote import Remote, disconnect
from ..transcript import Transcript
from .directory import Record
from .stores import disk_of

# From each site, and under None from this machine: the addresses at which each door's owner answered.
Reach = dict[Remote | None, dict[Remote, list[str]]]


@dataclass
class ShardAddress:
    """Where a shard will serve."""

    site: Remote
    bind: str
    advertise: str | None = None


class Survey:
    def __init__(self, plan: Plan, record: Record, transcript: Transcript | None = None) -> None:
        self._plan = plan
        self._record = record
        self._tunnels: list[ssh.Tunnel] = []
        self._doors: dict[Remote, messages.Probe] = {}
        self.sites = [Remote(plan, host, transcript) for host in plan.hosts]
        self.leader = self.sites[0]
        self.files: list[Path] | None = None
        self.seats: list[ShardAddress] = []  # the leader's first
        self.port = 0
        # The leader's address for each site, and under None for this machine.
        self.routes: dict[Remote | None, str] = {}
        self.taken_ranks: list[int] = []  # at a broker that runs already
        self.notes: list[str] = []

    async def take(self) -> None:
        """Leaves what is wrong in each site's `problems`."""
        if self._plan.copy and any(site.over_ssh for site in self.sites):
            self.files = working_files(Path.cwd())
        await asyncio.gather(*(site.attempt(self._prepare(site)) for site in self.sites))
        if self._plan.invite:
            await asyncio.gather(*(site.attempt(self._greet(site)) for site in self._reached))
        elif self.leader.link.is_open:
            await self.leader.attempt(self._seat_brokers())
            await asyncio.gather(
                *(site.attempt(site.link.tell(messages.Unlisten())) for site in self._reached)
            )

    async def close(self) -> None:
        await disconnect(self.sites)
        await asyncio.gather(*(tunnel.close() for tunnel in self._tunnels))

    @property
    def _reached(self) -> list[Remote]:
        return [site for site in self.sites if site.link.is_open]

    async def _prepare(self, site: Remote) -> None:
        await site.connect()
        await site.enter(self._record.id, self.files)

    async def _greet(self, site: Remote) -> None:
        assert self._plan.invite
        self.taken_ranks = await site.link.ask(messages.Greet(self._plan.invite), list[int])

    async def _seat_brokers(self) -> None:
        if self._plan.is_private:
            scratch = self.leader.link.hello.scratch
            count = len(self._place([self.leader]))
            self.seats = [
                ShardAddress(self.leader, f"ipc://{scratch}/shard-{index}") for index in range(count)
            ]
            self.routes = dict.fromkeys([None, self.leader], self.seats[0].bind)
            return
        door = await self._listen(self.leader)
        self.port = door.port
        self.seats = [
            ShardAddress(self.leader, f"tcp://{LOOPBACK if self._plan.tunnel else '0.0.0.0'}:{door.port}")
        ]
        if self._plan.tunnel:
            await self._tunnel_here(door)
            await asyncio.gather(*(site.attempt(self._tunnel(site, door)) for site in self._reached))
        else:
            await self._seat_in_the_open(door)

    async def _listen(self, site: Remote, offset: int = 0) -> messages.Probe:
        port = self._plan.port + offset if self._plan.port else self._record.port
        order = messages.Listen(port, strict=bool(self._plan.port), loopback=self._plan.tunnel)
        return await site.link.ask(order, messages.Probe)

    async def _open_door(self, site: Remote, door: messages.Probe | None = None) -> None:
        door = door or await self._listen(site)
        self._doors[site] = structs.replace(door, names=tuple(dict.fromkeys(await self._names_of(site))))

    async def _names_of(self, site: Remote) -> list[str]:
        """Guesses at a host's address, best first. Only one that is seen to work is used."""
        if site.host.address:
            return [site.host.address]
        hello = site.link.hello
        if site.over_ssh:
            names = [await ssh.real_name(site.host, self._plan.ssh_config), hello.ssh_server]
        elif site.is_local:
            remote = [other.link.hello for other in self._reached if other.over_ssh][:8]
            names = [probe.own_address_towards(other.ssh_server) or "" for other in remote]
            names += [other.ssh_client for other in remote]
        else:
            names = [site.name]
        return [name for name in (*names, hello.hostname) if name and name != LOOPBACK]

    async def _seat_in_the_open(self, door: messages.Probe) -> None:
        others = [site for site in self._reached[1:] if site.host.shard is not False]
        await asyncio.gather(
            self._open_door(self.leader, door),
            *(site.attempt(self._open_door(site)) for site in others if self._plan.shards != 1),
        )
        owners = [site for site in self.sites if site in self._doors]
        reach = await self._knock_everywhere(owners)
        if self._learn_addresses(reach):
            reach = await self._knock_everywhere(owners)
        await self._choose_routes({site: found[self.leader] for site, found in reach.items()})

        # Workers are all told the same address for a shard, so it has to work for each of them.
        callers = [site for site in reach if site and site.host.slots and site in self.routes]
        addresses: dict[Remote, str] = {}
        for owner in owners:
            if common := _common([reach[site][owner] for site in callers], reach[None].get(owner, [])):
                addresses[owner] = common
            elif owner is not self.leader and owner in self.routes:
                self.notes.append(f"{owner.name} gets no shard, since not every host reaches it.")
        places = self._place([site for site in owners if site in addresses or site is self.leader])
        for index, site in enumerate(places[1:], 1):
            if site not in addresses:
                raise UnreachableError(
                    "hosts reach it by different addresses, so it can hold only one shard."
                )
            earlier = places[:index].count(site)
            port = (await self._listen(site, earlier) if earlier else self._doors[site]).port
            self.seats.append(ShardAddress(site, f"tcp://0.0.0.0:{port}", f"tcp://{addresses[site]}:{port}"))

    async def _knock_everywhere(self, owners: list[Remote]) -> Reach:
        reach: Reach = {}

        async def knock(site: Remote | None) -> None:
            found = await _knock(site, [self._doors[owner] for owner in owners])
            reach[site] = dict(zip(owners, found, strict=True))

        is_inside = any(site.is_local for site in self.sites)
        await asyncio.gather(
            *(site.attempt(knock(site)) for site in self._reached), *([] if is_inside else [knock(None)])
        )
        if is_inside:
            reach[None] = next((reach[site] for site in reach if site and site.is_local), {self.leader: []})
        return reach

    def _learn_addresses(self, reach: Reach) -> bool:
        """A name may resolve on some hosts only: on its own it is often 127.0.1.1. Share what they found."""
        learned = False
        for owner, door in self._doors.items():
            lists = [found.get(owner, []) for found in reach.values()]
            news = sorted({address for found in lists for address in found} - {LOOPBACK, *door.names})
            if news and _common(lists, []) in (None, LOOPBACK):
                self._doors[owner] = structs.replace(door, names=(*door.names, *news))
                learned = True
        return learned

    async def _choose_routes(self, reach: dict[Remote | None, list[str]]) -> None:
        door = self._doors[self.leader]
        common = _common([found for site, found in reach.items() if site and found], reach[None])
        for site, found in reach.items():
            if found:
                self.routes[site] = f"tcp://{common if common in found else found[0]}:{door.port}"
            elif site:
                tried = ", ".join(door.names)
                remedy = "Open that port (--port fixes it), or correct the address with --advertise"
                text = (
                    f"cannot reach the broker on {self.leader.name} at port {door.port} of {tried}. {remedy}"
                )
                site.problems.append(
                    UnreachableError(text + ("." if self._plan.slurm else ", or add --tunnel."))
                )
        if None not in self.routes and self.leader.over_ssh:
            with suppress(Error):
                await self._tunnel_here(door)
        if None not in self.routes:
            self.routes[None] = self.routes.get(self.leader, "")
            self.notes.append(
                "This machine does not reach the broker, so status and stop must run on a host."
            )
        elif common == LOOPBACK:
            self.notes.append(
                f"Found no address for {self.leader.name}. For invites to work, give --advertise."
            )

    def _place(self, eligible: list[Remote]) -> list[Remote]:
        def deal(count: int) -> list[Remote]:
            return [eligible[index % len(eligible)] for index in range(count)]

        if self._plan.shards:
            return deal(self._plan.shards)
        # A resumed run's states stay where they are, if they can.
        before = [shelf.host.name if shelf.host else None for shelf in self._record.shards]
        as_before = deal(len(before))
        return as_before if before and before == list(map(disk_of, as_before)) else deal(len(eligible))

    async def _tunnel_here(self, door: messages.Probe) -> None:
        self._near_port = door.port
        if not self.leader.is_local:
            doorman = probe.ProbeServer(door.port, strict=False, loopback=True)
            doorman.close()
            self._near_port = doorman.door.port
            await self._dig(self.leader, from_host=False, entrance=self._near_port, target=door.port)
        self.routes[None] = f"tcp://{LOOPBACK}:{self._near_port}"

    async def _tunnel(self, site: Remote, door: messages.Probe) -> None:
        port = door.port if site is self.leader else self._near_port
        if site.over_ssh and site is not self.leader:
            port = (await site.link.ask(messages.Listen(0, strict=False, loopback=True), messages.Probe)).port
            await site.link.tell(messages.Unlisten())
            await self._dig(site, from_host=True, entrance=port, target=self._near_port)
        if await _knock(site, [structs.replace(door, port=port)]) == [[]]:
            raise UnreachableError("the tunnel does not lead to the broker. Does sshd allow TCP forwarding?")
        self.routes[site] = f"tcp://{LOOPBACK}:{port}"

    async def _dig(self, site: Remote, *, from_host: bool, entrance: int, target: int) -> None:
        tunnel = ssh.Tunnel(
            site.host, self._plan.ssh_config, from_host=from_host, entrance=entrance, target=target
        )
        self._tunnels.append(tunnel)
        await tunnel.open()


async def _knock(site: Remote | None, targets: list[messages.Probe]) -> list[list[str]]:
    if site is None:
        return await asyncio.to_thread(probe.knock, targets)
    return await site.link.ask(messages.TryProbes(targets), list[list[str]])


def _common(lists: list[list[str]], preferred: list[str]) -> str | None:
    """An address that is in every list; if there is a choice, a preferred one, and not loopback."""
    shared = [address for address in (lists or [[]])[0] if all(address in found for found in lists)]
    return min(shared, key=lambda address: (address == LOOPBACK, address not in preferred), default=None)
