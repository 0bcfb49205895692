"""Code for operators that only say how the elements are arranged. Most of them need none."""

import math
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import call
from porter.jobs.translate.values import Shuffle, Value, plain
from porter.network.operators.arrangement import Reshape, Transpose
from porter.network.steps import Sizes


def _long_axes(shape: Sizes) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _with_other_ones(code: Code, x: Value, shape: Sizes) -> Value:
    """Reshape x to a `shape` that differs from its own only in axes of length 1."""
    places = dict(zip(_long_axes(x.shape), _long_axes(shape), strict=True))
    # Keep each existing axis of length 1 that has a counterpart in the result.
    spare = [axis for axis, size in enumerate(shape) if size == 1]
    for axis in sorted(set(x.order) - set(places)):
        before = sum(other < axis for other in _long_axes(x.shape))
        fitting = [new for new in spare if sum(other < new for other in _long_axes(shape)) == before]
        if fitting:
            places[axis] = axis if axis in fitting else fitting[0]
            spare.remove(places[axis])
    if x.shuffle and len(shape) != x.rank:
        x = code.unshuffled(x)
    if not set(x.order) <= set(places):
        x = code.arranged(x, tuple(axis for axis in x.order if axis in places))
    return x.renumbered(places, shape)


def _transpose(code: Code, transpose: Transpose, x: Value) -> Value:
    places = {axis: place for place, axis in enumerate(transpose.order)}
    return code.unshuffled(x).renumbered(places, code.step.outputs[0].shape)


def _flattened(code: Code, x: Value) -> Value:
    """Flatten in torch's order of axes if the next weights can be reordered to match, or else in the source's."""
    step, inner = code.step, [axis for axis in x.order if axis]
    long = [axis for axis in inner if x.shape[axis] != 1]
    if long == sorted(long):
        return code.result(f"{code.arranged(x, (0, *inner))}.flatten(1)")
    if step in code.attempt.unshuffled or code.attempt.has_paths or None in x.shape[1:]:
        return code.result(f"{code.arranged(x)}.flatten(1)")
    sizes = [x.shape[axis] or 0 for axis in sorted(long)]
    places = np.arange(math.prod(sizes)).reshape(sizes).transpose([sorted(long).index(axis) for axis in long])
    code.attempt.shuffled.add(step)
    flat = code.result(f"{code.arranged(x, (0, *inner))}.flatten(1)")
    return replace(flat, shuffle=Shuffle(places.reshape(-1), frozenset([step])))


def _lie_together(x: Value, axes: list[int]) -> bool:
    return x.order[x.dim(axes[0]) :][: len(axes)] == tuple(axes)


def _in_place(code: Code, reshape: Reshape, x: Value, old: list[int], new: list[int]) -> Value:
    """Merge several axes, or split one, wherever they lie in torch. `new` has the places of the lengths."""
    ones = set(range(reshape.start, reshape.stop)) - set(old)
    order = tuple(axis for axis in x.order if axis not in ones)
    if not _lie_together(replace(x, order=order), old):
        code.attempt.moves += x.rank > 4
        order = tuple(sorted(order))
    x = code.arranged(x, order)
    first, last = x.dim(old[0]), x.dim(old[-1])
    if len(new) > 1:
        text = code.let(call(f"{x}.unflatten", first, code.sizes([reshape.lengths[place] for place in new])))
        code.unsplit[text, first, first + len(new) - 1] = x.code
    else:
        text = code.unsplit.get((x.code, first, last)) or call(f"{x}.flatten", first, *[last][: last + 1 < len(order)])
    growth = len(reshape.lengths) - (reshape.stop - reshape.start)
    kept = {axis: axis + growth * (axis >= reshape.stop) for axis in order if axis not in old}
    result = (
        *map(kept.__getitem__, order[:first]),
        *(reshape.start + place for place in new),
        *map(kept.__getitem__, order[last + 1 :]),
    )
    return replace(code.result(text, result), channels=None if x.channels is None else kept.get(x.channels))


def _reshape(code: Code, reshape: Reshape, x: Value) -> Value:
    source, result = code.step.inputs[0], code.step.outputs[0]
    if [size for size in source.axes if size != 1] == [size for size in result.axes if size != 1]:
        return _with_other_ones(code, x, result.shape)
    if result.rank == 2 and x.rank > 2 and reshape.start == 1:
        return _flattened(code, x)
    old = [axis for axis in range(reshape.start, reshape.stop) if x.shape[axis] != 1]
    new = [place for place, size in enumerate(reshape.lengths) if size != 1]
    if old and new and (len(old) == 1) != (len(new) == 1):
        return _in_place(code, reshape, x, old, new)
    long = [axis for axis in x.order if x.shape[axis] != 1]
    x = code.arranged(x, x.order if long == sorted(long) else None)
    lengths = [
        *map(x.length, range(reshape.start)),
        *code.sizes(reshape.lengths),
        *map(x.length, range(reshape.stop, x.rank)),
    ]
    # With one channel, channels first and last are the same, so leave that axis out for now.
    count = result.rank - (result.rank == 4 and result.shape[-1] == 1)
    return code.result(call(f"{x}.reshape", *lengths[:count] if count else [()]), plain(count))


WRITERS: Writers = {Reshape: _reshape, Transpose: _transpose}
