"""The leader's view of a run, as a Status."""

from collections import Counter, defaultdict
from itertools import count

from msgspec import structs

from ....protocol.messages import NO_VERSION, Report
from ....protocol.status import PlanStatus, ShardStatus, StateStatus, Status, WorkerStatus
from ....runtime.net.addresses import beside
from ....runtime.options import describe
from ..footprint import kept_bytes
from .requests import Leader
from .roster import Sender
from .state import LedState

_LOSSES = 200


def status_of(leader: Leader, own: Report, address: str, durable: bool, uptime: float, now: float) -> Status:
    places = leader.log.ledger.places
    shards = [(address, True, own)]
    shards += [
        (beside(address, places[index].address if index in places else ""), f.peer is not None, f.report)
        for index, f in leader.log.followers.items()
    ]
    unreached_by: defaultdict[int, list[str]] = defaultdict(list)
    for client in leader.clients.values():
        for index in set(client.report.unreached):
            unreached_by[index].append(client.peer.hello.name)
    return Status(
        uptime=uptime,
        durable=durable,
        stopping=leader.shutdown.begun,
        timers=own.timers,
        shards=[
            ShardStatus(
                index,
                place,
                up,
                report.timers,
                report.bytes_sent,
                report.bytes_received,
                sorted(unreached_by[index]),
                places[index].host if index in places else "",
            )
            for index, (place, up, report) in enumerate(shards)
        ],
        states=[
            _state(leader, state, now)
            for _, state in sorted(leader.states.items())
            if state.record.version != NO_VERSION
        ],
        transfers=[
            structs.replace(transfer, worker=client.peer.hello.name)
            for client in leader.clients.values()
            if client.senders  # only those report, so another's last word would stay for good
            for transfer in client.report.transfers
        ],
    )


def _state(leader: Leader, state: LedState, now: float) -> StateStatus:
    senders = [sender for sender in state.roster.senders.values() if sender.role == "worker"]
    _number_namesakes(senders)
    workers = [_worker(sender, leader.clients[sender.peer.hello.client].report, now) for sender in senders]
    kept_rules = Counter(each.rule for each in state.record.kept.versions)
    chosen = state.planner.forecast
    losses = state.record.history.newest_losses(_LOSSES)
    return StateStatus(
        name=state.record.name,
        version=state.record.version,
        weight=state.record.weight,
        loss=losses[-1][1] if losses else None,
        losses=losses,
        mode=state.settings.mode,
        rule=describe(state.settings.rule),
        codec=(chosen and chosen.way.codec) or describe(state.settings.codec),
        bytes=state.layout.nbytes,
        waiting_for=state.schedule.awaited_names(),
        blocker=state.blocker() if state.record.members or state.record.hollow else None,
        workers=sorted(workers, key=lambda worker: (worker.rank, worker.name)),
        auto=_plan(state, senders),
        logged=state.record.history.newest_values(),
        kept=state.record.kept.offered,
        kept_bytes=sum(count * kept_bytes(state.layout, rule) for rule, count in kept_rules.items()),
        keeping_problem=state.keeper.problem,
        outsized=list(state.guard.found.values()),
    )


def _plan(state: LedState, senders: list[Sender]) -> PlanStatus | None:
    if (chosen := state.planner.forecast) is None:
        return None
    behind = sorted(sender.peer.hello.name for sender in senders if sender.id in state.planner.behind)
    way = chosen.way
    return PlanStatus(chosen.interval, chosen.steps, way.fragments, way.overlap, chosen.limit.value, behind)


def _number_namesakes(senders: list[Sender]) -> None:
    """Each keeps its number, so that no metric goes on with another worker's counts."""
    taken: set[tuple[str, int]] = set()
    unnumbered = []
    for sender in senders:
        if sender.namesake is None or (sender.peer.hello.name, sender.namesake) in taken:
            unnumbered.append(sender)
        else:
            taken.add((sender.peer.hello.name, sender.namesake))
    numbers = {sender.peer.hello.name: count() for sender in unnumbered}
    for sender in unnumbered:
        name = sender.peer.hello.name
        sender.namesake = next(number for number in numbers[name] if (name, number) not in taken)


def _worker(sender: Sender, report: Report, now: float) -> WorkerStatus:
    hello = sender.peer.hello
    schedule = sender.state.schedule
    member = schedule.members.get(sender.id)
    activity = "waiting" if sender.id in schedule.held else "working"
    first, before = sender.recent[0]
    last, after = sender.recent[-1]
    # The rate falls off once a worker is quiet for longer than it took over its recent pushes.
    seconds = max(last - first, now - last)
    timed = sum(report.timers.values()) or 1.0
    training = sender.state.planner.training_share(sender.id)
    return WorkerStatus(
        name=hello.name,
        rank=hello.rank,
        host=hello.host,
        activity="finished" if member is None else "idle" if member.idle else activity,
        pushes=sender.pushes,
        samples=sender.samples,
        samples_per_second=(after - before) / seconds if seconds else 0.0,
        waiting_share=report.timers.get("wait", 0.0) / timed,
        bytes_sent=report.bytes_sent,
        bytes_received=report.bytes_received,
        last_heard=now - sender.peer.heard,
        timers=report.timers,
        namesake=sender.namesake or 0,
        training_share=report.timers.get("compute", 0.0) / timed if training is None else training,
    )
