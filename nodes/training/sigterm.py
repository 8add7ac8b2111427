"""SIGTERM, put off until the training loop is between two steps. A script's own handler is left alone."""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import NoReturn

from ...runtime.system import at_fork, signal_main_thread

PATIENCE_SECONDS = 5.0  # for the next step and its push. An agent that has lost its launcher allows 8

_listeners: "weakref.WeakSet[Sigterm]" = weakref.WeakSet()
_is_overdue = False


class Sigterm:
    """One run's ear for the signal.

    If it `is_fatal`, the process still dies of it: when the run is left, or once the patience is over.
    """

    def __init__(self, is_fatal: bool, before_dying: Callable[[], None]) -> None:
        self.heard = False
        self.is_fatal = is_fatal
        self.before_dying = before_dying

    def listen(self) -> None:
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _handle):
            _listeners.add(self)
            signal.signal(signal.SIGTERM, _handle)

    def leave(self) -> None:
        if self.heard and self.is_fatal:
            _die()
        _listeners.discard(self)
        if not _listeners and _is_main_thread():
            _stop_handling()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handle(*_: object) -> None:
    if signal.getsignal(signal.SIGTERM) is not _handle:
        return  # a later handler passes the signal on, and has its own plan
    if _is_overdue or not _listeners:
        _die()
    if any(each.is_fatal and not each.heard for each in _listeners):
        timer = threading.Timer(PATIENCE_SECONDS, _lose_patience)
        timer.name = "syncline-sigterm"
        timer.daemon = True
        timer.start()
    for listener in _listeners:
        listener.heard = True


def _lose_patience() -> None:
    """Only the main thread can give the signal its default back."""
    global _is_overdue
    _is_overdue = True
    signal_main_thread(signal.SIGTERM)


def _die() -> NoReturn:
    if not _is_main_thread():
        _lose_patience()
        raise SystemExit(128 + signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        for listener in list(_listeners):
            listener.before_dying()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # a container's first process survives the signal


def _stop_handling() -> None:
    if signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _forget_in_child() -> None:
    _listeners.clear()
    _stop_handling()


at_fork(after_in_child=_forget_in_child)
