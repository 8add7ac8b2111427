"""Chooses between the two forms of the kernels."""

from typing import Any

from . import kernels_numpy

# By the item size of the arrays.
forms: dict[int, Any] = {4: kernels_numpy, 8: kernels_numpy}


def prepare(elements: int, wait: bool = False) -> None:
    """Load the fused kernels if a state this large gains from them."""
