"""The built-in learners."""

from .datasets import Dataset
from .mlp import MLP
from .revesz import Revesz
from .sgd import ConsensusSGD, least_squares, logistic

__all__ = ["MLP", "ConsensusSGD", "Dataset", "Revesz", "least_squares", "logistic"]
