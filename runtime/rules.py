"""How a round's deltas become one step. docs/rules-and-codecs.md has the formulas.

The ranges of the settings keep a step below 2^103 for deltas within 1e18. Adding less than that to a
finite float32 never overflows, however many rounds do it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BufferedRandom
from typing import ClassVar

import numpy as np

from ..protocol.codecs import Codec, Raw, Terms
from ..protocol.errors import StorageError, UsageError
from ..protocol.kernels import forms
from ..protocol.kernels.singular import evened
from ..protocol.layout import MAX_MAGNITUDE
from ..protocol.scratch import Array, scratch
from ..protocol.settings import check_setting, make

_LR_RANGE = 1e-30, 1000
_DECAY_RANGE = 0, 0.99999
_TABLE_BYTES = 16 << 20
_RAW = Raw()


@dataclass(frozen=True)
class Rule(ABC):
    name: ClassVar[str]
    slots: ClassVar[int] = 0  # arrays of memory per parameter, starting at zero
    linear: ClassVar[bool] = False  # deltas can be applied one by one, as async mode and Rows need

    def coefficient(self, share: float) -> float:
        """What a linear rule multiplies one delta by."""
        raise UsageError(f"{self.name} needs a whole round of dense deltas. Use sum or mean.")

    @abstractmethod
    def step(self, codec: Codec, deltas: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        """Add the round's step to `change`.

        `deltas` gives each encoded chunk with its share of the round's weight. The round has `count`
        deltas; those that left this tensor out are not given, and count as zeros.
        """

    def _influence(self, share: float, count: int) -> float | None:
        """What a delta counts for in its round; None if the rule picks values and does not weigh them."""
        return share

    def _amend(self, late: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        """Add raw, weighted remainders that belong to earlier rounds. The memory takes no further step."""
        self.step(_RAW, late, count, [np.zeros_like(slot) for slot in slots], change)


@dataclass(frozen=True)
class _Linear(Rule):
    linear = True
    lr: float = 1.0

    def __post_init__(self) -> None:
        check_setting(self, "lr", *_LR_RANGE)

    def step(self, codec: Codec, deltas: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        if count == 1:
            for data, share in deltas:
                codec.add(data, change, self.coefficient(share))
        else:
            # The step is formed first, so that a large state rounds it only once.
            codec.add_sum(self._weighted(deltas), count, change, self.lr)

    def _weighted(self, deltas: Terms) -> Terms:
        return deltas


@dataclass(frozen=True)
class Sum(_Linear):
    """Adds `lr` times every delta, whatever its weight."""

    name = "sum"

    def coefficient(self, share: float) -> float:
        return self.lr

    def _influence(self, share: float, count: int) -> float:
        return 1.0

    def _weighted(self, deltas: Terms) -> Terms:
        return ((data, 1.0) for data, _ in deltas)


@dataclass(frozen=True)
class Mean(_Linear):
    """Adds `lr` times the weighted mean of the deltas."""

    name = "mean"

    def coefficient(self, share: float) -> float:
        return self.lr * share


@dataclass(frozen=True)
class _Nesterov(Rule):
    slots = 1
    lr: float
    momentum: float

    def __post_init__(self) -> None:
        check_setting(self, "lr", *_LR_RANGE)
        check_setting(self, "momentum", *_DECAY_RANGE)

    def step(self, codec: Codec, deltas: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        mean = codec.sum(deltas, change)
        forms[change.itemsize].nesterov(mean, slots[0], change, self.lr, self.momentum)

    def _amend(self, late: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        velocity = np.zeros_like(change)
        self.step(_RAW, late, count, [velocity], change)
        np.add(slots[0], velocity, out=slots[0])


@dataclass(frozen=True)
class DiLoCo(_Nesterov):
    """Nesterov momentum on the weighted mean."""

    name = "diloco"
    lr: float = 0.7
    momentum: float = 0.9


@dataclass(frozen=True)
class Iso(_Nesterov):
    """Nesterov momentum that warms up, with the singular values of each matrix's step evened out.

    `step` is a vector's, at full momentum. `in_round` adds the warm-up, and `add_matrix_step` is a matrix's.
    """

    name = "iso"
    lr: float = 1.0
    momentum: float = 0.7


@dataclass(frozen=True)
class FedAdam(Rule):
    """Adam on the weighted mean, without bias correction."""

    name = "fedadam"
    slots = 2
    lr: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        check_setting(self, "lr", *_LR_RANGE)
        check_setting(self, "beta1", *_DECAY_RANGE)
        check_setting(self, "beta2", *_DECAY_RANGE)
        check_setting(self, "tau", 1e-9, 1e18)

    def step(self, codec: Codec, deltas: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        mean = codec.sum(deltas, change)
        forms[change.itemsize].adam(
            mean, slots[0], slots[1], change, self.lr, self.beta1, self.beta2, self.tau
        )

    def _amend(self, late: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        # With a blank second moment, every remainder would be scaled up to a full step.
        first, second = slots
        mean = _RAW.sum(late, change).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        step = (1 - self.beta1) * mean
        first += step
        second += (1 - self.beta2) * (mean * mean)
        change += self.lr * (step / (np.sqrt(second) + self.tau))


@dataclass(frozen=True)
class _Middle(Rule):
    """Adds the mean of each coordinate's middle values, whatever the weights."""

    @abstractmethod
    def _dropped(self, count: int) -> int:
        """How many of `count` values are left out at either end."""

    def step(self, codec: Codec, deltas: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        table = scratch("table", count * len(change), change.dtype).reshape(count, -1)
        given = 0
        for given, (data, _) in enumerate(deltas, 1):
            codec.decode(data, table[given - 1])
        table[given:] = 0
        forms[change.itemsize].add_middle(table, self._dropped(count), change)

    def _influence(self, share: float, count: int) -> float | None:
        return None if self._dropped(count) else 1 / count

    def _amend(self, late: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
        _RAW.add_sum(late, count, change, 1.0)


@dataclass(frozen=True)
class Median(_Middle):
    """Adds the median of each coordinate, whatever the weights."""

    name = "median"

    def _dropped(self, count: int) -> int:
        return (count - 1) // 2


@dataclass(frozen=True)
class TrimmedMean(_Middle):
    """Adds the mean of each coordinate without the share `trim` at either end, whatever the weights."""

    name = "trimmed_mean"
    trim: float = 0.2

    def __post_init__(self) -> None:
        check_setting(self, "trim", 0, 0.4999)

    def _dropped(self, count: int) -> int:
        return math.floor(self.trim * count + 1e-9)  # 0.29 * 100 is just under 29


def add_step(
    rule: Rule,
    codec: Codec,
    deltas: Terms,
    count: int,
    slots: Sequence[Array],
    change: Array,
    temporary_file: Callable[[], BufferedRandom],
) -> None:
    """`rule.step`, in memory that does not grow with the number of deltas."""
    sorts = type(rule).step is _Middle.step  # a user's subclass may have a step of its own
    if not (isinstance(rule, _Middle) and sorts and count * change.nbytes > _TABLE_BYTES):
        return rule.step(codec, deltas, count, slots, change)
    try:
        with temporary_file() as file:
            _add_middle_through(file, codec, deltas, count, rule._dropped(count), change)
    except OSError as error:
        raise StorageError(
            f"Sorting {count} deltas needs {count * change.nbytes:,} bytes of temporary file: {error}. "
            "Free some space, or point TMPDIR elsewhere."
        ) from error


def in_round(rule: Iso, number: int) -> Iso:
    """The rule with the momentum of a tensor's round of this number. The first has none."""
    warm = max(0, number - 1) / (number + 2)
    return replace(rule, momentum=warm) if warm < rule.momentum else rule


def add_matrix_step(
    rule: Iso, number: int, tile_columns: int, mean: Array, velocity: Array, change: Array
) -> None:
    """Step one band. A row whose mean is all zeros sits the round out, and keeps its momentum."""
    beta = in_round(rule, number).momentum
    mix = beta / rule.momentum if rule.momentum else float(number > 1)
    # F would make a full step of whatever momentum such a row has left, for many rounds.
    touched = mean.any(axis=1, keepdims=True)
    factors = np.where(touched, beta, 1.0).astype(mean.dtype)
    velocity *= factors
    velocity += mean
    factors *= touched
    for start in range(0, mean.shape[1], tile_columns):
        tile = np.s_[:, start : start + tile_columns]
        step = scratch("tile", mean[tile].size, mean.dtype).reshape(len(mean), -1)
        np.multiply(velocity[tile], factors, step)
        step += mean[tile]
        total = evened(step, rule.lr * mix) if mix else 0.0
        if mix < 1:
            step *= rule.lr * (1 - mix)
            total += step
        change[tile] += total


def influence(rule: Rule, share: float, count: int) -> float | None:
    return rule._influence(share, count)


def add_remainders(rule: Rule, late: Terms, count: int, slots: Sequence[Array], change: Array) -> None:
    rule._amend(late, count, slots, change)


def _add_middle_through(
    file: BufferedRandom, codec: Codec, deltas: Terms, count: int, drop: int, change: Array
) -> None:
    """An exact median needs every value at once, so a big round is sorted a stripe of columns at a time."""
    decoded = scratch("round", len(change), change.dtype)
    width = max(1, _TABLE_BYTES // (count * change.itemsize))
    for data, _ in deltas:
        codec.decode(data, decoded)
        file.write(decoded.data)
    given = file.tell() // change.nbytes
    for start in range(0, len(change), width):
        stripe = change[start : start + width]
        table = scratch("table", count * len(stripe), change.dtype).reshape(count, -1)
        for row in range(given):
            file.seek(row * change.nbytes + start * change.itemsize)
            file.readinto(table[row].data)
        table[given:] = 0
        forms[change.itemsize].add_middle(table, drop, stripe)


RULES: dict[str, type[Rule]] = {
    "sum": Sum,
    "mean": Mean,
    "diloco": DiLoCo,
    "iso": Iso,
    "fedadam": FedAdam,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}


def make_rule(name: str, settings: Mapping[str, float] = {}) -> Rule:
    return make("rule", RULES, name, settings)
