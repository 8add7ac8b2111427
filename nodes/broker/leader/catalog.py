"""The leader's states: finding one, creating one, and whether it is what a worker expects."""

import logging
from collections.abc import Callable

from msgspec import UNSET, structs

from ....protocol import messages as m
from ....protocol.errors import LimitError, MismatchError, ProtocolError, UsageError
from ....protocol.layout import Layout, require_same
from ....runtime import options
from ....runtime.host import Host
from ....runtime.limits import Limits, enforce
from ....runtime.rules import Iso
from ..footprint import Footprint, require_room
from ..shard.merge import Span
from .log import Log
from .rounds import listed
from .state import LedState

logger = logging.getLogger("syncline")


class Catalog:
    """Owns one `LedState` for each state in the leader's ledger.

    A state is *unborn* until its first values are committed. If its creator leaves before then, it is
    discarded. Every restart would fail on a state that does not fit, so none is logged that is known not to.
    """

    def __init__(
        self,
        host: Host,
        log: Log,
        limits: Limits,
        room: Callable[[], m.MemoryForStates | None],
        lead: Callable[[int], LedState],
    ) -> None:
        self._room = room
        self._host = host
        self._log = log
        self._limits = limits
        self._lead = lead
        self.by_name: dict[str, LedState] = {}
        self.by_key: dict[int, LedState] = {}
        self._footprints: dict[int, list[Footprint]] = {}  # by key, and then by shard
        for key in log.ledger.states:
            self._add(key)

    def _add(self, key: int) -> LedState:
        state = self._lead(key)
        self.by_name[state.record.name] = state
        self.by_key[key] = state
        self._footprints[key] = self._footprints_of(state.layout, state.settings)
        return state

    def _footprints_of(self, layout: Layout, settings: options.Settings) -> list[Footprint]:
        return [Footprint.of(layout, shard, settings) for shard in range(self._log.ledger.shards)]

    def discard_if_abandoned(self, state: LedState) -> None:
        """A member that is not connected may still come back, as after the leader's restart."""
        record = state.record
        if record.version == m.NO_VERSION and not record.members and not state.roster.has_creator:
            self._discard(state)

    def _discard(self, state: LedState) -> None:
        if self.by_key.pop(state.key, None):
            del self.by_name[state.record.name]
            del self._footprints[state.key]
            self._log.append(m.Discard(state.key))

    def vet(self, request: m.Vet) -> None:
        """Raise what opening would, as things stand."""
        state = self._find(request.name)
        if state and state.record.version != m.NO_VERSION and not request.fresh:
            _require_expected(state, request, but_for_tuning=not state.roster.workers)
        elif state:  # another creator's options may be the ones that count
            self._check_size(request.definition, new=False)
        else:
            self._settings_if_it_fits(request.name, request.definition, request.options)

    def _find(self, name: str) -> LedState | None:
        enforce(self._limits, "name_length", "The length of the state's name", len(name))
        return self.by_name.get(name)

    def require(self, name: str) -> LedState:
        if (state := self._find(name)) and state.record.version != m.NO_VERSION:
            return state
        raise self._unknown(name)

    def _unknown(self, name: str) -> UsageError:
        known = ", ".join(repr(name) for name in list(self.by_name)[:8]) or "none"
        return UsageError(f"The broker has no state {name!r}. It has: {known}.")

    def find_or_create(self, request: m.Open, hello: m.Hello, repeated: bool) -> LedState | None:
        """None while the state is still to be made by somebody else, a shard has never joined, or it is
        too early to tell whether the state has workers.

        `repeated` if this open was served."""
        name = request.name
        state = self._find(name)
        if state and state.record.version != m.NO_VERSION and _would_alter(state, request, hello):
            return self._alter(state, request, hello)
        if state and (state.record.version != m.NO_VERSION or repeated):
            _require_expected(state, request)
            return state
        if not request.wait:
            raise self._unknown(name)
        if request.definition is None or request.role == "observer" or (state and state.roster.has_creator):
            return None
        if len(self._log.ledger.stores) < self._log.ledger.shards:
            return None
        return self._create(name, request.definition, request.options)

    def _alter(self, state: LedState, request: m.Open, hello: m.Hello) -> LedState | None:
        """Start it afresh, or change its rule or codec. Neither is done to a state that has workers."""
        record = state.record
        if workers := state.roster.workers:
            if request.fresh and record.version > 0:
                names = listed(sorted(worker.peer.hello.name for worker in workers))
                raise UsageError(
                    f"State {record.name!r} cannot start afresh while it has workers: {names}. Close their "
                    "runs, or leave out fresh=True to join them, or use another state name."
                )
            _require_expected(state, request)
            return state
        if not request.fresh:
            _require_expected(state, request, but_for_tuning=True)
        if state.roster.may_have_workers_away(hello):
            return None
        if request.fresh and request.definition:
            fresh = self._create(record.name, request.definition, request.options)
            logger.warning("State %r starts afresh. It was at version %d.", record.name, record.version)
            return fresh
        if record.hollow:
            return None
        self._retune(state, request.options)
        return state

    def _retune(self, state: LedState, wanted: m.Options) -> None:
        record = state.record
        settings = self._settings_if_it_fits(record.name, record.definition, wanted)
        definition = _settled(record.definition, settings)
        layout = definition.layout(self._log.ledger.shards)
        if layout.spans != state.layout.spans:
            raise MismatchError(
                f"State {record.name!r} is dealt over its shards in a way that the rule iso cannot use. To "
                "change to iso, resume the run once with --shards 1. Later it can have any number again."
            )
        before = state.settings
        state.retune(m.Retune(state.key, definition.options, definition.tiled))
        self._footprints[state.key] = self._footprints_of(layout, settings)
        logger.warning("State %r %s", record.name, _change_in_words(before, settings))

    def _create(self, name: str, definition: m.Definition, wanted: m.Options) -> LedState:
        settings = self._settings_if_it_fits(name, definition, wanted)
        definition = _settled(definition, settings)
        try:
            # For a system that does not state its limits. Nothing is touched, so this takes no time.
            Span(0, definition.layout(self._log.ledger.shards), 0, settings, self._host)
        except MemoryError:
            raise LimitError(f"The broker lacks the memory for state {name!r}. Use more shards.") from None
        if earlier := self.by_name.get(name):
            self._discard(earlier)
        key = self._host.random_id()
        self._log.append(m.Create(key, name, definition))
        return self._add(key)

    def _settings_if_it_fits(
        self, name: str, definition: m.Definition, wanted: m.Options
    ) -> options.Settings:
        settings = options.resolve(definition.options, wanted)
        unborn = self.by_name.get(name)
        self._check_size(definition, new=unborn is None)
        log = self._log
        new = self._footprints_of(_settled(definition, settings).layout(log.ledger.shards), settings)
        others = [each for key, each in self._footprints.items() if self.by_key[key] is not unborn]
        places = {0: ("the broker", self._room())}
        places |= {index: (f"shard {index} at {f.address}", f.room) for index, f in log.followers.items()}
        for shard, (place, room) in places.items():
            if room:
                beside = [each[shard] for each in others]
                require_room(name, new[shard], beside, room, self._limits, log.durable, place)
        return settings

    def _check_size(self, definition: m.Definition, new: bool) -> None:
        limits = self._limits
        names = [spec.name for spec in definition.tensors]
        enforce(limits, "states", "The number of states", len(self.by_name) + new)
        enforce(limits, "tensors", "The number of tensors", len(names))
        enforce(limits, "name_length", "The length of a tensor's name", max(map(len, names), default=0))
        if len(set(names)) != len(names) or not set(definition.aliases.values()) <= set(names):
            raise ProtocolError("A state's tensors must have distinct names, and aliases must point at them.")
        enforce(limits, "state_bytes", "The state's size in bytes", Layout.bytes_of(definition.tensors))

    def look(self, look: m.Look) -> m.Versions:
        names = [name for name in self.by_name if name.startswith(look.name)] if look.prefix else [look.name]
        found = [self.by_name[name] for name in names if name in self.by_name]
        ended = not look.prefix and any(state.ended for state in found)
        return m.Versions(look.request, {state.record.name: state.record.version for state in found}, ended)


def _settled(definition: m.Definition, settings: options.Settings) -> m.Definition:
    """As the log will hold it."""
    tiled = definition.tiled or isinstance(settings.rule, Iso)
    return structs.replace(definition, options=options.frozen(settings), tiled=tiled)


def _would_alter(state: LedState, request: m.Open, hello: m.Hello) -> bool:
    """A launcher's workers are one run, so none undoes what an earlier one began."""
    if (
        request.role != "worker"
        or request.sender in state.record.receipts
        or state.roster.is_of_this_run(hello)
    ):
        return False
    asked = options.resolve(m.Options(request.options.rule, request.options.codec))
    differs = (
        getattr(request.options, name) is not UNSET and getattr(asked, name) != getattr(state.settings, name)
        for name in ("rule", "codec")
    )
    return (request.fresh and request.definition is not None) or any(differs)


def _change_in_words(old: options.Settings, new: options.Settings) -> str:
    pairs = {"rule": (old.rule, new.rule), "codec": (old.codec, new.codec)}
    changes = [
        f"{name} {options.describe(now)} in place of {options.describe(before)}"
        for name, (before, now) in pairs.items()
        if before != now
    ]
    memory = (
        " The new rule starts with no memory." if old.rule.name != new.rule.name and new.rule.slots else ""
    )
    return f"now has {' and '.join(changes)}. It keeps its weights and samples.{memory}"


def _require_expected(state: LedState, request: m.Open | m.Vet, but_for_tuning: bool = False) -> None:
    name = request.name
    theirs = state.record.definition
    if ours := request.definition:
        require_same(name, {t.name: t for t in theirs.tensors}, {t.name: t for t in ours.tensors})
        if ours.frozen is not None and theirs.frozen is not None:
            require_same(name, _frozen(theirs.frozen), _frozen(ours.frozen))
    asked = structs.replace(request.options, rule=UNSET, codec=UNSET) if but_for_tuning else request.options
    options.require_same(name, state.settings, asked)


def _frozen(fingerprints: dict[str, str]) -> dict[str, str]:
    return {name: f"a frozen tensor with fingerprint {text}" for name, text in fingerprints.items()}
