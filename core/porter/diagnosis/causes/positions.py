"""Detect a difference in RoPE, in a position bias, or in the rows that are read from a position table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from porter.diagnosis.alignment import Stretch, common_name
from porter.diagnosis.attention import rotation
from porter.diagnosis.attention.core import Core, factor
from porter.diagnosis.attention.rotation import Turn
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

_KIND = "positions"
_CLOSE = 1e-3


def of_rotation(site: Site, theirs: Core, ours: Core, at: str) -> Finding | None:
    turns = {}
    for part, operands in (("queries", (theirs.queries, ours.queries)), ("keys", (theirs.keys, ours.keys))):
        source, target = map(rotation.turn_of, operands)
        if source is None or target is None:
            return None
        turns[part] = (source, target)
    if finding := _check_pairing(site, turns, at):
        return finding
    if not all(_same_channels(site, *both) for both in turns.values()):
        return None
    for part, both in turns.items():
        if words := _other_positions(part, *both, is_stepped=ours.held is not None) or _check_angles(part, *both):
            return contrast(_KIND, *words, at)
    # The first sample may be the one that has no padding.
    lengths = (np.linalg.norm(side.queries.heads, axis=2) for side in (theirs, ours))
    if (
        turns["queries"][0].form
        and factor(*lengths)[1] <= site.tolerance < factor(theirs.queries.heads, ours.queries.heads)[1]
    ):
        return contrast(
            _KIND, "rotates later samples by some positions", "by others", "Pass it the source's position ids.", at
        )
    return None


def _same_channels(site: Site, theirs: Turn, ours: Turn) -> bool:
    """Whether the heads agree before the rotation, allowing for each side's way of pairing channels."""
    if not theirs.form or not ours.form or theirs.form == ours.form:
        return factor(theirs.before, ours.before)[1] <= site.tolerance
    width = ours.before.shape[1]
    return (
        relative_error(*(rotation.as_complex(turn.before, turn.form, width) for turn in (theirs, ours)))
        <= site.tolerance
    )


def _check_pairing(site: Site, turns: dict[str, tuple[Turn, Turn]], at: str) -> Finding | None:
    theirs, ours = turns["queries"]
    if not theirs.form or not ours.form or theirs.form == ours.form:
        return None
    lagging = [part for part, both in turns.items() if not _same_channels(site, *both)]
    source, target = f"rotates {theirs.form} of channels (RoPE)", f"rotates {ours.form}"
    if len(lagging) == 1:
        layer = site.place_of(turns[lagging[0]][1].origin)
        change = f"Reorder the rows of {layer} for that, by its own number of heads."
        return contrast(_KIND, source, f"{target}, and its {lagging[0]} are not in that order", change, layer)
    if lagging and all(factor(*(turn.before for turn in both))[1] <= site.tolerance for both in turns.values()):
        return contrast(_KIND, source, target, f"Rotate {theirs.form}, or reorder the query and key rows.", at)
    return None


def _check_angles(part: str, theirs: Turn, ours: Turn) -> tuple[str, str, str] | None:
    if theirs.angles is None or ours.angles is None:
        if theirs.angles is ours.angles:
            return None
        turned, plain = f"rotates the {part} by their positions (RoPE)", f"leaves the {part} unrotated"
        return (turned, plain, "Apply RoPE to them.") if theirs.form else (plain, turned, "Remove that.")
    if theirs.angles.shape != ours.angles.shape:
        source, target = (
            f"rotates {2 * angles.shape[1]} channels of a head (RoPE)" for angles in (theirs.angles, ours.angles)
        )
        return source, target, f"Rotate {2 * theirs.angles.shape[1]}."
    if np.abs(np.exp(1j * theirs.angles) - np.exp(1j * ours.angles)).max() <= _CLOSE:
        return None
    by_others = f"rotates the {part} by some positions (RoPE)", "by others", "Pass it the source's position ids."
    if not theirs.is_steady or not ours.is_steady:
        return by_others
    ratio, error = factor(theirs.rates, ours.rates)
    bases = rotation.base_of(theirs.rates), rotation.base_of(ours.rates)
    if bases[0] and bases[1] and abs(bases[0] / bases[1] - 1) > 0.02:
        return f"has a RoPE base of {bases[0]:g}", f"has {bases[1]:g}", f"Set the base (rope_theta) to {bases[0]:g}."
    if error > _CLOSE / 10:
        source, target = (
            f"has a plain RoPE base of {base:g}" if base else "scales RoPE's frequencies" for base in bases
        )
        return source, "has other frequencies" if source == target else target, "Give it the source's rope scaling."
    if ratio < 0:
        return "rotates one way (RoPE)", "rotates the other way", "Change the sign of the sine."
    if abs(ratio - 1) > 10 * _CLOSE:
        source, target = (f"scales RoPE's positions by {abs(turn.rates[0]):.3g}" for turn in (theirs, ours))
        return source, target, "Give it the source's rope scaling."
    return by_others


def of_bias(gap: Array, seen: Array, samples: int, at: str) -> Finding | None:
    """Detect a position bias: `gap`, the difference between the sides' scores, depends on positions alone."""
    steps = np.where(seen[..., 1:] & seen[..., :-1], np.diff(gap), np.nan)
    if samples > 1 and len(steps) % samples == 0:
        first, second = np.split(steps, samples)[:2]
    else:
        first, second = steps[:, 1:, 1:], steps[:, :-1, :-1]
    known = np.isfinite(first + second)
    if relative_error(first[known], second[known]) > _CLOSE or not first[known].any():
        return None
    target = f"has scores that differ by position alone, by up to {np.abs(gap).max():.3g}"
    return contrast(_KIND, "adds a position bias of its own, or none", target, "Give it the source's bias.", at)


class _Lookup(NamedTuple):
    table: Array
    rows: Array
    #: The operation that reads them, and the table's name.
    call: Call
    name: str


def _rows_in(table: Array, values: Array) -> Array | None:
    width = table.shape[-1]
    if table.ndim < 2 or values.shape[-1:] != (width,) or table.size == width:
        return None
    known = {row.tobytes(): place for place, row in enumerate(table.reshape(-1, width))}
    rows = [known.get(row.tobytes(), -1) for row in values.reshape(-1, width).astype(table.dtype)]
    return None if -1 in rows else np.reshape(rows, values.shape[:-1])


def _lookups(side: Stretch) -> Iterator[_Lookup]:
    """Yield each read of a table's rows, whether by an embedding or by a slice."""
    for call in side.steps:
        for name, table in call.weights.items():
            taken = (
                call.outputs if common_name(call) == "gather" else call.constants if common_name(call) == "add" else []
            )
            for values in taken:
                if (rows := _rows_in(table, values)) is not None:
                    yield _Lookup(table, rows, call, name)


def _counts_up(rows: Array) -> bool:
    """Whether the indices mostly count up, as positions do and tokens do not."""
    return rows.shape[-1] > 1 and float((np.diff(rows) == 1).mean()) >= 0.5


def _format_rows(rows: Array) -> str:
    return f"{', '.join(map(str, rows[:5]))}{', …' if len(rows) > 5 else ''}"


def _other_rows(table: str, theirs: Array, ours: Array, at: str) -> Finding | None:
    theirs, ours = (rows.reshape(-1, rows.shape[-1]) for rows in (theirs, ours))
    if theirs.shape[1] != ours.shape[1] or (len(theirs) != len(ours) and min(len(theirs), len(ours)) > 1):
        return None
    theirs, ours = np.broadcast_arrays(theirs, ours)
    if not (differing := np.argwhere(theirs != ours)).size:
        return None
    row, start = differing[0]
    shifts = np.unique(theirs - ours)
    change = f"Add {shifts[0]} to the positions." if len(shifts) == 1 else "Compute the positions as the source does."
    source = f"looks up rows {_format_rows(theirs[row, start:])} of {table}"
    target = f"rows {_format_rows(ours[row, start:])}"
    return contrast(_KIND, source, f"looks up {target}", change, at)


def of_embedding(site: Site) -> Finding | None:
    """Detect that both sides have the same position embedding, but read different rows of it."""
    source, target = site.source, site.target
    if source.kind == target.kind == "embedding" and source.inputs and target.inputs:
        tables = [next(iter(call.weights.values())) for call in (source, target)]
        theirs, ours = source.inputs[0], target.inputs[0]
        are_positions = not source.parents or not target.parents or _counts_up(theirs) or _counts_up(ours)
        is_fed = any(parent.kind == "input" for parent in source.parents)
        if is_fed and not target.parents and not _counts_up(ours) and not np.array_equal(theirs, ours):
            fed = f"looks up its input {source.parents[0].name} in {source.name}"
            return contrast("operation", fed, "looks up rows that depend on no input", "Pass that input on.")
        if are_positions and theirs.ndim and relative_error(*tables) <= views.ROUNDING:
            return _other_rows(target.name, theirs, ours, target.name)
    return None


def of_lookups(site: Site) -> Finding | None:
    if (sides := site.operations) is None:
        return None
    for wanted in _lookups(sides.source):
        for found in _lookups(sides.target):
            is_same_table = relative_error(np.squeeze(wanted.table), np.squeeze(found.table)) <= views.ROUNDING
            have_axes = wanted.rows.ndim and found.rows.ndim
            if is_same_table and have_axes and (_counts_up(wanted.rows) or _counts_up(found.rows)):
                return _other_rows(found.name, wanted.rows, found.rows, site.place_of(found.call))
    return None


def of_fixed_table(site: Site, call: Call, expected: Array, actual: Array) -> Finding | None:
    """Explain two constants that differ, if they are sinusoidal position tables that are added to a sequence."""
    sequence = call.inputs[0]
    if common_name(call) != "add" or sequence.ndim != 3 or expected.size != actual.size:
        return None
    tables = [np.squeeze(table) for table in (expected, actual)]
    if any(table.ndim != 2 or not np.allclose(np.square(table).mean(1), 0.5, atol=_CLOSE) for table in tables):
        return None
    is_reordered = np.allclose(np.sort(tables[0]), np.sort(tables[1]), atol=_CLOSE)
    how = "has its sines and cosines in other channels" if is_reordered else "has other frequencies or positions"
    return contrast(_KIND, "adds a table of sinusoids", how, "Build the table as the source does.", site.place_of(call))


def _step_of_series(values: Array) -> float | None:
    """The logarithm of the ratio of neighbouring values, if they fall as a geometric series."""
    series = np.squeeze(values).astype(np.float64)
    if series.ndim != 1 or len(series) < 4 or series.min() <= 0:
        return None
    steps = np.diff(np.log(series))
    return float(steps.mean()) if steps.mean() < 0 and np.ptp(steps) <= -_CLOSE * steps.mean() else None


def of_frequencies(site: Site, call: Call, expected: Array, actual: Array) -> Finding | None:
    """Explain two constants that differ, if they are the frequencies of a sinusoidal embedding."""
    theirs, ours = _step_of_series(expected), _step_of_series(actual)
    if theirs is None or ours is None or expected.size != actual.size or abs(theirs / ours - 1) <= _CLOSE:
        return None
    count = expected.size
    for their_steps, our_steps in ((count, count - 1), (count - 1, count)):
        if abs(theirs * their_steps / (ours * our_steps) - 1) <= _CLOSE:
            source = f"spreads its {count} frequencies over {their_steps} steps"
            change = f"Divide their exponent by {their_steps}."
            return contrast(_KIND, source, f"spreads them over {our_steps}", change, site.place_of(call))
    source, target = (f"has frequencies with a base of {np.exp(-step * count):.4g}" for step in (theirs, ours))
    return contrast(_KIND, source, target, "Use the source's base.", site.place_of(call))


def _other_positions(part: str, theirs: Turn, ours: Turn, *, is_stepped: bool) -> tuple[str, str, str] | None:
    """Detect rows that are rotated as the source rotates other rows. One token alone at position 0 is not rotated."""
    if theirs.angles is None or (ours.angles is None and not is_stepped):
        return None
    angles = np.zeros(theirs.angles.shape) if ours.angles is None else ours.angles
    if angles.shape != theirs.angles.shape:
        return None
    # The target may count past the source's last position.
    beyond = theirs.angles[-1] + theirs.rates * np.arange(1, len(angles) + 1)[:, None]
    turns = np.exp(1j * np.concatenate([theirs.angles, beyond]))
    gaps = np.stack([np.abs(turns - np.exp(1j * row)).max(1) for row in angles])
    used = gaps.argmin(1)
    wrong = np.flatnonzero(used != np.arange(len(used)))
    # Positions that are all multiplied by one factor are a matter of scaling.
    is_scaled = used[-1] > len(used) and np.array_equal(used, used[1] * np.arange(len(used)))
    if not wrong.size or is_scaled or gaps.min(1).max() > _CLOSE:
        return None
    source = f"rotates the {part} at {_format_rows(wrong)} by those positions (RoPE)"
    target = f"rotates them by {_format_rows(used[wrong])}"
    if not is_stepped:
        return source, target, "Compute the positions as the source does."
    return source, f"runs in steps, and {target}", "Count each step's positions on from the number of tokens before it."
