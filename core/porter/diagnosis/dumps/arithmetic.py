"""The conventions of arithmetic: epsilons, activations, constants, overflows and steps that are left out."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from porter.diagnosis.alignment import as_text, common_name, where
from porter.diagnosis.causes import activation, norm_epsilon
from porter.diagnosis.dumps.conventions import Change, Convention, Read, only_moves, with_arguments
from porter.proof.dumps.replay import Dataflow, Point, redone
from porter.running.operations import plain_name
from porter.running.rounding import FLOAT16_MAX
from porter.running.trace import Call
from porter.support.arrays import Array

_LARGEST_EPSILON = 1e-2
#: By whether the variance is unbiased, and whether epsilon is added after the root.
_NORM_FORMS = {
    (True, False): "takes the unbiased variance",
    (False, True): "adds epsilon after the root",
    (True, True): "takes the unbiased variance, and adds epsilon after the root",
}
_OVERFLOWS = "overflows there, as float16 does", "Compute that step in float32."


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


def of_norm_forms(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        epsilon = call.arguments.get("eps", call.arguments.get("epsilon"))
        if "layernorm" in plain_name(call.label) and isinstance(epsilon, float):
            for (unbiased, after_root), runtime in _NORM_FORMS.items():
                change = {call: partial(_with_other_spread, epsilon, unbiased, after_root)}
                model = "divides by the root of the biased variance plus epsilon"
                yield Convention("norm-form", model, runtime, "Normalise as the source does.", change)


def _with_other_spread(
    epsilon: float, unbiased: bool, after_root: bool, call: Call, inputs: list[Array], _: Read
) -> list[Array]:
    values, (normed, *others) = inputs[0], redone(call, inputs)
    bias = redone(call, [np.zeros_like(values), *inputs[1:]])[0]
    variance = values.var(-1, keepdims=True, ddof=int(unbiased))
    spread = np.sqrt(variance) + epsilon if after_root else np.sqrt(variance + epsilon)
    return [bias + (normed - bias) * np.sqrt(values.var(-1, keepdims=True) + epsilon) / spread, *others]


def of_softmax_axes(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        if "softmax" not in plain_name(call.label):
            continue
        rank = call.outputs[0].ndim
        for name, own in call.arguments.items():
            if name not in ("dim", "axis") or not isinstance(own, int):
                continue
            for other in (axis for axis in range(rank) if axis != own % rank):
                words = f"takes a softmax over axis {own % rank} of {rank}", f"takes it over axis {other}"
                yield Convention("operation", *words, "Use the source's axis.", {call: with_arguments({name: other})})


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


def too_large_for_float16(call: Call) -> bool:
    values = call.outputs[0]
    return values.dtype.kind == "f" and bool(values.size) and FLOAT16_MAX < values.max() < np.inf


def _squares_too_large(values: Array) -> Array:
    """The rows in which a norm's square overflows in float16."""
    return np.asarray(np.square(values - values.mean(-1, keepdims=True)).max(-1, keepdims=True) > FLOAT16_MAX)


def _with_infinite_variance(call: Call, inputs: list[Array], _: Read) -> list[Array]:
    return redone(call, [np.where(_squares_too_large(inputs[0]), 0, inputs[0]), *inputs[1:]])


def of_overflows(calls: Sequence[Call]) -> Iterator[Convention]:
    for call in calls:
        if "layernorm" in plain_name(call.label) and _squares_too_large(call.inputs[0]).any():
            model = f"squares values of up to {np.abs(call.inputs[0]).max():.3g} in {call.name}"
            yield Convention("non-finite", model, *_OVERFLOWS, {call: _with_infinite_variance})
    for call in filter(too_large_for_float16, calls):
        change = {call: _with_result(lambda values: np.where(values > FLOAT16_MAX, np.inf, values))}
        model = f"has values of up to {call.outputs[0].max():.3g} in {as_text(call)}{where(call)}"
        yield Convention("non-finite", model, *_OVERFLOWS, change)


def _with_result(change: Callable[[Array], Array]) -> Change:
    return lambda call, inputs, _: [change(values) for values in redone(call, inputs)]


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
                yield from (_other_number(call, name, own, factor) for factor in (0.5, 0.9, 1.1, 2))


def _other_number(call: Call, name: str, own: float, factor: float) -> Convention:
    words = (
        f"computes {as_text(call)}{where(call)}",
        f"has {own * factor:.4g} in place of {own:g}",
        f"Set it to {own:g}.",
    )
    change = {call: with_arguments({name: own * factor})}
    return Convention("operation", *words, change, factor, partial(_other_number, call, name, own))
