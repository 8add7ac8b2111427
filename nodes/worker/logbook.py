"""What a script has logged, on its way to the leader, and a history on its way back."""

import logging
from collections import deque
from typing import NamedTuple

from ...protocol import messages as m
from ...protocol.history import HistoryRows
from .calls import Steps
from .links import Links

logger = logging.getLogger("syncline")

_SEND_SECONDS = 1.0


class UnsentNote(NamedTuple):
    """One call of `run.log`, and the version that the model then held."""

    version: int
    samples: float
    values: dict[str, float]


class Logbook:
    """Sends notes apart from any delta, so that they count whatever becomes of that. Nobody waits."""

    def __init__(self, links: Links, state: int, sender: int) -> None:
        self.notes: deque[UnsentNote] = deque()  # any thread may append
        self._links = links
        self._state = state
        self._sender = sender
        self._unsent: dict[int, UnsentNote] = {}  # by version
        self._has_warned = False

    def send(self) -> None:
        """Ahead of whatever is sent next. The leader answers in that order too."""
        self._gather()
        for note in self._unsent.values():
            request = m.Note(next(self._links.ids), self._state, self._sender, *note)
            self._links.request_unawaited(request, self._answered)
        self._unsent = {}

    def _gather(self) -> None:
        for _ in range(len(self.notes)):
            note = self.notes.popleft()
            self._unsent.setdefault(note.version, note).values.update(note.values)

    def _answered(self, reply: m.Request) -> None:
        if isinstance(reply, m.Done) and reply.error and not self._has_warned:
            self._has_warned = True
            logger.warning("%s", reply.text)

    def keep_sending(self) -> Steps[None]:
        """Also between syncs, which may be minutes apart."""
        yield from self._links.until(lambda: True)
        self._tick()

    def _tick(self) -> None:
        links = self._links
        if self._sender in links.openings:
            links.host.call_at(links.host.now() + _SEND_SECONDS, self._tick)
            if links.control.up:
                self.send()
            else:
                self._gather()


def send_note(links: Links, state: int, sender: int, note: UnsentNote) -> Steps[None]:
    """For a sender that has left."""
    yield from links.connected()
    yield from links.request(m.Note(next(links.ids), state, sender, *note), m.Done)


def ask_history(links: Links, name: str | None, edition: int = 0) -> Steps[HistoryRows]:
    """The rows that have changed since an edition. Without a name, those of the main state."""
    page = yield from links.request(m.AskHistory(next(links.ids), name, edition), m.HistoryPage)
    history = page.history
    while page.more:
        ask = m.AskHistory(next(links.ids), history.state, edition, after=history.rows[-1].version)
        page = yield from links.request(ask, m.HistoryPage)
        history.names = page.history.names
        history.rows += page.history.rows
    return history
