"""Operators that choose, order and repeat values. A sequence of tensors is a tuple, whose length is known now."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from porter.frameworks.onnx.lowering.nodes import OnnxNode, OnnxReaders, dtype_name
from porter.network import sizes
from porter.network.compositions import fixed
from porter.network.operators.arithmetic import NonZero
from porter.network.operators.arrangement import (
    Counting,
    GatherElements,
    GatherPoints,
    Index,
    Interval,
    Overwrite,
    PixelShuffle,
    ReverseSequences,
    Scatter,
    Tile,
    Triangle,
    Unstacking,
)
from porter.network.steps import Edge, constant

_REDUCTIONS = {"none": "", "add": "sum", "mul": "prod", "max": "max", "min": "min"}
Tensors = tuple[Edge, ...]


def _constant(node: OnnxNode) -> Edge:
    ((name, value),) = node.settings.items()
    return constant(np.asarray(value, np.float32 if name.startswith("value_float") else None))


def _reshape(node: OnnxNode, x: Edge, shape: Edge) -> Edge:
    copies = not node.get("allowzero")
    lengths = [x.axes[axis] if copies and size == 0 else size for axis, size in enumerate(node.graph.sizes(shape))]
    return node.graph.reshape(x, lengths)


def _flatten(node: OnnxNode, x: Edge) -> Edge:
    return node.graph.reshape(x, [sizes.product(x.axes[: node["axis"]]), sizes.product(x.axes[node["axis"] :])])


def _slice(node: OnnxNode, x: Edge, *given: Edge | None) -> Edge:
    first, last, axes, strides = [*given, None, None, None, None][:4]
    starts, stops = node.sizes("starts", first) or [], node.sizes("ends", last) or []
    every = zip(starts, stops, strides.stored().tolist() if strides else [1] * len(starts), strict=True)
    indices = {}
    for axis, (start, stop, stride) in zip(node.axes(axes) or range(len(starts)), every, strict=True):
        # Where Python would take nothing, a backward slice starts at the first element.
        is_early = stride < 0 and isinstance(start, int) and start < -1
        indices[axis] = Interval(sizes.combined("max", x.axes[axis] + start, 0) if is_early else start, stop, stride)
    return node.graph.index(x, indices)


def _scatter(node: OnnxNode, x: Edge, indices: Edge, values: Edge) -> Edge:
    return node.graph.add(Scatter(x.axis(node["axis"]), _REDUCTIONS[node.get("reduction", "none")]), x, indices, values)


def _scatter_points(node: OnnxNode, x: Edge, points: Edge, values: Edge) -> Edge:
    """An assignment to a slice is exported as the coordinates of all its elements."""
    reduction = _REDUCTIONS[node.get("reduction", "none")]
    if points.is_constant and points.stored().size and not reduction and points.stored().min() >= 0:
        listed = points.stored().reshape(-1, points.stored().shape[-1])
        starts, lengths = listed[0], listed[-1] - listed[0] + 1
        if lengths.min() > 0 and lengths.prod() == len(listed):
            block = np.indices(lengths).reshape(len(lengths), -1).T + starts
            if np.array_equal(block, listed):
                cuts = zip(starts.tolist(), lengths.tolist(), x.axes, strict=False)
                indices: list[Index] = [
                    Interval() if size == whole else Interval(start, start + size) for start, size, whole in cuts
                ]
                part = node.graph.reshape(values, [*lengths.tolist(), *x.axes[len(lengths) :]])
                return node.graph.add(Overwrite(tuple(indices)), x, part)
    return node.graph.add(Scatter(None, reduction), x, points, values)


def _split(node: OnnxNode, x: Edge, given: Edge | None = None) -> list[Edge]:
    node.settings.ignore("num_outputs")
    longest = (x.axes[node["axis"]] + node.count - 1) // node.count
    return node.graph.split(x, node["axis"], node.sizes("split", given) or [*[longest] * (node.count - 1), -1])


def _pad(
    node: OnnxNode, x: Edge, given: Edge | None = None, value: Edge | None = None, axes: Edge | None = None
) -> Edge:
    graph, flat = node.graph, node.sizes("pads", given) or []
    amounts: Mapping[int, Sequence[sizes.Size]] = {
        axis: (flat[place], flat[place + len(flat) // 2]) for place, axis in enumerate(node.axes(axes) or range(x.rank))
    }
    if any(isinstance(side, int) and side < 0 for side in flat):
        # Other modes than the constant one fill from what is left after the crop.
        crops, amounts = (
            {axis: tuple(sizes.combined(kind, side, 0) for side in pair) for axis, pair in amounts.items()}
            for kind in ("min", "max")
        )
        if node["mode"] == "constant":
            return graph.pad(_padded(node, x, amounts, value), crops)
        x = graph.pad(x, crops)
    return _padded(node, x, amounts, value)


def _padded(node: OnnxNode, x: Edge, amounts: Mapping[int, Sequence[sizes.Size]], value: Edge | None) -> Edge:
    graph = node.graph
    if value and value.values is None and node["mode"] == "constant":
        is_inside = graph.pad(graph.full(x.axes, True, "bool"), amounts)
        return graph.apply("where", is_inside, graph.pad(x, amounts), value)
    filling = value.stored().flat[0] if value and value.is_constant and value.stored().size else node.get("value", 0)
    return graph.pad(x, amounts, node["mode"], filling)


def _filled(node: OnnxNode, shape: Edge) -> Edge:
    filling = node.get("value", np.zeros(1, np.float32))
    return node.graph.expand(constant(filling.reshape(())), node.graph.sizes(shape))


def _eye(node: OnnxNode, like: Edge) -> Edge:
    graph = node.graph
    rows = graph.unsqueeze(graph.apply("add", graph.count(like.axes[0]), node["k"]), 1)
    hits = graph.apply("equal", rows, graph.count(like.axes[1]))
    return graph.cast(hits, dtype_name(node["dtype"]) if node.get("dtype") else like.dtype)


def _triangle(node: OnnxNode, x: Edge, diagonal: Edge | None = None) -> Edge:
    return node.graph.add(Triangle(bool(node["upper"]), node.graph.sizes(diagonal)[0] if diagonal else 0), x)


def _one_hot(node: OnnxNode, ids: Edge, depth: Edge, values: Edge) -> Edge:
    """A negative id counts from the end."""
    graph, (count,) = node.graph, node.graph.sizes(depth)
    ids = graph.cast(ids, "int64")
    ids = graph.apply("where", graph.apply("less", ids, 0), graph.apply("add", ids, graph.length(count)), ids)
    return graph.one_hot(ids, count, graph.index(values, {0: 1}), graph.index(values, {0: 0}), node["axis"])


def _compress(node: OnnxNode, x: Edge, condition: Edge) -> Edge:
    graph, axis = node.graph, node.get("axis")
    places = graph.squeeze(graph.add(NonZero(), condition), [1])
    return graph.gather(graph.reshape(x, [-1]) if axis is None else x, places, axis or 0)


def _reverse_sequences(node: OnnxNode, x: Edge, counts: Edge) -> Edge:
    return node.graph.add(ReverseSequences(node["batch_axis"], node["time_axis"]), x, counts)


def _blocks(node: OnnxNode, x: Edge, *, is_reversed: bool) -> Edge:
    return node.graph.add(PixelShuffle(node["blocksize"], 1, is_reversed, node.get("mode", "DCR") == "DCR"), x)


def _to_sequence(node: OnnxNode, x: Edge, given: Edge | None = None) -> Tensors:
    graph, axis, keeps = node.graph, x.axis(node["axis"]), node["keepdims"]
    if given and given.rank:
        return tuple(graph.split(x, axis, graph.sizes(given)))
    if not given and not keeps:
        return tuple(graph.add_many(Unstacking(axis), x))
    total, size = fixed([x.axes[axis], graph.sizes(given)[0] if given else 1], "number of parts")
    return tuple(graph.split(x, axis, [min(size, total - start) for start in range(0, total, size)]))


def _from_sequence(node: OnnxNode, parts: Tensors) -> Edge:
    return (node.graph.stack if node["new_axis"] else node.graph.concatenate)(parts, node["axis"])


def _inserted(_: OnnxNode, parts: Tensors, new: Edge, given: Edge | None = None) -> Tensors:
    place = given.stored().item() if given else len(parts)
    return (*parts[:place], new, *parts[place:])


def _erased(_: OnnxNode, parts: Tensors, given: Edge | None = None) -> Tensors:
    place = (given.stored().item() if given else -1) % len(parts)
    return (*parts[:place], *parts[place + 1 :])


def _empty(node: OnnxNode) -> Tensors:
    node.settings.ignore("dtype")
    return ()


READERS: OnnxReaders = {
    "Constant": _constant,
    "Identity": lambda _, x: x,
    "Shape": lambda node, x: node.graph.lengths(x.axes[node.get("start") : node.get("end")]),
    "Size": lambda node, x: node.graph.length(sizes.product(x.axes)),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda node, x, axes=None: node.graph.squeeze(x, node.axes(axes) or None),
    "Unsqueeze": lambda node, x, axes=None: node.graph.unsqueeze(x, *node.axes(axes)),
    "Transpose": lambda node, x: node.graph.transpose(x, *node.get("perm") or range(x.rank)[::-1]),
    "Slice": _slice,
    "Gather": lambda node, x, indices: node.graph.gather(x, indices, node["axis"]),
    "GatherElements": lambda node, x, indices: node.graph.add(GatherElements(x.axis(node["axis"])), x, indices),
    "GatherND": lambda node, x, points: node.graph.add(GatherPoints(node.get("batch_dims", 0)), x, points),
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_points,
    "Concat": lambda node, *parts: node.graph.concatenate(parts, node["axis"]),
    "Split": _split,
    "Pad": _pad,
    "Tile": lambda node, x, counts: node.graph.add(Tile(tuple(node.graph.sizes(counts))), x),
    "Expand": lambda node, x, shape: node.graph.expand(x, node.graph.sizes(shape)),
    "Range": lambda node, *bounds: node.graph.add(Counting(), *bounds),
    "ConstantOfShape": _filled,
    "EyeLike": _eye,
    "Trilu": _triangle,
    "OneHot": _one_hot,
    "Compress": _compress,
    "ReverseSequence": _reverse_sequences,
    "DepthToSpace": partial(_blocks, is_reversed=False),
    "SpaceToDepth": partial(_blocks, is_reversed=True),
    "SequenceEmpty": _empty,
    "SequenceConstruct": lambda _, *parts: parts,
    "SequenceAt": lambda _, parts, place: parts[place.stored().item()],
    "SequenceLength": lambda node, parts: node.graph.length(len(parts)),
    "SequenceInsert": _inserted,
    "SequenceErase": _erased,
    "SplitToSequence": _to_sequence,
    "ConcatFromSequence": _from_sequence,
}
