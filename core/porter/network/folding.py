"""Fold what is known before the model runs: constants, arithmetic on shapes, and steps that change nothing."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from porter.formats import dtypes
from porter.network import evaluation, sizes
from porter.network.operators.arithmetic import Cast, Pointwise, Random, Reduce, Softmax, broadcast
from porter.network.operators.arrangement import WHOLE, Concatenate, Expand, Indexing, Pad, Reshape, Tile, Transpose
from porter.network.operators.layers import Pool, Resize
from porter.network.sizes import Free
from porter.network.steps import Edge, Foreign, Operator, TensorType, constant
from porter.support.arrays import Array

if TYPE_CHECKING:
    from porter.network.builder import Builder

# A constant is computed now only if it has at most this many values, or no more than what it is made from.
_MOST_VALUES = 1 << 22
_MOST_LENGTHS, _MOST_SEARCHED = 64, 4096
#: The number that changes nothing, and whether it may come first.
_NEUTRAL = {
    "add": (0, True), "subtract": (0, False), "multiply": (1, True), "divide": (1, False), "power": (1, False),
    "maximum": (-math.inf, True), "minimum": (math.inf, True),
}  # fmt: skip
_less, _equal = partial(sizes.combined, "<"), partial(sizes.combined, "==")
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda left, right: left + right,
    "subtract": lambda left, right: left - right,
    "multiply": lambda left, right: left * right,
    "floor_divide": lambda left, right: left // right,
    "remainder": lambda left, right: left % right,
    "negative": lambda size: -size,
    "truncated_divide": partial(sizes.combined, "truncated"),
    "minimum": partial(sizes.combined, "min"),
    "maximum": partial(sizes.combined, "max"),
    "equal": _equal,
    "not_equal": lambda left, right: _equal(_equal(left, right), 0),
    "less": _less,
    "greater": lambda left, right: _less(right, left),
    "less_equal": lambda left, right: _less(left, right + 1),
    "greater_equal": lambda left, right: _less(right, left + 1),
    **dict.fromkeys(("floor", "ceil", "round"), lambda size: size),
}


def folded(graph: "Builder", operator: Operator, inputs: Sequence[Edge], types: list[TensorType]) -> list[Edge] | None:
    """Return edges that replace the step's results, or None if it has to run."""
    if same := _unchanged(operator, inputs, types):
        return [same]
    if (constants := computed(operator, inputs, types)) is not None:
        return constants
    if (lengths := _on_sizes(operator, inputs)) is not None:
        return [graph.lengths(items, dtype) for items, (_, dtype) in zip(lengths, types, strict=True)]
    shorter = _shortened(graph, operator, inputs, types[0])
    return [shorter] if shorter else None


def computed(operator: Operator, inputs: Sequence[Edge], types: Sequence[TensorType] = ()) -> list[Edge] | None:
    if not inputs or not all(edge.is_constant for edge in inputs) or next(operator.sizes(), None):
        return None
    arrays = [edge.stored() for edge in inputs]
    most = max(_MOST_VALUES, sum(values.size for values in arrays))
    if any(math.prod(size for size in axes if isinstance(size, int)) > most for axes, _ in types):
        return None
    try:
        found = evaluation.results(operator, arrays)
    except evaluation.NOT_COMPUTED:
        return None
    if not isinstance(operator, Foreign) and not operator.moves:
        found = [
            values.astype(dtypes.named(dtype), copy=False) for values, (_, dtype) in zip(found, types, strict=True)
        ]
    edges = [constant(values, inputs[0].name if operator.moves else "") for values in found]
    if operator.moves:
        for edge in edges:
            edge.label, edge.layer = inputs[0].label, inputs[0].layer
    return edges


def _unchanged(operator: Operator, inputs: Sequence[Edge], types: list[TensorType]) -> Edge | None:
    kept = _passed_on(operator, inputs)
    return kept if kept and len(types) == 1 and kept.type == (tuple(types[0].axes), types[0].dtype) else None


def _passed_on(operator: Operator, inputs: Sequence[Edge]) -> Edge | None:
    """Give the input that the result equals, provided that it has the same type."""
    match operator:
        case Reshape() | Cast() | Expand() | Tile() | Pointwise("identity"):
            return inputs[0]
        case Transpose(order) if list(order) == sorted(order):
            return inputs[0]
        case Indexing(indices) if all(index == WHOLE for index in indices):
            return inputs[0]
        case Pad(amounts) if all(pair == (0, 0) for pair in amounts):
            return inputs[0]
        case Concatenate():
            return next((part for part in inputs if 0 not in part.axes), inputs[0])
        case Pointwise("where") if inputs[0].is_constant and np.unique(inputs[0].stored()).size == 1:
            return inputs[1] if inputs[0].stored().all() else inputs[2]
        case Pointwise("bitwise_and" | "bitwise_or" as function) if inputs[0].dtype == "bool":
            return _other_than(function == "bitwise_and", inputs, may_be_first=True)
        case Pointwise(function) if function in _NEUTRAL:
            return _other_than(_NEUTRAL[function][0], inputs, may_be_first=_NEUTRAL[function][1])
    return None


def _other_than(neutral: float, inputs: Sequence[Edge], *, may_be_first: bool) -> Edge | None:
    if inputs[1].number == neutral:
        return inputs[0]
    return inputs[1] if may_be_first and inputs[0].number == neutral else None


def _as_sizes(edge: Edge) -> Array | None:
    if edge.values is None or not edge.is_constant:
        return edge.items
    values = edge.values
    if values.size > _MOST_LENGTHS or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        return None
    return values.astype(np.int64).astype(object) if np.array_equal(values, np.rint(values)) else None


def _on_sizes(operator: Operator, inputs: Sequence[Edge]) -> list[Array] | None:
    """Compute a step whose inputs are made of sizes."""
    if all(edge.items is None for edge in inputs) or next(operator.sizes(), None):
        return None
    items = [values for values in map(_as_sizes, inputs) if values is not None]
    if len(items) < len(inputs):
        return None
    match operator:
        case Cast(dtype) if dtype in ("int32", "int64", "float32", "float64") or inputs[0].dtype == "bool":
            return items
        case Reduce("prod", (0,), keeps) if inputs[0].rank == 1:
            return [np.array([sizes.product(items[0])], object).reshape([1] * keeps)]
        case Pointwise("invert") if inputs[0].dtype == "bool":
            return [np.asarray(np.frompyfunc(partial(_equal, 0), 1, 1)(items[0]), object)]
        case Pointwise("where") if inputs[0].is_constant:
            return [np.where(inputs[0].stored(), items[1], items[2])]
        case Pointwise(function) if function in _ON_SIZES:
            return [np.asarray(np.frompyfunc(_ON_SIZES[function], len(items), 1)(*items), object)]
    held = len(inputs) if operator.moves < 0 else operator.moves
    if held and all(edge.is_constant for edge in inputs[held:]):
        with suppress(*evaluation.NOT_COMPUTED):
            found = evaluation.results(operator, [*items[:held], *(edge.stored() for edge in inputs[held:])])
            if all(values.size <= _MOST_LENGTHS for values in found):
                return [values.astype(object) for values in found]
    return None


def _shortened(graph: "Builder", operator: Operator, inputs: Sequence[Edge], result: TensorType) -> Edge | None:
    """Do in one step what this one and the one before it do."""
    before = graph.maker(inputs[0]) if inputs else None
    # A nested model keeps its own last step.
    if before and before.owners == graph.owners:
        match before.operator, operator:
            case Transpose(first), Transpose(second):
                return graph.add(Transpose(tuple(first[axis] for axis in second)), before.inputs[0])
            case Reshape(), Reshape() if sizes.product(before.inputs[0].axes) == sizes.product(inputs[0].axes):
                return graph.reshape(before.inputs[0], [size for size in result.axes if size is not None])
            case Expand(), Cast():
                return graph.add(before.operator, graph.add(operator, before.inputs[0]))
    if isinstance(operator, Concatenate) and any(0 in part.axes for part in inputs):
        parts = [part for part in inputs if part.axes[operator.axis] != 0]
        return graph.add(operator, *parts) if 0 < len(parts) < len(inputs) else None
    if not isinstance(operator, Pointwise):
        return None
    for place, edge in enumerate(inputs):
        maker = graph.maker(edge)
        if maker and isinstance(maker.operator, Expand):
            plainer = [*inputs[:place], maker.inputs[0], *inputs[place + 1 :]]
            if broadcast([other.axes for other in plainer]) == result.axes:
                return graph.add(operator, *plainer)
    low, high = bounds(operator, inputs)
    if low == high and all(isinstance(size, Free | int) for size in result.axes):
        return graph.expand(constant(np.array(low, result.dtype)), [size for size in result.axes if size is not None])
    return None


def _range(edge: Edge) -> tuple[float, float]:
    values = edge.values
    if values is None or edge.is_weight or values.dtype.kind not in "biuf" or not 0 < values.size <= _MOST_SEARCHED:
        return edge.bounds
    return float(values.min()), float(values.max())


def bounds(operator: Operator, inputs: Sequence[Edge]) -> tuple[float, float]:
    """Follow the range of values. It shows that a dropout with a rate of 0 drops nothing, or that a state is zero."""
    held = inputs[: operator.moves if operator.moves > 0 else None]
    match operator:
        case Random(is_normal=False):
            return 0, 1 - 2**-24
        case Softmax(is_log=False) | Pointwise("sigmoid" | "hard_sigmoid"):
            return 0, 1
        case Pointwise("greater_equal"):
            return (1, 1) if _range(inputs[0])[0] >= _range(inputs[1])[1] > -math.inf else (0, 1)
        case Pointwise("add" | "floor" | "maximum" | "minimum" | "relu" | "relu6"):
            with np.errstate(invalid="ignore"):
                low, high = operator.compute(*(np.array(_range(edge)) for edge in inputs))
            return float(low), float(high)
        case Pointwise("multiply") if all(_range(edge)[0] >= 0 for edge in inputs):
            return 0, math.inf
        case Pool(counts_padding=False) | Reduce("mean" | "max" | "min") | Resize(mode="nearest" | "linear"):
            return _range(inputs[0])
        case _ if operator.moves:
            ends = [end for edge in held for end in _range(edge)] + [getattr(operator, "filling", _range(held[0])[0])]
            return min(ends), max(ends)
    return -math.inf, math.inf
