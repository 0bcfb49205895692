"""From paired units to the target's tensors, with the fills and folds that this takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from porter.mapping.plan import Step
from porter.matching.folding import choose_fold, norm_after
from porter.matching.graph import Unit
from porter.parity.units import neutral
from porter.parity.views import Flattening
from porter.running.slots import Slot
from porter.support.arrays import Array

#: For each of the target's units, the source's.
Pairs = Mapping[Unit, Unit]
RolesByUnit = dict[Unit, dict[str, Array]]


@dataclass
class Placement:
    weights: dict[str, Array] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    #: The source's tensors that the target has no place for.
    homeless: list[str] = field(default_factory=list)


def flattened(slot: Slot, flattening: Flattening) -> Slot:
    """The source's dense weight, read with its inputs in the order in which the target flattens."""
    axes = [f"f{axis}" for axis in range(len(flattening.shape))]
    reordered = [axes[axis] for axis in flattening.order]
    canonical, stored = (slot.layout or "o i -> o i").split(" -> ")
    layout = f"{_with_input_axes(canonical, reordered)} -> {_with_input_axes(stored, axes)}"
    return replace(slot, layout=layout, axes=dict(zip(axes, flattening.shape, strict=True)))


def _with_input_axes(pattern: str, axes: list[str]) -> str:
    return re.sub(r"\bi\b", f"({' '.join(axes)})", pattern)


def _slot_of(unit: Unit, role: str) -> str:
    return next(slot.name for slot in unit.slots if unit.prefix + role in slot.roles)


def _layer_and_norm(unit: Unit) -> list[Unit]:
    """The units that a fold may run between, this one among them."""
    if unit.kind == "batch_norm":
        before = [parent for parent in unit.parents if norm_after(parent) is unit]
        return [*before[:1], unit]
    norm = norm_after(unit)
    return [unit, norm] if norm else [unit]


def _fold(unit: Unit, lacking: str, given: RolesByUnit, own: RolesByUnit) -> str | None:
    """Move a role that the unit lacks into others. Gives the tensor that took it."""
    members = [member for member in _layer_and_norm(unit) if member in given]
    owners = {role: member for member in members for role in own[member] if role in given[member]}
    choice = choose_fold(lacking, members[0].kind, owners)
    if choice is None:
        return None
    tensors = {role: given[owner][role] for role, owner in owners.items()}
    tensors[lacking] = given[unit][lacking]
    for role, values in choice.fold.apply(tensors, {}, {}).items():
        given[owners[role]][role] = values
    taker = choice.fold.into[0]
    return _slot_of(owners[taker], taker)


def _in_shape(values: Array, shape: tuple[int, ...]) -> Array:
    transposed = values.shape != shape and values.shape[::-1] == shape
    return values.T if transposed else values.reshape(shape)


def place(pairs: Pairs) -> Placement:
    placement = Placement()
    # Both are by the target's units: the source's tensors, and the target's own.
    given = {ours: theirs.roles() for ours, theirs in pairs.items() if ours.slots}
    own = {unit: unit.roles() for unit in given}

    for unit, roles in given.items():
        for role in [role for role in roles if role not in own[unit]]:
            name = _slot_of(pairs[unit], role)
            if np.all(roles[role] == neutral(role)):
                placement.steps.append(Step("drop", name, None, f"all {neutral(role):g}, as the target assumes"))
            elif into := _fold(unit, role, given, own):
                placement.steps.append(Step("fold", name, None, f"into {into}"))
            else:
                placement.homeless.append(name)

    by_slot: dict[str, dict[str, Array]] = {}
    for unit, roles in given.items():
        for role, like in own[unit].items():
            name = _slot_of(unit, role)
            values = roles.get(role)
            if values is None:
                values = np.full_like(like, neutral(role) or 0)
                placement.steps.append(Step("fill", None, name, f"all {neutral(role) or 0:g}"))
            else:
                placement.steps.append(Step("map", _slot_of(pairs[unit], role), name))
            by_slot.setdefault(name, {})[unit.prefix + role] = _in_shape(values, like.shape)

    for unit in given:
        for slot in unit.slots:
            found = by_slot.get(slot.name, {})
            if all(role in found for role in slot.roles):
                placement.weights[slot.name] = slot.write(found)
    placement.steps = list(dict.fromkeys(placement.steps))
    return placement
