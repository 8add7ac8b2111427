"""Before anything starts: check every host at once, and find out who reaches whom."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from msgspec import structs

from ...protocol.errors import Error, UnreachableError
from ...runtime.net.addresses import tcp_address
from ...runtime.net.names import numbers_of
from ..agent import messages
from ..agent.probe import LOOPBACK, ProbeServer, own_address_towards, try_probes
from ..agent.transfer import WorkingFiles
from ..hosts import ssh
from ..hosts.plan import Plan
from ..hosts.remote import Remote, disconnect
from ..hosts.tunnel import Tunnel
from .directory import Record
from .links import Flow, LinkRates
from .stores import disk_of

# From each remote, and under None from this machine: the addresses at which each probe's owner answered.
Reach = dict[Remote | None, dict[Remote, list[str]]]


@dataclass
class ShardAddress:
    """Where a shard will serve."""

    remote: Remote
    bind: str
    advertise: str | None = None


class Survey:
    """Owns the remotes and the tunnels until `close`. After `take`, it has the shards' places and routes."""

    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan = plan
        self._record = record
        self.tunnels: dict[Remote | None, Tunnel] = {}  # by who enters them, as `routes`
        self._probes: dict[Remote, messages.Probe] = {}
        self.remotes = [Remote(plan, host) for host in plan.hosts]
        self.leader = self.remotes[0]
        self.files: list[Path] | None = None
        self.shards: list[ShardAddress] = []  # the leader's first
        self.port = 0
        # The leader's address for each remote, and under None for this machine.
        self.routes: dict[Remote | None, str] = {}
        self.taken_ranks: list[int] = []  # at a broker that runs already
        self.workers = sum(host.slots or 0 for host in plan.hosts)
        self.homes: dict[
            Remote, str
        ] = {}  # the hosts that may hold a shard, and where all workers reach each
        self.keepers = [remote for remote in self.remotes if remote.host.shard]  # however slow they are
        self.flows: list[Flow] = []  # that can be measured; none if the links' rates are not to count
        self.links: LinkRates | None = None  # if the shards were placed by them
        self.notes: list[str] = []

    async def take(self) -> None:
        """Leaves what is wrong in each remote's `problems`."""
        if self._plan.copy and any(remote.over_ssh for remote in self.remotes):
            working = WorkingFiles(Path.cwd())
            self.files = working.files
            self.notes += working.notes
        await asyncio.gather(*(remote.attempt(self.prepare(remote)) for remote in self.remotes))
        if self._plan.invite:
            await asyncio.gather(*(remote.attempt(self._list_ranks(remote)) for remote in self._reached))
        elif self.leader.pipe.is_open:
            try:
                await self._place_shards()
            except Error as error:
                self.leader.problems.append(error)  # which may be another host by now
            await asyncio.gather(
                *(remote.attempt(remote.pipe.tell(messages.Unlisten())) for remote in self._reached)
            )

    async def close(self) -> None:
        await disconnect(self.remotes)
        await asyncio.gather(*(tunnel.close() for tunnel in self.tunnels.values()))

    @property
    def _reached(self) -> list[Remote]:
        return [remote for remote in self.remotes if remote.pipe.is_open]

    async def prepare(self, remote: Remote) -> None:
        await remote.connect()
        await remote.enter(self._record.id, self.files)

    async def _list_ranks(self, remote: Remote) -> None:
        assert self._plan.invite
        self.taken_ranks = await remote.pipe.ask(messages.ListRanks(self._plan.invite), list[int])

    async def _place_shards(self) -> None:
        if self._plan.is_private:
            scratch = self.leader.pipe.hello.scratch
            count = len(self._settled_places([self.leader])) or 1
            self.shards = [
                ShardAddress(self.leader, f"ipc://{scratch}/shard-{index}") for index in range(count)
            ]
            self.routes = dict.fromkeys([None, self.leader], self.shards[0].bind)
            return
        probe = await self._listen(self.leader)
        if self._plan.tunnel:
            self.port = probe.port
            self.shards = [ShardAddress(self.leader, f"tcp://{LOOPBACK}:{probe.port}")]
            await self.tunnel_here(probe.port)
            await asyncio.gather(*(remote.attempt(self._tunnel(remote, probe)) for remote in self._reached))
        else:
            await self._place_without_tunnel(probe)

    async def _listen(self, remote: Remote, offset: int = 0) -> messages.Probe:
        port = self._plan.port + offset if self._plan.port else self._record.port
        order = messages.Listen(port, strict=bool(self._plan.port), loopback=self._plan.tunnel)
        return await remote.pipe.ask(order, messages.Probe)

    async def _open_probe(self, remote: Remote, probe: messages.Probe | None = None) -> None:
        probe = probe or await self._listen(remote)
        self._probes[remote] = structs.replace(probe, names=tuple(dict.fromkeys(await self.names_of(remote))))

    async def names_of(self, remote: Remote) -> list[str]:
        """Guesses at a host's address, best first. Only one that is seen to work is used."""
        if remote.host.address:
            return [remote.host.address]
        hello = remote.pipe.hello
        if remote.over_ssh:
            names = [await ssh.real_name(remote.host, self._plan.ssh_config), hello.ssh_server]
        elif remote.is_local:
            hellos = [other.pipe.hello for other in self._reached if other.over_ssh][:8]
            names = [own_address_towards(other.ssh_server) or "" for other in hellos]
            names += [other.ssh_client for other in hellos]
        else:
            names = [remote.name]
        return [name for name in (*names, hello.hostname) if name and name != LOOPBACK]

    async def _place_without_tunnel(self, probe: messages.Probe) -> None:
        others = [remote for remote in self._reached[1:] if remote.host.shard is not False]
        await asyncio.gather(
            self._open_probe(self.leader, probe),
            *(remote.attempt(self._open_probe(remote)) for remote in others if self._plan.shards != 1),
        )
        owners = [remote for remote in self.remotes if remote in self._probes]
        reach = await self._try_everywhere(owners)
        if self._learn_addresses(reach):
            reach = await self._try_everywhere(owners)

        # Workers are all told the same address for a shard, so it has to work for each of them.
        callers = [remote for remote in reach if remote and remote.host.slots]
        for owner in owners:
            if common := _common([reach[remote][owner] for remote in callers], reach[None].get(owner, [])):
                self.homes[owner] = common
            elif owner is not self.leader:
                self.notes.append(f"{owner.name} gets no shard, since not every host reaches it.")
        places = await self._choose_places(reach)
        self.leader = places[0]
        self.port = self._probes[self.leader].port
        self.shards = [ShardAddress(self.leader, f"tcp://*:{self.port}")]
        if (first := self.remotes[0]).host.shard is False and first is not self.leader:
            self.remotes.remove(first)  # it only launches
            reach.pop(first, None)
            self.homes.pop(first, None)
            await first.disconnect()
        await self._choose_routes({remote: found.get(self.leader, []) for remote, found in reach.items()})
        if len(self.routes) < len(reach):
            return
        for index, remote in enumerate(places[1:], 1):
            if remote not in self.homes:
                raise UnreachableError(
                    "hosts reach it by different addresses, so it can hold only one shard."
                )
            earlier = places[:index].count(remote)
            port = (await self._listen(remote, earlier) if earlier else self._probes[remote]).port
            self.shards.append(ShardAddress(remote, f"tcp://*:{port}", tcp_address(self.homes[remote], port)))

    async def _try_everywhere(self, owners: list[Remote]) -> Reach:
        reach: Reach = {}

        async def try_from(remote: Remote | None) -> None:
            found = await _try_from(remote, [self._probes[owner] for owner in owners])
            reach[remote] = dict(zip(owners, found, strict=True))

        is_inside = any(remote.is_local for remote in self.remotes)
        await asyncio.gather(
            *(remote.attempt(try_from(remote)) for remote in self._reached),
            *([] if is_inside else [try_from(None)]),
        )
        if is_inside:
            reach[None] = next(
                (reach[remote] for remote in reach if remote and remote.is_local), {self.leader: []}
            )
        return reach

    def _learn_addresses(self, reach: Reach) -> bool:
        """A name may resolve on some hosts only: on its own it is often 127.0.1.1. Share what they found."""
        learned = False
        for owner, probe in self._probes.items():
            lists = [found.get(owner, []) for found in reach.values()]
            news = sorted({address for found in lists for address in found} - {LOOPBACK, *probe.names})
            if news and _common(lists, []) in (None, LOOPBACK):
                self._probes[owner] = structs.replace(probe, names=(*probe.names, *news))
                learned = True
        return learned

    async def _choose_routes(self, reach: dict[Remote | None, list[str]]) -> None:
        probe = self._probes[self.leader]
        common = _common([found for remote, found in reach.items() if remote and found], reach[None])
        given = self.leader.host.address
        for remote, found in reach.items():
            if found:
                host = common if common and common in found else found[0]
                self.routes[remote] = tcp_address(host, probe.port)
            elif remote and given and not await asyncio.to_thread(numbers_of, given):
                text = f"cannot reach {given}: there is no such host. Correct --advertise or address=."
                remote.problems.append(UnreachableError(text))
            elif remote:
                tried = ", ".join(probe.names)
                remedy = "Open that port (--port fixes it), or correct the address with --advertise"
                text = (
                    f"cannot reach the broker on {self.leader.name} at port {probe.port} of {tried}. {remedy}"
                )
                remote.problems.append(
                    UnreachableError(text + ("." if self._plan.slurm else ", or add --tunnel."))
                )
        if None not in self.routes and self.leader.over_ssh:
            with suppress(Error):
                await self.tunnel_here(probe.port)
        if None not in self.routes:
            self.routes[None] = self.routes.get(self.leader, "")
            self.notes.append(
                "This machine does not reach the broker, so status and stop must run on a host."
            )
        elif common == LOOPBACK and not given:
            self.notes.append(
                f"Found no address for {self.leader.name}. For invites to work, give --advertise."
            )

    def _settled_places(self, eligible: list[Remote]) -> list[Remote]:
        """Where --shards puts them, or else where a resumed run's states are, if they can stay there.

        The first of the `eligible` leads.
        """

        def deal(count: int) -> list[Remote]:
            return [eligible[index % len(eligible)] for index in range(count)]

        if self._plan.shards:
            return deal(self._plan.shards)
        before = [store.disk for store in self._record.shards]
        holders = [remote for remote in eligible if remote is eligible[0] or disk_of(remote) in before]
        choices = (deal(len(before)), holders)
        return next((places for places in choices if list(map(disk_of, places)) == before), [])

    async def _choose_places(self, reach: Reach) -> list[Remote]:
        """The leader's first."""
        default = self.leader
        only_launches = default.host.shard is False
        others = [remote for remote in self.homes if remote is not default]
        callers = [remote for remote in reach if remote and not (only_launches and remote is default)]
        could_lead = [
            remote
            for remote in (others if self._plan.may_lead_elsewhere else [])
            if all(reach[caller][remote] for caller in callers)
        ]

        def led_by(leader: Remote) -> list[Remote]:
            rest = others if only_launches else [default, *others]
            return [leader, *(remote for remote in rest if remote is not leader and remote in self.homes)]

        settled = (self._settled_places(led_by(leader)) for leader in [default, *could_lead])
        places = next(filter(None, settled), [])
        eligible = led_by(places[0] if places else could_lead[0] if only_launches and could_lead else default)
        has_failed = any(
            remote.problems or not reach[remote][eligible[0]] for remote in self.remotes[only_launches:]
        )
        if has_failed or self._plan.shards or self._plan.slurm:  # a requeued job gets other nodes
            return places or eligible
        self.flows = [
            (owner, caller)
            for owner, caller in product(eligible, repeat=2)
            if (found := reach[caller][owner]) and LOOPBACK not in found  # no link lies within one machine
        ]
        if places:
            return places
        links = await self._measure(eligible, reach, is_leader_kept=set(could_lead) <= {eligible[0]})
        fast = [remote for remote in eligible if remote not in links.shardless]
        leader = next((remote for remote in fast if remote in (eligible[0], *could_lead)), eligible[0])
        return [leader, *(remote for remote in fast if remote is not leader)]

    async def _measure(self, hosts: list[Remote], reach: Reach, is_leader_kept: bool) -> LinkRates:
        probes = self._probes
        sources = {
            (owner, caller): messages.ProbeAddress(
                reach[caller][owner][0], probes[owner].port, probes[owner].secret
            )
            for owner, caller in self.flows
        }
        self.links = links = LinkRates(hosts, sources, self.workers, self.keepers + hosts[:is_leader_kept])
        await links.measure()
        self.notes += links.notes
        self.keepers += links.slow_but_kept
        return links

    async def tunnel_here(self, port: int) -> None:
        self._near_port = port
        if not self.leader.is_local:
            server = ProbeServer(port, strict=False, loopback=True)
            server.close()
            self._near_port = server.probe.port
            await self._open_tunnel(self.leader, from_host=False, entrance=self._near_port, target=port)
        self.routes[None] = f"tcp://{LOOPBACK}:{self._near_port}"

    async def _tunnel(self, remote: Remote, probe: messages.Probe) -> None:
        port = probe.port if remote is self.leader else self._near_port
        if remote.over_ssh and remote is not self.leader:
            port = (
                await remote.pipe.ask(messages.Listen(0, strict=False, loopback=True), messages.Probe)
            ).port
            await remote.pipe.tell(messages.Unlisten())
            await self._open_tunnel(remote, from_host=True, entrance=port, target=self._near_port)
        if await _try_from(remote, [structs.replace(probe, port=port)]) == [[]]:
            raise UnreachableError("the tunnel does not lead to the broker. Does sshd allow TCP forwarding?")
        self.routes[remote] = f"tcp://{LOOPBACK}:{port}"

    async def _open_tunnel(self, remote: Remote, *, from_host: bool, entrance: int, target: int) -> None:
        tunnel = Tunnel(
            remote.host, self._plan.ssh_config, from_host=from_host, entrance=entrance, target=target
        )
        self.tunnels[remote if from_host else None] = tunnel
        await tunnel.open()


async def _try_from(remote: Remote | None, targets: list[messages.Probe]) -> list[list[str]]:
    if remote is None:
        return await asyncio.to_thread(try_probes, targets)
    return await remote.pipe.ask(messages.TryProbes(targets), list[list[str]])


def _common(lists: list[list[str]], preferred: list[str]) -> str | None:
    """An address that is in every list; if there is a choice, a preferred one, and not loopback."""
    shared = [address for address in (lists or [[]])[0] if all(address in found for found in lists)]
    return min(shared, key=lambda address: (address == LOOPBACK, address not in preferred), default=None)
