"""The conventions of where values lie: the input, padding, resizing, and the order of a reshape."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from porter.diagnosis.alignment import common_name, where
from porter.diagnosis.causes import input_convention, resize
from porter.diagnosis.dumps.conventions import Convention, Read
from porter.proof import views
from porter.proof.dumps.replay import redone
from porter.running.operations import plain_name
from porter.running.trace import Call
from porter.support.arrays import Array

_WIDEST_POOL = 8
_AS_SOURCE = "Do as the source does."


def of_inputs(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        if call.kind != "input" or call.outputs[0].dtype.kind != "f":
            continue
        shape = call.outputs[0].shape
        axis = next((axis for axis in (1, -1) if len(shape) == 4 and shape[axis] == 3), None)
        for words, prepare in _preparations(shape, axis):
            changed = np.asarray(prepare(call.outputs[0]), call.outputs[0].dtype)
            change = {call: partial(_constant, changed)}
            yield Convention(
                "input-convention", "takes the input as it is", f"takes it {words}", "Leave that out.", change
            )


def _constant(values: Array, *_: object) -> list[Array]:
    return [values]


def _preparations(shape: tuple[int, ...], axis: int | None) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    def prepared(change: Callable[[Array], Array], flips: bool, x: Array) -> Array:
        channels_last = np.moveaxis(x, axis or -1, -1)
        return np.moveaxis(change(channels_last[..., ::-1] if flips else channels_last), -1, axis or -1)

    for (name, change), flips in itertools.product(input_convention.USUAL.items(), (False, True) if axis else (False,)):
        steps = ["with its channels reversed (RGB against BGR)"] * flips + [name] * bool(name)
        if steps and (axis or "mean" not in name):
            yield " and ".join(steps), partial(prepared, change, flips)
    if axis:
        other = -1 if axis == 1 else 1
        moved = np.moveaxis(np.broadcast_to(0, shape), axis, other).shape
        place = "last" if axis == 1 else "first"
        yield f"as if its channels came {place}", lambda x: np.moveaxis(x.reshape(moved), other, axis)


def of_windows(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        label = plain_name(call.label)
        is_pool = "pool" in label and "adaptive" not in label and "global" not in label
        has_window = any(np.squeeze(values).ndim > 2 for values in call.weights.values())
        if (is_pool or (common_name(call) == "convolution" and has_window)) and call.inputs[0].ndim > 2:
            yield from _shifted_windows(call, "pool-padding" if is_pool else "padding")
        if is_pool and "max" not in label and call.inputs[0].ndim > 2:
            yield from _other_averages(call)
        for method, words in resize.others_than(call):
            change = {call: partial(_resized, method)}
            yield Convention("resize", f"resizes with {words.source}", f"with {words.target}", _AS_SOURCE, change)


def _resized(method: resize.ResizeMethod, call: Call, inputs: list[Array], _: Read) -> list[Array]:
    before, like = (views.channels_first(values, call) for values in (inputs[0], call.outputs[0]))
    after = resize.resized(before.reshape(-1, *before.shape[2:]), like.shape[2:], method).reshape(like.shape)
    return [np.asarray(np.moveaxis(after, 1, -1) if call.conventions.channels_last else after, like.dtype)]


def _with_margins(call: Call, inputs: list[Array], shift: int = 0, windows: int = 1) -> list[Array]:
    """Run the operation on its input with more windows of padding at each end, and drop those from the result.

    With a `shift`, so much of the padding moves from the start to the end.
    """
    before, after = call.inputs[0], call.outputs[0]
    margins, kept = [(0, 0)] * before.ndim, [slice(None)] * before.ndim
    for axis, stride in _strides(call).items():
        margins[axis] = (windows * stride - shift, windows * stride + shift)
        kept[axis] = slice(windows, windows + after.shape[axis])
    padded = np.pad(inputs[0], margins, constant_values=-np.inf if "max" in plain_name(call.label) else 0)
    return [values[tuple(kept)] for values in redone(call, [padded, *inputs[1:]])]


def _strides(call: Call) -> dict[int, int]:
    before, after = call.inputs[0], call.outputs[0]
    axes = range(1, before.ndim - 1) if call.conventions.channels_last else range(2, before.ndim)
    return {axis: max(round(before.shape[axis] / after.shape[axis]), 1) for axis in axes}


def _shifted_windows(call: Call, kind: str) -> Iterator[Convention]:
    def shifted(shift: int, call: Call, inputs: list[Array], _: Read) -> list[Array]:
        return _with_margins(call, inputs, shift)

    layer = "pool" if kind == "pool-padding" else "convolution"
    model = f"pads its {layer} of stride {max(_strides(call).values())} in one way"
    for shift, start, end in ((1, "less", "more, as SAME may"), (-1, "more", "less")):
        runtime = f"pads one {start} at the start, and at the end one {end}"
        yield Convention(kind, model, runtime, "Use the source's padding.", {call: partial(shifted, shift)})


def _other_averages(call: Call) -> Iterator[Convention]:
    def counting(call: Call, inputs: list[Array], _: Read) -> list[Array]:
        return _with_margins(call, inputs, windows=_WIDEST_POOL)

    def skipping(call: Call, inputs: list[Array], _: Read) -> list[Array]:
        return [redone(call, inputs)[0] / redone(call, [np.ones_like(inputs[0])])[0]]

    counts, skips = "counts the padding in its averages", "averages over the real values alone"
    yield Convention("pool-padding", skips, counts, _AS_SOURCE, {call: counting})
    yield Convention("pool-padding", counts, skips, _AS_SOURCE, {call: skipping})


def of_reshapes(calls: Sequence[Call]) -> Iterator[Convention]:
    """A runtime may flatten a map, or merge or split heads, in another order."""
    for call in calls:
        if not re.fullmatch(r"(unsafe)?view|reshape|flatten", plain_name(call.label)) or call.weights:
            continue
        before, after = call.inputs[0].shape, call.outputs[0].shape
        finer = max(before, after, key=len)
        if len(before) == len(after) or not 2 < len(finer) <= 5 or before[:1] != after[:1]:
            continue
        for order in itertools.islice(itertools.permutations(range(1, len(finer))), 1, None):
            words = (
                f"reshapes {before} to {after}{where(call)}",
                f"does so with the axes of {finer} in the order {(0, *order)}",
            )
            yield Convention("operation", *words, "Use the source's order.", {call: partial(_reshaped, (0, *order))})


def _reshaped(order: tuple[int, ...], call: Call, inputs: list[Array], _: Read) -> list[Array]:
    shape = call.outputs[0].shape
    if inputs[0].ndim > len(shape):
        return [inputs[0].transpose(order).reshape(shape)]
    return [inputs[0].reshape([shape[axis] for axis in order]).transpose(np.argsort(order))]
