"""A found key map, as the layers, rules and taps that a plugin would declare."""

import re
from dataclasses import dataclass, field

from porter.matching.graph import Unit
from porter.matching.match import Match
from porter.matching.placement import norm_after
from porter.parity import views
from porter.parity.measure import TOLERANCE, relative_error
from porter.parity.units import neutral
from porter.running.trace import Trace
from porter.support.errors import PorterError

#: (source's unit, target's unit)
Members = list[tuple[Unit, Unit]]


@dataclass
class Declared:
    """One canonical layer. Each pair of values is (the source's, the target's)."""

    name: str
    kind: str
    shapes: dict[str, tuple[int, ...]]
    #: What the stored names of each of its modules begin with.
    stems: tuple[list[str], list[str]]
    #: As source code, with KIND for the layer's kind.
    rules: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    #: The position among the stems of the module whose output is a probe.
    probe: tuple[int, int] | None = None


def _grouped(match: Match) -> list[Members]:
    """Units share a layer if they share a tensor's module, or if a fold may run between them."""
    groups: list[Members] = []
    home: dict[object, Members] = {}
    for ours, theirs in match._pairs.items():
        keys: list[object] = [unit.call if unit.kind != "tensor" else unit for unit in (ours, theirs)]
        if (norm := norm_after(ours)) and norm in match._pairs:
            keys.append(norm.call)
        joined = list({id(home[key]): home[key] for key in keys if key in home}.values())
        group = joined[0] if joined else []
        groups += [group] * (not joined)
        for other in joined[1:]:
            group += other
            groups = [one for one in groups if one is not other]
            home |= {key: group for key, one in home.items() if one is other}
        group.append((theirs, ours))
        home |= dict.fromkeys(keys, group)
    return groups


def _stem(unit: Unit) -> str:
    name = unit.slots[0].name
    return unit.call.name if name.startswith(unit.call.name) and unit.kind != "tensor" else name


def _fold_code(role: str, own: set[str]) -> str:
    if "bias_hh" in role and (into := role.replace("_hh", "_ih")) in own:
        return f', Fold(("{into}",), lambda t, *_: {{"{into}": t["{into}"] + t["{role}"]}})'
    if role == "bias" and "mean" in own:
        return ', Fold(("mean",), lambda t, *_: {"mean": t["mean"] - t["bias"]})'
    if role == "gamma" and {"mean", "weight"} <= own:
        scaled = tuple(name for name in ("weight", "bias", "mean") if name in own)
        return f', Fold({scaled!r}, lambda t, *_: {{name: (t[name].T * t["gamma"]).T for name in {scaled!r}}}, True)'
    return ""


def _declare(members: Members, traces: tuple[Trace, Trace]) -> Declared:
    tags = [ours.prefix or theirs.prefix for theirs, ours in members]
    shapes = {
        tag + role: one.shape
        for tag, two in zip(tags, members, strict=True)
        for unit in two
        for role, one in unit.roles().items()
    }
    kind = "attention" if any(tags) else "_".join(ours.kind for _, ours in members)
    stems = tuple(list(dict.fromkeys(_stem(two[side]) for two in members)) for side in (0, 1))
    layer = Declared(
        re.sub(r"\W+\(level (\d+)\)", r".\1", members[0][1].name).partition(" (")[0], kind, shapes, (stems[0], stems[1])
    )
    for side, rules in enumerate(layer.rules):
        renamed = {
            (two[side].call, two[side].prefix + role): tag + role
            for tag, two in zip(tags, members, strict=True)
            for role in two[side].roles()
        }
        for unit in (two[side] for two in members):
            at = f"{{at{stems[side].index(_stem(unit)) or ''}}}"
            for slot in unit.slots:
                roles = [f"{{KIND}}.{renamed[unit.call, role]}" for role in slot.roles]
                arguments = [
                    tuple(roles) if roles[1:] else roles[0],
                    at + slot.name.removeprefix(_stem(unit)),
                    *filter(None, [slot.layout]),
                ]
                rules.append(
                    f"Map({', '.join(map(repr, arguments))}{f', axes={dict(slot.axes)}' if slot.axes else ''})"
                )
            if unit.kind == "batch_norm" and (counter := unit.call.conventions.step_counter):
                rules.append(f'Counter("KIND", "{at}.{counter}")')
        own = set(renamed.values())
        for role in (role for role in shapes if role not in own):
            fold = "" if members[0][0].kind == "gru" else _fold_code(role, own)
            rules.append(f'Absent("{{KIND}}.{role}", {neutral(role) or 0:g}{fold})')
        rules[:] = dict.fromkeys(rules)
    theirs, ours = members[-1]
    if _comparable(theirs, ours, traces):
        layer.probe = (stems[0].index(_stem(theirs)), stems[1].index(_stem(ours)))
    return layer


def _comparable(theirs: Unit, ours: Unit, traces: tuple[Trace, Trace]) -> bool:
    """Whether a plain tap on both modules sees the same thing."""
    values = []
    for unit, trace in zip((theirs, ours), traces, strict=True):
        # A tap on a Keras layer sees its fused activation, and one on a stack of cells sees the last.
        calls = [call for call in trace.calls if call.name == unit.call.name]
        if len(calls) != 1 or not unit.call.is_layer or unit.kind == "tensor":
            return False
        output = calls[0].outputs[0]
        values.append(views.channels_first(output, calls[0]) if output.ndim > 3 else output)
    # Where the models still differ in a map, the probe is kept: it is what will show where.
    return min(one.ndim for one in values) > 3 or relative_error(values[0], values[1]) <= TOLERANCE


def declare(match: Match) -> list[Declared]:
    """Layers with the same rules share a kind."""
    (source, fed), (target, _) = match._runs
    if isinstance(fed, tuple | dict):
        raise PorterError("a plugin's models take one input, and these take several. Leave --plugin out.")
    layers = [_declare(members, (source, target)) for members in _grouped(match)]
    kinds: dict[str, list[tuple[list[str], list[str]]]] = {}
    for layer in layers:
        variants = kinds.setdefault(layer.kind, [])
        variants += [layer.rules] * (layer.rules not in variants)
        if number := variants.index(layer.rules):
            layer.kind += f"_{number + 1}"
    return layers
