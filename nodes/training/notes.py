"""`run.log`: what it takes, and where that goes before, while and after the run has a broker."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...protocol.errors import Error, UsageError
from ...protocol.history import MOST_NAME_CHARACTERS, MOST_NAMES, OWN_COLUMNS
from ..worker.logbook import UnsentNote, send_note
from ..worker.state import OpenState
from ..worker.thread import ClientThread

log = logging.getLogger("syncline")

_LATE_SECONDS = 5.0  # for which a closed run tries to reach its broker


class Notes:
    """Checks what a script logs, and passes it to `_take`, which changes as the run joins and leaves."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._names: set[str] = set()
        self._early: dict[str, float] = {}  # of a model that joins at its first step
        self._take: Callable[[UnsentNote], None] = self._hold if address else _say

    def add(self, version: int, samples: float, given: Mapping[str, Any]) -> None:
        """All of them, or none if one is refused."""
        values = {str(name): _as_number(name, value) for name, value in given.items()}
        if new := [name for name in values if name not in self._names]:
            _check_names(new, len(self._names))
            self._names.update(new)
        if values:
            self._take(UnsentNote(version, samples, values))

    def _hold(self, note: UnsentNote) -> None:
        self._early |= note.values

    def join(self, thread: ClientThread, state: OpenState, version: int, samples: float) -> None:
        def take_the_first(note: UnsentNote) -> None:
            state.logbook.notes.append(note)
            self._take = state.logbook.notes.append
            thread.block(state.logbook.keep_sending())

        self._take = take_the_first
        if self._early:
            self._take(UnsentNote(version, samples, self._early))

    def leave(self, state: OpenState) -> None:
        self._take = partial(self._send_late, state.inflight.state, state.inflight.sender)

    def _send_late(self, state: int, sender: int, note: UnsentNote) -> None:
        """The final model exists only once the run is closed, so that is when scripts evaluate it."""
        try:
            thread = ClientThread(self._address, None, _LATE_SECONDS)
            try:
                thread.start().result()
                thread.block(send_note(thread.core.links, state, sender, note))
            finally:
                thread.close().result()
        except Error as error:
            log.warning("The history may lack %s, which was logged after close(): %s", _words(note), error)


def _say(note: UnsentNote) -> None:
    log.info("version %d: %s", note.version, _words(note))


def _words(note: UnsentNote) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in note.values.items())


def _as_number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes | bytearray):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise UsageError(
        f"run.log takes one real number for each name, but {name!r:.120} is a {type(value).__name__} that "
        "is none. Pass a number, or a tensor or array of one element, such as its mean()."
    )


def _check_names(new: list[str], known: int) -> None:
    for name in new:
        if name in OWN_COLUMNS:
            remedy = "Pass it to run.step(loss=...), or log" if name == "loss" else "Log"
            raise UsageError(
                f"The history has a column {name!r} of its own. {remedy} it under another name, such as "
                f"'train_{name}'."
            )
        if not 0 < len(name) <= MOST_NAME_CHARACTERS:
            raise UsageError(
                f"A logged name has 1 to {MOST_NAME_CHARACTERS} characters, but {name[:40]!r} has "
                f"{len(name):,}. Use another."
            )
        if name.encode(errors="replace").decode() != name:
            raise UsageError(f"The logged name {name!r} is not valid Unicode. Use another.")
    if known + len(new) > MOST_NAMES:
        raise UsageError(
            f"A run logs up to {MOST_NAMES} different names, and {new[MOST_NAMES - known]!r} is one more. "
            "Log fewer, and let no name hold a step or a rank."
        )
