"""What goes into a folder that `from_pretrained` loads."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ...nodes.adapters.bridge import fingerprint_of
from ...nodes.snapshot import Snapshot
from ...protocol.errors import MismatchError, StorageError, UsageError
from ...protocol.layout import DTYPES, Array, TensorSpec
from ...protocol.pretrained import Pretrained

_AS_A_FILE = "Give -o the name of a file, and load that into the model with load_state_dict(strict=False)."


class FolderContents(NamedTuple):
    weights_file: str
    tensors: dict[str, Array]
    texts: dict[str, str]  # by file


def contents_of(snapshot: Snapshot, state: str, folder: Path, base: Path | None) -> FolderContents:
    pretrained = _pretrained(snapshot, state)
    is_adapter = bool(pretrained.adapter_config)
    # from_pretrained puts any adapter that it finds on any model that it finds.
    if (other := folder / ("config.json" if is_adapter else "adapter_config.json")).exists():
        kind = "an adapter" if is_adapter else "a whole model"
        raise UsageError(
            f"State {state!r} is {kind}, which cannot lie beside {other}. Give -o another folder."
        )
    tensors = {on_disk: snapshot[name] for on_disk, name in pretrained.tensors.items()}
    if frozen := pretrained.frozen:
        if base is None:
            raise UsageError(
                f"{len(frozen)} of the model's tensors, such as {min(frozen)!r}, were frozen, so state "
                f"{state!r} lacks them. Give --base the folder that the workers loaded them from."
            )
        fingerprints = snapshot._definition.frozen if snapshot._definition else None
        tensors |= _from_base(frozen, fingerprints or {}, base)
    _mention_the_rest(snapshot, pretrained)
    texts = {
        "generation_config.json": pretrained.generation_config,
        "config.json": pretrained.config,
        "adapter_config.json": pretrained.adapter_config,
    }
    weights_file = "adapter_model.safetensors" if is_adapter else "model.safetensors"
    return FolderContents(weights_file, tensors, {file: text for file, text in texts.items() if text})


def _pretrained(snapshot: Snapshot, state: str) -> Pretrained:
    if not (snapshot._definition and snapshot._definition.pretrained):
        raise UsageError(
            f"State {state!r} has no config, so it cannot be a folder for from_pretrained. It was not begun "
            f"by join() with a transformers or PEFT model, or was by an older syncline. {_AS_A_FILE}"
        )
    try:
        pretrained = msgspec.msgpack.decode(snapshot._definition.pretrained, type=Pretrained)
    except (msgspec.MsgspecError, ValueError) as error:
        pretrained = Pretrained(obstacle=f"its description cannot be read ({error})")
    obstacle = pretrained.obstacle
    if missing := set(pretrained.tensors.values()) - snapshot.keys():
        obstacle = f"it lacks {min(missing)!r}"
    if obstacle:
        raise UsageError(f"State {state!r} cannot be a folder for from_pretrained: {obstacle}. {_AS_A_FILE}")
    return pretrained


def _mention_the_rest(snapshot: Snapshot, pretrained: Pretrained) -> None:
    aliases = snapshot._definition.aliases if snapshot._definition else {}
    written = {aliases.get(name, name) for name in pretrained.tensors.values()}
    if rest := snapshot.keys() - aliases.keys() - written:
        text = (
            "from_pretrained has no place for %d of the state's tensors, such as %r. A file would hold them."
        )
        logging.getLogger("syncline").warning(text, len(rest), min(rest))


def _from_base(
    frozen: Mapping[str, TensorSpec], fingerprints: Mapping[str, str], base: Path
) -> dict[str, Array]:
    """Loading may have renamed and cast them, so where `join` took a fingerprint, that decides."""
    try:
        with ExitStack() as stack:
            files = [
                stack.enter_context(safe_open(path, "np")) for path in sorted(base.glob("*.safetensors"))
            ]
            tensors = BaseTensors(base, files)
            return {
                name: tensors.find(name, spec, fingerprints.get(spec.name)) for name, spec in frozen.items()
            }
    except (OSError, SafetensorError, TypeError) as error:
        raise StorageError(f"Cannot read the model in {base}: {error}.") from None


class BaseTensors:
    def __init__(self, folder: Path, files: list[Any]) -> None:
        self._folder = folder
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}
        self._fingerprint = cache(lambda name, dtype: fingerprint_of(self._read(name, dtype)))

    def find(self, name: str, spec: TensorSpec, fingerprint: str | None) -> Array:
        if spec.dtype in DTYPES:
            for candidate in self._candidates(name, spec, is_any_name_good=bool(fingerprint)):
                if fingerprint in (None, self._fingerprint(candidate, spec.dtype)):
                    return self._read(candidate, spec.dtype)
        raise MismatchError(
            f"{self._folder} does not have the frozen {name!r}, of {spec}, that the workers trained with. "
            "Give --base the folder that they loaded, or one that their model was saved to."
        )

    def _candidates(self, name: str, spec: TensorSpec, is_any_name_good: bool) -> Iterator[str]:
        """The likeliest first. A model with a head has a prefix that one without lacks."""
        alike = [each for each, shape in self._shapes.items() if shape == spec.shape]
        yield from (each for each in alike if each == name)
        yield from (
            each for each in alike if each == name.partition(".")[2] or each.partition(".")[2] == name
        )
        yield from alike if is_any_name_good else ()

    def _read(self, name: str, dtype: str) -> Array:
        return np.asarray(self._files[name].get_tensor(name), DTYPES[dtype])
