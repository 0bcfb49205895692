"""Operations that choose, order and repeat values."""

from collections.abc import Callable
from typing import Any

from porter.network import sizes
from porter.network.builder import Builder
from porter.network.operators.arrangement import (
    Counting,
    GatherPoints,
    Index,
    Interval,
    ReverseSequences,
    Roll,
    Tile,
    Triangle,
    Unstacking,
)
from porter.network.settings import Settings
from porter.network.steps import Edge


def _strided_slice(graph: Builder, settings: Settings, x: Edge, starts: Edge, stops: Edge, strides: Edge) -> Edge:
    masks = {name: settings[f"{name}_mask"] for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    entries = list(zip(graph.sizes(starts), graph.sizes(stops), strides.stored().tolist(), strict=True))

    def has(mask: str, entry: int) -> bool:
        return bool(masks[mask] >> entry & 1)

    stated = sum(not has("new_axis", entry) and not has("ellipsis", entry) for entry in range(len(entries)))
    indices: dict[int, Index] = {}
    added: list[int] = []
    axis = place = 0
    for entry, (start, stop, stride) in enumerate(entries):
        if has("ellipsis", entry):
            axis, place = axis + x.rank - stated, place + x.rank - stated
        elif has("new_axis", entry):
            added.append(place)
            place += 1
        elif has("shrink_axis", entry):
            indices[axis], axis = start, axis + 1
        else:
            indices[axis] = Interval(
                None if has("begin", entry) else start, None if has("end", entry) else stop, stride
            )
            axis, place = axis + 1, place + 1
    return graph.unsqueeze(graph.index(x, indices), *added)


def _slice(graph: Builder, _: Settings, x: Edge, starts: Edge, lengths: Edge) -> Edge:
    both = enumerate(zip(graph.sizes(starts), graph.sizes(lengths), strict=True))
    return graph.index(x, {axis: Interval(start, None if size == -1 else start + size) for axis, (start, size) in both})


def _gather(graph: Builder, settings: Settings, x: Edge, indices: Edge, axis: Edge | None = None) -> Edge:
    batch_axes = settings.get("batch_dims", 0)
    batch_axes += indices.rank if batch_axes < 0 else 0
    return graph.gather(x, indices, axis.stored().item() if axis else batch_axes, batch_axes)


def _pad(graph: Builder, settings: Settings, x: Edge, amounts: Edge, filling: Edge | None = None) -> Edge:
    flat, mode = graph.sizes(amounts), settings.get("mode", "constant").lower()
    pairs = {axis: flat[2 * axis : 2 * axis + 2] for axis in range(x.rank)}
    return graph.pad(x, pairs, mode, filling.stored().flat[0] if filling else 0)


def _band(graph: Builder, _: Settings, x: Edge, below: Edge, above: Edge) -> Edge:
    for sign, reach in ((-1, below), (1, above)):
        if (count := int(reach.stored())) >= 0:
            x = graph.add(Triangle(is_upper=sign < 0, diagonal=sign * count), x)
    return x


def _roll(graph: Builder, _: Settings, x: Edge, shifts: Edge, axes: Edge) -> Edge:
    return graph.add(Roll(tuple(graph.sizes(shifts)), tuple(map(x.axis, axes.stored().flat))), x)


def _one_hot(graph: Builder, settings: Settings, ids: Edge, depth: Edge, on: Edge, off: Edge) -> Edge:
    return graph.one_hot(ids, graph.sizes(depth)[0], on, off, settings["axis"])


def _reverse_sequences(graph: Builder, settings: Settings, x: Edge, counts: Edge) -> Edge:
    return graph.add(ReverseSequences(settings["batch_dim"], settings["seq_dim"]), x, counts)


READERS: dict[str, Callable[..., Any]] = {
    "Shape": lambda graph, settings, x: graph.lengths(x.axes, settings["out_type"]),
    "Size": lambda graph, settings, x: graph.length(sizes.product(x.axes), settings["out_type"]),
    "Rank": lambda graph, _, x: graph.length(x.rank, "int32"),
    "Reshape": lambda graph, _, x, shape: graph.reshape(x, graph.sizes(shape)),
    "Transpose": lambda graph, _, x, order: graph.transpose(x, *order.stored().flat),
    "ExpandDims": lambda graph, _, x, axis: graph.unsqueeze(x, axis.stored().item()),
    "Squeeze": lambda graph, settings, x: graph.squeeze(x, settings["squeeze_dims"] or None),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Gather": _gather,
    "GatherV2": _gather,
    "GatherNd": lambda graph, _, x, points: graph.add(GatherPoints(), x, points),
    "ReverseV2": lambda graph, _, x, axes: graph.flip(x, *axes.stored().flat),
    "ReverseSequence": _reverse_sequences,
    "Roll": _roll,
    "MatrixBandPart": _band,
    "ConcatV2": lambda graph, _, *inputs: graph.concatenate(inputs[:-1], inputs[-1].stored().item()),
    "Concat": lambda graph, _, axis, *parts: graph.concatenate(parts, axis.stored().item()),
    "Pack": lambda graph, settings, *parts: graph.stack(parts, settings["axis"]),
    "Unpack": lambda graph, settings, x: graph.add_many(Unstacking(x.axis(settings["axis"])), x),
    "Split": lambda graph, settings, axis, x: graph.chunk(x, axis.stored().item(), settings["num_split"]),
    "SplitV": lambda graph, _, x, lengths, axis: graph.split(x, axis.stored().item(), graph.sizes(lengths)),
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), _pad),
    "Tile": lambda graph, _, x, counts: graph.add(Tile(tuple(graph.sizes(counts))), x),
    "BroadcastTo": lambda graph, _, x, shape: graph.expand(x, graph.sizes(shape)),
    "Fill": lambda graph, _, shape, filling: graph.expand(filling, graph.sizes(shape)),
    "ZerosLike": lambda graph, _, x: graph.full(x.axes, 0, x.dtype),
    "OnesLike": lambda graph, _, x: graph.full(x.axes, 1, x.dtype),
    "Range": lambda graph, _, *bounds: graph.add(Counting(), *bounds),
    "OneHot": _one_hot,
}
