"""A classifier in numpy whose back-propagation runs on several threads."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

from ...protocol.errors import UsageError
from ...runtime.blas import one_blas_thread

Floats = NDArray[np.float32]
Layers = list[tuple[Floats, Floats]]
Result = TypeVar("Result")

ROWS_PER_THREAD = 64  # below this, waking a thread costs more than it saves
PREDICTION_ROWS = 2048
ADAM_BLOCK = 32_768  # elements; the five arrays of one block stay in cache
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class MLP:
    """Dense layers with ReLU between them, trained on softmax cross-entropy.

    `sizes` runs from the inputs to the classes. `parameters` has the names and shapes of the equivalent
    `torch.nn.Sequential`; change its arrays in place, as `join` does. `threads` defaults to as many as
    BLAS may use, which `syncline run` shares out among a host's workers.
    """

    def __init__(self, sizes: Sequence[int], *, threads: int | None = None, seed: int = 0) -> None:
        if len(sizes) < 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
            raise UsageError(f"sizes must be two or more positive integers, like [784, 256, 10]: {sizes!r}.")
        if threads is not None and not (isinstance(threads, int) and threads > 0):
            raise UsageError(f"threads must be a positive integer or None, not {threads!r}.")
        self._sizes = [int(size) for size in sizes]
        blas = ThreadpoolController().select(user_api="blas")
        self._threads = threads or min((pool["num_threads"] for pool in blas.info()), default=1)
        self._pool = ThreadPoolExecutor(max(1, self._threads - 1), "syncline-mlp")

        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self._sizes))
        self._values, self._mean, self._square = (np.zeros(count, np.float32) for _ in range(3))
        self._gradients = np.zeros((self._threads, count), np.float32)
        self._layers = self._cut(self._values)
        self._gradient_layers = [self._cut(gradient) for gradient in self._gradients]
        self._steps = 0
        random = np.random.default_rng(seed)
        for weight, _ in self._layers:
            weight[...] = random.normal(0, math.sqrt(2 / weight.shape[1]), weight.shape)
        self.parameters = _named(self._layers)

    def gradient(self, inputs: ArrayLike, labels: ArrayLike) -> tuple[float, dict[str, Floats]]:
        """The batch's mean loss, and its gradient in fresh arrays named like `parameters`."""
        total = np.empty_like(self._values)
        loss = self._differentiate(inputs, labels, lambda part, gradient: np.copyto(total[part], gradient))
        return loss, _named(self._cut(total))

    def step(self, inputs: ArrayLike, labels: ArrayLike, rate: float = 1e-3) -> float:
        """Take one Adam step, and return the batch's mean loss before it."""
        if not 0 <= rate < math.inf:
            raise UsageError(f"rate must be finite and not negative, not {rate!r}.")
        steps = self._steps + 1
        loss = self._differentiate(inputs, labels, lambda part, g: self._adam(part, g, float(rate), steps))
        self._steps = steps
        return loss

    def predict(self, inputs: ArrayLike) -> NDArray[np.intp]:
        """The likeliest class of each row."""
        rows = self._rows(inputs)
        batches = np.array_split(rows, math.ceil(len(rows) / PREDICTION_ROWS))
        return np.concatenate([_forward(self._layers, batch)[-1].argmax(axis=1) for batch in batches])

    def _differentiate(
        self, inputs: ArrayLike, labels: ArrayLike, use: Callable[[slice, Floats], None]
    ) -> float:
        """Split the batch by rows, then sum the threads' gradients by parameter range and `use` each sum."""
        rows = self._rows(inputs)
        classes = self._classes(labels, len(rows))
        threads = max(1, min(self._threads, len(rows) // ROWS_PER_THREAD))

        def propagate(thread: int) -> float:
            part = _share(len(rows), thread, threads)
            return _backward(
                self._layers, rows[part], classes[part], len(rows), self._gradient_layers[thread]
            )

        def reduce(thread: int) -> None:
            share = _share(len(self._values), thread, threads)
            for start in range(share.start, share.stop, ADAM_BLOCK):
                part = slice(start, min(start + ADAM_BLOCK, share.stop))
                total = self._gradients[0, part]
                for other in self._gradients[1:threads, part]:
                    total += other
                use(part, total)

        with one_blas_thread():
            loss = sum(self._on_threads(propagate, threads))
        if not math.isfinite(loss):
            raise UsageError(f"The loss is {loss}. Check the inputs for NaN or infinity, or lower the rate.")
        self._on_threads(reduce, threads)
        return loss

    def _on_threads(self, job: Callable[[int], Result], threads: int) -> list[Result]:
        others = [self._pool.submit(job, thread) for thread in range(1, threads)]
        try:
            return [job(0), *(other.result() for other in others)]
        except BaseException:
            wait(others)  # they write into buffers that the next call uses
            raise

    def _adam(self, part: slice, gradient: Floats, rate: float, steps: int) -> None:
        """`gradient` doubles as scratch space. The moments are kept without their factors 1 − β."""
        mean = self._mean[part]
        square = self._square[part]
        mean *= BETA1
        mean += gradient
        square *= BETA2
        square += np.square(gradient, out=gradient)
        if steps % 100 == 0:
            # The moments of dead units would decay into denormals, which are slow on many processors.
            mean[np.abs(mean) < 1e-30] = 0
            square[square < 1e-30] = 0
        root = math.sqrt((1 - BETA2) / (1 - BETA2**steps))
        change = np.sqrt(square, out=gradient)
        change += EPSILON / root
        np.divide(mean, change, out=change)
        change *= rate * (1 - BETA1) / (1 - BETA1**steps) / root
        self._values[part] -= change

    def _cut(self, flat: Floats) -> Layers:
        layers: Layers = []
        for inputs, outputs in pairwise(self._sizes):
            weight, bias, flat = np.split(flat, [outputs * inputs, outputs * (inputs + 1)])
            layers.append((weight.reshape(outputs, inputs), bias))
        return layers

    def _rows(self, inputs: ArrayLike) -> Floats:
        try:
            rows = np.asarray(inputs, np.float32)
        except (TypeError, ValueError) as error:
            raise UsageError(f"inputs must be an array of numbers: {error}") from None
        if rows.ndim < 2 or not len(rows) or rows[0].size != self._sizes[0]:
            raise UsageError(f"inputs must be rows of {self._sizes[0]} values, but have shape {rows.shape}.")
        return rows.reshape(len(rows), -1)

    def _classes(self, labels: ArrayLike, count: int) -> NDArray[Any]:
        classes = np.asarray(labels)
        if classes.shape != (count,) or classes.dtype.kind not in "iu":
            raise UsageError(f"labels must be {count} integers, not {classes.dtype}{list(classes.shape)}.")
        if classes.min() < 0 or classes.max() >= self._sizes[-1]:
            raise UsageError(
                f"labels run from {classes.min()} to {classes.max()}, "
                f"but this network has classes 0 to {self._sizes[-1] - 1}."
            )
        return classes


def _named(layers: Layers) -> dict[str, Floats]:
    return {
        f"{2 * depth}.{kind}": array
        for depth, layer in enumerate(layers)
        for kind, array in zip(("weight", "bias"), layer, strict=True)
    }


def _share(count: int, thread: int, threads: int) -> slice:
    return slice(count * thread // threads, count * (thread + 1) // threads)


def _forward(layers: Layers, rows: Floats) -> list[Floats]:
    """Each layer's input, then the logits."""
    activations = [rows]
    for depth, (weight, bias) in enumerate(layers, 1):
        output = activations[-1] @ weight.T
        output += bias
        activations.append(np.maximum(output, 0, out=output) if depth < len(layers) else output)
    return activations


@np.errstate(all="ignore")  # the caller reports a loss that is not finite
def _backward(layers: Layers, rows: Floats, classes: NDArray[Any], batch: int, gradients: Layers) -> float:
    """These rows' part of the mean loss over `batch` rows; its gradient is written into `gradients`."""
    *activations, logits = _forward(layers, rows)
    right = np.arange(len(rows)), classes
    logits -= logits.max(axis=1, keepdims=True)
    error = np.exp(np.maximum(logits, -40))  # smaller odds change nothing, and lead to denormals
    total = error.sum(axis=1, keepdims=True)
    loss = float(np.log(total).sum() - logits[right].sum()) / batch
    error /= total * batch
    error[right] -= 1 / batch
    for depth in reversed(range(len(layers))):
        weight_gradient, bias_gradient = gradients[depth]
        np.matmul(error.T, activations[depth], out=weight_gradient)
        error.sum(axis=0, out=bias_gradient)
        if depth:
            error = error @ layers[depth][0]
            error *= activations[depth] > 0
    return loss
