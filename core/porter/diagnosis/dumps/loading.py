"""The ways in which a runtime may load a weight wrongly: in another order, rounded, or into another layer."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from porter.diagnosis.dumps.conventions import Convention, Read, only_moves, with_arguments
from porter.proof.dumps.replay import Dataflow, Point, has_matrix, redone
from porter.running.rounding import Precision
from porter.running.trace import Call
from porter.support.arrays import Array

# From torch's layout of a kernel to Keras's, to TensorFlow Lite's and to ggml's.
_KERNEL_ORDERS = ((2, 3, 1, 0), (0, 2, 3, 1), (3, 2, 1, 0))


def of_exchanges(flow: Dataflow, calls: Sequence[Call]) -> Iterator[Convention]:
    """Two layers that read one value, as a gate and an up projection do, may have been loaded into each other."""

    def past_moves(point: Point) -> Point:
        while only_moves(point.call) and (operand := flow.operands(point.call)[0]):
            point = operand
        return point

    siblings: dict[tuple[Point, tuple[int, ...]], dict[Point, list[Call]]] = {}
    for call in calls:
        for operand in filter(None, flow.operands(call)):
            layer = past_moves(operand).call
            # What the calls read is the layer's own output, unless the dump has it in a later form.
            if (
                has_matrix(layer)
                and (operand.call is layer or operand.call not in calls)
                and (fed := flow.operands(layer)[0])
            ):
                siblings.setdefault((past_moves(fed), operand.values.shape), {}).setdefault(operand, []).append(call)
    for readers in siblings.values():
        for first, second in itertools.combinations(readers, 2):
            change = partial(_reading_exchanged, flow, {first: second, second: first})
            model = f"has {past_moves(first).call.name} and {past_moves(second).call.name}"
            changes = dict.fromkeys([*readers[first], *readers[second]], change)
            yield Convention(
                "weights-swapped", model, "has each in the other's place", "Exchange their weights.", changes
            )


def _reading_exchanged(
    flow: Dataflow, others: Mapping[Point, Point], call: Call, _: list[Array], read: Read
) -> list[Array]:
    return redone(call, flow.inputs_from(call, lambda point: read(others.get(point, point))))


def _misreadings(values: Array) -> Iterator[tuple[str, str, Array]]:
    """The kind of fault, what a runtime does, and the tensor that it then has."""
    if np.squeeze(values).ndim == 1:
        yield "weights-differ", "has zeros in its place", np.zeros_like(values)
        yield "weights-differ", "has ones in its place", np.ones_like(values)
        yield "norm-form", "adds 1 to it", values + 1
        yield "norm-form", "has 1 less, as where a stored weight w stands for 1 + w", values - 1
        return
    for first, second in itertools.combinations(range(values.ndim), 2):
        if 1 < values.shape[first] == values.shape[second]:
            words = "has it transposed" if values.ndim == 2 else f"has its axes {first} and {second} exchanged"
            yield "weights-permuted", words, values.swapaxes(first, second)
            if values.ndim > 2:
                yield (
                    "weights-permuted",
                    f"has it flipped along the axes {first} and {second}",
                    np.flip(values, (first, second)),
                )
    for order in itertools.permutations(range(values.ndim)) if values.ndim <= 4 else ():
        moved = values.transpose(order)
        if moved.shape != values.shape and (values.ndim == 2 or order in _KERNEL_ORDERS):
            words = "reads its values in another order of axes, as a reshape in place of a transpose does"
            yield "weights-permuted", words, moved.reshape(values.shape)
            yield "weights-permuted", words, values.reshape(moved.shape).transpose(np.argsort(order))


def of_weights(calls: Sequence[Call]) -> Iterator[Convention]:
    weighted = [call for call in calls if call.weights and call.redo]
    for precision in (Precision.FLOAT16, Precision.BFLOAT16) if weighted else ():
        change = dict.fromkeys(weighted, partial(_with_constants, precision.rounded))
        words = "has its weights in float32", f"has them rounded to {precision.value}"
        yield Convention("precision", *words, f"If that is meant, add --precision {precision.value}.", change)
    for call in weighted:
        for argument, values in call.redo.weights().items() if call.redo else ():
            named = (
                name
                for name, weight in call.weights.items()
                if np.may_share_memory(weight, values) or weight.size == values.size
            )
            name = next(named, argument)
            for kind, runtime, other in _misreadings(values):
                yield Convention(
                    kind,
                    f"has {name}",
                    runtime,
                    "Load it as the source has it.",
                    {call: with_arguments({argument: other})},
                )


def _with_constants(change: Callable[[Array], Array], call: Call, inputs: list[Array], _: Read) -> list[Array]:
    return redone(call, inputs, change)
