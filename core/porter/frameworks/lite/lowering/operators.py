"""TensorFlow Lite's operators as porter's own steps. Most are TensorFlow's operations under other names.

A reader is called with the `Builder`, the operator's options and its inputs. One that is left out is None.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from porter.frameworks.tf_graph.lowering import operations
from porter.frameworks.tf_graph.lowering.operations.arithmetic import pointwise
from porter.network import compositions
from porter.network.builder import Builder
from porter.network.compositions import fixed
from porter.network.operators.arithmetic import NonZero, Softmax
from porter.network.operators.arrangement import Interval, Scatter
from porter.network.operators.layers import Pool, Recurrence, Window
from porter.network.settings import Settings
from porter.network.steps import Edge, Untranslatable

#: TensorFlow's names, where they are not the same words in CamelCase.
_OTHER_NAMES = {
    "LOGISTIC": "Sigmoid", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod", "REDUCE_ANY": "Any",
    "REDUCE_ALL": "All", "PADV2": "PadV2", "TOPK_V2": "TopKV2", "BATCH_MATMUL": "BatchMatMul", "RFFT2D": "RFFT2D",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND", "BATCH_TO_SPACE_ND": "BatchToSpaceND", "LOCAL_RESPONSE_NORMALIZATION": "LRN",
}  # fmt: skip
#: For an attribute of TensorFlow's, the option that has its value.
_OPTIONS = {
    "num_split": "num_splits",
    "depth_radius": "radius",
    "DstT": "result_type",
    "out_type": "result_type",
    "output_type": "result_type",
}
_FUSED = {"RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "hard_tanh", "TANH": "tanh", "NONE": "identity"}


def with_tensorflows_names(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, **{theirs: options[own] for theirs, own in _OPTIONS.items() if own in options}}


def activation(options: Settings) -> str:
    name = options.get("fused_activation_function", "NONE")
    if name not in _FUSED:
        raise Untranslatable(f"its activation is {name}")
    return _FUSED[name]


def _window(options: Settings, size: Any) -> Window:
    dilation = [options.get(f"dilation_{axis}_factor", 1) for axis in "hw"]
    return Window.of(size, (options["stride_h"], options["stride_w"]), dilation, options["padding"].lower())


def _convolution(order: tuple[int, ...], graph: Builder, options: Settings, x: Edge, *weights: Edge | None) -> Edge:
    options.ignore("depth_multiplier")
    kernel, bias = [*weights, None][:2]
    assert kernel
    window = _window(options, fixed(kernel.axes[1:3], "kernel size"))
    return compositions.convolution(graph, x, graph.transpose(kernel, *order), bias, window, 3)


def _transposed(
    graph: Builder, options: Settings, shape: Edge, kernel: Edge, x: Edge, bias: Edge | None = None
) -> Edge:
    window, is_same = _window(options, fixed(kernel.axes[1:3], "kernel size")), options["padding"] == "SAME"
    kernel, wanted = graph.transpose(kernel, 3, 0, 1, 2), graph.sizes(shape)[1:3]
    result = compositions.transposed_to_size(graph, x, kernel, window, 3, wanted, is_centred=is_same)
    return graph.apply("add", result, bias or 0)


def _pool(graph: Builder, options: Settings, x: Edge, *, is_max: bool) -> Edge:
    return graph.add(Pool(_window(options, (options["filter_height"], options["filter_width"])), 3, is_max), x)


def _dense(graph: Builder, options: Settings, x: Edge, matrix: Edge, bias: Edge | None = None) -> Edge:
    if not options["keep_num_dims"]:
        x = graph.reshape(x, [-1, matrix.axes[1]], is_stated=False)
    return compositions.linear(graph, x, graph.transpose(matrix, 1, 0), bias)


def _reshape(graph: Builder, options: Settings, x: Edge, shape: Edge | None = None) -> Edge:
    stated = options.get("new_shape", ())
    return graph.reshape(x, graph.sizes(shape) if shape and shape.rank == 1 else stated)


def _softmax(graph: Builder, options: Settings, x: Edge) -> Edge:
    return graph.add(Softmax(x.rank - 1), graph.apply("multiply", x, options["beta"]))


def _unit_length(graph: Builder, _: Settings, x: Edge) -> Edge:
    return graph.apply("divide", x, graph.clamp(graph.reduce("norm", x, [-1], keeps=True), np.float32(1e-6)))


def _gather(graph: Builder, options: Settings, x: Edge, indices: Edge) -> Edge:
    return graph.gather(x, indices, options["axis"], options["batch_dims"] % max(indices.rank, 1))


def _scatter(graph: Builder, _: Settings, points: Edge, values: Edge, shape: Edge) -> Edge:
    return graph.add(Scatter(None, "sum"), graph.full(graph.sizes(shape), 0, values.dtype), points, values)


def _updated(graph: Builder, _: Settings, x: Edge, part: Edge, starts: Edge) -> Edge:
    """Only the first axis may be cut, as it is where a loop writes its results."""
    if part.shape[1:] != x.shape[1:]:
        raise Untranslatable("it overwrites a part of another axis than the first")
    start = graph.sizes(starts)[0]
    before, after = (graph.index(x, {0: cut}) for cut in (Interval(stop=start), Interval(start + part.axes[0])))
    return graph.concatenate([before, part, after], 0)


def _sequence_lstm(graph: Builder, options: Settings, x: Edge, *given: Edge | None) -> Edge:
    """Its inputs are a matrix for each gate, peepholes, biases, a projection, its two states, and layer norms."""
    groups = {"weight_ih": given[0:4], "weight_hh": given[4:8], "bias_ih": given[11:15]}
    if not all(all(group) for group in groups.values()) or any([*given[8:11], *given[15:17], *given[19:]]):
        raise Untranslatable("torch's LSTM has no coupled gates, peepholes, projections or norms")
    options.ignore("proj_clip")
    weights = {role: graph.concatenate([edge for edge in group if edge], 0) for role, group in groups.items()}
    layer = Recurrence("LSTM", activation(options), limit=options["cell_clip"])
    swap = (1, 0, 2) if options["time_major"] else (0, 1, 2)
    return graph.transpose(graph.add(layer, graph.transpose(x, *swap), **weights), *swap)


def _sequence_rnn(
    graph: Builder, options: Settings, x: Edge, kernel: Edge, recurrent: Edge, bias: Edge, *_: Edge
) -> Edge:
    swap = (1, 0, 2) if options["time_major"] else (0, 1, 2)
    weights = {"weight_ih": kernel, "weight_hh": recurrent, "bias_ih": bias}
    return graph.transpose(
        graph.add(Recurrence("RNN", activation(options)), graph.transpose(x, *swap), **weights), *swap
    )


#: Their fused activation is that of their cell.
RECURRENT: dict[str, Callable[..., Any]] = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _sequence_rnn,
}
_OWN: dict[str, Callable[..., Any]] = {
    "CONV_2D": partial(_convolution, (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_convolution, (3, 0, 1, 2)),
    "TRANSPOSE_CONV": _transposed,
    "MAX_POOL_2D": partial(_pool, is_max=True),
    "AVERAGE_POOL_2D": partial(_pool, is_max=False),
    "FULLY_CONNECTED": _dense,
    "RESHAPE": _reshape,
    "SOFTMAX": _softmax,
    "L2_NORMALIZATION": _unit_length,
    "GATHER": _gather,
    "SCATTER_ND": _scatter,
    "DYNAMIC_UPDATE_SLICE": _updated,
    "EMBEDDING_LOOKUP": lambda graph, _, ids, table: graph.gather(table, ids),
    "CONCATENATION": lambda graph, options, *parts: graph.concatenate(parts, options["axis"]),
    "PRELU": lambda graph, _, x, slopes: compositions.parametric_relu(graph, x, slopes),
    "GELU": lambda graph, options, x: graph.apply("gelu_tanh" if options.get("approximate") else "gelu", x),
    "HARD_SWISH": partial(pointwise, "hard_swish"),
    "RELU_N1_TO_1": partial(pointwise, "hard_tanh"),
    "RELU_0_TO_1": lambda graph, _, x: graph.clamp(x, 0, 1),
    "WHERE": lambda graph, _, x: graph.add(NonZero(), x),
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), lambda graph, _, x: graph.cast(x, "float32")),
    **RECURRENT,
}


def reader_for(label: str) -> Callable[..., Any] | None:
    name = _OTHER_NAMES.get(label, "".join(map(str.capitalize, label.split("_"))) if label.isupper() else "")
    return _OWN.get(label) or operations.READERS.get(name)
