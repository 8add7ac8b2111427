"""What workers have a state remember beside its values: what they log, and what they agree on."""

from ....protocol import messages as m
from ....protocol.errors import LimitError, UsageError
from ....protocol.history import MOST_NAMES, OWN_COLUMNS
from ..ledger import Ledger, state_for_history
from .log import Log

_PAGE_ROWS = 1_000  # with every name in each, they still fit the smallest frame
_GONE = "The broker no longer has this state."


def take_note(log: Log, note: m.Note, time: float) -> m.Done:
    """Names beyond the limit are left out, and the others are kept."""
    record = log.ledger.states.get(note.state)
    if record is None or record.version == m.NO_VERSION:
        return m.Done(note.request, UsageError.__name__, _GONE)
    names = record.history.names
    new = [name for name in note.values if name not in names]
    refused = [name for name in new if name in OWN_COLUMNS] + new[MOST_NAMES - len(names) :]
    if values := {name: value for name, value in note.values.items() if name not in refused}:
        log.append(
            m.Noted(note.state, note.sender, min(note.version, record.version), note.samples, time, values)
        )
    if not refused:
        return m.Done(note.request)
    text = (
        f"The history of state {record.name!r} has no room for {refused[0]!r}: it takes {MOST_NAMES} names, "
        "over all workers and restarts. Log fewer, and let no name hold a step or a rank."
    )
    return m.Done(note.request, LimitError.__name__, text)


def take_proposal(log: Log, proposal: m.Propose) -> m.Agreed | m.Done:
    if (record := log.ledger.states.get(proposal.state)) is None:
        return m.Done(proposal.request, UsageError.__name__, _GONE)
    if proposal.minutes.turn > record.minutes.turn:
        log.append(m.Minuted(proposal.state, proposal.minutes))
    return m.Agreed(proposal.request, record.minutes)


def history_page(ledger: Ledger, ask: m.AskHistory) -> m.HistoryPage | m.Done:
    try:
        record = state_for_history(ledger, ask.name)
    except UsageError as error:
        return m.Done(ask.request, UsageError.__name__, str(error))
    page = record.history.read(record.name, ask.after, ask.edition, _PAGE_ROWS)
    return m.HistoryPage(ask.request, page, more=len(page.rows) == _PAGE_ROWS)
