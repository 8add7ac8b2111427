"""What lasts from `attach` on, through each training and the saving that follows it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from typing import Any

from ...protocol.errors import UsageError
from ..training.backstage import has_trained
from ..training.crew import Crew
from ..training.join import broker_address, join
from .course import Wish
from .session import Session
from .sources import BatchSource
from .writers import Writers

log = logging.getLogger("syncline")

_ORIGINAL = "_syncline_original"
DEEPSPEED = (
    "DeepSpeed: its stage 3 partitions the weights, and every stage its float32 copies of them, so a sync "
    "could not reach them"
)


def unfit(what: str) -> UsageError:
    return UsageError(f"attach() cannot work with {what}.")


class Attachment:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.address = broker_address(options.get("broker"))
        self._first_name = options.get("name", "model")
        self._trainings = 1
        self._writers = Writers()
        self._session: Session | None = None  # the last

    def move_on(self) -> None:
        """A trainer that has finished is to count from 0 again, which takes a state of its own."""
        if self._session and self._session.is_finished:
            self._trainings += 1
            name = self._options["name"] = f"{self._first_name}-{self._trainings}"
            log.warning("This script trains once more, so from here on its model is the state %r.", name)

    def ignores(self, checkpoint: object) -> bool:
        """A checkpoint may start a new state. It is older than any that has trained, and would undo that."""
        name = self._options.get("name", "model")
        if not (checkpoint and self.address) or self._options.get("fresh"):
            return False
        if ignored := has_trained(self.address, name):
            log.warning(
                "State %r has trained already, so it goes on from there and not from a checkpoint.", name
            )
        return ignored

    def begin(
        self,
        until: ExitStack,
        model: object,
        optimizers: object,
        source: BatchSource,
        wish: Wish,
        **keep: object,
    ) -> Session:
        options: dict[str, Any] = self._options | {"keep": {**keep, **(self._options.get("keep") or {})}}
        run = until.enter_context(join(model, optimizers, **options))
        self._session = until.enter_context(Session(run, source, wish, self._writers))
        return self._session

    def write_once(self, path: Any, write: Callable[[], Any]) -> Any:
        """Of the workers that share the path, the first writes the merged model, and the others wait."""
        if self._session is None:
            return write()
        self._session.show_merged()
        with self._writers.turn(path, self._session.stamp) as is_mine:
            return write() if is_mine else None

    def write_from_head(self, path: Any, write: Callable[[], None], takes_all: bool) -> None:
        """The same, for a call that a group's other processes may leave out, unless it `takes_all`."""
        crew = self._writers.crew
        if crew.size == 1:
            self.write_once(path, write)
        elif crew.number or self._session is None:
            write()
        else:
            with (
                setting(self._writers, "crew", Crew()),
                self._writers.turn(path, self._session.stamp) as is_mine,
            ):
                if is_mine or takes_all:
                    write()


def wrap(thing: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls of this one object's method go to `around(method, ...)`. A second wrapper replaces the first."""
    original = getattr(getattr(thing, name), _ORIGINAL, getattr(thing, name))

    def call(*args: Any, **keywords: Any) -> Any:
        return around(original, *args, **keywords)

    setattr(update_wrapper(call, original), _ORIGINAL, original)
    vars(thing)[name] = call


@contextmanager
def wrapping(thing: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    own = {name: vars(thing)[name]} if name in vars(thing) else {}
    wrap(thing, name, around)
    try:
        yield
    finally:
        del vars(thing)[name]
        vars(thing).update(own)


@contextmanager
def setting(thing: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(thing, name)
    setattr(thing, name, value)
    try:
        yield
    finally:
        setattr(thing, name, before)
