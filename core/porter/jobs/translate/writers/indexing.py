"""Code for operators that pick and overwrite elements."""

from collections.abc import Sequence
from dataclasses import replace

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call
from porter.jobs.translate.values import Value
from porter.network.operators.arrangement import (
    Frames,
    Gather,
    GatherElements,
    GatherPoints,
    Index,
    Indexing,
    Interval,
    Overwrite,
    ReverseSequences,
    Roll,
    Scatter,
    Triangle,
)


def _index_code(code: Code, index: Index) -> str:
    if not isinstance(index, Interval):
        return str(code.size(index))
    start, stop = ("" if end is None else code.size(end) for end in index[:2])
    return f"{start}:{stop}{'' if index.stride == 1 else f':{index.stride}'}"


def _forwards(index: Index) -> Index:
    """Convert a slice with a negative stride, which torch refuses, to the same slice of the flipped axis."""
    if not isinstance(index, Interval) or index.stride > 0:
        return index
    start, stop = (None if end is None else -1 - end for end in index[:2])
    return Interval(start, stop, -index.stride)


def _subscript(code: Code, indices: Sequence[Index]) -> str:
    words = [_index_code(code, _forwards(index)) for index in indices]
    while words and words[-1] == ":":
        words.pop()
    if len(words) == len(indices) > 2 and set(words[:-1]) == {":"}:
        words = ["...", words[-1]]
    return f"[{', '.join(words)}]" if words else ""


def _indexing(code: Code, indexing: Indexing, x: Value) -> Value:
    x = code.whole(x)
    own = [indexing.indices[axis] for axis in x.order]
    flipped = [dim for dim, index in enumerate(own) if isinstance(index, Interval) and index.stride < 0]
    text = call(f"{x}.flip", *flipped) if flipped else str(x)
    cut = {axis for axis, index in enumerate(indexing.indices) if index != Interval()}
    is_border = all(isinstance(index, Interval) and index.stride == 1 for index in own)
    if x.rank == 4 and x.channels is not None and cut.isdisjoint((0, x.channels)) and is_border:
        code.comment("Crop the maps.")
    remaining = [axis for axis, index in enumerate(indexing.indices) if isinstance(index, Interval)]
    places = {axis: place for place, axis in enumerate(remaining)}
    result = code.result(text + _subscript(code, own), tuple(places[axis] for axis in x.order if axis in places))
    return replace(result, channels=None if x.channels is None else places.get(x.channels))


def _overwrite(code: Code, overwrite: Overwrite, x: Value, part: Value) -> str:
    cuts = [index if isinstance(index, Interval) else Interval(index, index + 1) for index in overwrite.indices]
    named = {
        dim: tuple(None if end is None else code.size(end) for end in cut[:2])
        for dim, cut in enumerate(cuts)
        if cut != Interval()
    }
    ranges = ", ".join(f"{dim}: ({start}, {stop})" for dim, (start, stop) in named.items())
    return f"overwritten({code.arranged(x)}, {code.arranged(part)}, {{{ranges}}})"


def _long(code: Code, indices: Value) -> str:
    return f"{code.arranged(indices)}{'' if indices.dtype == 'int64' or indices.is_constant else '.long()'}"


def _gather(code: Code, gather: Gather, x: Value, indices: Value) -> Value:
    axis = gather.axis
    if gather.batch_axes:
        return code.result(f"gather({code.arranged(x)}, {code.arranged(indices)}, {axis}, {gather.batch_axes})")
    picks = code.arranged(indices) if indices.dtype in ("int32", "int64") else _long(code, indices)
    if indices.rank == 1:
        x = code.whole(x)
        return code.like(x, f"{x}[{':, ' * x.dim(axis)}{picks}]")
    return code.result(f"{code.arranged(x)}[{':, ' * axis}{picks}]")


def _gather_elements(code: Code, gather: GatherElements, x: Value, indices: Value) -> str:
    x = code.arranged(x)
    return f"{x}.gather({gather.axis}, {_long(code, indices)} % {x.length(gather.axis)})"


def _gather_points(code: Code, gather: GatherPoints, x: Value, points: Value) -> str:
    if gather.batch_axes:
        return f"gather_points({code.arranged(x)}, {_long(code, points)}, {gather.batch_axes})"
    return f"{code.arranged(x)}[{code.arranged(points)}.unbind(-1)]"


def _scatter(code: Code, scatter: Scatter, x: Value, indices: Value, values: Value) -> str:
    x, values = code.arranged(x), code.arranged(values)
    reduction = {"max": "amax", "min": "amin"}.get(scatter.reduction, scatter.reduction)
    if scatter.axis is None and reduction in ("", "sum"):
        points = Expression(f"{_long(code, indices)}.unbind(-1)")
        return call(f"{x}.index_put", points, Expression(values), accumulate=bool(reduction) or None)
    if scatter.axis is None:
        return call("scatter_points", Expression(x), Expression(_long(code, indices)), Expression(values), reduction)
    arguments = (scatter.axis, Expression(f"{_long(code, indices)} % {x.length(scatter.axis)}"), Expression(values))
    return call(f"{x}.scatter_reduce", *arguments, reduction) if reduction else call(f"{x}.scatter", *arguments)


def _reverse_sequences(code: Code, reverse: ReverseSequences, x: Value, counts: Value) -> Value:
    first = (reverse.batch_axis, reverse.time_axis)
    x = code.arranged(x, (*first, *(axis for axis in range(x.rank) if axis not in first)))
    return code.like(x, f"reverse_sequences({x}, {code.arranged(counts)})")


def _roll(code: Code, roll: Roll, x: Value) -> Value:
    x = code.whole(x)
    return code.like(x, call(f"{x}.roll", code.sizes(roll.shifts), list(map(x.dim, roll.axes))))


def _triangle(code: Code, triangle: Triangle, x: Value) -> str:
    return call(f"{code.arranged(x)}.{'triu' if triangle.is_upper else 'tril'}", code.size(triangle.diagonal))


def _frames(code: Code, frames: Frames, x: Value) -> Value:
    x = code.whole(x)
    return code.result(call(f"{x}.unfold", x.dim(frames.axis), frames.size, frames.stride), (*x.order, x.rank))


WRITERS: Writers = {
    Indexing: _indexing,
    Overwrite: _overwrite,
    Gather: _gather,
    GatherElements: _gather_elements,
    GatherPoints: _gather_points,
    Scatter: _scatter,
    ReverseSequences: _reverse_sequences,
    Roll: _roll,
    Triangle: _triangle,
    Frames: _frames,
}
