"""Compare a port's weights with what they should be, where no input reached them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from porter.jobs.port.source import Source
from porter.mapping.plan import Plan
from porter.mapping.table import expand
from porter.proof import unreached
from porter.proof.declared import WeightAudit
from porter.proof.hosted import Hosted
from porter.proof.unreached import WeightDifference
from porter.support.arrays import Array
from porter.verdict.measure import relative_error
from porter.verdict.standard import Standard

_ROWS_AT_ONCE = 1024


def of_loaded_model(plan: Plan, target: Hosted, own_names: Mapping[str, str] | None) -> WeightAudit:
    """For a port that porter wrote. Its file is right by construction, but its model may not hold what is in it.

    A plugin's loader fills its model strictly, so only the weights that never ran are fetched from it. The user's
    class may load in any way, so all of its weights are. `own_names` then gives its name for each of the plan's.
    """

    def audit(unexercised: Sequence[str], standard: Standard) -> Iterator[WeightDifference]:
        in_model = {name: target.framework.weight_name((own_names or {}).get(name, name)) for name in plan.shapes()}
        wanted = set(in_model.values()) if own_names else set(unexercised) & set(in_model.values())
        loaded = target.runner.weights_named(sorted(wanted)) if wanted else {}
        shapes = plan.shapes()
        names = [
            name for name, own in in_model.items() if own in loaded and loaded[own].size == math.prod(shapes[name])
        ]
        idle = {name for name in names if in_model[name] in unexercised}
        return _differences(plan, {name: in_model[name] for name in names}, loaded.__getitem__, idle, standard)

    return audit


def of_checkpoint(source: Source, ported: Source, target: Hosted, *, trim: bool) -> WeightAudit:
    """For a checkpoint that was ported elsewhere."""

    def audit(unexercised: Sequence[str], standard: Standard) -> Iterator[WeightDifference]:
        if not source.stored or not ported.stored:
            return
        yield from _table_rows(source, ported, standard)
        if plan := source.plan_if_possible(ported.model.flavour, trim=trim):
            shapes, rows = plan.shapes(), expand(ported.model).rows
            names = [name for name, row in rows.items() if shapes.get(name) == row.shapes(ported.model)[0]]
            idle = {name for name in names if target.framework.weight_name(name) in unexercised}
            yield from _differences(plan, {name: name for name in names}, ported.read, idle, standard)

    return audit


def _differences(
    plan: Plan, names: Mapping[str, str], read: Callable[[str], Array], idle: Collection[str], standard: Standard
) -> Iterator[WeightDifference]:
    """Compare the plan's tensors with the port's. `names` gives the port's name for each, which is what `read` takes.

    A weight that ran may differ only in some rows of a table, or for some input channels: no input used those, since
    the outputs agree. If any differs in another way, the port has other but equivalent weights, and they say nothing.
    """
    model, rows = plan.target, expand(plan.target).rows
    tables = {f"{layer.name}.{role}" for layer in model.layers() for role in layer.looked_up}
    partly_different, has_other_weights = [], False
    for name, own_name in names.items():
        if name not in rows or (has_other_weights and name not in idle):
            continue
        planned = plan.tensor(name)
        found = read(own_name).reshape(planned.shape)
        if np.array_equal(planned, found):
            continue
        if name in idle:
            if _differ(planned, found, standard):
                yield unreached.of_idle_weight(own_name)
            continue
        expected, actual = (rows[name].read(values, model) for values in (planned, found))
        for canonical in expected:
            axis, describe = (0, unreached.of_rows) if canonical in tables else (1, unreached.of_channels)
            slices = _differing_slices(expected[canonical], actual[canonical], axis, standard)
            if slices is None:
                has_other_weights = True
            elif slices.size:
                partly_different.append(describe(own_name, slices))
    if not has_other_weights:
        yield from partly_different


def _differ(expected: Array, actual: Array, standard: Standard) -> bool:
    return bool(expected.size) and relative_error(expected, actual) > standard.tolerance


def _differing_rows(expected: Array, actual: Array, tolerance: float) -> Array:
    """Compare in bands, since a large table takes several times its size in float64."""
    count = min(len(expected), len(actual))
    bands = [slice(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE)]
    return np.concatenate([unreached.differing_rows(expected[band], actual[band], tolerance) for band in bands])


def _table_rows(source: Source, ported: Source, standard: Standard) -> Iterator[WeightDifference]:
    """A proof looks up only a few rows of each embedding table."""
    tables = [f"{layer.name}.{role}" for layer in ported.model.layers() for role in layer.looked_up]
    origins, homes = expand(source.model).homes(), expand(ported.model).homes()
    for table in tables:
        if table not in homes or table not in origins:
            continue
        name = homes[table].stored
        expected = origins[table].read(source.read(origins[table].stored), source.model)[table]
        actual = homes[table].read(ported.read(name), ported.model)[table]
        differs = _differing_rows(expected, actual, standard.tolerance)
        if differs.any():
            yield unreached.of_rows(name, np.flatnonzero(differs))
        elif len(actual) < len(expected):
            ported.notes.append(f"{name} has only the first {len(actual)} of the source's {len(expected)} rows.")


def _differing_slices(expected: Array, actual: Array, axis: int, standard: Standard) -> Array | None:
    """The slices that differ grossly while the others agree, or None if the weights differ in another way."""
    if not _differ(expected, actual, standard):
        return np.zeros(0, int)
    if expected.ndim < 2:
        return None
    expected, actual = expected.swapaxes(0, axis), actual.swapaxes(0, axis)
    slightly = _differing_rows(expected, actual, standard.tolerance)
    grossly = _differing_rows(expected, actual, max(standard.gross, standard.tolerance))
    return np.flatnonzero(grossly) if np.array_equal(slightly, grossly) and not grossly.all() else None
