"""Operators that compute new values."""

import math
from functools import partial, reduce

import numpy as np

from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders, dtype_name
from porter.network import compositions, sizes
from porter.network.operators.arithmetic import (
    Cumulative,
    Determinant,
    Einsum,
    Fourier,
    NonZero,
    Random,
    Softmax,
    Suppression,
    TopK,
)
from porter.network.operators.arrangement import Frames, Interval
from porter.network.operators.layers import Noise
from porter.network.steps import Edge, Untranslatable, constant

_SAME_NAME = (
    "Add", "Ceil", "Cos", "Cosh", "Equal", "Erf", "Exp", "Expm1", "Log1p",
    "Floor", "Greater", "IsNaN", "Less", "Log", "Mish",
    "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Tan", "Tanh",
    "Where",
)  # fmt: skip
_POINTWISE = {
    **{name: name.lower() for name in _SAME_NAME},
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{prefix + name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "Abs": "absolute", "Neg": "negative", "Not": "invert", "BitwiseNot": "invert", "Sub": "subtract", "Mul": "multiply",
    "GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal", "HardSwish": "hard_swish",
}  # fmt: skip
#: What is applied to each element, the reduction, and what is applied to its result.
_REDUCTIONS = {
    **{name: ("identity", name.lower(), "identity") for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "L1": ("absolute", "sum", "identity"), "L2": ("identity", "norm", "identity"), "LogSum": ("identity", "sum", "log"),
    "LogSumExp": ("identity", "logsumexp", "identity"), "SumSquare": ("square", "sum", "identity"),
}  # fmt: skip


def _pointwise(function: str, node: OnnxNode, *inputs: Edge) -> Edge:
    return node.graph.apply(function, *inputs)


def _of_all(function: str, node: OnnxNode, *inputs: Edge) -> Edge:
    return reduce(partial(node.graph.apply, function), inputs)


def _shift(node: OnnxNode, x: Edge, count: Edge) -> Edge:
    if node["direction"] == "LEFT" and x.dtype in ("int8", "int16", "int32"):
        raise Untranslatable("it may shift bits out of a narrow integer, which torch would keep")
    return node.graph.apply(f"{node['direction'].lower()}_shift", x, count)


def _bernoulli(node: OnnxNode, chances: Edge) -> Edge:
    """The standard's own function for it compares the wrong way round."""
    node.settings.ignore("seed")
    graph, dtype = node.graph, dtype_name(node["dtype"]) if node.get("dtype") else chances.dtype
    return graph.cast(graph.apply("less", graph.add(Random(chances.axes, chances.dtype, False)), chances), dtype)


def _power(node: OnnxNode, x: Edge, exponent: Edge) -> Edge:
    graph = node.graph
    if not x.is_float and exponent.is_float:
        return graph.cast(graph.apply("power", graph.cast(x, "float64"), graph.cast(exponent, "float64")), x.dtype)
    return graph.apply("power", x, graph.cast(exponent, x.dtype))


def _clip(node: OnnxNode, x: Edge, low: Edge | None = None, high: Edge | None = None) -> Edge:
    if any(bound and bound.number is None for bound in (low, high)):
        x = node.graph.apply("maximum", x, low) if low else x
        return node.graph.apply("minimum", x, high) if high else x
    least = low.number if low else node.get("min", -math.inf)
    most = high.number if high else node.get("max", math.inf)
    # Exporters write the largest float32 for no bound.
    largest = np.finfo(np.float32).max
    return node.graph.clamp(x, least if least > -largest else -math.inf, most if most < largest else math.inf)


def _selu(node: OnnxNode, x: Edge) -> Edge:
    if np.allclose((node["alpha"], node["gamma"]), (1.6732632, 1.050701), 1e-6, 0):
        return node.graph.apply("selu", x)
    return node.graph.apply("multiply", node.graph.apply("elu", x, node["alpha"]), node["gamma"])


def hard_sigmoid(node: OnnxNode, x: Edge, slope: float, offset: float) -> Edge:
    graph = node.graph
    if np.allclose((slope, offset), (1 / 6, 0.5), 1e-6, 0):
        return graph.apply("hard_sigmoid", x)
    return graph.clamp(graph.apply("add", graph.apply("multiply", x, slope), offset), 0, 1)


def _is_infinite(node: OnnxNode, x: Edge) -> Edge:
    signs = [sign for sign, name in ((-1, "detect_negative"), (1, "detect_positive")) if node[name]]
    if len(signs) == 1:
        return node.graph.apply("equal", x, signs[0] * math.inf)
    return node.graph.apply("isinf", x) if signs else node.graph.full(x.axes, False, "bool")


def _cast(node: OnnxNode, x: Edge, like: Edge | None = None) -> Edge:
    return node.graph.cast(x, like.dtype if like else dtype_name(node["to"]))


def _dropout(node: OnnxNode, x: Edge, ratio: Edge | None = None, training: Edge | None = None) -> list[Edge]:
    node.settings.ignore("seed")
    rate = node.get("ratio", 0.5) if ratio is None else ratio.number
    if training and training.stored() and rate != 0:
        raise Untranslatable("it was exported in training mode")
    return [node.graph.add(Noise("dropout", rate), x) if rate else x, node.graph.full(x.axes, True, "bool")]


def _reduce(functions: tuple[str, str, str], node: OnnxNode, x: Edge, given: Edge | None = None) -> Edge:
    graph, (before, function, after), keeps = node.graph, functions, bool(node["keepdims"])
    is_idle, axes = node.get("noop_with_empty_axes"), node.axes(given)
    if 0 in x.axes and function in ("max", "min"):
        raise Untranslatable("torch has no extreme of no values")
    if x.dtype == "bool":
        function = {"max": "any", "min": "all"}[function]
    if function in ("norm", "logsumexp") and not x.is_float:
        return graph.cast(_reduce(functions, node, graph.cast(x, "float64"), given), x.dtype)
    reduced = axes or ([] if is_idle else range(x.rank))
    return graph.apply(after, graph.reduce(function, graph.apply(before, x), reduced, keeps=keeps))


def _place_of(function: str, node: OnnxNode, x: Edge) -> Edge:
    graph, axis, keeps = node.graph, node["axis"], bool(node["keepdims"])
    if not node.get("select_last_index"):
        return graph.reduce(function, x, [axis], keeps=keeps)
    from_end = graph.reduce(function, graph.flip(x, axis), [axis], keeps=keeps)
    return graph.apply("subtract", graph.length(x.axes[axis] - 1), from_end)


def _softmax(kind: str, node: OnnxNode, x: Edge) -> Edge:
    """Before version 13, it took all the axes from its own on as one."""
    graph, axis = node.graph, x.axis(node["axis"])
    is_joined = node.version < 13 and sizes.product(x.axes[axis + 1 :]) != 1
    rows = graph.reshape(x, [*x.axes[:axis], -1]) if is_joined else x
    if kind == "hard":
        on, off = (constant(np.array(value, x.dtype)) for value in (1, 0))
        result = graph.one_hot(graph.reduce("argmax", rows, [axis]), rows.axes[axis], on, off, axis)
    else:
        result = graph.add(Softmax(axis, is_log=kind == "log"), rows)
    return graph.reshape(result, x.axes)


def _cumulative(function: str, node: OnnxNode, x: Edge, axis: Edge) -> Edge:
    operator = Cumulative(function, x.axis(axis.stored().item()), bool(node["exclusive"]), bool(node["reverse"]))
    return node.graph.add(operator, x)


def _top_k(node: OnnxNode, x: Edge, given: Edge | None = None) -> list[Edge]:
    node.settings.ignore("sorted")
    (count,) = node.sizes("k", given) or [0]
    return node.graph.add_many(TopK(count, x.axis(node["axis"]), bool(node.get("largest", 1))), x)


def gemm(node: OnnxNode, left: Edge, right: Edge, bias: Edge | None = None) -> Edge:
    graph = node.graph
    left, right = (
        graph.move_axis(x, -1, -2) if node.get(flag) else x for x, flag in ((left, "transA"), (right, "transB"))
    )
    product, share = graph.apply("multiply", graph.matmul(left, right), node.get("alpha", 1)), node.get("beta", 1)
    return graph.apply("add", product, graph.apply("multiply", bias, share)) if bias and share else product


def _unit_length(node: OnnxNode, x: Edge) -> Edge:
    graph, is_sum = node.graph, node["p"] == 1
    terms = graph.apply("absolute", x) if is_sum else x
    return graph.apply(
        "divide_or_zero", x, graph.reduce("sum" if is_sum else "norm", terms, [node["axis"]], keeps=True)
    )


def _suppression(node: OnnxNode, boxes: Edge, scores: Edge, *given: Edge | None) -> Edge:
    graph = node.graph
    if node["center_point_box"]:
        centres, sides = graph.chunk(boxes, -1, 2)
        corners = [graph.apply(function, centres, graph.apply("divide", sides, 2)) for function in ("subtract", "add")]
        boxes = graph.concatenate(corners, -1)
    limits = zip([*given, None, None, None], (0, 0.0, -math.inf), strict=False)
    return graph.add(Suppression(), boxes, scores, *(edge or constant(default) for edge, default in limits))


def _random(node: OnnxNode, like: Edge | None = None, *, is_normal: bool) -> Edge:
    node.settings.ignore("seed")
    graph, dtype = node.graph, dtype_name(node["dtype"]) if node.get("dtype") or not like else like.dtype
    drawn = graph.add(Random(like.axes if like else tuple(node["shape"]), dtype, is_normal))
    start, spread = (node["mean"], node["scale"]) if is_normal else (node["low"], node["high"] - node["low"])
    return graph.apply("add", graph.apply("multiply", drawn, spread), start)


def _transformed(node: OnnxNode, function: str, x: Edge, axis: int, length: sizes.Size) -> Edge:
    """A complex number is stored as two values along the last axis."""
    graph = node.graph
    parts = [graph.index(x, {-1: place}) for place in range(x.shape[-1] or 1)]
    signal = graph.apply("complex", *parts) if len(parts) == 2 else parts[0]
    result = graph.move_axis(graph.add(Fourier(function, (length,)), graph.move_axis(signal, axis, -1)), -1, axis)
    if function == "irfft":
        return graph.unsqueeze(result, -1)
    return graph.stack([graph.apply("real", result), graph.apply("imag", result)], -1)


def _fourier(node: OnnxNode, x: Edge, length: Edge | None = None, given_axis: Edge | None = None) -> Edge:
    axis = x.axis(given_axis.stored().item() if given_axis else node.get("axis", -2))
    function = "i" * node["inverse"] + "r" * node["onesided"] + "fft"
    usual = 2 * (x.axes[axis] - 1) if function == "irfft" else x.axes[axis]
    return _transformed(node, function, x, axis, node.graph.sizes(length)[0] if length else usual)


def _short_time(node: OnnxNode, x: Edge, stride: Edge, window: Edge | None = None, length: Edge | None = None) -> Edge:
    graph, x = node.graph, x if x.rank == 3 else node.graph.unsqueeze(x, -1)
    (size,) = compositions.fixed(window.axes if window else graph.sizes(length) if length else x.axes[1:2], "frame")
    frames = graph.move_axis(graph.add(Frames(1, size, stride.stored().item()), x), -1, 2)
    frames = graph.apply("multiply", frames, graph.unsqueeze(window, -1)) if window else frames
    spectrum = _transformed(node, "fft", frames, 2, size)
    return graph.index(spectrum, {2: Interval(stop=size // 2 + 1)}) if node["onesided"] else spectrum


READERS: OnnxReaders = {
    **{name: partial(_pointwise, function) for name, function in _POINTWISE.items()},
    **{f"Reduce{name}": partial(_reduce, functions) for name, functions in _REDUCTIONS.items()},
    "Sum": partial(_of_all, "add"),
    "Max": partial(_of_all, "maximum"),
    "Min": partial(_of_all, "minimum"),
    "Mean": lambda node, *terms: node.graph.apply("divide", _of_all("add", node, *terms), len(terms)),
    "Div": lambda node, x, y: node.graph.apply("divide" if x.is_float else "truncated_divide", x, y),
    "Mod": lambda node, x, y: node.graph.apply("fmod" if node["fmod"] else "remainder", x, y),
    "BitShift": _shift,
    "Pow": _power,
    "Clip": _clip,
    "LeakyRelu": lambda node, x: node.graph.apply("leaky_relu", x, node["alpha"]),
    "Elu": lambda node, x: node.graph.apply("elu", x, *[node["alpha"]] * bool(node["alpha"] != 1)),
    "Selu": _selu,
    "HardSigmoid": lambda node, x: hard_sigmoid(node, x, node["alpha"], node["beta"]),
    "Gelu": lambda node, x: node.graph.apply("gelu_tanh" if node.get("approximate") == "tanh" else "gelu", x),
    "PRelu": lambda node, x, slopes: compositions.parametric_relu(node.graph, x, slopes),
    "IsInf": _is_infinite,
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
    "ArgMax": partial(_place_of, "argmax"),
    "ArgMin": partial(_place_of, "argmin"),
    "Softmax": partial(_softmax, "plain"),
    "LogSoftmax": partial(_softmax, "log"),
    "Hardmax": partial(_softmax, "hard"),
    "CumSum": partial(_cumulative, "sum"),
    "CumProd": partial(_cumulative, "prod"),
    "TopK": _top_k,
    "MatMul": lambda node, left, right: node.graph.matmul(left, right),
    "Gemm": gemm,
    "Einsum": lambda node, *inputs: node.graph.add(Einsum(node["equation"]), *inputs),
    "Det": lambda node, x: node.graph.add(Determinant(), x),
    "LpNormalization": _unit_length,
    "NonZero": lambda node, x: node.graph.transpose(node.graph.add(NonZero(), x), 1, 0),
    "NonMaxSuppression": _suppression,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), partial(_random, is_normal=True)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), partial(_random, is_normal=False)),
    "Bernoulli": _bernoulli,
    "DFT": _fourier,
    "STFT": _short_time,
}
