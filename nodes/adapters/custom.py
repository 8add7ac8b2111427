"""The small public class that a kind of model needs. `bridge.py` makes a whole adapter of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from numpy.typing import NDArray

from .arrays import to_numpy

TensorRole = Literal["weight", "buffer", "frozen", "own"]


class ModelAdapter(ABC):
    """Teaches `join` and `load_into` one kind of model. Give a subclass to `register_adapter`."""

    is_network = False  # whether `auto` may treat the weights as a neural network's

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """The model's tensors as they are now, uncopied, by names that are the same on every worker."""

    @abstractmethod
    def assign(self, values: Mapping[str, NDArray[Any]]) -> None:
        """Make the model hold these values, of some or all of its tensors. It may keep the arrays."""

    def role(self, name: str) -> TensorRole:
        """Of a tensor that `tensors` has just given.

        A "weight" travels as deltas, and a "buffer" is averaged by value. A "frozen" one does not travel,
        and must be equal on all workers. Each worker's "own" is left alone.
        """
        return "weight"

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """A tensor's values. They are only read, so they may be its own memory."""
        return to_numpy(tensor)
