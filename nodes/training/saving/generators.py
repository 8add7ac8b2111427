"""The process's global random generators: Python's, numpy's and PyTorch's."""

import random
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64


def generator_states() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():  # asking would open every GPU otherwise
            states["cuda"] = torch.cuda.get_rng_state_all()
    return states


def set_generators(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    if states["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(states["numpy"])
    if (torch := sys.modules.get("torch")) and "torch" in states:
        with suppress(RuntimeError):  # another release of PyTorch may lay its state out differently
            torch.set_rng_state(states["torch"])
            torch.cuda.set_rng_state_all(states.get("cuda", [])[: torch.cuda.device_count()])


def branch_generators(salt: float) -> None:
    """Leave each generator's sequence for one that depends on it and on `salt`."""

    def seed(drawn: object) -> int:
        return xxh3_64(ascii((drawn, salt)).encode()).intdigest() % 2**32

    random.seed(seed(random.random()))
    np.random.seed(seed(np.random.random()))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed(torch.rand(2, dtype=torch.float64, device="cpu").tolist()))
