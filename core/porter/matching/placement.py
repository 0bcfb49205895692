"""From paired units to the target's tensors, with the fills and folds that this takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from porter.mapping.plan import Step
from porter.matching.graph import Unit
from porter.parity.units import neutral
from porter.running.slots import Slot
from porter.support.arrays import Array

#: For each of the target's units, the source's.
Pairs = Mapping[Unit, Unit]
Flattening = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass
class Placement:
    weights: dict[str, Array] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    #: The source's tensors that the target has no place for.
    homeless: list[str] = field(default_factory=list)


def flattened(slot: Slot, flattening: Flattening) -> Slot:
    """The source's dense weight, read with its inputs in the order in which the target flattens."""
    shape, order = flattening
    axes = [f"f{axis}" for axis in range(len(shape))]
    canonical, stored = (slot.layout or "o i -> o i").split(" -> ")
    sides = (
        re.sub(r"\bi\b", f"({' '.join(names)})", side)
        for side, names in ((canonical, [axes[at] for at in order]), (stored, axes))
    )
    return replace(slot, layout=" -> ".join(sides), axes=dict(zip(axes, shape, strict=True)))


def norm_after(unit: Unit) -> Unit | None:
    """The batch norm that alone reads the unit, with nothing between them."""
    (child,) = unit.children if len(unit.children) == 1 else (None,)
    return child if child and child.kind == "batch_norm" and child.call.parents == [unit.call] else None


def _slot_of(unit: Unit, role: str) -> str:
    return next(slot.name for slot in unit.slots if unit.prefix + role in slot.roles)


def _fold(unit: Unit, role: str, given: dict[Unit, dict[str, Array]]) -> str | None:
    """Move a role that the unit lacks into others. Gives the tensor that took it."""
    roles = given[unit]
    if "bias_hh" in role and unit.kind != "gru":
        roles[into := role.replace("_hh", "_ih")] = roles[role.replace("_hh", "_ih")] + roles[role]
        return _slot_of(unit, into) if into in unit.roles() else None
    if role == "bias" and (norm := norm_after(unit)) and norm in given:
        given[norm]["mean"] = given[norm]["mean"] - roles[role]
        return _slot_of(norm, "mean")
    before = next((one for one in unit.parents if one.kind in ("conv", "dense") and norm_after(one) is unit), None)
    if role == "gamma" and before in given and before:
        for owner, name in ((unit, "mean"), (before, "weight"), (before, "bias")):
            if name in given[owner]:
                given[owner][name] = (given[owner][name].T * roles[role]).T
        return _slot_of(before, "weight")
    return None


def place(pairs: Pairs) -> Placement:
    given, placement = {ours: theirs.roles() for ours, theirs in pairs.items() if ours.slots}, Placement()
    written: dict[tuple[str, str], Array] = {}
    own = {unit: unit.roles() for unit in given}
    for unit, roles in given.items():
        for role in [role for role in roles if role not in own[unit]]:
            name = _slot_of(pairs[unit], role)
            if np.all(roles[role] == neutral(role)):
                placement.steps.append(Step("drop", name, None, f"all {neutral(role):g}, as the target assumes"))
            elif into := _fold(unit, role, given):
                placement.steps.append(Step("fold", name, None, f"into {into}"))
            else:
                placement.homeless.append(name)
    for unit, roles in given.items():
        for role, like in own[unit].items():
            name, values = _slot_of(unit, role), roles.get(role)
            if values is None:
                values = np.full_like(like, neutral(role) or 0)
                placement.steps.append(Step("fill", None, name, f"all {neutral(role) or 0:g}"))
            else:
                placement.steps.append(Step("map", _slot_of(pairs[unit], role), name))
            transposed = values.shape != like.shape and values.shape[::-1] == like.shape
            written[name, unit.prefix + role] = values.T if transposed else values.reshape(like.shape)
    for slot in (slot for unit in given for slot in unit.slots):
        if all((slot.name, role) in written for role in slot.roles):
            placement.weights[slot.name] = slot.write({role: written[slot.name, role] for role in slot.roles})
    placement.steps = list(dict.fromkeys(placement.steps))
    return placement
