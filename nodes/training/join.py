"""`join`: the three added lines that make a training loop one worker of many."""

import asyncio
import logging
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import monotonic
from types import TracebackType
from typing import Any, Self

from ...protocol.errors import RefusedError, UsageError
from ...runtime.net.keys import require_text
from ..adapters.base import Adapter, Arrays
from ..adapters.detect import adapt
from ..worker.client import connect
from .cadence import Cadence
from .session import Session, check_options

log = logging.getLogger("syncline")

_DEFAULTS = {"codec": "q4"}
_LOSSES_KEPT = 32  # a sync reports the mean loss of at most this many steps
# The weight of a sync with no step counted. At 0, a loop that only calls `sync` would lose all its training.
_UNCOUNTED = 1e-20
_REPLICA_STEPS = 8  # DDP replicas compare their clocks once in this many steps

_open_runs: "weakref.WeakValueDictionary[tuple[int, str, str | None], Run]" = weakref.WeakValueDictionary()


def join(
    model: object,
    *,
    every: int | str = "10s",
    name: str = "model",
    overlap: bool = False,
    check_frozen: bool = True,
    broker: str | os.PathLike[str] | None = None,
    wait: bool = True,
    **options: Any,
) -> "Run":
    """Make this process a worker on the state `name`, and load its newest version into `model`.

    `model` is a dict of numpy arrays, a `torch.nn.Module` or a scikit-learn linear or MLP estimator.
    `every` is a number of steps, or a time such as "10s". With `overlap`, training goes on while a sync
    travels. `check_frozen=False` skips comparing frozen parameters with the other workers'. `broker`
    defaults to SYNCLINE_BROKER; with neither, the script trains alone. With `wait=False`, closing does not
    wait for the other workers. `options` are those of `Client.open`.
    """
    cadence = Cadence(every)
    check_options(options)
    adapter = adapt(model)
    require_text(broker=broker)
    address = os.fspath(broker) if broker else os.environ.get("SYNCLINE_BROKER", "").strip() or None
    # A notebook cell that is run again must not leave its earlier self holding up the rounds.
    if earlier := _open_runs.get((id(model), name, address)):
        earlier._leave()
    run = Run(adapter, cadence, name, address, overlap, check_frozen, wait, options)
    _open_runs[id(model), name, address] = run
    return run


class Run:
    """One worker's part in training. Made by `join`; use it as a context manager, or call `close`."""

    def __init__(
        self,
        adapter: Adapter,
        cadence: Cadence,
        name: str,
        address: str | None,
        overlap: bool,
        check_frozen: bool,
        wait: bool,
        options: dict[str, Any],
    ) -> None:
        self._adapter = adapter
        self._cadence = cadence
        self._name = name
        self._address = address
        self._overlap = overlap
        self._check_frozen = check_frozen
        self._wait = wait
        self._options = options
        self._process = os.getpid()
        self._session: Session | None = None
        self._version = 0
        self._weight = 0.0
        self._unsent_steps = 0
        self._unsent_samples = 0.0
        self._losses: deque[Any] = deque(maxlen=_LOSSES_KEPT)
        self._travelling = self._closed = False
        if address is None:
            if adapter.has_weights():
                adapter.check()
            log.warning("no broker is configured, so this script trains alone; `syncline run` starts one")
        else:
            self._open_if_possible()
        cadence.restart(monotonic())

    @property
    def version(self) -> int:
        """The version that the model last loaded."""
        return self._version

    @property
    def samples(self) -> float:
        """The samples of all workers, as of that version. An int, unless fractions were counted."""
        total = round(self._weight, 9)
        return int(total) if total.is_integer() else total

    def step(self, samples: float = 1, loss: Any = None) -> bool:
        """Count one training step and sync if that is due. Returns True if it synced, or began to.

        After `syncline stop`, it closes the run cleanly and raises SystemExit(0).
        """
        if self._closed:
            raise self._closed_error()
        if type(samples) is not int or samples < 0:
            samples = _as_count(samples)
        if loss is not None:
            self._losses.append(loss if type(loss) is float else _without_graph(loss))
        self._unsent_steps += 1
        self._unsent_samples += samples
        due = self._cadence.step(monotonic())

        if self._session is None and self._address is not None and self._adapter.has_weights():
            self._open(after_first_batch=True)
        session = self._session
        stopping = session is not None and session.stopping
        arrived = self._travelling and session is not None and session.arrived
        if self._adapter.replicated:
            # Replicas that synced at different steps would wait for each other's gradients for ever.
            if self._cadence.steps % _REPLICA_STEPS and not self._cadence.enough_steps():
                return False
            due, stopping, pending = self._adapter.any_replica(due, stopping, not arrived)
            arrived = not pending
        if due or stopping or arrived:
            self._act(push=due, overlap=self._overlap, stopping=stopping)
        return due

    def sync(self) -> int:
        """Sync now, waiting for the result even with `overlap`. Returns the version."""
        if self._closed:
            raise self._closed_error()
        if self._session is None and self._address is not None and self._adapter.has_weights():
            self._open(after_first_batch=True)
        (stopping,) = self._adapter.any_replica(self._session is not None and self._session.stopping)
        self._act(push=True, overlap=False, stopping=stopping)
        return self._version

    def close(self, wait: bool | None = None) -> None:
        """Push the remaining steps, wait for the other workers, and load the exact final version."""
        if self._closed or os.getpid() != self._process:
            return
        try:
            if self._session is None and self._address is not None:
                self._open_if_possible(after_first_batch=True)
            self._land()
            if self._unsent_steps:
                self._push(overlap=False)
            if self._session is not None:
                with self._model_updated(self._session) as arrays:
                    self._session.finish(arrays, self._wait if wait is None else wait)
        finally:
            self._leave()

    def __enter__(self) -> Self:
        if self._closed:
            raise self._closed_error()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._leave()

    def _open_if_possible(self, after_first_batch: bool = False) -> None:
        if self._adapter.has_weights():
            self._open(after_first_batch)
            return
        # A thread of its own, because this one may already be running an event loop.
        with ThreadPoolExecutor(1) as pool:
            newest = pool.submit(asyncio.run, _newest(self._address, self._name)).result()
        if newest is not None:
            self._adapter.load(newest)
            self._open(after_first_batch=False)

    def _open(self, after_first_batch: bool) -> None:
        self._refuse_forked_child()
        adapter = self._adapter
        adapter.check()
        untrained = adapter.untrained() if after_first_batch else None
        self._session = session = Session(
            self._name,
            untrained or adapter.read(),
            address=self._address,
            buffers=adapter.buffers,
            frozen=adapter.fingerprints(self._check_frozen),
            aliases=adapter.aliases,
            options=self._options,
            defaults=_DEFAULTS,
        )
        self._on_drop = weakref.finalize(self, _drop, session, self._name, self._process)
        if untrained is None or session.version > 0:  # otherwise the first batch is part of the first delta
            adapter.write()
        self._version = session.version
        self._weight = float(session.weight)
        log.info("joined state %r at version %d, with codec %s", self._name, session.version, session.codec)

    def _act(self, push: bool, overlap: bool, stopping: bool) -> None:
        self._refuse_forked_child()
        if stopping:
            self.close()
            log.warning("the run was stopped, at version %d", self._version)
            raise SystemExit(0)
        self._land()
        if push:
            self._push(overlap)

    def _push(self, overlap: bool) -> None:
        session = self._session
        steps = self._unsent_steps
        samples = self._unsent_samples
        weight = samples if steps else _UNCOUNTED
        loss = _mean_loss(self._losses)
        # Cleared first: a sync that is interrupted still commits, and its samples must count once.
        self._unsent_steps = 0
        self._unsent_samples = 0.0
        self._losses.clear()
        try:
            if session is None:
                self._version = self._version + 1
                self._weight = self._weight + samples
            elif overlap:
                session.begin(self._adapter.read(), weight, loss)
                self._travelling = True
            else:
                with self._model_updated(session) as arrays:
                    session.sync(arrays, weight, loss)
        except (RefusedError, UsageError):
            self._unsent_steps = steps
            self._unsent_samples = samples
            raise
        finally:
            self._cadence.restart(monotonic())

    def _land(self) -> None:
        """Apply the sync that is travelling, waiting for it if need be."""
        if self._travelling and self._session is not None:
            with self._model_updated(self._session) as arrays:
                self._travelling = False
                self._session.end(arrays)

    @contextmanager
    def _model_updated(self, session: Session) -> Iterator[Arrays]:
        arrays = self._adapter.read()
        try:
            yield arrays
        finally:
            # Even after an error: the session may have moved its base, and the model must match it.
            self._adapter.write()
            self._version = session.version
            self._weight = float(session.weight)

    def _leave(self) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        session = self._session
        self._session = None
        if session is not None:
            self._on_drop.detach()
            session.close()

    def _refuse_forked_child(self) -> None:
        if os.getpid() != self._process:
            raise UsageError(
                f"This run belongs to process {self._process}, not to its forked child {os.getpid()}. "
                "Call step() in the training loop, or join() anew in a spawned process."
            )

    def _closed_error(self) -> UsageError:
        return UsageError(f"The run on state {self._name!r} is closed. Call join() again to go on training.")


async def _newest(address: str | None, name: str) -> Any:
    async with connect(address) as client:
        try:
            state = await client.observe(name, wait=False)
        except UsageError:
            return None
        return await state.pull()


def _drop(session: Session, name: str, process: int) -> None:
    """Leave on behalf of a run that was garbage-collected, or still open at exit."""
    if os.getpid() != process:
        return
    log.warning("the run on state %r was never closed, so steps since its last sync were not pushed", name)
    if threading.current_thread() is threading.main_thread():
        session.close()
    else:  # the collector may be running on the session's own thread, which cannot wait for itself
        threading.Thread(target=session.close, daemon=True).start()


def _as_count(samples: Any) -> float:
    try:
        count = float(samples)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        count = math.nan
    if not 0 <= count < math.inf:
        raise UsageError(f"samples={samples!r} is not a count. Pass the size of the batch, such as len(x).")
    return count


def _without_graph(loss: Any) -> Any:
    """A tensor stays on its device until a sync, since reading it would make every step wait for the GPU."""
    try:
        return loss.detach() if hasattr(loss, "detach") and loss.numel() == 1 else float(loss)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"The loss is a {type(loss).__name__} that is not one number. Pass the batch's mean loss."
        ) from None


def _mean_loss(losses: deque[Any]) -> float | None:
    finite = []
    for loss in losses:
        with suppress(RuntimeError):  # a CUDA graph takes its output's memory back at the next step
            if math.isfinite(value := float(loss)):
                finite.append(value)
    return sum(loss / len(finite) for loss in finite) if finite else None
