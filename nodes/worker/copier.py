"""Leaves the versions that a client's workers hold on this host's disk, so that they outlive the broker."""

import logging
import os
import socket
import sys
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from weakref import WeakKeyDictionary

from ...protocol.copy_label import CopyLabel
from ...protocol.errors import StateLostError, StorageError, UnreachableError
from ...protocol.messages import NO_VERSION, Definition
from ...runtime.events import COPIES_VARIABLE, LAST_CALL_VARIABLE, LastCall
from ...runtime.host import Host
from ...runtime.loan import Loan
from ..copies import write_copy
from .calls import Outcome
from .core import WorkerCore
from .state import OpenState

logger = logging.getLogger("syncline")

PAUSE_SECONDS = 10.0  # between copies
REST_FACTOR = 50  # or this many times as long as the last one took, if that is more
_LOOK_SECONDS = 0.25
_LANDING_SECONDS = 1.0  # how long a last call waits for a patch that is half applied


def copies_folder() -> Path | None:
    place = os.environ.get(COPIES_VARIABLE, "")
    return None if place in ("", "off") else Path(os.path.abspath(os.path.expanduser(place)))


@dataclass
class _Kept:
    """One state's copies so far. The writer's thread changes all but `since` and `queued`."""

    since: float
    queued: int = 0
    ended: int = 0
    version: int = NO_VERSION  # known to be on disk
    seconds: float = 0.0  # that the last write took
    tried_at: float = 0.0
    complaint: str = ""

    @property
    def pause(self) -> float:
        """Early on it doubles, so that one slow write does not leave a young state's first version alone."""
        return min(
            max(PAUSE_SECONDS, REST_FACTOR * self.seconds), max(self.tried_at - self.since, self.seconds)
        )


class Copier:
    """Owns the writer's thread. All else happens on the client's, where a version is only borrowed.

    A copy that cannot be written is a warning, and never a worker's error.
    """

    def __init__(self, folder: Path, core: WorkerCore, host: Host, loop: AbstractEventLoop) -> None:
        self._folder = folder
        self._core = core
        self._host = host
        self._loop = loop
        self._kept: WeakKeyDictionary[OpenState, _Kept] = WeakKeyDictionary()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._agent = _dial_agent()
        if self._agent:
            loop.add_reader(self._agent, self._hear_agent, self._agent)
        core.on_leave = self._copy
        # Now, since a script that is exiting can start no thread.
        threading.Thread(target=self._work, name="syncline-copier", daemon=True).start()
        host.call_at(host.now(), self._look)

    def flush(self, done: Callable[[], None]) -> None:
        """Calls back, on the client's thread, once what is held now is on disk."""
        for state in self._core.states:
            self._copy(state)
        self._jobs.put(partial(self._call_back, done))

    def before_giving_up(self, done: Outcome, result: object, error: Exception | None) -> None:
        """Ends a call. One that has lost its broker or its state may be the script's last."""
        if isinstance(error, UnreachableError | StateLostError):
            self.flush(partial(done, result, error))
        else:
            done(result, error)

    def close(self, done: Callable[[], None]) -> None:
        def end() -> None:
            self._hang_up()
            self._jobs.put(None)
            done()

        self.flush(end)

    def _look(self) -> None:
        now = self._host.now()
        self._host.call_at(now + _LOOK_SECONDS, self._look)
        is_cut_off = self._core.links.outage.is_waiting
        for state in self._core.states:
            kept = self._kept.setdefault(state, _Kept(now))
            if kept.queued == kept.ended:
                if is_cut_off and not kept.complaint:
                    self._copy(state)
                elif now >= kept.tried_at + kept.pause:
                    self._copy(state, min_age=max(kept.pause, _LOOK_SECONDS))

    def _copy(self, state: OpenState, min_age: float = 0.0) -> None:
        kept = self._kept.setdefault(state, _Kept(self._host.now()))
        replica = max(state.replicas, key=lambda each: each.whole_version, default=None)
        if replica and replica.whole_version > kept.version:
            script = os.fsencode(" ".join(sys.argv[:1])).decode(errors="replace")
            version = replica.whole_version
            hand = state.inflight.hand
            position = hand.position_at(version, replica.rollback) if hand else None
            label = CopyLabel(
                state.name, state.inflight.state, version, replica.weight, time.time(), script, position
            )
            kept.queued += 1
            self._jobs.put(partial(self._write, kept, label, state.definition, replica.lend(), min_age))

    # The launcher's agent asks for a copy before it ends this process, which by default dies at once.

    def _hear_agent(self, agent: socket.socket) -> None:
        with suppress(OSError):
            if agent.recv(1):
                agent.send(LastCall.HEARD)
                return self._flush_when_whole(self._host.now() + _LANDING_SECONDS)
        self._hang_up()
        self.flush(lambda: None)

    def _flush_when_whole(self, deadline: float) -> None:
        now = self._host.now()
        replicas = (replica for state in self._core.states for replica in state.replicas)
        if now < deadline and any(replica.whole_version == NO_VERSION for replica in replicas):
            self._host.call_at(now + 0.005, partial(self._flush_when_whole, deadline))
        else:
            self.flush(self._answer_agent)

    def _answer_agent(self) -> None:
        if self._agent:
            with suppress(OSError):
                self._agent.send(LastCall.WRITTEN)

    def _hang_up(self) -> None:
        if agent := self._agent:
            self._agent = None
            self._loop.remove_reader(agent)
            with agent, suppress(OSError):
                agent.shutdown(socket.SHUT_RDWR)  # a forked child may have it open too

    # On the writer's thread

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the arrays

    def _call_back(self, done: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(done)

    def _write(
        self, kept: _Kept, label: CopyLabel, definition: Definition, loan: Loan, min_age: float
    ) -> None:
        began = self._host.now()
        try:
            if write_copy(self._folder, label, definition, loan, min_age):
                kept.seconds = self._host.now() - began
                kept.version = label.version
            elif not min_age:
                kept.version = label.version
            kept.complaint = ""
        except Exception as error:  # whatever it is, a close is waiting for this thread
            cause = str(error) if isinstance(error, StorageError) else getattr(error, "strerror", repr(error))
            if cause != kept.complaint:
                text = "Cannot keep a copy of state %r in %s: %s. Training goes on; %s chooses the place."
                logger.warning(text, label.name, self._folder, cause, COPIES_VARIABLE)
            kept.complaint = cause
        finally:
            loan.end()
            kept.tried_at = self._host.now()
            kept.ended += 1


def _dial_agent() -> socket.socket | None:
    if not (path := os.environ.get(LAST_CALL_VARIABLE)):
        return None
    agent = socket.socket(socket.AF_UNIX)
    agent.setblocking(False)
    with suppress(OSError):
        agent.connect(path)
        return agent
    agent.close()
    return None
