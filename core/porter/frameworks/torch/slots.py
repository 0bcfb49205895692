"""How torch lays out the weights of each kind of layer."""

import re

from porter.running.recorder import usual_slot
from porter.running.slots import RECURRENT, Slot, gate_roles, short_name
from porter.running.trace import Call
from porter.support.arrays import Array

_GATES = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}


def find_slot(call: Call, name: str) -> Slot | None:
    if call.kind in RECURRENT:
        return _recurrent(call, name)
    if call.kind == "attention":
        return _attention(call, name)
    return usual_slot(call, name)


def _input_axis(values: Array) -> str:
    return " i" if values.ndim > 1 else ""


def _recurrent(call: Call, name: str) -> Slot | None:
    found = re.fullmatch(r"((?:weight|bias)_[ih]h)_l\d+(_reverse)?", short_name(name))
    if not found:
        return None
    gates, rest = _GATES[call.kind], _input_axis(call.weights[name])
    roles = gate_roles((found[1],), gates, backward=bool(found[2]))
    return Slot(name, roles, f"g o{rest} -> (g o){rest}" if len(gates) > 1 else f"o{rest} -> o{rest}")


def _attention(call: Call, name: str) -> Slot | None:
    short = short_name(name)
    role = "bias" if "bias" in short else "weight"
    if short.startswith("in_proj"):
        rest = _input_axis(call.weights[name])
        return Slot(name, tuple(f"{part}_{role}" for part in "qkv"), f"n o{rest} -> (n o){rest}")
    if "out_proj" in name:
        return Slot(name, (f"out_{role}",))
    if short.endswith("_proj_weight"):
        return Slot(name, (f"{short[0]}_{role}",))
    return None
