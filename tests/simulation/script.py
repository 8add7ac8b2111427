"""Runs a training script, which blocks, on a thread that takes turns with the simulated clock."""

import threading
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

from syncline.nodes.training import run, syncer
from syncline.nodes.training.checks import others
from syncline.nodes.worker.calls import Cancelled

_current = threading.local()


class Interrupted(BaseException):
    """As Ctrl-C is."""


class _WorldEnded(BaseException):
    pass


def host_scripts(world):
    """Make `join` use the simulated clock, and its script's worker."""
    world.set(run, "ClientThread", lambda *_: _current.script)
    world.set(others, "subclasses", lambda _: [])  # the search for optimizers takes longer than a seed
    for module in (run, syncer):
        world.set(module, "monotonic", lambda: world.clock.now)


class Script:
    """Stands in for a `ClientThread`. Its thread and the clock's never run at once, so a seed replays."""

    def __init__(self, world, worker, after_call):
        self.core = worker.core
        self._worker = worker
        self._world = world
        self._after_call = after_call
        self._wanted = SimpleQueue()
        self._answers = SimpleQueue()
        self._has_ended = False

    def play(self, main):
        """A program for `Worker.follow`."""
        thread = threading.Thread(target=self._run, args=[main], daemon=True)
        self._world.callback(self._end, thread)
        thread.start()
        while (wanted := self._wanted.get()) is not None:
            if isinstance(wanted, BaseException):
                raise wanted
            try:
                answer = (yield wanted), None
            except Cancelled:
                answer = None, Interrupted()
            except Exception as error:
                answer = None, error
            self._answers.put(answer)

    def _run(self, main):
        _current.script = self
        try:
            main()
            self._wanted.put(None)
        except BaseException as error:
            self._wanted.put(error)

    def _end(self, thread):
        self._has_ended = True
        self._answers.put((None, _WorldEnded()))
        thread.join()

    def wait(self, wanted):
        """For a call, or a number of seconds."""
        if self._has_ended:
            raise _WorldEnded
        self._wanted.put(wanted)
        result, error = self._answers.get()
        if error:
            raise error
        return result

    # What `Run` asks of a `ClientThread`

    def start(self):
        (started := Future()).set_result(None)
        return started

    def block(self, steps):
        result = self.wait(steps)
        self._after_call()
        return result

    def spawn(self, steps):
        self._worker.call_at(0, partial(self._worker.start, steps))

    def close(self):
        return SimpleNamespace(result=lambda: self._has_ended or self.wait(self.core.close(cleanly=False)))
