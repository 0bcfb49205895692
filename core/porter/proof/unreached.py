"""Compare the paired weights that no input reached."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from porter.proof import views, weight_roles
from porter.proof.pairing import Pairing
from porter.running.runner import Runner, Weights
from porter.running.trace import Call, Trace
from porter.support.arrays import Array
from porter.support.errors import some
from porter.verdict.measure import relative_error
from porter.verdict.report import Cause
from porter.verdict.tally import Tally

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class WeightDifference:
    #: The target's name for the layer.
    at: str
    message: str


@dataclass(frozen=True)
class UnseenRows:
    """Rows of an embedding that differ, though those that were looked up agree."""

    source: Call
    target: Call
    rows: Array


def report_to(tally: Tally, differences: Iterator[WeightDifference]) -> None:
    """Refute the port with the first of the differences, if there is one."""
    if difference := next(differences, None):
        tally.refute(Cause("weights-differ", difference.message), difference.at)
        tally.notes.append("The outputs agree on every input that was tried.")


def of_rows(table: str, rows: Array) -> WeightDifference:
    shown = some([str(row) for row in rows])
    return WeightDifference(table, f"rows {shown} of {table} differ from the source's. No input looked them up.")


def of_channels(layer: str, channels: Array) -> WeightDifference:
    shown = some([str(channel) for channel in channels])
    return WeightDifference(layer, f"the weights of {layer} differ for its input channels {shown}. No input used them.")


def of_idle_weight(name: str) -> WeightDifference:
    message = f"{name} differs from the source's. No input reached it; was it ever loaded?"
    return WeightDifference(re.sub(r"[./][^./]*$", "", name), message)


def _agreeing(pairing: Pairing, *kinds: str) -> Iterator[tuple[Call, Call]]:
    reached = pairing.reached()
    for ours, theirs in pairing.partners.items():
        if ours.kind in kinds and ours in reached and theirs in pairing.twins.get(ours, ()) and ours.inputs:
            yield theirs, ours


def differing_rows(expected: Array, actual: Array, tolerance: float) -> Array:
    expected, actual = (values.reshape(len(values), -1) for values in (expected, actual))
    gaps, sizes = np.empty(len(expected)), np.empty(len(expected))
    # A whole table in float64 would take more memory than the rest of the proof.
    for start in range(0, len(expected), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        wide = expected[rows].astype(np.float64)
        gaps[rows], sizes[rows] = np.linalg.norm(wide - actual[rows], axis=1), np.linalg.norm(wide, axis=1)
    return np.asarray(~(gaps <= tolerance * np.maximum(sizes, np.median(sizes))))


def unseen_rows(pairing: Pairing) -> Iterator[UnseenRows]:
    for theirs, ours in _agreeing(pairing, "embedding"):
        expected, actual = (next(iter(call.weights.values())) for call in (theirs, ours))
        if expected.ndim != 2 or expected.shape[1:] != actual.shape[1:] or not theirs.inputs:
            continue
        # A table that is indexed otherwise need not have its rows in the same places.
        if not np.array_equal(np.unique(theirs.inputs[0]), np.unique(ours.inputs[0])):
            continue
        count = min(len(expected), len(actual))
        rows = np.flatnonzero(differing_rows(expected[:count], actual[:count], pairing.tolerance))
        if rows.size and not np.isin(rows, ours.inputs[0]).any():
            yield UnseenRows(theirs, ours, rows)


def silent_channels(pairing: Pairing) -> Iterator[WeightDifference]:
    """Find weights that differ only for the input channels that were zero throughout."""
    for theirs, ours in _agreeing(pairing, "dense", "conv"):
        expected, actual = ((weight_roles.canonical(call) or {}).get("weight") for call in (theirs, ours))
        if expected is None or actual is None or expected.shape != actual.shape or ours.inputs[0].ndim < 2:
            continue
        fed = np.moveaxis(ours.inputs[0], -1, 1) if ours.kind == "dense" else views.channels_first(ours.inputs[0], ours)
        silent = np.count_nonzero(views.by_channel(fed, 1), axis=1) == 0
        if len(silent) != actual.shape[1] or not silent.any():
            continue
        differs = differing_rows(expected.swapaxes(0, 1), actual.swapaxes(0, 1), pairing.tolerance)
        if differs.any() and silent[differs].all():
            yield of_channels(ours.name, np.flatnonzero(differs))


def unchosen_experts(pairing: Pairing) -> Iterator[WeightDifference]:
    """Find a stack of matrices of which some differ, in a layer that agrees and whose other matrices are equal."""
    for theirs, ours in _agreeing(pairing, "other"):
        for expected, (name, actual) in zip(theirs.weights.values(), ours.weights.items(), strict=False):
            if expected.ndim == 3 and expected.shape == actual.shape:
                differs = differing_rows(expected, actual, pairing.tolerance)
                if 0 < differs.sum() <= len(differs) / 2:
                    shown = some([str(expert) for expert in np.flatnonzero(differs)])
                    yield WeightDifference(ours.name, f"entries {shown} of {name} differ. No input chose them.")


def idle_weights(trace: Trace) -> list[str]:
    used = {name for call in trace.calls for name in call.weights}
    return [name for name in trace.weights if name not in used]


def _family(name: str) -> str:
    """The name without its numbers, which is the same for `experts.0.weight` and `experts.7.weight`."""
    return re.sub(r"_?\d+", "", name)


def _kin(pairing: Pairing) -> dict[str, set[str]]:
    """Map each family of the target's weights to the source's families, as shown by the members that ran."""
    found = collections.defaultdict(set)
    for ours, theirs in pairing.partners.items():
        for name, values in ours.weights.items():
            for other, expected in theirs.weights.items():
                if not views.is_constant(values) and views.same_values(expected, values, pairing.tolerance):
                    found[_family(name)].add(_family(other))
    return found


def _is_copy(pairing: Pairing) -> bool:
    """Whether the tensors that ran are equal wherever they have one name, so that the others should be too."""
    theirs = {name: values for call in pairing.source.calls for name, values in call.weights.items()}
    shared = [
        (theirs[name], values)
        for call in pairing.target.calls
        for name, values in call.weights.items()
        if name in theirs
    ]
    return bool(shared) and all(relative_error(*both) <= pairing.tolerance for both in shared)


def idle_layers(pairing: Pairing, source: Runner, target: Runner) -> Iterator[WeightDifference]:
    """Compare the weights that neither side ran. They are paired by name, or as their siblings are."""
    their_names, our_names = idle_weights(pairing.source), idle_weights(pairing.target)
    if not their_names or not our_names:
        return
    theirs, ours = _picked(source.weights(), their_names), _picked(target.weights(), our_names)
    kin, is_copy = _kin(pairing), _is_copy(pairing)
    for name, values in ours.items():
        if is_copy and name in theirs and theirs[name].shape == values.shape:
            equal = relative_error(theirs[name], values) <= pairing.tolerance
        else:
            families = kin.get(_family(name), ())
            candidates = [found for other, found in theirs.items() if _family(other) in families]
            alike = [found for found in candidates if found.size == values.size]
            equal = not alike or any(views.same_values(found, values, pairing.tolerance) for found in alike)
        if not equal:
            yield of_idle_weight(name)


def _picked(weights: Weights, names: list[str]) -> dict[str, Array]:
    return {name: weights[name] for name in names if name in weights and weights[name].size}
