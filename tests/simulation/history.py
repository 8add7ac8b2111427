"""What each version of one state must hold: the rules' formulas in float64, over all tensors end to end.

It shares no code with the broker but the codecs' `decode` and the tiles' sizes, which have their own tests.
"""

import math
from dataclasses import dataclass

import numpy as np

from syncline.protocol.codecs import make_codec
from syncline.protocol.messages import Form

from .iso import IsoReference

TOLERANCE = 2e-4  # float32 rounding; deltas are near 1
# The most that a codec drops of a value, as a share of the largest.
_CODEC_ERROR = {"raw": 0, "bf16": 1 / 256, "f16": 1 / 2048, "q16": 1 / 65534, "q8": 1 / 254, "q4": 1 / 14}
_CODEC_ERROR |= {"q2": 1 / 2, "topk": 1 / 254, "n2": 1, "n3": 1}


class Broken(AssertionError):
    """A promise was not kept."""


def require(kept, promise):
    if not kept:
        raise Broken(promise)


def near(values, expected):
    """NaN in `expected` stands for a value that is not known yet."""
    off = np.abs(values - expected) > TOLERANCE * (1 + np.abs(expected) / 10)
    return not off.any() and not np.isnan(values).any()


@dataclass
class Decoded:
    values: np.ndarray
    dense: np.ndarray  # where whole chunks were sent
    absolute: np.ndarray  # where they were values, not changes
    codec: str = ""  # that its pieces name


class History:
    def __init__(self, name, definition):
        self.name, self.specs = name, definition.tensors
        self.definition = definition
        options = definition.options
        self.mode, self.rule, self._settings = options.mode, options.rule.name, options.rule.settings
        self.codec = make_codec(options.codec.name, options.codec.settings)
        sizes = [math.prod(spec.shape) for spec in self.specs]
        self.starts, self.size = np.cumsum([0, *sizes]).tolist(), sum(sizes)
        self.floats = np.repeat([spec.dtype.startswith("float") for spec in self.specs], sizes)
        self.version = -1
        self.weights = {}
        self.remainders = []  # (values, whether they are added) that wait for the next version
        self._round_size = 0
        self._has_had_rows = np.zeros(self.size, bool)
        self._ideal = {}  # version -> what it would be if patches dropped nothing
        self._bits = {}  # version -> what was seen of it first; NaN where nothing was
        self._first_moment, self._second_moment = np.zeros(self.size), np.zeros(self.size)
        self._tiles = [tensor.tile for tensor in definition.layout(1).tensors]
        self._isos = []  # under `iso`: a tensor's place, shape and memory, and where that memory counts

    def flat(self, arrays):
        return np.concatenate([np.ravel(arrays[spec.name]) for spec in self.specs], dtype=float)

    def span(self, name):
        index = [spec.name for spec in self.specs].index(name)
        return slice(self.starts[index], self.starts[index + 1])

    def decode(self, uploads):
        delta = Decoded(np.zeros(self.size), np.zeros(self.size, bool), np.zeros(self.size, bool))
        for upload in uploads:
            offset, whole = 0, np.frombuffer(upload.data, np.uint8)
            for piece in upload.pieces:
                data, offset = whole[offset : offset + piece.size], offset + piece.size
                spec, origin = self.specs[piece.tensor], self.starts[piece.tensor]
                if piece.form is Form.ROWS:
                    width, rows = math.prod(spec.shape[1:]), data[: 8 * piece.rows].view("<i8")
                    places = (rows[:, None] * width + np.arange(width)).ravel()[piece.start : piece.stop]
                    delta.values[origin + places] += data[8 * piece.rows :].view(spec.dtype)
                    continue
                span = slice(origin + piece.start, origin + piece.stop)
                if piece.form is Form.UNCHANGED:
                    values = 0
                elif piece.form is Form.DELTA and self.floats[origin]:
                    delta.codec = piece.codec
                    codec = make_codec(piece.codec) if piece.codec else self.codec
                    codec.decode(data, values := np.empty(piece.stop - piece.start, spec.dtype))
                else:
                    values = data.view(spec.dtype)
                delta.values[span], delta.dense[span] = values, True
                delta.absolute[span] = piece.form is Form.VALUE
        return delta

    def carries(self, delta, meant):
        """Whether a decoded delta is `meant`, within its codec's bound."""
        codec = delta.codec or self.codec.name
        bound = _CODEC_ERROR[codec] * np.abs(meant).max() * (delta.dense & self.floats) + TOLERANCE
        kept = np.abs(delta.values - meant) <= bound
        if codec == "topk":
            kept |= delta.dense & self.floats & (delta.values == 0)
        if codec in ("n2", "n3"):
            kept &= delta.values * np.sign(meant) >= -TOLERANCE
        return kept.all()

    # Versions

    def replace(self, version, values):
        self._isos = []
        self._forget(np.ones(self.size, bool))
        self._add(version, values, 0.0)

    def _forget(self, where):
        self._first_moment[where] = self._second_moment[where] = 0
        if self.rule == "iso":
            for spec, tile in zip(self.specs, self._tiles, strict=True):
                at = self.span(spec.name)
                self._isos.append(
                    (at, spec.shape, IsoReference(spec.shape, **self._settings, tile=tile), where[at])
                )

    def lose(self, where):
        self.remainders = [(values * ~where, added) for values, added in self.remainders]

    def refill(self, version, ancestors, values):
        """`ancestors` has, for each element, the version that it is said to be of, or -1 if it stays."""
        where = ancestors >= 0
        # A patch's rows follow its chunks, so an element that has had rows may be between two versions.
        for at in np.flatnonzero(where & ~self._has_had_rows):
            bits = self.bits(ancestors[at])[at]
            require(values[at] == bits or np.isnan(bits), "a refill is not the version that it names")
        self._forget(where)
        waiting = self.remainders
        self._add(version, np.where(where, values, self._ideal[self.version]), 0.0)
        self.remainders = waiting

    def influence(self, share, count):
        if self.rule in ("median", "trimmed_mean"):
            return math.nan if self._dropped(count) else 1 / count
        return 1.0 if self.rule == "sum" else share

    def _dropped(self, count):
        return (count - 1) // 2 if self.rule == "median" else math.floor(self._settings["trim"] * count)

    def _late_step(self):
        given, late = self._settings, sum(values for values, added in self.remainders if added)
        if self.rule == "iso":
            late = late + np.zeros(self.size)
            step = np.zeros(self.size)
            for at, shape, iso, where in self._isos:
                step[at][where] = iso.amend(late[at].reshape(shape)).ravel()[where]
            return step
        if self.rule == "diloco":
            self._first_moment += late
            return given["lr"] * (1 + given["momentum"]) * late
        if self.rule == "fedadam":
            self._first_moment += (1 - given["beta1"]) * late
            self._second_moment += (1 - given["beta2"]) * late**2
            return given["lr"] * (1 - given["beta1"]) * late / (np.sqrt(self._second_moment) + given["tau"])
        return given.get("lr", 1) * late

    def end(self, version):
        new = self._ideal[self.version] + self._late_step()
        if picked := [values for values, added in self.remainders if not added]:
            table = np.array(picked + [np.zeros(self.size)] * (self._round_size - len(picked)))
            new = new + self._step(table, np.zeros(len(table)), None)
        self._add(version, new, 0.0)

    def require_exact(self, version):
        exact = (
            version == self.version and not self.remainders and near(self.bits(version), self._ideal[version])
        )
        require(exact, f"{self.name} ended without what its codec held back")

    def merge(self, version, deltas, shares, weight, closing):
        old = self._ideal[self.version]
        table = np.array([delta.values for delta in deltas])
        dense = np.array([delta.dense for delta in deltas])
        touched = dense.any(axis=0)
        self._has_had_rows |= ((table != 0) & ~dense).any(axis=0)
        plain = np.array(closing) & (self.rule == "iso")  # they bypass the rule and its memory
        new = old + self._late_step() + (shares * plain) @ table
        new += self._step(table, shares * ~plain, dense[~plain].any(axis=0))
        self._round_size = len(deltas)
        if self.rule == "sum":
            exact = old + table.sum(axis=0)
        else:
            sent = [np.where(d.dense, d.values + old * ~d.absolute, -np.inf) for d in deltas]
            exact = np.where(touched, np.max(sent + [old] * (self.mode == "async"), axis=0), old)
        self._add(version, np.where(self.floats, new, exact), weight)

    def _step(self, table, shares, touched):
        given, mean = self._settings, shares @ table
        m, v = self._first_moment, self._second_moment
        if self.rule in ("sum", "mean"):
            return given["lr"] * (table.sum(axis=0) if self.rule == "sum" else mean)
        if self.rule == "iso":
            step = np.zeros(self.size)
            for at, shape, iso, where in self._isos:
                if touched[at].any():
                    step[at][where] = iso.step(mean[at].reshape(shape)).ravel()[where]
            return step
        if self.rule == "diloco":
            m[touched] = (given["momentum"] * m + mean)[touched]
            return touched * given["lr"] * (mean + given["momentum"] * m)
        if self.rule == "fedadam":
            m[touched] = (given["beta1"] * m + (1 - given["beta1"]) * mean)[touched]
            v[touched] = (given["beta2"] * v + (1 - given["beta2"]) * mean**2)[touched]
            return touched * given["lr"] * m / (np.sqrt(v) + given["tau"])
        if self.rule == "median":
            return np.median(table, axis=0)
        drop = math.floor(given["trim"] * len(table))
        return np.sort(table, axis=0)[drop : len(table) - drop].mean(axis=0)

    def _add(self, version, values, weight):
        self.remainders = []
        self.weights[version] = self.weights.get(self.version, 0.0) + weight
        self.version, self._ideal[version], self._bits[version] = version, values, np.full(self.size, np.nan)

    # Sightings

    def bits(self, version):
        require(version in self._bits, f"version {version} of {self.name} was seen, but never committed")
        return self._bits[version]

    def seen(self, version, where, values):
        bits = self.bits(version)
        same = (bits[where] == values) | np.isnan(bits[where])
        require(same.all(), f"version {version} of {self.name} has two contents")
        bits[where] = values

    def merged(self, version, where, values, remainder):
        right = near(values + remainder, self._ideal[version][where])
        require(right, f"version {version} of {self.name} is not what its deltas add up to")
        self.seen(version, where, values)
