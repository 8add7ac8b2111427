"""How long a worker bears a missing broker or shard, and what it says meanwhile."""

import logging
from enum import Enum, auto
from typing import NamedTuple

from ...protocol.errors import Error, UnreachableError
from ...protocol.messages import Welcome
from ...runtime.host import Hangup
from ...runtime.net.link import Link

logger = logging.getLogger("syncline")

FIRST_SECONDS = 30.0  # for a broker that may be starting
OUTAGE_SECONDS = 600.0  # for a broker that may be restarting, or a network that may heal
GONE_SECONDS = 5.0  # for a broker that was stopped, or had no directory and no longer listens
NO_HOST_SECONDS = 2.0  # at first contact, unless the timeout asks for more patience than FIRST_SECONDS
EXPLAIN_SECONDS = 10.0


class Contact(Enum):
    STARTING = auto()  # no broker has answered yet
    WHOLE = auto()  # every link that is wanted is up
    INTERRUPTED = auto()  # some link is down, and calls wait for it
    GIVEN_UP = auto()  # waiting calls fail; the links still dial, and a new call tries anew
    CLOSED = auto()  # for good


class Absence(NamedTuple):
    who: str
    borne_seconds: float
    advice: str


class Outage:
    """Owns the decision to give up. `error` is set exactly while contact is GIVEN_UP or CLOSED."""

    def __init__(self, timeout: float | None, now: float) -> None:
        self.contact = Contact.STARTING
        self.error: Error | None = None
        self.first_seconds = timeout or FIRST_SECONDS
        self._later_seconds = timeout or OUTAGE_SECONDS
        self._since = now  # of the last change of contact
        self._explained = now
        self._links_up = 0

    def _enter(self, contact: Contact, now: float, error: Error | None = None) -> None:
        if self.contact not in (contact, Contact.CLOSED):
            self.contact = contact
            self.error = error
            self._since = now

    def note(self, links_up: int, whole: bool, now: float) -> None:
        if links_up < self._links_up:  # each link that is lost gets the whole time, whatever else is down
            self.try_anew(now)
            self._since = now
        self._links_up = links_up
        if whole or self.contact is Contact.WHOLE:
            self._enter(Contact.WHOLE if whole else Contact.INTERRUPTED, now)

    def try_anew(self, now: float) -> None:
        if self.contact is Contact.GIVEN_UP:
            self._enter(Contact.INTERRUPTED, now)

    def close(self, error: Error, now: float) -> None:
        self._enter(Contact.CLOSED, now, error)

    @property
    def is_waiting(self) -> bool:
        return self.contact in (Contact.STARTING, Contact.INTERRUPTED)

    def seconds(self, now: float) -> float:
        """For how long calls have waited for a link."""
        return now - self._since if self.is_waiting else 0.0

    def judge(self, absence: Absence, awaited: bool, now: float) -> None:
        """Give up if that is due. Until then, say now and then who is missing, if any call is waiting."""
        waited = self.seconds(now)
        if waited >= absence.borne_seconds - 1e-3:
            text = f"Cannot reach {absence.who}. Gave up after {waited:.3g} s. {absence.advice}"
            self._enter(Contact.GIVEN_UP, now, UnreachableError(text))
        elif awaited and min(waited, now - self._explained) >= EXPLAIN_SECONDS:
            self._explained = now
            logger.warning("Waiting up to %.0f s for %s.", absence.borne_seconds - waited, absence.who)

    def absence(self, shard: int | None, link: Link | None, welcome: Welcome | None) -> Absence:
        """Of a shard, or under None of the leader. A shard has no link until it has joined its leader."""
        borne = self._later_seconds
        if link is None:
            return Absence(
                f"shard {shard}, which has not joined its leader", borne, "Start it with --leader."
            )
        name = "the broker" if shard is None else f"shard {shard}"
        who = f"{name} at {link.address}: {link.hangup.value}"
        if welcome is None and link.hangup is Hangup.NO_SUCH_HOST and self.first_seconds <= FIRST_SECONDS:
            advice = f"Check the name. To wait for it to appear, set a timeout above {FIRST_SECONDS:g} s."
            return Absence(who, min(borne, NO_HOST_SECONDS), advice)
        if welcome is None:
            return Absence(
                who, self.first_seconds, "Check the address, and that `syncline broker` runs there."
            )
        if welcome.stopping and shard is None:
            return Absence(who, min(borne, GONE_SECONDS), "It was stopped.")
        if not welcome.durable and link.hangup is Hangup.REFUSED:
            advice = "It had no directory, so its states are lost. Use --dir to survive a restart."
            return Absence(who, min(borne, GONE_SECONDS), advice)
        return Absence(who, borne, "Check the network, or start it again on the same directory.")
