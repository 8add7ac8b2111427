"""The kernels' two forms, `plain` and `fused`. They give the same bits, so they can swap at any time."""

from typing import Any

from . import plain

# In elements. Loading numba costs a process about half a second and 100 MB, which smaller states never repay.
WORTH_LOADING = 500_000

# Those that have a fused form. `add_sum` has no other.
NAMES = (
    *("encode", "decode", "add", "add_sum", "emit", "follow", "largest", "encode_normal"),
    *("select", "scatter", "nesterov", "adam", "add_middle"),
)

# The form in use, by the item size of the arrays. `runtime/kernel_loader.py` changes it.
forms: dict[int, Any] = {4: plain, 8: plain}
