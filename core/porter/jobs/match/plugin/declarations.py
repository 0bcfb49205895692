"""A found key map, as the layers, rules and taps that a plugin would declare."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from porter.declare.model import Model
from porter.jobs.match.folds import choose_fold, norm_after
from porter.jobs.match.match import Match
from porter.jobs.match.placement import Pairs
from porter.jobs.match.plugin import fused_rules
from porter.jobs.match.plugin.named_axes import spelled
from porter.jobs.match.unit import WeightUnit
from porter.mapping.names import brief
from porter.mapping.plan import Plan
from porter.mapping.table import expand
from porter.proof import views
from porter.proof.weight_roles import neutral
from porter.running.slots import Slot
from porter.running.trace import Trace
from porter.support.arrays import Array, Shape
from porter.support.errors import PorterError, some
from porter.verdict.measure import relative_error
from porter.verdict.standard import Standard

#: Folds are computed in float64 by a plugin, and may be in float32 by match.
_ROUNDING = 1e-6


class UnitPair(NamedTuple):
    """Two paired units, as a part of one canonical layer."""

    source: WeightUnit
    target: WeightUnit

    @property
    def prefix(self) -> str:
        """What its roles begin with in that layer."""
        return self.target.prefix or self.source.prefix


class DeclaredSide(NamedTuple):
    """A layer in one flavour."""

    #: What the stored names of each of its modules begin with.
    stems: list[str]
    #: As source code, with KIND for the layer's kind.
    rules: list[str]


@dataclass
class PluginDeclarations:
    """One canonical layer."""

    name: str
    kind: str
    shapes: dict[str, Shape]
    source: DeclaredSide
    target: DeclaredSide
    #: On each side, the position among the stems of the module whose output is a probe.
    probe: tuple[int, int] | None = None


def _grouped(pairs: Pairs) -> list[list[UnitPair]]:
    """Units share a layer if they share a tensor's module, or if a fold may run between them."""
    pairs = spelled(pairs)
    groups: dict[int, list[UnitPair]] = {}
    group_of: dict[object, int] = {}
    for number, (ours, theirs) in enumerate(pairs.items()):
        keys: list[object] = [unit if unit.kind == "tensor" else unit.call for unit in (ours, theirs)]
        if (norm := norm_after(ours)) and norm in pairs:
            keys.append(norm.call)
        touched = list(dict.fromkeys(group_of[key] for key in keys if key in group_of))
        home = touched[0] if touched else number
        members = groups.setdefault(home, [])
        for other in touched[1:]:
            members += groups.pop(other)
            group_of |= {key: home for key, group in group_of.items() if group == other}
        members.append(UnitPair(theirs, ours))
        group_of |= dict.fromkeys(keys, home)
    return list(groups.values())


def _stem(unit: WeightUnit) -> str:
    name = unit.slots[0].name
    return unit.call.name if name.startswith(unit.call.name) and unit.kind != "tensor" else name


def _map_rule(slot: Slot, roles: list[str], stored: str) -> str:
    canonical = tuple(f"{{KIND}}.{role}" for role in roles)
    arguments = [repr(canonical if len(canonical) > 1 else canonical[0]), repr(stored)]
    if slot.layout:
        arguments.append(repr(slot.layout))
    if slot.axes:
        arguments.append(f"axes={dict(slot.axes)}")
    return f"Map({', '.join(arguments)})"


def _absent_rule(role: str, kind: str, held: set[str]) -> str:
    arguments = [repr(f"{{KIND}}.{role}"), f"{neutral(role) or 0:g}"]
    if choice := choose_fold(role, kind, held):
        arguments.append(choice.code)
    return f"Absent({', '.join(arguments)})"


def _side(units: list[WeightUnit], prefixes: list[str], all_roles: list[str]) -> DeclaredSide:
    stems = list(dict.fromkeys(map(_stem, units)))
    renamed = {}
    for unit, prefix in zip(units, prefixes, strict=True):
        for role in unit.roles():
            renamed[unit.call, unit.prefix + role] = prefix + role
    rules = []
    for unit in units:
        stem = _stem(unit)
        at = f"{{at{stems.index(stem) or ''}}}"
        for slot in unit.slots:
            roles = [renamed[unit.call, role] for role in slot.roles]
            rules.append(
                _map_rule(slot, roles, at + slot.name.removeprefix(stem).replace("{", "{{").replace("}", "}}"))
            )
        if unit.kind == "batch_norm" and (counter := unit.call.conventions.step_counter):
            rules.append(f'Counter("KIND", "{at}.{counter}")')
    held = set(renamed.values())
    rules += [_absent_rule(role, units[0].kind, held) for role in all_roles if role not in held]
    return DeclaredSide(stems, list(dict.fromkeys(rules)))


def _declare_fused(members: list[UnitPair]) -> PluginDeclarations:
    """It has no probe, since no module gives the same output on both sides."""
    theirs, ours = fused_rules.in_pieces(members)
    shapes = {role: values.shape for unit in (*theirs, *ours) for role, values in unit.roles().items()}
    source, target = (_side(units, [""] * len(units), list(shapes)) for units in (theirs, ours))
    return PluginDeclarations(ours[0].name or "model", "fused", shapes, source, target)


def _declare(members: list[UnitPair], source: Trace, target: Trace) -> PluginDeclarations:
    members = [UnitPair(*fused_rules.with_turn(*member)) for member in members]
    if any(unit.whole for member in members for unit in member):
        return _declare_fused(members)
    prefixes = [member.prefix for member in members]
    shapes: dict[str, Shape] = {}
    for member in members:
        for unit in (member.source, member.target):
            shapes |= {member.prefix + role: values.shape for role, values in unit.roles().items()}
    # "lstm (level 1)" becomes "lstm.1", and "attention (q)" becomes "attention".
    name = re.sub(r"\W+\(level (\d+)\)", r".\1", members[0].target.name)
    name = re.sub(r" \(\w+\)$", "", name) or "model"
    layer = PluginDeclarations(
        name,
        kind="attention" if any(prefixes) else "_".join(member.target.kind for member in members),
        shapes=shapes,
        source=_side([member.source for member in members], prefixes, list(shapes)),
        target=_side([member.target for member in members], prefixes, list(shapes)),
    )
    theirs, ours = members[-1]
    if not ours.change and _comparable(_tapped(theirs, source), _tapped(ours, target)):
        layer.probe = (layer.source.stems.index(_stem(theirs)), layer.target.stems.index(_stem(ours)))
    return layer


def _tapped(unit: WeightUnit, trace: Trace) -> Array | None:
    """What a plain tap on the unit's module sees, if it can have one."""
    # A tap on a Keras layer sees its fused activation, and one on a stack of cells sees the last.
    calls = [call for call in trace.calls if call.name == unit.call.name]
    if len(calls) != 1 or not unit.call.is_layer or unit.kind == "tensor":
        return None
    output = calls[0].outputs[0]
    return views.channels_first(output, calls[0]) if output.ndim > 3 else output


def _comparable(theirs: Array | None, ours: Array | None) -> bool:
    if theirs is None or ours is None:
        return False
    # Where the models still differ in a map, the probe is kept: it is what will show where.
    return min(theirs.ndim, ours.ndim) > 3 or relative_error(theirs, ours) <= Standard.same_values


def declare(match: Match) -> list[PluginDeclarations]:
    """Layers with the same rules share a kind."""
    source, target = match._runs
    layers = [_declare(members, source.trace, target.trace) for members in _grouped(match._pairs)]
    taken = {f"output_{number}" for number in range(len(source.trace.outputs))}
    for layer in layers:
        while layer.name in taken:
            layer.name += "_"
        taken.add(layer.name)
    variants_by_kind: dict[str, list[tuple[list[str], list[str]]]] = {}
    for layer in layers:
        variants = variants_by_kind.setdefault(layer.kind, [])
        rules = (layer.source.rules, layer.target.rules)
        if rules not in variants:
            variants.append(rules)
        if number := variants.index(rules):
            layer.kind += f"_{number + 1}"
    return layers


def inexpressible(what: str) -> PorterError:
    """`what` may end in another error's advice, which is for a plugin's author and is left out."""
    what = re.sub(r" (Correct the plugin's rules|Port to another flavour)\.$", "", what)
    return PorterError(f"a plugin's rules cannot say what match did with {what}\nLeave --plugin out.")


def _reproduces(plan: Plan, name: str, placed: Array, dtype: str) -> bool:
    try:
        values = plan.tensor(name)
    except ValueError:
        return False  # the rules do not fit the tensor's shape
    if values.shape != placed.shape:
        return False
    rounding = 2**-8 if "16" in dtype else _ROUNDING
    return np.array_equal(values, placed, equal_nan=True) or relative_error(placed, values) <= rounding


def check(match: Match, source: Model, target: Model) -> None:
    """The written rules must cover every tensor, and make of the source's exactly what match placed."""
    for model, run, side in zip((source, target), match._runs, ("source", "target"), strict=True):
        table = expand(model)
        declared = {*table.rows, *table.aliases, *table.counters}
        if strays := sorted(declared ^ set(run.runner.state())):
            raise inexpressible(f"the {side}'s {some(brief(strays))}.")
    theirs, ours = (run.runner for run in match._runs)
    try:
        plan = Plan(source, target, theirs.weights().__getitem__)
    except (PorterError, ValueError) as error:
        raise inexpressible(f"some tensors: {error}") from None
    placed, variables, table = ours.weights(), ours.variables(), expand(target)
    names = [*table.rows, *table.aliases]
    if wrong := [name for name in names if not _reproduces(plan, name, placed[name], variables[name].dtype)]:
        raise inexpressible(f"the target's {some(brief(wrong))}.")
