"""The state of Lightning's early stopping, checkpoints and plateau schedulers, as another host can use it."""

import os
from collections.abc import Callable
from typing import Any

import torch

from .schedules import plateau_state, set_plateau_state

_FOLDER = "\0"  # stands for a checkpoint's, which is each host's own
_TENSOR = "\0tensor"


class LightningDecisions:
    def __init__(self, trainer: Any, callbacks: Any) -> None:
        kinds = (callbacks.EarlyStopping, callbacks.ModelCheckpoint)
        self._callbacks = {each.state_key: each for each in trainer.callbacks if isinstance(each, kinds)}
        self._plateaus = [each.scheduler for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]

    def decisions(self) -> dict[str, Any]:
        states = {key: _packed(each.state_dict(), _folder(each)) for key, each in self._callbacks.items()}
        return {"callbacks": states, "plateaus": list(map(plateau_state, self._plateaus))}

    def is_out_of_patience(self) -> bool:
        stoppers = [each for each in self._callbacks.values() if hasattr(each, "patience")]
        return any(each.wait_count >= each.patience for each in stoppers)

    def adopt(self, decisions: dict[str, Any]) -> None:
        for key in self._callbacks.keys() & decisions["callbacks"].keys():
            callback = self._callbacks[key]
            state = _unpacked(decisions["callbacks"][key], _folder(callback))
            if "patience" in state:  # a setting, which a resumed script may have changed
                state["patience"] = callback.patience
            callback.load_state_dict(state)
        for scheduler, state in zip(self._plateaus, decisions["plateaus"], strict=False):
            set_plateau_state(scheduler, state)


def _folder(callback: Any) -> str:
    return str(getattr(callback, "dirpath", None) or _FOLDER)


def _packed(state: Any, folder: str) -> Any:
    def pack(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return {_TENSOR: leaf.item()}
        leaf = os.fspath(leaf) if isinstance(leaf, os.PathLike) else leaf
        is_path = isinstance(leaf, str) and leaf.startswith(folder)
        return _FOLDER + leaf.removeprefix(folder).replace(os.sep, "/") if is_path else leaf

    return _mapped(state, pack)


def _unpacked(state: Any, folder: str) -> Any:
    def unpack(leaf: Any) -> Any:
        if isinstance(leaf, dict):
            return torch.tensor(leaf[_TENSOR])
        is_path = isinstance(leaf, str) and leaf.startswith(_FOLDER)
        return folder + leaf.removeprefix(_FOLDER).replace("/", os.sep) if is_path else leaf

    return _mapped(state, unpack)


def _mapped(state: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict) and _TENSOR not in state:
        return {change(key): _mapped(value, change) for key, value in state.items()}
    return change(state)
