"""Operators that compute new values: on each element, along axes, and as products."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from porter.formats import dtypes
from porter.network.sizes import Free, Size
from porter.network.steps import Axes, Edge, Operator, TensorType, Untranslatable
from porter.support.arrays import Array


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[x.dtype])(x))


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


def _elu(x: Array, alpha: Array | float = 1) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _truncated(left: Array, right: Array) -> Array:
    return np.asarray((left - np.fmod(left, right)) // right)


#: The functions that numpy has no name for, or another.
_OWN: dict[str, Callable[..., Any]] = {
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": np.rint,
    "sigmoid": _sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "elu": _elu,
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "log_sigmoid": lambda x: -np.logaddexp(-x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "steep_hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "truncated_divide": _truncated,
    "floor_divide": lambda left, right: np.floor(left / right) if left.dtype.kind == "f" else left // right,
    "squared_difference": lambda left, right: (left - right) ** 2,
    "divide_or_zero": lambda left, right: np.where(right == 0, 0, left / right),
    "multiply_or_zero": lambda left, right: np.where(right == 0, 0, left * right),
    "identity": lambda x: x,
    "detach": lambda x: x,
}
_TESTS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite")
_COMPLEX = {"float32": "complex64", "float64": "complex128"}
_REAL = {whole: part for part, whole in _COMPLEX.items()}


def broadcast(shapes: Sequence[Axes]) -> Axes:
    """Two free lengths that meet are taken to be equal."""
    rank, found = max(map(len, shapes)), list[Size]()
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        fixed = {size for size in column if not isinstance(size, Free)} - {1}
        if len(fixed) > 1:
            raise Untranslatable("the shapes of its inputs do not fit each other")
        found.append(fixed.pop() if fixed else next((size for size in column if size != 1), 1))
    return tuple(found)


@dataclass(frozen=True)
class Pointwise(Operator):
    """A function of each element, with broadcasting. It has numpy's name, if numpy has it."""

    function: str

    def types(self, *inputs: Edge) -> TensorType:
        dtype = inputs[self.function == "where"].dtype
        if self.function in ("absolute", "real", "imag", "angle"):
            dtype = _REAL.get(dtype, dtype)
        dtype = "bool" if self.function in _TESTS else _COMPLEX[dtype] if self.function == "complex" else dtype
        return TensorType(broadcast([edge.axes for edge in inputs]), dtype)

    def compute(self, *inputs: Array) -> Any:
        function = _OWN.get(self.function) or getattr(np, self.function, None)
        if function is None:
            raise NotImplementedError
        return function(*inputs)


@dataclass(frozen=True)
class Cast(Operator):
    dtype: str

    def types(self, x: Edge) -> TensorType:
        return TensorType(x.axes, self.dtype)

    def compute(self, x: Array) -> Array:
        if self.dtype not in (*dtypes.NUMPY, *dtypes.EXTENDED) or x.dtype.kind in "OSU":
            raise NotImplementedError
        return x.astype(dtypes.named(self.dtype))


@dataclass(frozen=True)
class Bucketize(Operator):
    """The number of boundaries, which are its second input, that each value reaches."""

    def types(self, x: Edge, _: Edge) -> TensorType:
        return TensorType(x.axes, "int32")


@dataclass(frozen=True)
class Random(Operator):
    axes: Axes
    dtype: str
    is_normal: bool

    def types(self) -> TensorType:
        return TensorType(self.axes, self.dtype)


@dataclass(frozen=True)
class Reduce(Operator):
    #: sum, mean, max, min, prod, any, all, argmax, argmin, norm or logsumexp.
    function: str
    axes: tuple[int, ...]
    keeps: bool = False

    def types(self, x: Edge) -> TensorType:
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(x.axes)]
        sizes = [size for axis, size in enumerate(sizes) if self.keeps or axis not in self.axes]
        return TensorType(sizes, "int64" if self.function.startswith("arg") else x.dtype)

    def compute(self, x: Array) -> Any:
        if self.function == "norm":
            return np.sqrt(np.square(x).sum(self.axes, keepdims=self.keeps))
        if self.function == "logsumexp":
            raise NotImplementedError
        axes = self.axes[0] if self.function.startswith("arg") else self.axes
        return getattr(np, self.function)(x, axes, keepdims=self.keeps)


@dataclass(frozen=True)
class Softmax(Operator):
    axis: int
    is_log: bool = False

    def compute(self, x: Array) -> Any:
        logs = x - np.logaddexp.reduce(x, self.axis, keepdims=True)
        return logs if self.is_log else np.exp(logs)


@dataclass(frozen=True)
class Cumulative(Operator):
    #: sum or prod.
    function: str
    axis: int
    is_exclusive: bool = False
    is_reversed: bool = False


@dataclass(frozen=True)
class TopK(Operator):
    """The values and their indices. Equal values keep their order."""

    count: Size
    axis: int
    is_largest: bool = True

    def types(self, x: Edge) -> list[TensorType]:
        sizes = [self.count if axis == self.axis else size for axis, size in enumerate(x.axes)]
        return [TensorType(sizes, x.dtype), TensorType(sizes, "int64")]


@dataclass(frozen=True)
class MatMul(Operator):
    def types(self, left: Edge, right: Edge) -> TensorType:
        columns = right.axes[-1:] if right.rank > 1 else ()
        return TensorType((*broadcast([left.axes[:-2], right.axes[:-2]]), *left.axes[-2:-1], *columns), left.dtype)

    def compute(self, left: Array, right: Array) -> Any:
        return left @ right


@dataclass(frozen=True)
class Einsum(Operator):
    equation: str

    def types(self, *inputs: Edge) -> TensorType:
        given, arrow, result = self.equation.replace(" ", "").replace("...", ".").partition("->")
        found: dict[str, list[Axes]] = {".": [()]}
        for term, edge in zip(given.split(","), inputs, strict=True):
            start = 0
            for letter in term:
                count = edge.rank - len(term) + 1 if letter == "." else 1
                found.setdefault(letter, []).append(edge.axes[start : start + count])
                start += count
        if not arrow:
            result = "." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
        return TensorType([size for letter in result for size in broadcast(found[letter])], inputs[0].dtype)

    def compute(self, *inputs: Array) -> Any:
        return np.einsum(self.equation, *inputs)


@dataclass(frozen=True)
class Determinant(Operator):
    def types(self, x: Edge) -> TensorType:
        return TensorType(x.axes[:-2], x.dtype)


@dataclass(frozen=True)
class Fourier(Operator):
    """A transform of the last axes, which are first cut or padded to these lengths."""

    #: fft, ifft, rfft or irfft.
    function: str
    lengths: Axes

    def types(self, x: Edge) -> TensorType:
        last = self.lengths[-1] // 2 + 1 if self.function == "rfft" else self.lengths[-1]
        dtype = _REAL[x.dtype] if self.function == "irfft" else _COMPLEX.get(x.dtype, x.dtype)
        return TensorType((*x.axes[: -len(self.lengths)], *self.lengths[:-1], last), dtype)


@dataclass(frozen=True)
class NonZero(Operator):
    """A row of indices for each element that is not zero."""

    def types(self, x: Edge) -> TensorType:
        return TensorType((None, x.rank), "int64")

    def compute(self, x: Array) -> Array:
        return np.argwhere(x)


@dataclass(frozen=True)
class Suppression(Operator):
    """Non-maximum suppression of boxes (batch, boxes, corners) by scores (batch, classes, boxes).

    Its other inputs are the most boxes for a class, the greatest overlap, and the score to exceed.
    """

    def types(self, *_: Edge) -> TensorType:
        return TensorType((None, 3), "int64")


def function_of(name: str) -> Callable[..., Array]:
    return functools.partial(Pointwise.compute, Pointwise(name))
