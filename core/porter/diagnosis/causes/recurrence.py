"""Detect a recurrent layer with different conventions, by finding those that reproduce each side's values."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from porter.diagnosis import cells, readings
from porter.diagnosis.cells import Cell
from porter.diagnosis.site import Finding, Site, contrast
from porter.proof import views, weight_roles
from porter.running.slots import RECURRENT
from porter.running.trace import Call
from porter.support.arrays import Array, listed

_EVERY_STEP, _FINAL, _LAST, _FIRST = "every step", "the final states", "the last step", "the first step"
_MOST_TRIED = 48
_CHANGES = {
    "time_axis": "Set batch_first, or exchange the two axes.",
    "reset_after": "Use a cell that resets as the source's does.",
    "mask": "Mask the steps as the source does; in torch, pack the sequences.",
    "taken": "Take what the source takes.",
}


class _Reading(NamedTuple):
    cell: Cell
    taken: str


def _words(reading: _Reading) -> dict[str, str]:
    cell = reading.cell
    moment = "after" if cell.reset_after else "before"
    return {
        "time_axis": f"steps along axis {cell.time_axis}",
        "direction": f"runs {cell.direction}",
        "reset_after": f"resets {moment} the product (reset_after={cell.reset_after})",
        "gate": f"has {cell.gate} gates",
        "activation": f"applies {cell.activation}",
        "mask": f"masks {cell.mask}" if cell.mask else "masks no steps",
        "zeroes_masked": "gives zeros at masked steps" if cell.zeroes_masked else "gives its state at masked steps",
        "taken": f"takes {reading.taken}",
    }


def _masks(site: Site, x: Array) -> dict[str, Array]:
    """Return the step masks that the model's inputs suggest, by their descriptions."""
    found: dict[str, Array] = {"the steps that are all zero": np.asarray(x.any(-1))}
    for values in listed(site.source_inputs):
        if values.shape[:2] in (x.shape[:2], x.shape[1::-1]):
            rows = values.reshape(*values.shape[:2], -1)
            for number in {0.0, float(rows.min())}:
                kept = (rows != number).any(-1)
                found[f"the steps where the input is {number:g}"] = kept if kept.shape == x.shape[:2] else kept.T
        elif values.shape == x.shape[:1] and values.dtype.kind in "iu":
            found["the steps past each length"] = np.arange(x.shape[1]) < values[:, None]
    distinct = {kept.tobytes(): name for name, kept in found.items() if not kept.all()}
    return {name: found[name] for name in distinct.values()}


class _Layer:
    def __init__(self, site: Site, call: Call, roles: dict[str, Array]) -> None:
        self._kind, self._roles, self._x = call.kind, roles, call.inputs[0]
        self._masks = _masks(site, self._x)
        self._results = cache(self._run)
        self.ways = 2 if any(role.startswith("reverse_") for role in roles) else 1

    def _run(self, cell: Cell) -> dict[str, Array]:
        steps, final = cells.run(self._kind, self._roles, cell, self._x, self._masks.get(cell.mask))
        last, first = (np.take(steps, place, cell.time_axis) for place in (-1, 0))
        # A graph keeps the two directions on an axis of their own.
        by_time = np.moveaxis(steps, cell.time_axis, 0)
        apart = by_time.reshape(*by_time.shape[:2], self.ways, -1).swapaxes(1, 2)
        return {_EVERY_STEP: steps, _FINAL: final, _LAST: last, _FIRST: first, f"{_EVERY_STEP} ": apart}

    def _cells(self, count: int) -> Iterator[Cell]:
        """Yield the cells that differ from the default in `count` ways."""
        changes: list[dict[str, Any]] = [
            {"time_axis": 0},
            {"direction": cells.BACKWARDS},
            {"direction": cells.REVERSED},
        ]
        changes += [{"mask": name, "zeroes_masked": zeroes} for name in self._masks for zeroes in (False, True)]
        changes += [{"activation": name} for name in ("relu", "sigmoid", "no activation")]
        if self._kind != "rnn":
            changes += [{"gate": name} for name in cells.FUNCTIONS if name.startswith("hard")]
        if self._kind == "gru":
            changes.append({"reset_after": False})
        for chosen in itertools.combinations(changes, count):
            yield Cell(**{name: value for change in chosen for name, value in change.items()})

    def readings(self, candidates: list[Array]) -> list[_Reading]:
        """Return the conventions that reproduce the first of the candidate arrays that any convention fits."""
        for values, count in itertools.product(candidates, range(3)):
            if values.size not in {
                result.size for cell in (Cell(), Cell(0)) for result in self._results(cell).values()
            }:
                continue
            found = [
                _Reading(cell, taken.strip())
                for cell in self._cells(count)
                for taken, result in self._results(cell).items()
                if views.closest([result], [values]).error <= views.ROUNDING
            ]
            if found:
                return found
        return []


def _upstream(site: Site, call: Call) -> list[Call]:
    """Return the call and its ancestors, back to the layers that agree."""
    return [call, *call.ancestors(lambda step: not (step.weights and step in site.pairing.agreed))]


def _candidates(site: Site, call: Call) -> list[Array]:
    return [values for step in _upstream(site, call)[:_MOST_TRIED] for values in step.outputs]


def explain(site: Site) -> Finding | None:
    upstream = [*_upstream(site, site.source), *_upstream(site, site.target)]
    known = [call for call in upstream if call.kind in RECURRENT and call.inputs and call.inputs[0].ndim == 3]
    for call in sorted(known, key=lambda call: call in site.pairing.agreed)[:4]:
        if (roles := weight_roles.canonical(call)) is None:
            continue
        layer = _Layer(site, call, roles)
        theirs, ours = (layer.readings(_candidates(site, end)) for end in (site.source, site.target))
        if finding := _finding(site, theirs, ours, layer.ways):
            return finding
    return None


def _finding(site: Site, theirs: list[_Reading], ours: list[_Reading], ways: int) -> Finding | None:
    sides = [theirs, ours]
    # One side's layer may give every step, and leave the choice to its caller.
    if any(reading.taken == _EVERY_STEP for reading in [*theirs, *ours]):
        sides = [[reading._replace(taken=_EVERY_STEP) for reading in side] for side in sides]
    flat = {(*reading.cell, reading.taken): reading for side in sides for reading in side}
    keys = [[(*reading.cell, reading.taken) for reading in side] for side in sides]
    found = readings.difference(keys[0], keys[1], lambda key: _words(flat[key]))
    if found is None:
        return None
    layers = [call for call in _upstream(site, site.target) if call.weights and call not in site.pairing.agreed]
    named = [call for call in _upstream(site, site.target) if call.kind in RECURRENT or call.label.lower() in RECURRENT]
    first = min(named or layers or [site.target], key=lambda call: (call in site.pairing.agreed, site.position(call)))
    is_in_caller = found.fields == ["taken"] or (ways == 2 and cells.REVERSED in found.target)
    at = site.target.name if is_in_caller else first.name
    return contrast(
        "recurrence", found.source, found.target, _CHANGES.get(found.fields[0], "Give it the source's cell."), at
    )
