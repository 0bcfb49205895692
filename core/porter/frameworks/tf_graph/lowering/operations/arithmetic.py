"""Operations that compute new values."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from porter.network.builder import Builder
from porter.network.operators.arithmetic import Bucketize, Cumulative, Einsum, Fourier, Random, Softmax, TopK
from porter.network.settings import Settings
from porter.network.steps import Edge, Untranslatable, constant

_SAME_NAME = (
    "Add", "Angle", "Ceil", "Complex", "Conj", "Cos", "Cosh", "Digamma", "Elu", "Equal", "Erf", "Erfc", "Erfinv", "Exp",
    "Expm1", "Floor", "Greater", "Imag", "IsFinite", "IsInf", "IsNan", "Less", "Lgamma", "Log", "Log1p", "Maximum",
    "Minimum", "Real", "Reciprocal", "Relu", "Relu6", "Round", "Rsqrt", "Selu", "Sigmoid", "Sign", "Sin", "Sinh",
    "Softplus", "Softsign", "Sqrt", "Square", "Tan", "Tanh", "Xlogy",
)  # fmt: skip
_POINTWISE = {
    **{name: name.lower() for name in _SAME_NAME},
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    "Abs": "absolute", "ComplexAbs": "absolute", "Neg": "negative", "Inv": "reciprocal", "Rint": "round",
    "StopGradient": "detach", "AddV2": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide",
    "FloorDiv": "floor_divide", "FloorMod": "remainder", "Mod": "fmod", "TruncateDiv": "truncated_divide",
    "Pow": "power", "SquaredDifference": "squared_difference", "NotEqual": "not_equal", "LessEqual": "less_equal",
    "GreaterEqual": "greater_equal", "LogicalNot": "invert", "LogicalAnd": "bitwise_and", "LogicalOr": "bitwise_or",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "ClipByValue": "clip",
    "DivNoNan": "divide_or_zero", "MulNoNan": "multiply_or_zero", "SelectV2": "where",
}  # fmt: skip
_REDUCTIONS = {
    "Sum": "sum", "Mean": "mean", "Max": "max", "Min": "min", "Any": "any", "All": "all", "Prod": "prod",
    "ArgMax": "argmax", "ArgMin": "argmin", "EuclideanNorm": "norm",
}  # fmt: skip
_TRANSFORMS = ("FFT", "IFFT", "RFFT", "IRFFT")


def pointwise(function: str, graph: Builder, _: Settings, *inputs: Edge) -> Edge:
    return graph.apply(function, *inputs)


def _add_bias(graph: Builder, settings: Settings, x: Edge, bias: Edge) -> Edge:
    return graph.apply("add", x, graph.along(bias, 1 if settings["data_format"] == "NCHW" else -1, x.rank))


def _select(graph: Builder, _: Settings, condition: Edge, first: Edge, second: Edge) -> Edge:
    """Unlike SelectV2, it takes a vector that chooses whole rows."""
    rows = graph.along(condition, 0, first.rank) if condition.rank == 1 else condition
    return graph.apply("where", rows, first, second)


def _reduce(function: str, graph: Builder, settings: Settings, x: Edge, axes: Edge) -> Edge:
    result = graph.reduce(function, x, axes.stored().flat, keeps=bool(settings.get("keep_dims")))
    return graph.cast(result, settings.get("output_type", result.dtype))


def _cumulative(function: str, graph: Builder, settings: Settings, x: Edge, axis: Edge) -> Edge:
    return graph.add(Cumulative(function, x.axis(axis.stored().item()), settings["exclusive"], settings["reverse"]), x)


def _top_k(graph: Builder, settings: Settings, x: Edge, count: Edge) -> list[Edge]:
    values, indices = graph.add_many(TopK(graph.sizes(count)[0], x.rank - 1), x)
    return [values, graph.cast(indices, settings.get("index_type", "int32"))]


def _product(flags: tuple[str, str], graph: Builder, settings: Settings, *matrices: Edge) -> Edge:
    both = zip(flags, matrices, strict=True)
    return graph.matmul(*(graph.move_axis(x, -1, -2) if settings[flag] else x for flag, x in both))


def _fourier(function: str, rank: int, graph: Builder, _: Settings, x: Edge, lengths: Edge | None = None) -> Edge:
    return graph.add(Fourier(function, tuple(graph.sizes(lengths)) if lengths else x.axes[-rank:]), x)


def _random(graph: Builder, settings: Settings, shape: Edge, *, is_normal: bool) -> Edge:
    return graph.add(Random(tuple(graph.sizes(shape)), settings["dtype"], is_normal))


def _count(graph: Builder, settings: Settings, ids: Edge, size: Edge, weights: Edge) -> Edge:
    if 0 not in weights.shape:
        raise Untranslatable("its counts are weighted")
    on, off = (constant(np.array(value, weights.dtype)) for value in (1, 0))
    hits = graph.one_hot(ids, graph.sizes(size)[0], on, off, -1)
    return graph.reduce("max" if settings["binary_output"] else "sum", hits, [-2])


READERS: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, function) for name, function in _POINTWISE.items()},
    **{name: partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    **{f"BatchMatMul{version}": partial(_product, ("adj_x", "adj_y")) for version in ("", "V2", "V3")},
    **{name: partial(_fourier, name.lower(), 1) for name in _TRANSFORMS},
    **{f"{name}2D": partial(_fourier, name.lower(), 2) for name in _TRANSFORMS},
    "MatMul": partial(_product, ("transpose_a", "transpose_b")),
    "Einsum": lambda graph, settings, *inputs: graph.add(Einsum(settings["equation"]), *inputs),
    "Div": lambda graph, _, x, y: graph.apply("divide" if x.is_float else "truncated_divide", x, y),
    "AddN": lambda graph, _, *terms: reduce(partial(graph.apply, "add"), terms),
    "LeakyRelu": lambda graph, settings, x: graph.apply("leaky_relu", x, settings["alpha"]),
    "BiasAdd": _add_bias,
    "Select": _select,
    "Cast": lambda graph, settings, x: graph.cast(x, settings["DstT"]),
    "Bucketize": lambda graph, settings, x: graph.add(Bucketize(), x, constant(settings["boundaries"])),
    "Softmax": lambda graph, _, x: graph.add(Softmax(x.rank - 1), x),
    "LogSoftmax": lambda graph, _, x: graph.add(Softmax(x.rank - 1, is_log=True), x),
    "Cumsum": partial(_cumulative, "sum"),
    "Cumprod": partial(_cumulative, "prod"),
    "TopKV2": _top_k,
    "RandomUniform": partial(_random, is_normal=False),
    "RandomStandardNormal": partial(_random, is_normal=True),
    "DenseBincount": _count,
}
