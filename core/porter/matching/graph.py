"""A model's dataflow graph over its weighted layers."""

import collections
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from porter.parity import units
from porter.running.slots import NORMS, RECURRENT, Slot
from porter.running.trace import Call, Trace
from porter.support.arrays import Array

PROJECTIONS = ("q_", "k_", "v_")


@dataclass(eq=False, repr=False)
class Unit:
    """A layer, one projection of an attention layer, or one tensor of a layer that porter does not know."""

    name: str
    kind: str
    call: Call
    #: Its share of the call's stored tensors. The units of a fused tensor have the same slot.
    slots: list[Slot]
    #: What its roles begin with in those slots.
    prefix: str = ""
    parents: list["Unit"] = field(default_factory=list)
    children: list["Unit"] = field(default_factory=list)

    def roles(self) -> dict[str, Array]:
        read = (slot.read(self.call.weights[slot.name]) for slot in self.slots)
        return {
            role.removeprefix(self.prefix): one
            for found in read
            for role, one in found.items()
            if role.startswith(self.prefix)
        }

    def colour(self) -> Hashable:
        """Its kind and its shape, in no framework's layout."""
        if not self.slots:
            return self.kind
        roles = self.roles()
        if self.kind in NORMS:
            return "batch_norm" if "mean" in roles else "norm", next(iter(roles.values())).size
        if self.kind in RECURRENT:
            return self.kind, tuple(sorted((role, one.shape) for role, one in roles.items() if "weight" in role))
        main = roles.get("weight", next(iter(roles.values())))
        return self.kind, tuple(sorted(main.shape)) if self.kind == "tensor" else main.shape

    def __repr__(self) -> str:
        return self.name


def _tensor_slot(call: Call, name: str) -> Slot:
    """Without its axes of size one, and with the channels of a map first."""
    axes = [f"a{axis}" if size > 1 else "1" for axis, size in enumerate(call.weights[name].shape)]
    real = [axis for axis in axes if axis != "1"]
    real = [real[-1], *real[:-1]] if call.conventions.channels_last and len(real) > 2 else real
    return Slot(name, ("weight",), f"{' '.join(real) or '1'} -> {' '.join(axes)}" if axes else "1 -> ")


def _fused_slots(call: Call, own: list[Slot]) -> list[Slot]:
    weight = "n o i -> i (n o)" if call.conventions.outputs_last else "n o i -> (n o) i"
    layouts = {"weight": weight, "bias": "n o -> (n o)"}
    return [
        Slot(slot.name, tuple(part + slot.roles[0] for part in PROJECTIONS), layouts[slot.roles[0]]) for slot in own
    ]


def _units(call: Call, *, split: bool, fused: bool) -> Iterator[Unit]:
    own = call.slots if units.canonical(call) else None
    name = call.name + (f" (level {call.config['level']})" if call.config.get("level") else "")
    if own is None:
        yield from (Unit(key, "tensor", call, [_tensor_slot(call, key)]) for key in call.weights)
    elif (call.kind == "attention" and split) or fused:
        own = _fused_slots(call, own) if fused else own
        for prefix in PROJECTIONS if fused else (*PROJECTIONS, "out_"):
            mine = [slot for slot in own if any(role.startswith(prefix) for role in slot.roles)]
            yield Unit(f"{name} ({prefix[:-1]})", "dense", call, mine, prefix)
    else:
        yield Unit(name, call.kind, call, own)


def _dense_shape(call: Call) -> tuple[int, ...] | None:
    return roles["weight"].shape if call.kind == "dense" and (roles := units.canonical(call)) else None


def build(trace: Trace, other: Trace) -> list[Unit]:
    """Attention is taken apart into its projections unless both models have it in one layer."""
    kinds = [collections.Counter(call.kind for call in one.calls) for one in (trace, other)]
    split, their_shapes = kinds[0]["attention"] != kinds[1]["attention"], set(map(_dense_shape, other.calls))
    made: dict[Call, list[Unit]] = {}
    seen: dict[tuple[str, ...], list[Unit]] = {}
    for call in trace.calls:
        if call.kind in ("input", "output"):
            made[call] = [Unit(call.name, call.kind, call, [])]
        elif call.weights:
            shape = _dense_shape(call)
            fused = bool(shape and shape[0] == 3 * shape[1] and shape not in their_shapes)
            # A layer that runs twice is still one unit.
            made[call] = seen.setdefault(tuple(call.weights), list(_units(call, split=split, fused=fused)))
    for call, own in made.items():
        upstream = [
            unit for one in call.ancestors(lambda one: one not in made) if one in made for unit in _last(made[one])
        ]
        for unit in own:
            for parent in [one for one in own if one is not unit] if unit.prefix == "out_" else upstream:
                if parent not in unit.parents:
                    unit.parents.append(parent)
                    parent.children.append(unit)
    return list(dict.fromkeys(unit for own in made.values() for unit in own))


def _last(own: list[Unit]) -> list[Unit]:
    return own[-1:] if own[-1].prefix == "out_" else own
