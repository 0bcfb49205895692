"""How Keras and torch lay out the weights of each kind of layer, as rules over shared roles."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from porter.mapping.layout import Layout, parse
from porter.running.protocol import NORMS, RECURRENT, Call
from porter.support.arrays import Array

_ROLES = {
    "weight": "weight", "kernel": "weight", "depthwise_kernel": "weight", "embeddings": "weight", "alpha": "weight",
    "bias": "bias",
}  # fmt: skip
_NORM_ROLES = {
    "weight": "gamma", "gamma": "gamma", "bias": "beta", "beta": "beta", "running_mean": "mean", "moving_mean": "mean",
    "running_var": "variance", "moving_variance": "variance",
}  # fmt: skip
_GATES = {("lstm", "torch"): "ifgo", ("lstm", "keras"): "ifgo", ("gru", "torch"): "rzn", ("gru", "keras"): "zrn"}


@dataclass(frozen=True)
class Slot:
    """One stored tensor: the roles stacked in it, and their layout."""

    name: str
    roles: tuple[str, ...]
    layout: str = ""
    axes: Mapping[str, int] = field(default_factory=dict)

    def _layout(self, rank: int) -> Layout:
        return parse(self.layout, rank)

    def read(self, stored: Array) -> dict[str, Array]:
        layout, known = self._layout(stored.ndim), dict(self.axes)
        if len(self.roles) > 1 and len(layout.canonical[0]) == 1:
            known[layout.canonical[0][0]] = len(self.roles)
        values = Layout(layout.stored, layout.canonical).write(stored, known)
        return dict(zip(self.roles, values if len(self.roles) > 1 else [values], strict=True))

    def write(self, roles: Mapping[str, Array]) -> Array:
        values = np.stack([roles[role] for role in self.roles]) if len(self.roles) > 1 else roles[self.roles[0]]
        return self._layout(values.ndim).write(values, self.axes)


def neutral(role: str) -> float | None:
    """The value at which a layer without this role behaves the same."""
    return 1.0 if role == "gamma" else 0.0 if role == "beta" or "bias" in role else None


def _short(name: str) -> str:
    return re.split(r"[./]", name)[-1]


def slots(call: Call) -> list[Slot] | None:
    """None for a layer whose weights porter does not know."""
    rule = _recurrent if call.kind in RECURRENT else _attention if call.kind == "attention" else _plain
    found = [rule(call, name, values) for name, values in call.weights.items()]
    return [slot for slot in found if slot] if found and all(found) else None


def _plain(call: Call, name: str, values: Array) -> Slot | None:
    role = (_NORM_ROLES if call.kind in NORMS else _ROLES).get(_short(name))
    if role is None or call.kind not in (*NORMS, "conv", "conv_transpose", "dense", "embedding", "prelu"):
        return None
    if call.style != "keras" or role != "weight" or call.kind == "embedding":
        return Slot(name, (role,))
    window = " ".join("dhw"[5 - values.ndim :]) if values.ndim > 2 else ""
    if call.kind == "prelu":
        shared = all(size == 1 for size in values.shape[:-1])
        return Slot(name, (role,), f"c -> {'1 ' * (values.ndim - 1)}c" if shared and values.ndim > 1 else "")
    if call.config.get("depthwise"):
        return Slot(name, (role,), f"(c m) 1 {window} -> {window} c m", {"m": values.shape[-1]})
    if call.kind == "conv_transpose":
        return Slot(name, (role,), f"i o {window} -> {window} o i")
    return Slot(name, (role,), f"o i {window} -> {window} i o" if window else "o i -> i o")


def _recurrent(call: Call, name: str, values: Array) -> Slot | None:
    gates, short = _GATES.get((call.kind, call.style), "h"), _short(name)
    backward = "reverse_" * (short.endswith("_reverse") or name in call.config.get("backward", ()))

    def roles(*parts: str) -> tuple[str, ...]:
        return tuple(f"{backward}{part}_{gate}" for part in parts for gate in gates)

    stack, merged = ("g ", "(g o)") if len(gates) > 1 else ("", "o")
    if call.style == "torch":
        found = re.fullmatch(r"((weight|bias)_[ih]h)_l\d+(_reverse)?", short)
        rest = " i" * (values.ndim - 1)
        return Slot(name, roles(found[1]), f"{stack}o{rest} -> {merged}{rest}") if found else None
    if short != "bias":
        return Slot(name, roles("weight_ih" if short == "kernel" else "weight_hh"), f"{stack}o i -> i {merged}")
    if values.ndim == 2:
        return Slot(name, roles("bias_ih", "bias_hh"), "(s g) o -> s (g o)", {"s": 2, "g": len(gates)})
    return Slot(name, roles("bias_ih"), f"{stack}o -> {merged}")


def _attention(call: Call, name: str, values: Array) -> Slot | None:
    short = _short(name)
    role = "bias" if "bias" in short else "weight"
    if call.style == "torch":
        if short.startswith("in_proj"):
            rest = " i" * (values.ndim - 1)
            return Slot(name, tuple(f"{part}_{role}" for part in "qkv"), f"n o{rest} -> (n o){rest}")
        part = "out" if "out_proj" in name else short[0] if short.endswith("_proj_weight") else None
        return Slot(name, (f"{part}_{role}",)) if part else None
    part = {"query": "q", "key": "k", "value": "v", "attention_output": "out"}.get(name.split("/")[-2])
    if part == "out":
        return Slot(name, (f"out_{role}",), *(("o (h d) -> h d o", {"h": len(values)}) if role == "weight" else ()))
    layout = "(h d) i -> i h d" if role == "weight" else "(h d) -> h d"
    return Slot(name, (f"{part}_{role}",), layout, {"h": values.shape[-2]}) if part else None


def canonical(call: Call) -> dict[str, Array] | None:
    try:
        return {
            role: values for slot in slots(call) or () for role, values in slot.read(call.weights[slot.name]).items()
        } or None
    except ValueError:  # a subclass with other shapes under the usual names
        return None


@dataclass(frozen=True)
class Filled:
    weights: dict[str, Array]
    #: The given roles that the layer has no place for, and that are not neutral.
    leftover: dict[str, Array]


def fill(call: Call, given: Mapping[str, Array]) -> Filled | None:
    """The layer's stored tensors for these canonical ones. None if they do not fit it."""
    own, own_slots = canonical(call), slots(call)
    if own is None or own_slots is None:
        return None
    roles = dict(given)
    for role in list(_summed_biases(call, roles, own)):
        # The two biases of these cells are only ever added.
        roles[role.replace("_hh", "_ih")] = roles[role.replace("_hh", "_ih")] + roles.pop(role)
    for role, values in own.items():
        if role not in roles and neutral(role) is not None:
            roles[role] = np.full_like(values, neutral(role))
        if role not in roles or roles[role].shape != values.shape:
            return None
    leftover = {
        role: values for role, values in roles.items() if role not in own and not np.all(values == neutral(role))
    }
    return Filled({slot.name: slot.write(roles) for slot in own_slots}, leftover)


def _summed_biases(call: Call, given: Mapping[str, Array], own: Mapping[str, Array]) -> Iterator[str]:
    if call.kind in ("lstm", "rnn"):
        yield from (role for role in given if "bias_hh" in role and role not in own)
