"""Operations that only say how the elements are arranged. Most of them write no code."""

import math
from dataclasses import replace

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call
from porter.jobs.translate.operations import lengths
from porter.jobs.translate.values import Length, Shuffle, Value, plain
from porter.network.steps import Sizes, Step
from porter.network.translator import Translator

_IMAGE_RANK = 4


def _long_axes(shape: Sizes) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def with_other_ones(code: Code, x: Value, shape: Sizes) -> Value:
    """Reshape x to a `shape` that differs from its own only in axes of length 1."""
    if lengths.are_lengths([x]) and None not in shape:
        return lengths.moved(code, lengths.items(x).reshape([size or 0 for size in shape]))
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


def _same_elements(code: Code, step: Step, x: Value, *_: Value) -> Value:
    shape = step.outputs[0].shape
    if len(_long_axes(shape)) != len(_long_axes(x.shape)):
        # Only now is it known that an axis has one element.
        dropped = {x.axis(axis) for axis in step.settings["squeeze_dims"]}
        x = replace(x, shape=tuple(1 if axis in dropped else size for axis, size in enumerate(x.shape)))
    return with_other_ones(code, x, shape)


def _transpose(code: Code, step: Step, x: Value, order: Value) -> Value:
    places = {x.axis(axis): place for place, axis in enumerate(code.fixed(order, "order"))}
    return code.unshuffled(x).renumbered(places, step.outputs[0].shape)


def _flattened(code: Code, step: Step, x: Value) -> Value:
    """Flatten in torch's order of axes if the next weights can be reordered to match, or else in the source's."""
    inner = [axis for axis in x.order if axis]
    long = [axis for axis in inner if x.shape[axis] != 1]
    if long == sorted(long):
        return code.result(f"{code.arranged(x, (0, *inner))}.flatten(1)")
    if step in code.attempt.unshuffled or None in x.shape[1:]:
        return code.result(f"{code.arranged(x)}.flatten(1)")
    sizes = [x.shape[axis] or 0 for axis in sorted(long)]
    places = np.arange(math.prod(sizes)).reshape(sizes).transpose([sorted(long).index(axis) for axis in long])
    code.attempt.shuffled.add(step)
    flat = code.result(f"{code.arranged(x, (0, *inner))}.flatten(1)")
    return replace(flat, shuffle=Shuffle(places.reshape(-1), frozenset([step])))


def _keeps_batch(x: Value, shape: Sizes, sizes: list[Length]) -> bool:
    if None not in x.shape[1:] + shape[1:]:
        return math.prod(size or 0 for size in x.shape[1:]) == math.prod(size or 0 for size in shape[1:])
    return sizes[0] == x.length(0)


def _reshape(code: Code, step: Step, x: Value, target: Value) -> Value:
    shape, sizes = step.outputs[0].shape, code.integers(target)
    before, after = ([sizes[axis] for axis in _long_axes(sizes)] for sizes in (x.shape, shape))
    named = [x.length(axis) for axis in _long_axes(x.shape)] == [sizes[axis] for axis in _long_axes(shape)]
    if named or (before == after and before.count(None) <= 1):
        return with_other_ones(code, x, shape)
    if len(shape) == 2 and x.rank > 2 and _keeps_batch(x, shape, sizes):
        return _flattened(code, step, x)
    # With one channel, channels first and last are the same, so leave that axis out for now.
    count = len(shape) - (len(shape) == _IMAGE_RANK and shape[-1] == 1)
    long = [axis for axis in x.order if x.shape[axis] != 1]
    x = code.arranged(x, x.order if long == sorted(long) else None)
    return code.result(call(f"{x}.reshape", *sizes[:count] if count else [()]), plain(count))


TRANSLATORS = [
    Translator("tf.Reshape", _reshape, any_layout=True),
    Translator("tf.Transpose", _transpose, any_layout=True),
    Translator("tf.ExpandDims", _same_elements, any_layout=True),
    Translator("tf.Squeeze", _same_elements, any_layout=True),
]
