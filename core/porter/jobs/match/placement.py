"""Compute the target's tensors from paired units, filling and folding tensors where the layers differ."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from porter.jobs.match.folds import choose_fold, norm_after
from porter.jobs.match.unit import WeightUnit
from porter.mapping.plan import PlanStep
from porter.proof.views import Flattening
from porter.proof.weight_roles import neutral
from porter.running.slots import Slot
from porter.running.trace import Call
from porter.support.arrays import Array

#: Maps each unit of the target to its partner in the source.
Pairs = Mapping[WeightUnit, WeightUnit]
RolesByUnit = dict[WeightUnit, dict[str, Array]]
#: The roles of a weight under weight norm.
_NORMED = {"length", "direction"}


@dataclass
class Placement:
    weights: dict[str, Array] = field(default_factory=dict)
    steps: list[PlanStep] = field(default_factory=list)
    #: The source's tensors that the target has no place for.
    homeless: list[str] = field(default_factory=list)
    #: For each of the target's tensors that is more than a copy in another layout, what was done.
    changes: dict[str, str] = field(default_factory=dict)


def flattened(slot: Slot, flattening: Flattening) -> Slot:
    """Change a source dense layer's slot so that its inputs are in the order in which the target flattens."""
    axes = [f"f{axis}" for axis in range(len(flattening.shape))]
    reordered = [axes[axis] for axis in flattening.order]
    canonical, stored = (slot.layout or "o i -> o i").split(" -> ")
    layout = f"{_with_input_axes(canonical, reordered)} -> {_with_input_axes(stored, axes)}"
    return replace(slot, layout=layout, axes=dict(zip(axes, flattening.shape, strict=True)))


def _with_input_axes(pattern: str, axes: list[str]) -> str:
    return re.sub(r"\bi\b", f"({' '.join(axes)})", pattern)


def _slot_of(unit: WeightUnit, role: str) -> str:
    return _slots_of(unit, role)[0]


def _slots_of(unit: WeightUnit, role: str) -> list[str]:
    """Name the tensors that hold a role. There are two if only this side keeps the weight under weight norm."""
    for wanted in ({unit.prefix + role}, _NORMED if role == "weight" else {unit.prefix + "weight"}):
        if names := [slot.name for slot in unit.slots if wanted.intersection(slot.roles)]:
            break
    return names


def _is_flipped(unit: WeightUnit) -> bool:
    return any(slot.flipped for slot in unit.slots)


def _length(direction: Array, like: Array) -> Array:
    """Compute the L2 norm over the axes on which `like` has size 1."""
    axes = tuple(axis for axis in range(direction.ndim) if not like.ndim or like.shape[axis] == 1)
    return np.asarray(np.sqrt(np.square(direction, dtype=np.float64).sum(axes, keepdims=True)), direction.dtype)


def _source_tensors(ours: WeightUnit, theirs: WeightUnit, own: Mapping[str, Array]) -> dict[str, Array]:
    """Return the source's tensors in the form that the target's unit stores them in."""
    roles = theirs.roles()
    if "length" in roles and ("length" not in own or own["length"].shape != roles["length"].shape or ours.change):
        length, direction = roles.pop("length"), roles.pop("direction")
        roles["weight"] = direction * (length / _length(direction, length))
    if ours.change:
        roles = {role: ours.change.apply(values) for role, values in roles.items()}
    if "length" in own and "weight" in roles:
        weight = roles.pop("weight")
        roles["length"] = _length(weight, own["length"])
        # A row of zeros has no direction, and any will do.
        roles["direction"] = np.where(roles["length"] == 0, np.ones_like(weight), weight)
    return roles


def _fold_depthwise_bias(unit: WeightUnit, given: RolesByUnit, own: RolesByUnit) -> str | None:
    """Fold a depthwise bias into the pointwise convolution's, which is the only bias of a separable layer."""
    after = unit.children[0] if unit.prefix == "depthwise_" else None
    if after is None or after not in given or "bias" not in own[after]:
        return None
    weight = given[after]["weight"]
    given[after]["bias"] = given[after].get("bias", 0) + weight.reshape(len(weight), -1) @ given[unit]["bias"]
    return _slot_of(after, "bias")


def _layer_and_norm(unit: WeightUnit) -> list[WeightUnit]:
    """Return the unit together with the batch norm after it, or the layer before it: a fold may involve both."""
    if unit.kind == "batch_norm":
        before = [parent for parent in unit.parents if norm_after(parent) is unit]
        return [*before[:1], unit]
    norm = norm_after(unit)
    return [unit, norm] if norm else [unit]


def _fold(unit: WeightUnit, lacking: str, given: RolesByUnit, own: RolesByUnit) -> str | None:
    """Fold a role that the unit lacks into its other tensors. Return the name of the tensor that took it."""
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


def _fill_idle_norm(placement: Placement, norm: WeightUnit, bias: Array | None) -> None:
    """Fill a batch norm so that it only adds the bias."""
    idle = {"gamma": 1, "beta": 0, "mean": 0 if bias is None else -bias, "variance": 1 - norm.call.config["epsilon"]}
    roles = {role: np.zeros_like(like) + idle[role] for role, like in norm.roles().items()}
    for slot in norm.slots:
        placement.weights[slot.name] = slot.write(roles)
        placement.steps.append(PlanStep("fill", None, slot.name, "the source has folded this norm"))
        placement.changes[slot.name] = "set to leave its input unscaled, since the source has folded this norm"


def place(pairs: Pairs) -> Placement:
    placement = Placement()
    # Both are keyed by the target's units. `own` has the target's tensors, and `given` the source's.
    own = {unit: unit.roles() for unit in pairs if unit.slots}
    given = {unit: _source_tensors(unit, pairs[unit], roles) for unit, roles in own.items()}

    for unit in given:
        if unit.folded_norm:
            _fill_idle_norm(placement, unit.folded_norm, None if "bias" in own[unit] else given[unit].pop("bias", None))
            if "bias" in pairs[unit].roles() and "bias" not in own[unit]:
                where = f"into {_slot_of(unit.folded_norm, 'mean')}"
                placement.steps.append(PlanStep("fold", _slot_of(pairs[unit], "bias"), None, where))

    for unit, roles in given.items():
        for role in [role for role in roles if role not in own[unit]]:
            name = _slot_of(pairs[unit], role)
            if np.all(roles[role] == neutral(role)):
                placement.steps.append(PlanStep("drop", name, None, f"all {neutral(role):g}, as the target assumes"))
            elif into := _fold_depthwise_bias(unit, given, own) or _fold(unit, role, given, own):
                placement.steps.append(PlanStep("fold", name, None, f"into {into}"))
            else:
                placement.homeless.append(name)

    by_slot: dict[tuple[Call, str], dict[str, Array]] = {}
    for unit, roles in given.items():
        for role, like in own[unit].items():
            name = _slot_of(unit, role)
            values = roles.get(role)
            if values is None:
                values = np.full_like(like, neutral(role) or 0)
                placement.steps.append(PlanStep("fill", None, name, f"all {neutral(role) or 0:g}"))
            else:
                placement.steps += [PlanStep("map", origin, name) for origin in _slots_of(pairs[unit], role)]
                if unit.change:
                    placement.changes[name] = str(unit.change)
                elif count := pairs[unit].first_rows:
                    placement.changes[name] = f"the first {count} rows only"
                elif role == "weight" and _is_flipped(unit) != _is_flipped(pairs[unit]):
                    placement.changes[name] = "flipped, since one model's layer runs through its kernel backwards"
                elif role == "gamma" and unit.offset != pairs[unit].offset:
                    placement.changes[name] = "moved by 1, since one model's norm scales by 1 + weight"
            if role == "gamma" and unit.offset:
                values = values - unit.offset
            found = by_slot.setdefault((unit.call, name), {})
            if unit.whole:
                if role not in found:
                    found[role] = np.zeros((unit.whole.shape[0], *like.shape[1:]), like.dtype)
                found[role][unit.rows] = values
            else:
                found[unit.prefix + role] = _in_shape(values, like.shape)

    for unit in given:
        for slot in unit.slots:
            found = by_slot.get((unit.call, slot.name), {})
            if all(role in found for role in slot.roles):
                placement.weights[slot.name] = slot.write(found)
    placement.steps = list(dict.fromkeys(placement.steps))
    return placement
