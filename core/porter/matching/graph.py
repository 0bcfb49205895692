"""A model's dataflow graph over its weighted layers."""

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
        roles = {}
        for slot in self.slots:
            for role, values in slot.read(self.call.weights[slot.name]).items():
                if role.startswith(self.prefix):
                    roles[role.removeprefix(self.prefix)] = values
        return roles

    def colour(self) -> Hashable:
        """Its kind and its shape, in no framework's layout."""
        if not self.slots:
            return self.kind
        roles = self.roles()
        first = next(iter(roles.values()))
        if self.kind in NORMS:
            family = "batch_norm" if "mean" in roles else "norm"
            return family, first.size
        if self.kind in RECURRENT:
            return self.kind, tuple(sorted((role, values.shape) for role, values in roles.items() if "weight" in role))
        shape = roles.get("weight", first).shape
        if self.kind == "tensor":
            shape = tuple(sorted(shape))
        return self.kind, shape

    def __repr__(self) -> str:
        return self.name


def _tensor_slot(call: Call, name: str) -> Slot:
    """Without its axes of size one, and with the channels of a map first."""
    axes = [f"a{axis}" if size > 1 else "1" for axis, size in enumerate(call.weights[name].shape)]
    real = [axis for axis in axes if axis != "1"]
    if call.conventions.channels_last and len(real) > 2:
        real = [real[-1], *real[:-1]]
    return Slot(name, ("weight",), f"{' '.join(real) or '1'} -> {' '.join(axes)}")


def _fused_slots(call: Call, own: list[Slot]) -> list[Slot]:
    weight = "n o i -> i (n o)" if call.conventions.outputs_last else "n o i -> (n o) i"
    layouts = {"weight": weight, "bias": "n o -> (n o)"}
    return [
        Slot(slot.name, tuple(part + slot.roles[0] for part in PROJECTIONS), layouts[slot.roles[0]]) for slot in own
    ]


def _projections(call: Call, name: str, slots: list[Slot], prefixes: tuple[str, ...]) -> Iterator[Unit]:
    for prefix in prefixes:
        own = [slot for slot in slots if any(role.startswith(prefix) for role in slot.roles)]
        yield Unit(f"{name} ({prefix.removesuffix('_')})", "dense", call, own, prefix)


def _units(call: Call, *, split: bool, fused: bool) -> list[Unit]:
    if not units.canonical(call):
        return [Unit(key, "tensor", call, [_tensor_slot(call, key)]) for key in call.weights]
    name = call.name
    if level := call.config.get("level"):
        name += f" (level {level})"
    if fused:
        return list(_projections(call, name, _fused_slots(call, call.slots), PROJECTIONS))
    if call.kind == "attention" and split:
        return list(_projections(call, name, call.slots, (*PROJECTIONS, "out_")))
    return [Unit(name, call.kind, call, call.slots)]


def _dense_shape(call: Call) -> tuple[int, ...] | None:
    roles = units.canonical(call) if call.kind == "dense" else None
    return roles["weight"].shape if roles else None


def _attention_count(trace: Trace) -> int:
    return sum(call.kind == "attention" for call in trace.calls)


def build(trace: Trace, other: Trace) -> list[Unit]:
    """Attention is taken apart into its projections unless both models have it in one layer."""
    split = _attention_count(trace) != _attention_count(other)
    their_shapes = set(map(_dense_shape, other.calls))
    made: dict[Call, list[Unit]] = {}
    seen: dict[tuple[str, ...], list[Unit]] = {}
    for call in trace.calls:
        if call.kind in ("input", "output"):
            made[call] = [Unit(call.name, call.kind, call, [])]
        elif call.weights:
            shape = _dense_shape(call)
            fused = bool(shape and shape[0] == 3 * shape[1] and shape not in their_shapes)
            # A layer that runs twice is still one unit.
            made[call] = seen.setdefault(tuple(call.weights), _units(call, split=split, fused=fused))
    _connect(made)
    return list(dict.fromkeys(unit for own in made.values() for unit in own))


def _connect(made: dict[Call, list[Unit]]) -> None:
    for call, own in made.items():
        upstream = []
        for ancestor in call.ancestors(lambda step: step not in made):
            if ancestor in made:
                upstream += _last(made[ancestor])
        for unit in own:
            # Attention's output projection reads the other three.
            parents = [other for other in own if other is not unit] if unit.prefix == "out_" else upstream
            for parent in parents:
                if parent not in unit.parents:
                    unit.parents.append(parent)
                    parent.children.append(unit)


def _last(own: list[Unit]) -> list[Unit]:
    return own[-1:] if own[-1].prefix == "out_" else own
