"""The one authority on where a run's shards are. It replaces lost ones, and has the others levelled."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from ...protocol.errors import Error
from ..agent import messages
from ..hosts.remote import Remote
from .brokers import Brokers, PlacedBroker, StoreStage
from .levelling import Levelling
from .placement import all_seats, heir_host
from .supervision import Phase
from .supervisor import Assignment, Supervisor

REVIEW_SECONDS = 0.2
RETURN_SECONDS = 2.5  # a host whose connection was merely dropped has answered again by then
ANSWER_SECONDS = 5.0
STRANDED_SECONDS = 60.0


class Failover:
    """Does one thing at a time to the brokers.

    A decision is in the record, with a higher term, before any process hears of it, and is never taken back.
    So a shard is given up only while a worker that has just answered holds a copy of every state.
    """

    def __init__(
        self,
        brokers: Brokers,
        workers: list[Assignment],
        supervisor: Supervisor,
        levelling: Levelling,
        say: Callable[[str], None],
    ) -> None:
        self._brokers = brokers
        self._workers = workers
        self._supervisor = supervisor
        self._levelling = levelling
        self._say = say
        self._last_term = 0  # that this launcher has given
        self._stranded_since = time.monotonic()
        self._complaint = ""

    async def keep(self) -> None:
        while True:
            if self._supervisor.is_training:
                with suppress(Error, TimeoutError):  # another host has gone meanwhile
                    await (self._replace(lost) if (lost := self._lost()) else self._tidy())
            await asyncio.sleep(REVIEW_SECONDS)

    def _lost(self) -> list[PlacedBroker]:
        def is_lost(broker: PlacedBroker) -> bool:
            host = broker.host
            is_out = self._supervisor.seconds_away(host) >= RETURN_SECONDS and not host.pipe.is_open
            is_away = broker.assignment.process.phase is Phase.AWAY
            return is_away and (is_out or broker.stage is StoreStage.GONE)

        return list(filter(is_lost, self._brokers.all))

    async def _replace(self, lost: list[PlacedBroker]) -> None:
        brokers = self._brokers
        seats = all_seats([each.seat for each in brokers.all], [each.index for each in lost])
        obstacle = await self._obstacle(lost) if seats else "the shards had not all met yet"
        if obstacle:
            text = f"The run waits for {', '.join(broker.label for broker in lost)}, since {obstacle}."
            if text != self._complaint:
                self._say(text)
            self._complaint = text
            return
        self._complaint = ""
        loads = brokers.loads(without=lost)
        hosts = []
        for _ in lost:
            hosts.append(host := heir_host(loads, self._levelling.rates, self._levelling.slow))
            loads[host] += 1
        ports = await asyncio.wait_for(brokers.free_ports(hosts), ANSWER_SECONDS)
        if self._lost()[: len(lost)] != lost or not self._supervisor.is_training:
            return
        stores = {broker: brokers.new_store(broker, host) for broker, host in zip(lost, hosts, strict=True)}
        first_term = brokers.term + 1
        brokers.write_down(stores, brokers.term + len(lost))
        for term, (broker, host, port) in enumerate(zip(lost, hosts, ports, strict=True), first_term):
            self._say(f"Replacing {broker.label} with one on {host.name}, from workers' copies.")
            broker.seat = seats[broker.index]
            broker.flags = [f"--replace={broker.seat}", f"--term={term}"]
            broker.stage = StoreStage.PROMISED
            brokers.place(broker, host, port, stores[broker])
        self._last_term = brokers.term

    async def _obstacle(self, lost: list[PlacedBroker]) -> str | None:
        brokers = self._brokers
        survivors = [each for each in brokers.all if each not in lost and each.stage is StoreStage.SEATED]
        if not await self._any_answers([each.host for each in survivors]):
            return "no other shard is left"
        if (ranks := brokers.custody.ranks) is None:
            return None
        holders = [
            worker.remote
            for worker in self._workers
            if worker.rank in ranks
            and worker.process.is_alive
            and worker.process.since <= brokers.custody_since
        ]
        return None if await self._any_answers(holders) else "no running worker has a copy of every state"

    async def _any_answers(self, remotes: list[Remote]) -> bool:
        """Where this machine is the one that is cut off, the hosts are not all missed at the same moment."""
        asking = [
            asyncio.ensure_future(remote.pipe.tell(messages.Unlisten()))
            for remote in dict.fromkeys(remotes)
            if self._supervisor.is_connected(remote)
        ]
        try:
            for answer in asyncio.as_completed(asking, timeout=ANSWER_SECONDS):
                with suppress(Error):
                    await answer
                    return True
            return False
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)

    async def _tidy(self) -> None:
        now = time.monotonic()
        custody = self._brokers.custody
        all_serve = all(
            each.assignment.process.phase is Phase.RUNNING and each.stage is StoreStage.SEATED
            for each in self._brokers.all
        )
        if not (all_serve and custody.is_stranded):
            self._stranded_since = now
        if now - self._stranded_since >= STRANDED_SECONDS:
            self._supervisor.fail(
                "The workers that had a copy of a lost shard's part were lost too. "
                "Resume the run, to go on from the copies on the hosts' disks."
            )
        elif all_serve and custody.is_whole and custody.term >= self._last_term:
            await self._levelling.step()
