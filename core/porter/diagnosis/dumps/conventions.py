"""The other ways in which a runtime may compute a model's operations, as changes to those operations."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from porter.diagnosis.alignment import as_text, common_name, where
from porter.diagnosis.causes import activation, input_convention, norm_epsilon, resize
from porter.proof import views
from porter.proof.dumps.replay import Dataflow, Point, has_matrix, redone
from porter.running.operations import plain_name
from porter.running.rounding import FLOAT16_MAX, Precision
from porter.running.trace import Call
from porter.support.arrays import Array

#: Gives any earlier value, as the changed run has it.
Read = Callable[[Point], Array]
#: Gives a call's outputs for its inputs.
Change = Callable[[Call, list[Array], Read], list[Array]]

_MOVES = re.compile(
    r"(unsafe)?view|reshape|t|transpose|permute|(un)?squeeze|expand.*|clone|contiguous|alias|detach|identity|tocopy|cast"
)
_LARGEST_EPSILON = 1e-2
_WIDEST_POOL = 8
_AS_SOURCE = "Do as the source does."
# From torch's layout of a kernel to Keras's, to TensorFlow Lite's and to ggml's.
_KERNEL_ORDERS = ((2, 3, 1, 0), (0, 2, 3, 1), (3, 2, 1, 0))


@dataclass(frozen=True)
class Convention:
    kind: str
    #: What the model does, what a runtime with this convention does, and what to change in that runtime.
    model: str
    runtime: str
    advice: str
    changes: Mapping[Call, Change]
    #: If it hangs on a positive number: that number, and the same convention with another.
    number: float = 0.0
    with_number: "Callable[[float], Convention] | None" = None


def only_moves(call: Call) -> bool:
    return bool(_MOVES.fullmatch(plain_name(call.label)))


def with_arguments(arguments: Mapping[str, object]) -> Change:
    return lambda call, inputs, _: redone(call, inputs, None, **arguments)


def _with_result(change: Callable[[Array], Array]) -> Change:
    return lambda call, inputs, _: [change(values) for values in redone(call, inputs)]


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


def of_epsilons(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        for name, own in call.arguments.items():
            is_named = name in ("eps", "epsilon")
            if isinstance(own, float) and (is_named or (common_name(call) == "add" and 0 < own <= _LARGEST_EPSILON)):
                changes = partial(_epsilon_as_argument, call, name)
                yield from (_other_epsilon(own, changes, other) for other in norm_epsilon.USUAL if other != own)
    for scaling, shifting in _folded_norms(calls):
        roles = {role: _weight_called(shifting, role) for role in ("variance", "gamma", "beta")}
        gain, variance = np.ravel(scaling.constants[0]), np.asarray(roles["variance"])
        own = float(f"{np.median(((1 if roles['gamma'] is None else roles['gamma']) / gain) ** 2 - variance):.2g}")
        changes = partial(_epsilon_in_constants, scaling, shifting, variance, own, roles["beta"])
        yield from (_other_epsilon(own, changes, other) for other in norm_epsilon.USUAL if other != own)


def _other_epsilon(own: float, changes: Callable[[float], Mapping[Call, Change]], other: float) -> Convention:
    words = f"has epsilon {own:g}", f"has {other:.3g}", f"Set it to {own:g}."
    return Convention("norm-epsilon", *words, changes(other), other, partial(_other_epsilon, own, changes))


def _epsilon_as_argument(call: Call, name: str, epsilon: float) -> Mapping[Call, Change]:
    return {call: with_arguments({name: epsilon})}


def _weight_called(call: Call, role: str) -> Array | None:
    return next((values for name, values in call.weights.items() if name.endswith(role)), None)


def _folded_norms(calls: Sequence[Call]) -> Iterator[tuple[Call, Call]]:
    """Keras computes a batch norm's factor and term from the weights alone, and then multiplies and adds."""
    for call in calls:
        if common_name(call) == "add" and call.constants and _weight_called(call, "variance") is not None:
            yield from ((parent, call) for parent in call.parents if common_name(parent) == "mul" and parent.constants)


def _epsilon_in_constants(
    scaling: Call, shifting: Call, variance: Array, own: float, beta: Array | None, epsilon: float
) -> Mapping[Call, Change]:
    ratio, offset = np.sqrt((variance + own) / (variance + epsilon)), 0 if beta is None else beta

    def changed(constant: Callable[[Array], Array]) -> Change:
        def shaped(values: Array) -> Array:
            return np.asarray(constant(values.ravel()), values.dtype).reshape(values.shape)

        return lambda call, inputs, _: redone(call, inputs, shaped)

    return {
        scaling: changed(lambda gain: gain * ratio),
        shifting: changed(lambda term: offset + (term - offset) * ratio),
    }


def of_activations(flow: Dataflow, calls: Sequence[Call]) -> Iterator[Convention]:
    """An activation may take several operations, so each value is tested against all that it follows from."""
    sources: dict[Call, list[Point]] = {}
    found: list[tuple[Call, Point, str]] = []
    for call in calls:
        operands = [point for point in flow.operands(call) if point]
        if not operands or call.weights or any(point.values.shape != call.outputs[0].shape for point in operands):
            continue
        chains = [[*sources.get(point.call, ()), point] for point in operands]
        sources[call] = [point for point in chains[0] if all(point in chain for chain in chains)]
        if not only_moves(call) and common_name(call) != "softmax":
            named = ((point, activation.identify(point.values, call.outputs[0])) for point in sources[call])
            found += itertools.islice(((call, point, name) for point, name in named if name), 1)
    # The whole of a spelled-out activation comes before its parts.
    for call, start, name in reversed(found):
        others = {other: function for other, function in activation.FUNCTIONS.items() if other != name}
        for other, function in {**others, "no activation": lambda x: x}.items():
            change = {call: partial(_applied, function, start)}
            yield Convention("activation", f"applies {name}", f"applies {other}", f"Apply {name}.", change)
        if "relu" in name:
            yield from (_leaky(call, start, name, slope) for slope in (0.01, 0.1, 0.2))


def _leaky(call: Call, start: Point, own: str, slope: float) -> Convention:
    change = {call: partial(_applied, lambda x: np.where(x > 0, x, slope * x), start)}
    words = f"applies {own}", f"applies leaky relu ({slope:.3g})", f"Apply {own}."
    return Convention("activation", *words, change, slope, partial(_leaky, call, start, own))


def _applied(function: Callable[[Array], Array], start: Point, call: Call, _: list[Array], read: Read) -> list[Array]:
    return [np.asarray(function(read(start)), call.outputs[0].dtype)]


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


def too_large_for_float16(call: Call) -> bool:
    values = call.outputs[0]
    return values.dtype.kind == "f" and bool(values.size) and FLOAT16_MAX < values.max() < np.inf


def of_overflows(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in filter(too_large_for_float16, calls):
        change = {call: _with_result(lambda values: np.where(values > FLOAT16_MAX, np.inf, values))}
        model = f"has values of up to {call.outputs[0].max():.3g} in {as_text(call)}{where(call)}"
        yield Convention(
            "non-finite", model, "overflows there, as float16 does", "Compute that step in float32.", change
        )


def of_missing_steps(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        if only_moves(call) or call.kind == "input":
            continue
        for place, operand in enumerate(call.inputs):
            if operand.shape == call.outputs[0].shape and operand.dtype == call.outputs[0].dtype:
                runtime = (
                    "leaves that out"
                    if len(call.inputs) == 1
                    else f"passes on its operand {place + 1} of {len(call.inputs)} alone"
                )
                change = {call: partial(_passed_on, place)}
                yield Convention(
                    "operation", f"computes {as_text(call)}{where(call)}", runtime, "Add that step.", change
                )


def _passed_on(place: int, call: Call, inputs: list[Array], _: Read) -> list[Array]:
    return [inputs[place], *call.outputs[1:]]


def of_numbers(calls: Sequence[Call]) -> Iterator[Convention]:
    """A runtime may have another constant, such as a temperature or the factor of an embedding."""
    for call in calls:
        for name, own in call.arguments.items():
            if isinstance(own, float) and _LARGEST_EPSILON < abs(own) < np.inf:
                yield from (_other_number(call, name, own, factor) for factor in (0.5, 2))


def _other_number(call: Call, name: str, own: float, factor: float) -> Convention:
    words = (
        f"computes {as_text(call)}{where(call)}",
        f"has {own * factor:.4g} in place of {own:g}",
        f"Set it to {own:g}.",
    )
    change = {call: with_arguments({name: own * factor})}
    return Convention("operation", *words, change, factor, partial(_other_number, call, name, own))
