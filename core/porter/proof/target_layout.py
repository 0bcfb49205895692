"""Give the target the source's inputs, in the layout that it takes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from porter.declare.conventions import Conventions
from porter.proof import views
from porter.running.calling import CANNOT_RUN, RunFailed
from porter.running.runner import Runner
from porter.running.slots import FEATURES_LAST
from porter.running.trace import Call, Trace
from porter.support.arrays import Array, Inputs, each, is_pixels, listed
from porter.support.errors import PorterError
from porter.verdict.measure import relative_error

Arrangement = Callable[[Inputs], Inputs]
_ASK = "Give the target its own inputs, with target_inputs= or --target-input."
_TO_FIRST, _TO_LAST = (-1, 1), (1, -1)
_SPATIAL = ("conv", "conv_transpose", "batch_norm", "group_norm")


def unchanged(inputs: Inputs) -> Inputs:
    return inputs


def _may_have_channels(values: Array) -> bool:
    return values.dtype.kind == "f" or is_pixels(values)


def _mover(axes: tuple[int, int], least_rank: int) -> Arrangement:
    def move(values: Array) -> Array:
        has_channels = values.ndim >= least_rank and _may_have_channels(values)
        return np.ascontiguousarray(np.moveaxis(values, *axes)) if has_channels else values

    return partial(each, move)


def _first_layers(trace: Trace) -> list[Call]:
    first, after_weights = [], set()
    for call in trace.calls:
        is_later = any(parent in after_weights for parent in call.parents)
        if call.weights and call.inputs and not is_later:
            first.append(call)
        if call.weights or is_later:
            after_weights.add(call)
    return first


def _first_inputs(trace: Trace) -> list[Array]:
    """What the first layers get, in a layout that does not depend on the framework."""
    return [
        views.channels_first(call.inputs[0], call) if call.kind in _SPATIAL else call.inputs[0]
        for call in _first_layers(trace)
    ]


def _options(source: Conventions, target: Conventions, ranks: set[int]) -> list[Arrangement]:
    """The layouts in which the target may take the inputs, the likeliest first."""
    both_show_layers = source.shows_layers and target.shows_layers
    same_order = source.name == target.name and not (source.either_order and both_show_layers)
    if max(ranks, default=0) < 3 or same_order:
        return [unchanged]
    directions = [_TO_FIRST if source.channels_last else _TO_LAST]
    if source.either_order:
        directions = [_TO_FIRST, _TO_LAST]
    least_ranks = sorted({min(rank, 4) for rank in ranks if rank >= 3}, reverse=True)
    moves = [_mover(axes, rank) for axes in directions for rank in least_ranks]
    if max(ranks) > 3 and both_show_layers and source.channels_last != target.channels_last:
        return [*moves, unchanged]
    return [unchanged, *moves]


def arrangement(source: Runner, target: Runner, trace: Trace, inputs: Inputs) -> Arrangement:
    """Find what to do to each batch for the target. Only a layout that the target runs on is considered."""
    ranks = {values.ndim for values in listed(inputs) if _may_have_channels(values)}
    options = _options(source.conventions, target.conventions, ranks)
    if len(options) == 1:
        return options[0]
    theirs = _first_inputs(trace)
    runnable: list[Arrangement] = []
    complaints = []
    for option in options:
        try:
            ours = _first_inputs(target.checked_trace(option(inputs), "target"))
        except CANNOT_RUN as error:
            complaints.append(error)
            continue
        if any(relative_error(expected, actual) <= views.ROUNDING for expected in theirs for actual in ours):
            if runnable == [unchanged] and all(call.kind in FEATURES_LAST for call in _first_layers(trace)):
                raise PorterError(
                    "the target runs on these inputs, but its first layer gets them with two axes exchanged. "
                    f"If that is a stray transpose, remove it. If not: {_ASK}"
                )
            return option
        runnable.append(option)
        if not (source.conventions.shows_layers and target.conventions.shows_layers):
            break
    if not runnable:
        raise RunFailed(f"{complaints[0]}\nIf it takes another layout: {_ASK}")
    if len(runnable) > 1 and max(ranks) == 3 and theirs:
        raise PorterError(
            f"cannot tell whether the target takes the channel axis first or last; it runs on both. {_ASK}"
        )
    return runnable[0]
