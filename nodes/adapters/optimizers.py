"""An optimizer's own copies of the weights, which must move whenever syncline moves the model."""

import inspect
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protocol.errors import UsageError
from .base import Adapter
from .bridging import bridged, is_within, optimizers_within
from .holdings import Holding, Holdings, Path, is_optimizer
from .matching import SAMPLED, Likeness, Match, Matcher, size_of
from .operations import Sample
from .optax_states import optax_places
from .states import BridgedState

log = logging.getLogger("syncline")

# Values cannot show these two things, so the warnings go by names. What is moved never depends on them.
_NEVER_WRITTEN_BACK = re.compile(r"^(ax|p0)$|(^|_)(ema|swa)($|_)")
_NAMED_AS_A_COPY = re.compile(r"^(z|x0)$|master|slow")


def as_optimizers(given: object, adapter: Adapter) -> list[object]:
    """`join`'s argument as a list, and an optimizer that the model holds."""
    if type(given).__module__.startswith("optax.") or (isinstance(given, tuple) and optax_places(given)):
        raise UsageError(
            "An optax optimizer's state is replaced at each step, so it needs a holder. "
            "Pass syncline.Tree(tx.init(params)), and keep the newest state in its `value`."
        )
    several = isinstance(given, list | tuple)
    listed = [] if given is None else list(given) if several else [given]  # type: ignore[call-overload]
    optimizers = [
        bridged(each, adapter, is_optimizer=True) for each in listed if not is_within(each, adapter)
    ]
    for optimizer in optimizers:
        if isinstance(optimizer, BridgedState):
            if not optimizer.is_optimizer:
                raise UsageError(f"A {optimizer.kind} is not an optimizer. To save it, name it in keep=.")
        elif not (is_optimizer(optimizer) or hasattr(type(optimizer), "apply_gradients")):
            raise UsageError(
                f"A {type(optimizer).__name__} is not an optimizer: it has no step(). Call "
                "join(model, optimizer), or join(model, [first, second]), and name the other arguments."
            )
    return [*optimizers, *optimizers_within(adapter)]


def sample_weights(adapter: Adapter) -> dict[str, Sample]:
    tensors = adapter.tensors()
    return {name: adapter.operations.sample(tensors[name], SAMPLED) for name in adapter.weights}


def minimizes_in_a_step(optimizer: object, adapter: Adapter) -> bool:
    """Whether it trains this model and cannot step without a closure, as L-BFGS cannot."""
    step = getattr(type(optimizer), "step", None)
    closure = inspect.signature(step).parameters.get("closure") if inspect.isfunction(step) else None
    if closure is None or closure.default is not closure.empty:
        return False
    return bool(Holdings([optimizer], adapter.tensors(), adapter.operations).order)


def holds_copies(optimizer: object, adapter: Adapter, joined: Mapping[str, Sample]) -> bool:
    """For an optimizer that `join` was not given, and that may well be training another model."""
    operations = adapter.operations
    holdings = Holdings([optimizer], adapter.tensors(), operations)
    if holdings.order:  # it refers to this model
        return bool(holdings.held) and Copies([optimizer], adapter, joined).may_be_written_back()
    if any(operations.is_parameter(held.tensor) for held in holdings.held):
        return False
    copies = Copies([optimizer], adapter).look()
    return bool(copies) and all(
        np.allclose(
            operations.sample(copy, SAMPLED),
            operations.sample(weight, SAMPLED),
            operations.epsilon(weight),
            0,
        )
        for copy, _, weight in copies
    )


def _is_named(path: Path, pattern: re.Pattern[str]) -> bool:
    return isinstance(path[-1], str) and bool(pattern.search(path[-1]))


def _is_nearer_zero(values: Sample, loaded: Sample) -> bool:
    return bool(values @ loaded < loaded @ loaded / 2)


@dataclass
class _Move:
    copy: Any
    weight: Any
    before: Any
    moved: Any = None


class Copies:
    """Finds master weights, slow weights and the like, and keeps each at its distance from its weight.

    A copy is remembered by where the optimizer keeps it, since a step or a load may replace the tensor.
    Tensors that are kept alike share a role. A zero says nothing, so it counts as the rest of its role do.
    """

    FIRST_STEPS = 16  # optimizers make their copies in these, and a copy is plainest to see while it is new

    def __init__(
        self, optimizers: Iterable[object], adapter: Adapter, joined: Mapping[str, Sample] | None = None
    ) -> None:
        self.optimizers = list(optimizers)
        self._adapter = adapter
        self._found: dict[Path, list[tuple[str, int | None]]] = {}  # the weights, and where each starts
        self._guessed: set[Path] = set()
        self._roles: set[Path] = set()
        self._joined = joined or {}
        self._moves: list[_Move] = []
        self._blank: dict[Path, list[str]] = {}  # zeros that may be copies of zeros, with those weights
        self._missed: dict[str, Any] = {}  # what `join` loaded into those weights, until the first step

    def note_joined(self) -> None:
        """A copy that the first step makes may hold the weights as they were before it."""
        if self.optimizers:
            tensors = self._adapter.tensors()
            operations = self._adapter.operations
            self._joined = sample_weights(self._adapter)
            blank = {name for names in self._blank.values() for name in names}
            loaded = [name for name in blank & self._joined.keys() if self._joined[name].any()]
            self._missed = {name: operations.clone(operations.floats(tensors[name])) for name in loaded}
            self._blank = {path: names for path, names in self._blank.items() if self._missed.keys() & names}

    def note_step(self) -> None:
        """In a model of zeros, only a step tells a copy from a moment, and that step undoes `join`'s load."""
        copies = self.look()
        missed = self._missed
        self._missed = {}
        if not (late := self._blank.keys() & self._found.keys()):
            return
        names = {name for path in late for name in self._blank.pop(path)}
        if not missed:
            log.warning(
                "The optimizer's copy of %r was all zeros at join(), so it could not be told from a moment, "
                "and has undone part of what join() loaded. Start from weights that are not all zero.",
                min(names),
            )
        operations = self._adapter.operations
        tensors = [(copy, name) for copy, name, _ in copies] + list(
            {n: (w, n) for _, n, w in copies}.values()
        )
        undone = {
            name
            for _, name, weight in copies
            if name in names & missed.keys()
            and _is_nearer_zero(operations.sample(weight, SAMPLED), self._joined[name])
        }
        for tensor, name in tensors:
            if name in undone:
                operations.assign(
                    tensor, operations.moved(tensor, missed[name] * 0, missed[name], afresh=False)
                )

    @np.errstate(all="ignore")
    def look(self) -> list[tuple[Any, str, Any]]:
        """Recognise new copies. Returns all of them, each with its weight's name and its weight."""
        if not self.optimizers:
            return []
        operations = self._adapter.operations
        own = self._own()
        holdings = Holdings(self.optimizers, own, operations)
        if not holdings.held:  # as with SGD and Adam
            return []
        matcher = Matcher(self._adapter, own, list(holdings.order), self._joined)
        views: dict[Path, Any] = {}
        unsettled: dict[Path, list[tuple[Holding, Any]]] = {}
        for held in holdings.held:
            view = operations.floats(held.tensor)
            if view is not None and size_of(view) and not matcher.is_view_of_the_model(view):
                path = held.place.path
                views[path] = view
                if path not in self._found or path in self._guessed:
                    unsettled.setdefault(held.place.role, []).append((held, view))
        for role, members in unsettled.items():
            self._settle(role, list(matcher.match(members)))
        return self._copies(views, matcher)

    def may_be_written_back(self) -> bool:
        """Whether there is a copy besides those, like ASGD's average, that only record the weights."""
        return bool(self.look()) and not all(_is_named(path, _NEVER_WRITTEN_BACK) for path in self._found)

    def named(self) -> list[tuple[Any, str]]:
        """What is called a copy, however far it lies from its weight. Each comes with the weight's name."""
        operations = self._adapter.operations
        tensors = self._own()
        weights = set(self._adapter.weights)
        return [
            (held.tensor, name)
            for held in Holdings(self.optimizers, tensors, operations).held
            if (name := held.place.owner) is not None
            and name in weights
            and _is_named(held.place.path, _NAMED_AS_A_COPY)
            and operations.floats(held.tensor) is not None
            and held.tensor.shape == tensors[name].shape
        ]

    def _own(self) -> Mapping[str, Any]:
        """With aliases last, so that a tied tensor goes by the name under which it travels."""
        tensors = self._adapter.tensors()
        return {name: tensors[name] for name in sorted(tensors, key=self._adapter.aliases.__contains__)}

    def _settle(self, role: Path, matches: list[Match]) -> None:
        alike = sum(match.size for match in matches if match.likeness <= Likeness.NEAR)
        unlike = sum(match.size for match in matches if match.likeness is Likeness.UNLIKE)
        if (alike and alike >= unlike) or any(match.held.trained for match in matches):
            self._roles.add(role)
        if role not in self._roles:
            if not (self._joined or unlike):
                for match in matches:
                    self._blank.setdefault(match.held.place.path, []).append(match.name)
            return
        settled: dict[Path, list[tuple[str, int | None]]] = {}
        for match in matches:
            path = match.held.place.path
            certain = match.likeness is Likeness.SAME and not match.guessed
            if path not in self._found or certain:
                settled.setdefault(path, []).append((match.name, match.start))
                (self._guessed.add if match.guessed else self._guessed.discard)(path)
        self._found |= settled

    def _copies(self, views: Mapping[Path, Any], matcher: Matcher) -> list[tuple[Any, str, Any]]:
        weights = set(self._adapter.weights)
        copies = {}  # by memory, which the optimizer may hold under several names
        for path, view in views.items():
            for name, start in self._found.get(path, ()):
                if name in weights and (weight := matcher.floats.get(name)) is not None:
                    copy = view if start is None else view[start : start + size_of(weight)]
                    if size_of(copy) == size_of(weight):
                        copies[self._adapter.operations.extent(copy)] = copy, name, weight
        return list(copies.values())

    def places(self) -> list[Any]:
        """Where copies were found, for a later process: by then they may lie too far off to be recognised."""
        lasting = (path for path in self._found if all(type(step) in (str, int) for step in path))
        return [(path, self._found[path]) for path in lasting]

    def recall(self, places: list[Any]) -> None:
        self._found |= dict(places)
        self._guessed -= dict(places).keys()

    def put_back(self, weights: Mapping[str, Any]) -> None:
        """After `hold`: overwrite these weights, and move their copies with them."""
        operations = self._adapter.operations
        tensors = self._adapter.tensors()
        for name, values in weights.items():
            operations.assign(operations.floats(tensors[name]), values)
        self.follow(afresh=True)

    @property
    def are_moving(self) -> bool:
        return bool(self._moves)

    def hold(self, names: Collection[str]) -> None:
        """These tensors of the model are about to be moved."""
        if not self._found and self._adapter.weights and self._adapter.weights[0] not in names:
            return  # a search in each interval is enough, and with fragments there would be several
        befores: dict[str, Any] = {}
        moves = []
        for copy, name, weight in self.look():
            if name not in names:
                continue
            if name not in befores:
                befores[name] = self._adapter.operations.clone(weight)
            moves.append(_Move(copy, weight, befores[name]))
        self._moves = moves

    @np.errstate(all="ignore")
    def follow(self, afresh: bool) -> None:
        """Move the copies as the model has moved since `hold`. It is safe to repeat from any point.

        `afresh` says that the weights were overwritten, so that a copy's low bits belong to other values.
        """
        operations = self._adapter.operations
        while self._moves:
            move = self._moves[-1]
            if move.moved is None:
                move.moved = operations.moved(move.copy, move.before, move.weight, afresh)
            operations.assign(move.copy, move.moved)
            self._moves.pop()
