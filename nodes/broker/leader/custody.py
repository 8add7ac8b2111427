"""Whether the workers could refill a lost shard. A launcher asks before it gives one up."""

from ....protocol.custody import Custody
from ....protocol.messages import NO_VERSION
from .requests import Leader
from .roster import Sender
from .state import LedState

_MOST_RANKS = 300  # so that the event stays small


def custody_of(leader: Leader) -> Custody:
    born = [state for state in leader.states.values() if state.record.version != NO_VERSION]
    holders = [_holders(leader, state) for state in born]
    hollow = [state for state in born if state.record.hollow]
    return Custody(
        ranks=sorted(set.intersection(*holders))[:_MOST_RANKS] if born else None,
        term=max(leader.log.ledger.terms.values(), default=0),
        is_whole=not hollow,
        is_stranded=any(not state.refilling.has_donor for state in hollow),
    )


def _holders(leader: Leader, state: LedState) -> set[int]:
    """Nobody, if it is pushed to: a push is acknowledged before any worker has the version that holds it."""
    if state.was_pushed:
        return set()

    def holds(sender: Sender) -> bool:
        """Its report may be a second old."""
        is_reported = state.key in leader.clients[sender.peer.hello.client].report.holds
        return is_reported or sender.pushes > 0 or (sender.role == "worker" and state.record.version == 0)

    return {
        each.peer.hello.rank for each in state.roster.senders.values() if each.knows_heirs and holds(each)
    }
