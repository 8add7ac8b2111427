"""Finds a worker's saved state, and loads what fits of it. It raises nothing and overwrites no file."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ....protocol.errors import StorageError
from .file import DamagedError, RankFolder, read_saved
from .kept import Entry, KeptObject, KeptOptimizer

log = logging.getLogger("syncline")


class Saved(msgspec.Struct):
    """What a file holds."""

    version: int
    samples: float  # that version's, and this worker's later ones
    phase: int  # steps into the interval
    objects: dict[str, Entry]
    generators: dict[str, Any]
    weights: dict[str, Any]  # those that an optimizer has copies of
    copies: list[Any]  # where it has them


class SavedFile(NamedTuple):
    path: Path
    saved: Saved
    misfits: dict[str, str]  # by the object's name


def find_saved(
    folder: RankFolder, objects: list[KeptObject], device: Any, was_rolled_back: Callable[[int], bool]
) -> SavedFile | None:
    """The newest file that fits the optimizers, or else the newest. If there is none, it says why."""
    newest = None
    has_spoken = False
    for path in folder.files():
        saved = _read(path, device)
        if saved and was_rolled_back(saved.version):
            log.warning(
                "This worker's saved state is of version %d, from before a rollback. So %s afresh.",
                saved.version,
                _subject(objects, "start"),
            )
            saved = None
        if saved is None:
            has_spoken = True
            continue
        misfits = {kept.name: reason for kept in objects if (reason := _misfit(kept, saved))}
        found = SavedFile(path, saved, misfits)
        if not any(isinstance(kept, KeptOptimizer) and kept.name in misfits for kept in objects):
            return found
        newest = newest or found
    if not (newest or has_spoken):
        log.warning(
            "This worker has no saved state in %s, since it is new or was on another host. So %s afresh.",
            folder.path,
            _subject(objects, "start"),
        )
    return newest


def _read(path: Path, device: Any) -> Saved | None:
    try:
        return msgspec.convert(read_saved(path, device), Saved)
    except (DamagedError, msgspec.ValidationError) as error:
        problem = f"is damaged: {error}"
    except (OSError, StorageError, ImportError, RuntimeError) as error:
        problem = f"cannot be read: {getattr(error, 'strerror', None) or error}"
    aside = path.with_suffix(".unused")
    with suppress(OSError):
        path = path.replace(aside)
    log.warning(
        "This worker's saved state %s. It is kept as %s, and what it held starts afresh. "
        "The model is not affected.",
        problem,
        path,
    )
    return None


def _misfit(kept: KeptObject, saved: Saved) -> str | None:
    return kept.misfit(saved.objects[kept.name]) if kept.name in saved.objects else "is missing"


def _subject(objects: list[KeptObject], verb: str) -> str:
    return f"{' and '.join(kept.name for kept in objects)} {verb}{'s' * (len(objects) == 1)}"


def _optimizers(objects: list[KeptObject], found: SavedFile) -> list[tuple[KeptOptimizer, Entry]]:
    fitting = (kept for kept in objects if kept.name not in found.misfits)
    return [(kept, found.saved.objects[kept.name]) for kept in fitting if isinstance(kept, KeptOptimizer)]


def script_has_loaded_its_own(objects: list[KeptObject], found: SavedFile) -> bool:
    return any(kept.was_loaded_by_script(entry) for kept, entry in _optimizers(objects, found))


def load_objects(objects: list[KeptObject], found: SavedFile) -> list[KeptObject]:
    """Returns those that were restored. Optimizers come first, since a scheduler may set their rate."""
    # After a start from a checkpoint, what differs now is not a setting that the script has changed.
    changed: list[str] | None = [] if all(k.began_alike(e) for k, e in _optimizers(objects, found)) else None
    restored: list[KeptObject] = []
    for kept in objects:
        reason = found.misfits.get(kept.name) or _load(kept, found.saved.objects[kept.name], changed)
        if reason:
            text = "The saved state of %s %s, so it starts afresh. The model is not affected. The file is %s."
            log.warning(text, kept.name, reason, found.path)
        else:
            restored.append(kept)
    if restored:
        names = " and ".join(kept.name for kept in restored)
        log.info("restored %s, as saved at version %d", names, found.saved.version)
    if changed:
        names = ", ".join(dict.fromkeys(changed))
        log.warning("The script has changed %s since the state was saved. Its new values hold.", names)
    return restored


def _load(kept: KeptObject, entry: Entry, changed: list[str] | None) -> str | None:
    before = kept.thing.state_dict()
    try:
        kept.restore(entry, changed)
    except Exception as error:  # it is the script's own code
        with suppress(Exception):
            kept.thing.load_state_dict(before)
        return f"cannot be loaded ({type(error).__name__}: {error})"
    return None
