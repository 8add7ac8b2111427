"""Measure the links of the hosts that could hold a shard, and say which of them should not."""

import asyncio
import statistics
from collections.abc import Collection, Iterable

from ...protocol.errors import Error
from ..agent import messages
from ..hosts.remote import Remote
from .placement import too_slow

# Between two hosts there is no telling whose link is the slow one.
FEWEST_HOSTS = 3
# With several, a slow peer does not make a host look slow, and TCP's window limits a distant host less.
PEERS = 3
QUICK_SECONDS = 0.25
THOROUGH_SECONDS = 1.0
GIVE_UP_SECONDS = 8.0

Flow = tuple[Remote, Remote]  # from, to


class LinkRates:
    """The rate of each host's link in its slower direction, in bits a second, and what follows from it.

    All hosts are measured at once, so that their number costs no time. That can only make one look slower
    than it is, so those that look too slow are measured again, with the other links idle.
    """

    def __init__(
        self,
        hosts: list[Remote],
        sources: dict[Flow, messages.ProbeAddress],
        workers: int,
        kept: Collection[Remote] = (),
    ) -> None:
        """The leader's host comes first. `sources` has the flows that can be measured.

        Those in `kept` hold a shard however slow they are.
        """
        self._kept = kept
        self._hosts = hosts
        self._sources = sources
        self._workers = workers
        self.rates: dict[Remote, float] = {}
        self.shardless: list[Remote] = []
        self.slow_but_kept: list[Remote] = []
        self.notes: list[str] = []

    async def measure(self) -> None:
        """If it fails, every host keeps its shard."""
        hosts = self._hosts
        flows = [(peer, host) for host in hosts for peer in self._peers(host, hosts)]
        both_ways = {peer for peer, _ in flows} & {host for _, host in flows}
        if len(hosts) < FEWEST_HOSTS or len(both_ways) < len(hosts):
            return
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                rates = await self._rates(flows, QUICK_SECONDS)
                suspects = too_slow(rates, self._workers)
                again = await self._rates(self._flows_of(suspects), THOROUGH_SECONDS)
        except (Error, TimeoutError) as error:
            cause = str(error) or "it took too long."
            self.notes.append(f"The shards are placed without measuring the links: {cause}")
            return
        suspects = [host for host in suspects if host in again]
        self.rates = rates | {host: max(rates[host], again[host]) for host in suspects}
        self._decide([host for host in too_slow(self.rates, self._workers) if host in suspects])

    def _decide(self, slow: list[Remote]) -> None:
        leader = self._hosts[0]
        usual = _shown(statistics.median_high(self.rates.values()))
        self.slow_but_kept = kept = [remote for remote in slow if remote in self._kept]
        self.shardless = [host for host in too_slow(self.rates, self._workers, kept) if host in slow]
        if self.shardless:
            self.notes.append(
                f"No shard goes on {self.describe(self.shardless)}: the median link has {usual}, "
                "and every round would wait for a slow one."
            )
        if leader in kept:
            self.notes.append(
                f"Every round will wait for {self.describe([leader])}, since the broker's host always "
                f"holds a shard. {self.describe_median()} "
                f"Add --broker-host {max(self.rates, key=self.rates.__getitem__).name}."
            )

    def describe(self, hosts: Iterable[Remote]) -> str:
        return ", ".join(f"{host.name} ({_shown(self.rates[host])})" for host in hosts)

    def describe_median(self) -> str:
        return f"The median link has {_shown(statistics.median_high(self.rates.values()))}."

    def _peers(self, host: Remote, among: list[Remote]) -> list[Remote]:
        """Those that follow it in the list, so that each is the peer of as many."""
        index = self._hosts.index(host)
        following = self._hosts[index + 1 :] + self._hosts[:index]
        linked = (peer for peer in following if {(peer, host), (host, peer)} <= self._sources.keys())
        return [peer for peer in linked if peer in among][:PEERS]

    def _flows_of(self, suspects: list[Remote]) -> list[Flow]:
        others = [host for host in self._hosts if host not in suspects]
        inward = [(peer, host) for host in suspects for peer in self._peers(host, others)]
        return inward + [(host, peer) for peer, host in inward]

    async def _rates(self, flows: list[Flow], least_seconds: float) -> dict[Remote, float]:
        """Of the hosts in `flows`, where each that receives also sends.

        A run's own traffic crowds the zeros out, so a link counts as at least what its device carried.
        """
        sent: dict[Remote, float] = {}
        pulled: dict[Remote, messages.Pulled] = {}

        async def pull(host: Remote) -> None:
            peers = [peer for peer, to in flows if to is host]
            sources = [self._sources[peer, host] for peer in peers]
            order = messages.Pull(sources, least_seconds, THOROUGH_SECONDS)
            pulled[host] = await host.pipe.ask(order, messages.Pulled)
            for peer, rate in zip(peers, pulled[host].rates, strict=True):
                sent[peer] = sent.get(peer, 0) + rate

        await asyncio.gather(*map(pull, {to for _, to in flows}))
        return {
            host: min(max(sent[host], pulled[host].sent), max(sum(pulled[host].rates), pulled[host].received))
            for host in self._hosts
            if host in pulled
        }


def _shown(rate: float) -> str:
    unit, size = ("Gbit/s", 1e9) if rate >= 1e9 else ("Mbit/s", 1e6)
    return f"{float(f'{rate / size:.2g}'):g} {unit}"
