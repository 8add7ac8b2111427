"""Keras 3 models and optimizers, on any backend."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
from numpy.typing import NDArray

from ...protocol.errors import UsageError
from .base import Arrays
from .custom import ModelAdapter, TensorRole
from .states import BridgedState


class KerasAdapter(ModelAdapter):
    """A variable is named by the layers that lead to it, such as `encoder/dense_1/kernel`.

    Keras numbers its layers by all that the process has made. Here those numbers start anew in each layer.
    """

    is_network = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._roles: dict[str, TensorRole] = {}

    def variables(self) -> dict[str, Any]:
        if not (self.model.built or self.model.weights):
            raise UsageError("The Keras model is not built. Give it a keras.Input, or call it on one batch.")
        if hasattr(self.model, "jax_state_sync"):
            self.model.jax_state_sync()  # during `fit`, the variables are empty otherwise
        found = list(_variables(self.model, "", _numbering(self.model), set()))
        self._roles = {name: role for name, _, role in found}
        return {name: variable for name, variable, _ in found}

    def tensors(self) -> Mapping[str, Any]:
        return {name: variable.value for name, variable in self.variables().items()}

    def assign(self, values: Mapping[str, NDArray[Any]]) -> None:
        variables = self.variables()
        for name, array in values.items():
            variables[name].assign(array)

    def role(self, name: str) -> TensorRole:
        return self._roles[name]


class KerasState(BridgedState):
    """Its variables are named by their order, as in Keras's own files."""

    @property
    def kind(self) -> str:
        return type(self._inner).__name__

    @property
    def _inner(self) -> Any:
        return getattr(self.thing, "inner_optimizer", self.thing)  # of a LossScaleOptimizer

    def _variables(self) -> dict[str, Any]:
        if hasattr(model := self._adapter.model, "jax_state_sync"):
            model.jax_state_sync()
        rate = self._inner._learning_rate
        return {"learning_rate" if v is rate else str(n): v for n, v in enumerate(self.thing.variables)}

    def _models_variables(self) -> dict[str, Any]:
        model = self._adapter.model
        return KerasAdapter(model).variables() if isinstance(model, keras.Layer) else {}

    def leaves(self) -> Mapping[str, Any]:
        return {name: variable.value for name, variable in self._variables().items()}

    def put(self, values: Arrays) -> None:
        variables = self._variables()
        for name, array in values.items():
            variables[name].assign(array)

    def first_values(self) -> Mapping[str, float]:
        inner = self._inner
        variables = self._variables()
        prefixes = tuple(weight.path.replace("/", "_") for weight in inner._trainable_variables)
        accumulators = set(map(id, getattr(inner, "_accumulators", ())))  # of Adagrad and FTRL
        first = {
            name: inner.initial_accumulator_value if id(variable) in accumulators else 0
            for name, variable in variables.items()
            if variable.name.startswith(prefixes)
        }
        # The iterations correct Adam's bias, but they also drive a schedule.
        if "learning_rate" in variables:
            first |= {name: 0 for name, variable in variables.items() if variable is inner._iterations}
        return first

    def copies(self) -> Mapping[str, str]:
        """The moving averages of `use_ema`, which overwrite the weights in the end."""
        if not (averages := getattr(self._inner, "_model_variables_moving_average", ())):
            return {}
        names = {id(variable): name for name, variable in self._variables().items()}
        weights = set(self._adapter.weights)
        return {
            names[id(average)]: weight
            for average, weight in zip(averages, self.structure(), strict=True)
            if average is not None and weight in weights
        }

    def structure(self) -> Any:
        """The names of what it trains."""
        names = {id(variable): name for name, variable in self._models_variables().items()}
        return [names.get(id(variable)) for variable in self._inner._trainable_variables]

    def prepare(self, structure: Any) -> None:
        variables = self._models_variables()
        if structure and not self.thing.built and all(name in variables for name in structure):
            self.thing.build([variables[name] for name in structure])
        if structure != self.structure():
            raise ValueError("it trains other variables, or must be built before join()")


def _numbering(model: Any) -> re.Pattern[str]:
    """Finds the number in `dense_3`, and in a name made from such a one, like `forward_lstm_3`."""
    kinds = {"variable", *(type(layer).__name__.lower() for layer in model._flatten_layers())}
    return re.compile(rf"({'|'.join('_?'.join(kind) for kind in sorted(kinds))})_\d+")


def _variables(
    layer: Any, prefix: str, numbering: re.Pattern[str], seen: set[int]
) -> Iterator[tuple[str, Any, TensorRole]]:
    """What is shared comes once. Metrics are no layers to Keras, so theirs do not come at all."""
    own: list[tuple[Any, TensorRole]] = [
        *((each, _role_of_trainable(each)) for each in layer._trainable_variables),
        *((each, _role_of_other(each, layer)) for each in layer._non_trainable_variables),
        *((each.state, "own") for each in layer._seed_generators),
    ]
    taken: set[str] = set()
    for variable, role in own:
        if id(variable) not in seen:
            seen.add(id(variable))
            taken.add(name := _unique(numbering.sub(r"\1", variable.name), taken))
            yield prefix + name, variable, role
    for child in [*(layer.layers if isinstance(layer, keras.Model) else ()), *layer._layers]:
        if id(child) not in seen:
            seen.add(id(child))
            taken.add(name := _unique(numbering.sub(r"\1", child.name), taken))
            yield from _variables(child, f"{prefix}{name}/", numbering, seen)


def _unique(name: str, taken: Collection[str]) -> str:
    candidates = (f"{name}_{number}" if number else name for number in range(len(taken) + 1))
    return next(each for each in candidates if each not in taken)


def _role_of_trainable(variable: Any) -> TensorRole:
    if not variable.trainable:
        return "frozen"
    return "buffer" if variable.overwrite_with_gradient else "weight"  # float8's scales are statistics


def _role_of_other(variable: Any, layer: Any) -> TensorRole:
    if isinstance(layer, keras.layers.RNN):  # a stateful one's last outputs
        return "own"
    if variable.trainable:
        return "weight"
    # A quantized kernel never changes.
    return "frozen" if layer.quantization_mode else "buffer"
