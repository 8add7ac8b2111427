"""The built-in learners."""

from syncline.nodes.learners.datasets import Dataset
from syncline.nodes.learners.mlp import MLP
from syncline.nodes.learners.revesz import Revesz
from syncline.nodes.learners.sgd import ConsensusSGD, least_squares, logistic

__all__ = ["MLP", "ConsensusSGD", "Dataset", "Revesz", "least_squares", "logistic"]
