"""Outputs that are missing, reordered or reshaped, and samples that are dropped."""

import shlex

import numpy as np

from porter.diagnosis.site import Finding, contrast
from porter.proof import contract, views
from porter.proof.pairing import Pairing
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.support.errors import some
from porter.verdict.measure import relative_error


def _missing_rows(expected: Array, actual: Array, tolerance: float) -> list[int] | None:
    """The rows to leave out of `expected` to get `actual`, if that is all it takes."""
    missing: list[int] = []
    for row, values in enumerate(expected):
        kept = row - len(missing)
        if kept >= len(actual) or not np.linalg.norm(values - actual[kept]) <= 10 * tolerance * np.linalg.norm(values):
            missing.append(row)
    return missing if len(expected) - len(missing) == len(actual) else None


def _rows_lost(expected: Array, actual: Array, tolerance: float) -> Finding | None:
    squeezed = expected.shape[:1] == (1,) and actual.shape[:1] != (1,) and actual.ndim < expected.ndim
    if squeezed and relative_error(np.squeeze(expected), np.squeeze(actual)) <= tolerance:
        return Finding("rows-lost", "a batch of one loses its batch axis. Give squeeze() the axis to remove.")
    if not expected.ndim or expected.shape[1:] != actual.shape[1:] or not actual.ndim or len(actual) >= len(expected):
        return None
    count = f"{len(actual):,} results for {len(expected):,} samples"
    missing = _missing_rows(expected.astype(np.float64), actual.astype(np.float64), tolerance)
    if missing is None:
        return Finding("rows-lost", f"{count}, and those that remain differ too.", partial=True)
    batch_size = missing[1] if len(missing) > 1 else len(expected)
    if missing == list(range(0, len(expected), batch_size)):
        why = "transformers.Trainer takes outputs[1:] of anything else"
        return Finding("rows-lost", f"{count}: the first row of each batch is missing; return a dict. ({why}.)")
    if missing == list(range(len(actual), len(expected))):
        return Finding("rows-lost", f"{count}: the last {len(missing):,} are missing. Is a short last batch dropped?")
    return Finding("rows-lost", f"{count}: rows {some([str(row) for row in missing])} are missing.")


def _cut(name: str, expected: Array, actual: Array, tolerance: float) -> Finding | None:
    """One side has more on one axis, as a padded vocabulary does."""
    axes = [axis for axis in range(actual.ndim) if expected.shape[axis : axis + 1] != actual.shape[axis : axis + 1]]
    if expected.ndim != actual.ndim or len(axes) != 1:
        return None
    wanted, found = expected.shape[axes[0]], actual.shape[axes[0]]
    shared = np.arange(min(wanted, found))
    if relative_error(expected.take(shared, axes[0]), actual.take(shared, axes[0])) > tolerance:
        return None
    source, target = (
        f"gives {wanted} values on axis {axes[0]} of {name}",
        f"gives {found}, and the first {len(shared)} agree",
    )
    return contrast("output-structure", source, target, f"Give it {wanted}, or compare only the first {len(shared)}.")


def _advice_to_choose(pairing: Pairing) -> str:
    shared = [theirs.name.removeprefix("output ") for theirs, ours in pairing.outputs if ours]
    if not shared or pairing.contract.chosen or pairing.contract.places:
        return ""
    flags = shlex.join(word for name in shared for word in ("--output", name))
    return f"\nIf the target is not meant to give it, run `compare` with {flags}, or in Python outputs={shared}."


def explain(pairing: Pairing, source: Call, target: Call | None) -> Finding | None:
    theirs, ours = pairing.source.outputs, pairing.target.outputs
    tolerance = pairing.tolerance
    elsewhere = [call.name for call in ours.values() if pairing.contract.error(source, call) <= tolerance]
    # Outputs that were paired by their order may have slipped by one.
    is_paired_by_name = target is not None and pairing.target.named and target.name == source.name
    if target is None or (len(ours) < len(theirs) and not elsewhere and not is_paired_by_name):
        found = f" Its values are under {elsewhere[0]}." if elsewhere else ""
        listed = f"The source gives {some(list(theirs))}; the target gives {some(list(ours)) or 'nothing'}."
        message = f"the output {source.name} is missing. {listed}{found}{_advice_to_choose(pairing)}"
        return Finding("output-structure", message)
    if elsewhere:
        return Finding(
            "output-structure", f"the outputs are reordered: the source's {source.name} is the target's {elsewhere[0]}."
        )
    expected, actual = source.outputs[0], target.outputs[0]
    if contract.channels_may_move(source, target) and expected.shape[1:] != actual.shape[1:]:
        moved = (np.moveaxis(expected, *axes) for axes in ((-1, 1), (1, -1)))
        expected = next((view for view in moved if view.shape[1:] == actual.shape[1:]), expected)
    # A list of boxes has rows too, but they are no samples.
    counts = {call.outputs[0].shape[:1] for call in pairing.source.calls if call.kind == "input"}
    are_samples = not counts or expected.shape[:1] in counts
    if not are_samples and expected.shape[1:] == actual.shape[1:] and expected.shape != actual.shape:
        return None
    if finding := _rows_lost(expected, actual, tolerance):
        return finding
    if finding := _cut(target.name, expected, actual, tolerance):
        return finding
    if views.is_reordering(expected, actual, tolerance) and not views.is_constant(actual):
        how = "in another order"
        if expected.shape != actual.shape:
            how = f"in the shape {actual.shape}, not {expected.shape}"
        return Finding("output-structure", f"{target.name} has the right values {how}.")
    return None
