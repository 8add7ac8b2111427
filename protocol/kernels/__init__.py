"""The kernels' two forms, `plain` and `fused`. They give the same bits, so they can swap at any time."""

from typing import Any

from . import plain

# The form in use, by the item size of the arrays. `loader` changes it.
forms: dict[int, Any] = {4: plain, 8: plain}
