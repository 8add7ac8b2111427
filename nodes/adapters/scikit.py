"""scikit-learn's linear models and MLPs as named arrays."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier
from sklearn.linear_model._stochastic_gradient import BaseSGD
from sklearn.neural_network import MLPClassifier, MLPRegressor

from ...protocol.errors import MismatchError, UsageError
from .base import Adapter, Arrays, among, check_loadable
from .operations import is_float

# With average=True, coef_ is a view of one of the private arrays. They are written last, so they win.
_LINEAR_WEIGHTS = (
    "coef_",
    "intercept_",
    "offset_",
    "_standard_coef",
    "_standard_intercept",
    "_average_coef",
    "_average_intercept",
)
_MLP_WEIGHTS = ("coefs_", "intercepts_")
_LABELS = ("classes_", "multilabel")


class SklearnAdapter(Adapter):
    """Beside the weights, `t_` travels, since it sets the learning rate, and so do the classes,
    since an unfitted estimator must be able to load a snapshot."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._is_mlp = isinstance(model, MLPClassifier | MLPRegressor)
        if not (isinstance(model, BaseSGD) or (self._is_mlp and model.solver != "lbfgs")):
            raise UsageError(
                f"{type(model).__name__} is not a linear model or an MLP with partial_fit. "
                "Use SGDClassifier, SGDRegressor, SGDOneClassSVM, Perceptron, MLPClassifier or MLPRegressor "
                "(with the solver adam or sgd). Of a Pipeline, pass the last step."
            )
        self._copies: Arrays = {}
        self._lent: Collection[str] | None = None
        self._joined_labels = ""

    def has_weights(self) -> bool:
        return getattr(self.model, "coefs_" if self._is_mlp else "coef_", None) is not None

    def check(self) -> None:
        arrays = _arrays(self.model)
        self.include.among(arrays)
        self.excluded = self.exclude.among(arrays.keys() - _LABELS)
        self._copies = {name: array.copy() for name, array in arrays.items() if name not in self.excluded}
        self.fix_forms(self._copies)
        self.weights = [
            name for name, array in self._copies.items() if is_float(array) and name not in _LABELS
        ]
        self._joined_labels = _describe_labels(self._copies)

    def tensors(self) -> Arrays:
        return _arrays(self.model)

    def fingerprints(self, check_frozen: bool) -> dict[str, str | None]:
        # Always compared: a row of coef_ means nothing without its class.
        return {"classes": self._joined_labels} if self._joined_labels else {}

    def read(self, only: Collection[str] | None = None, again: bool = False) -> Arrays:
        arrays = _arrays(self.model)
        _compare_labels("At join() this estimator had", self._joined_labels, arrays)
        for name in arrays.keys() - self.excluded if only is None else arrays.keys() & only:
            array = arrays[name]
            if name in self._copies and self._copies[name].shape == array.shape:
                np.copyto(self._copies[name], array)
            else:
                self._copies[name] = array.copy()
        self.require_same_forms(self._copies)
        self._lent = only
        return among(self._copies, only)

    def untrained(self) -> Arrays | None:
        if self._is_mlp:
            return None
        for name in self._copies.keys() - _LABELS:
            self._copies[name][...] = 1 if name == "t_" else 0
        return self._copies

    def write(self) -> None:
        _assign(self.model, among(self._copies, self._lent))

    def clear_moments(self) -> bool:
        vars(self.model).pop("_optimizer", None)  # an MLP's next batch makes another
        return True

    def load(self, values: Mapping[str, NDArray[Any]]) -> None:
        model = self.model if self.has_weights() else self._shaped_like(values)
        arrays = _arrays(model)
        _compare_labels("The snapshot has", _describe_labels(values), arrays)
        check_loadable(values, arrays, trained=arrays.keys() - self.exclude.among(arrays))
        _assign(model, values)
        if model is not self.model:
            settings = self.model.get_params(deep=False)
            vars(self.model).update(
                {name: value for name, value in vars(model).items() if name not in settings}
            )

    def _shaped_like(self, values: Mapping[str, NDArray[Any]]) -> Any:
        """A copy of the estimator that has seen one blank sample, which is how it gets its shapes."""
        model = clone(self.model)
        first = values.get("coefs_.0" if self._is_mlp else "coef_")
        if first is None or first.ndim == 0 or is_classifier(model) != ("classes_" in values):
            raise MismatchError(
                f"The snapshot, with {sorted(values)[:4]}, is not from a {type(model).__name__}. "
                "Use the same estimator everywhere, or another state name."
            )
        blank = np.zeros((1, first.shape[0 if self._is_mlp else -1]), first.dtype)
        with warnings.catch_warnings(action="ignore"):  # that the batch is too small
            if "multilabel" in values:
                model.partial_fit(blank, np.ones((1, len(values["classes_"])), int), classes=_classes(values))
            elif "classes_" in values:
                model.partial_fit(blank, _classes(values)[:1], classes=_classes(values))
            else:
                last = f"intercepts_.{sum(name.startswith('coefs_.') for name in values) - 1}"
                model.partial_fit(blank, np.ones((1, len(values.get(last, [0]))), first.dtype))
        if self._is_mlp:  # forget the blank sample
            del model._optimizer
            model.loss_curve_ = []
            model.best_loss_ = np.inf
        return model


def _arrays(model: Any) -> Arrays:
    arrays: Arrays = {}
    for name in _LINEAR_WEIGHTS:
        if hasattr(value := getattr(model, name, None), "toarray"):
            raise UsageError("The estimator's coef_ is sparse. Call densify() on it first.")
        if value is not None:
            arrays[name] = np.asarray(value)
    for name in _MLP_WEIGHTS:
        arrays |= {f"{name}.{index}": layer for index, layer in enumerate(getattr(model, name, ()))}
    arrays["t_"] = np.array(getattr(model, "t_", 1), np.int64)
    if is_classifier(model):
        classes = np.array(model.classes_.tolist())  # int32 and object labels become int64 and str
        if classes.dtype.kind in "US":
            classes = np.char.encode(classes.astype(str)).view(np.uint8).reshape(len(classes), -1)
        arrays["classes_"] = classes
        if getattr(model, "out_activation_", None) == "logistic" and model.n_outputs_ > 1:
            arrays["multilabel"] = np.array(True)
    return arrays


def _assign(model: Any, values: Mapping[str, NDArray[Any]]) -> None:
    if "t_" in values:
        model.t_ = type(model.t_)(values["t_"])
    if 0 < getattr(model, "average", 0) <= model.t_ - 1:  # the others' samples may have begun the averaging
        model.coef_ = model._average_coef.reshape(model.coef_.shape)
        if hasattr(model, "intercept_"):
            model.intercept_ = model._average_intercept
    for name, target in _arrays(model).items():
        if name in values and name not in ("t_", *_LABELS):
            np.copyto(target, values[name])


def _classes(values: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    classes = values["classes_"]
    if classes.ndim == 2:  # text, as rows of UTF-8
        return np.array([row.tobytes().rstrip(b"\0").decode(errors="replace") for row in classes])
    return classes.copy()


def _describe_labels(values: Mapping[str, NDArray[Any]]) -> str:
    if "classes_" not in values:
        return ""
    text = str(_classes(values).tolist())
    return text if len(text) <= 80 else f"{text[:60]}... with hash {xxhash.xxh3_64_hexdigest(text.encode())}"


def _compare_labels(who_has: str, expected: str, arrays: Arrays) -> None:
    if (found := _describe_labels(arrays)) != expected:
        raise MismatchError(
            f"{who_has} classes {expected or 'none'}, but the estimator has {found or 'none'}. "
            "Give partial_fit the same classes= on every worker."
        )
