"""The built-in learners."""

from .datasets import Dataset
from .mlp import MLP

__all__ = ["MLP", "Dataset"]
