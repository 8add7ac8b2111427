"""Move shards in mid-run: off links that have become slow, and onto hosts that have too few."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ...protocol.errors import Error
from ..agent import messages
from ..hosts.remote import Remote
from .brokers import Brokers, PlacedBroker
from .links import FEWEST_HOSTS, LinkRates
from .placement import LinkWatch, next_move, slow_by_now
from .supervisor import Supervisor
from .survey import Survey

SETTLED_SECONDS = 5.0  # a host takes its share once it has been back this long
LISTEN_SECONDS = 5.0
MOVE_SECONDS = 120.0  # rounds wait while a store is copied


class Levelling:
    """Owns the links' last rates, and which hosts are too slow for a shard."""

    def __init__(
        self, brokers: Brokers, survey: Survey, supervisor: Supervisor, say: Callable[[str], None]
    ) -> None:
        self._brokers = brokers
        self._survey = survey
        self._supervisor = supervisor
        self._say = say
        self.rates = dict(survey.links.rates) if survey.links else {}
        self.slow = set(survey.links.shardless if survey.links else ())
        self._measured_at = time.monotonic()
        self._watch = LinkWatch(self._measured_at)
        self._unmovable: dict[Remote, float] = {}  # hosts to which a move failed, and when
        self._stuck: set[Remote] = set()  # hosts whose links are too slow even for a move

    async def step(self) -> None:
        """Only while every shard is in place and whole."""
        brokers = self._brokers
        now = time.monotonic()
        loads = brokers.loads(without=[])
        back_at = {host: now - self._supervisor.seconds_back(host) for host in loads}
        settled = [host for host in loads if now - back_at[host] >= SETTLED_SECONDS]
        self._remove_leftovers(settled)
        is_due = self._watch.is_due(now, brokers.upload_seconds, any_slow=bool(self.slow))
        if is_due or any(back_at[host] > self._measured_at for host in settled):
            return await self._measure(list(loads))
        takers = [host for host in settled if back_at[host] > self._unmovable.get(host, -1.0)]
        self._stuck &= self.slow
        if move := next_move(
            {host: loads[host] for host in loads if host not in self._stuck}, takers, self.slow
        ):
            source, target = move
            broker = [each for each in brokers.all if each.host is source][-1]  # the leader goes last
            try:
                await self._move(broker, target)
            except (Error, TimeoutError) as error:
                if isinstance(error, TimeoutError) and source in self.slow:
                    self._stuck.add(source)
                else:
                    self._unmovable[target] = now
                self._say(f"The shard stays on {source.name}: {str(error) or 'moving it took too long.'}")
            self._watch.moved(time.monotonic(), time.monotonic() - now)

    def _remove_leftovers(self, hosts: list[Remote]) -> None:
        brokers = self._brokers
        for host, store in list(brokers.leftovers):
            if host in hosts:
                brokers.leftovers.remove((host, store))
                self._supervisor.tell_soon(host, messages.Remove(brokers.path_of(store)))

    async def _measure(self, hosts: list[Remote]) -> None:
        self._measured_at = time.monotonic()
        upload_seconds = self._brokers.upload_seconds
        links = None
        if self._survey.flows and len(hosts) >= FEWEST_HOSTS:
            with suppress(Error, TimeoutError):
                links = await self._probe(hosts)
        if not (links and links.rates):
            return self._watch.failed(time.monotonic())
        self.rates |= links.rates
        slow = set(slow_by_now(links.rates, self._survey.workers, self._survey.keepers, self.slow))
        if slowed := [host for host in hosts if host in slow - self.slow]:
            self._say(f"Too slow for a shard by now: {links.describe(slowed)}. {links.describe_median()}")
        if mended := [host for host in hosts if host in self.slow - slow]:
            self._say(f"Fast enough for a shard again: {links.describe(mended)}. {links.describe_median()}")
        self.slow = self.slow.difference(hosts) | slow
        self._watch.measured(time.monotonic(), upload_seconds, has_news=bool(slowed or mended))

    async def _probe(self, hosts: list[Remote]) -> LinkRates:
        homes = self._brokers.homes()
        try:
            async with asyncio.timeout(LISTEN_SECONDS):
                probes = dict(
                    zip(hosts, await asyncio.gather(*map(self._brokers.listen, hosts)), strict=True)
                )
            sources = {
                (owner, caller): messages.ProbeAddress(homes[owner], probes[owner].port, probes[owner].secret)
                for owner, caller in self._survey.flows
                if owner in probes and caller in probes
            }
            links = LinkRates(hosts, sources, self._survey.workers)
            await links.measure()
            return links
        finally:
            for host in hosts:
                self._supervisor.tell_soon(host, messages.Unlisten())

    async def _move(self, broker: PlacedBroker, target: Remote) -> None:
        """With its store, so that no bit changes."""
        brokers = self._brokers
        source = broker.host
        store = brokers.new_store(broker, target)
        get = messages.Get(brokers.path_of(broker.store))
        self._say(f"Moving {broker.label} to {target.name}.")
        async with self._supervisor.holding(broker.assignment):
            brokers.leftovers.append((target, store))
            async with asyncio.timeout(MOVE_SECONDS):
                await self._supervisor.stopped(broker.assignment)
                try:
                    while pieces := await source.pipe.ask(get, list[messages.FilePiece]):
                        await target.pipe.tell(messages.Put(brokers.path_of(store), pieces, True))
                finally:
                    self._supervisor.tell_soon(source, messages.EndGet(get.directory))
                (port,) = await brokers.free_ports([target])
            brokers.write_down({broker: store}, brokers.term)
            brokers.leftovers.remove((target, store))
            brokers.place(broker, target, port, store)
