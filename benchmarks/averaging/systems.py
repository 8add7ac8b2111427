"""The systems compared: how each is installed and started, what it should send, and how wrong it may be."""

import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from syncline.protocol.codecs import CODECS, make_codec

from .process import BenchmarkError

ROOT = Path(__file__).resolve().parents[2]
# Under numpy 2.4, hivemind silently averages only a part of each tensor.
REQUIREMENTS = {
    "hivemind": ["hivemind==1.1.12", "numpy==2.2.*", "torch==2.13.0"],
    "flower": ["flwr==1.42.0"],
}
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "GRPC_VERBOSITY": "NONE",
    "HIVEMIND_LOGLEVEL": "ERROR",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling a peer at each start would take longer than its rounds
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
WORKERS = {
    "gloo": ["averaging.gloo_worker"],
    "hivemind": ["averaging.hivemind_worker"],
    "flower": ["averaging.flower_member", "worker"],
    "syncline": ["averaging.syncline_member", "worker"],
}
SERVERS = {
    "flower": ["averaging.flower_member", "server"],
    "syncline": ["averaging.syncline_member", "broker"],
}
# A codec's largest error, as a share of the largest magnitude that it is given. topk, n2 and n3 promise
# none; with these deltas, what they hold back stays under 2, 1 and 2/3, which is what their shares amount to.
CODEC_ERRORS = {"raw": 0, "bf16": 2**-8, "f16": 2**-11, "topk": 2 / 3, "n2": 1 / 2, "n3": 2 / 5} | {
    f"q{bits}": 1 / (2**bits - 2) for bits in (16, 8, 4, 2)
}
# Under patches so coarse, a wrong delta would pass that bound. It shows in the broker's remainder, whose
# root mean square stays under this share of the mean delta's.
REMAINDER_SHARES = {"n2": 0.6, "n3": 0.3}


@dataclass(frozen=True)
class System:
    family: str
    codec: str
    label: str

    def compression(self):
        """Bytes on the wire for each byte of float32: (to the reducer, back from it)."""
        if self.family != "syncline":
            return ({"raw": 1, "bf16": 1 / 2, "8-bit": 1 / 4}[self.codec],) * 2
        codec, count = make_codec(self.codec), 131_072
        return tuple(c.size(count, np.dtype(np.float32)) / (4 * count) for c in (codec, codec.patch_codec))

    def tolerances(self, hosts, rounds):
        """For deltas within ±1: the largest error on a worker, and in the mean of all workers' arrays."""
        rounding = 2e-6 * (rounds + hosts)
        if self.family != "syncline":
            # hivemind rounds twice, each time to 256 levels over six standard deviations.
            error = {"raw": 0, "bf16": (hosts + 2) * 2**-9, "8-bit": 0.05}[self.codec] + rounding
            return error, error
        # A remainder r is encoded again with the next delta, so r <= e(1 + r). The workers' remainders are
        # in their arrays, so the mean of those lacks only the broker's.
        up, down = (CODEC_ERRORS[name] for name in (self.codec, make_codec(self.codec).patch_codec.name))
        on_worker = up / (1 - up)
        on_broker = down / (1 - down) * (1 + on_worker)
        return on_worker + on_broker + rounding, on_broker + rounding

    def typical_tolerance(self, hosts):
        """For the root mean square of the error in the mean of all workers' arrays."""
        return REMAINDER_SHARES.get(self.codec, math.inf) / math.sqrt(3 * hosts)


SYSTEMS = {
    "gloo": System("gloo", "raw", "gloo float32"),
    "gloo-bf16": System("gloo", "bf16", "gloo bf16"),
    "hivemind": System("hivemind", "8-bit", "hivemind 8-bit"),
    "flower": System("flower", "raw", "Flower"),
} | {codec: System("syncline", codec, f"syncline {codec}") for codec in CODECS}


def checkout_of(python):
    """The checkout whose syncline an interpreter imports."""
    try:
        found = subprocess.run(
            [python, "-P", "-c", "import syncline.protocol as p; print(*p.__path__)"],
            capture_output=True,
            text=True,
        )
    except OSError as error:
        raise BenchmarkError(f"Cannot run {python}: {error.strerror}.") from None
    checkout = Path(found.stdout.strip()).parent
    if found.returncode or not (checkout / "benchmarks/averaging").is_dir():
        raise BenchmarkError(f"{python} has no checkout of syncline. Install one with `pip install -e`.")
    return checkout


def python_for(family):
    """The interpreter for a system. hivemind and Flower pin libraries, so each gets its own environment."""
    if family not in REQUIREMENTS:
        return sys.executable
    environment, wanted = ROOT / f".venv-{family}", REQUIREMENTS[family]
    python, receipt = environment / "bin/python", environment / "installed.txt"
    if not receipt.exists() or receipt.read_text().split() != wanted:
        print(f"Installing {' '.join(wanted)} in {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
        receipt.write_text("\n".join(wanted))
    return python
