"""Give the target the source's inputs, in the layout that it takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from porter.parity import views
from porter.parity.measure import relative_error
from porter.running.protocol import FEATURES_LAST, Call, Inputs, Runner, Trace
from porter.support.arrays import Array
from porter.support.errors import PorterError
from porter.support.modules import failure

_ASK = "Give the target its own inputs, with target_inputs= or --target-input."


def each(change: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    if isinstance(inputs, Mapping):
        return {key: change(value) for key, value in inputs.items()}
    return tuple(map(change, inputs)) if isinstance(inputs, tuple) else change(inputs)


def arrays(inputs: Inputs) -> list[Array]:
    return list(inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs])


def traced(runner: Runner, inputs: Inputs, side: str, *, inner: bool = True) -> Trace:
    try:
        return runner.trace(inputs, inner=inner)
    except PorterError:
        raise
    except Exception as error:
        shapes = ", ".join(str(one.shape) for one in arrays(inputs))
        raise PorterError(f"the {side} failed on inputs of shape {shapes} with {failure(error)}") from error


def _unchanged(inputs: Inputs) -> Inputs:
    return inputs


def _mover(axes: tuple[int, int], least_rank: int) -> Callable[[Inputs], Inputs]:
    def move(values: Array) -> Array:
        image = values.ndim >= least_rank and values.dtype.kind == "f"
        return np.ascontiguousarray(np.moveaxis(values, *axes)) if image else values

    return lambda inputs: each(move, inputs)


def _first_layers(trace: Trace) -> list[Call]:
    return [
        call
        for call in trace.calls
        if call.weights and call.inputs and not any(one.weights for one in call.ancestors())
    ]


def _first_inputs(trace: Trace) -> list[Array]:
    """What the first layers get, in a layout that does not depend on the framework."""
    first = _first_layers(trace)
    spatial = ("conv", "conv_transpose", "batch_norm", "group_norm")
    return [views.channels_first(call.inputs[0], call) if call.kind in spatial else call.inputs[0] for call in first]


def arrangement(source: Runner, target: Runner, trace: Trace, inputs: Inputs) -> Callable[[Inputs], Inputs]:
    """What to do to each batch for the target. Only a layout that it runs on is considered."""
    styles, ranks = (source.style, target.style), {one.ndim for one in arrays(inputs) if one.dtype.kind == "f"}
    if max(ranks, default=0) < 3 or (styles[0] == styles[1] and "onnx" not in styles):
        return _unchanged
    directions = [(-1, 1)] if styles[0] == "keras" else [(1, -1)] if styles[0] == "torch" else [(-1, 1), (1, -1)]
    moves = [
        _mover(axes, rank)
        for axes in directions
        for rank in ([4] if max(ranks) > 3 else []) + ([3] if 3 in ranks else [])
    ]
    expected_to_move = max(ranks) > 3 and "keras" in styles and "callable" not in styles
    options = [*moves, _unchanged] if expected_to_move else [_unchanged, *moves]
    theirs, running, complaint = _first_inputs(trace), list[Callable[[Inputs], Inputs]](), None
    for option in options:
        try:
            ours = _first_inputs(traced(target, option(inputs), "target"))
        except PorterError as error:
            complaint = complaint or error
            continue
        if any(relative_error(one, other) <= views.ROUNDING for one in theirs for other in ours):
            if running == [_unchanged] and all(call.kind in FEATURES_LAST for call in _first_layers(trace)):
                raise PorterError(
                    "the target runs on these inputs, but its first layer gets them with two axes exchanged. "
                    f"If that is a stray transpose, remove it. If not: {_ASK}"
                )
            return option
        running.append(option)
        if "callable" in styles:
            break
    if not running:
        raise PorterError(f"{complaint}\nIf it takes another layout: {_ASK}")
    if len(running) > 1 and max(ranks) == 3 and theirs:
        raise PorterError(
            f"cannot tell whether the target takes the channel axis first or last; it runs on both. {_ASK}"
        )
    return running[0]
