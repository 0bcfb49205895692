"""How Keras lays out the weights of each kind of layer."""

from porter.running.recorder import usual_slot
from porter.running.slots import RECURRENT, Slot, gate_roles, short_name, usual_role
from porter.running.trace import Call

_GATES = {"lstm": "ifgo", "gru": "zrn", "rnn": "h"}
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "attention_output": "out"}


def find_slot(call: Call, name: str) -> Slot | None:
    if call.kind in RECURRENT:
        return _recurrent(call, name)
    if call.kind == "attention":
        return _attention(call, name)
    if {"depthwise_kernel", "pointwise_kernel"} <= set(map(short_name, call.weights)) and len(call.weights) <= 3:
        return _separable(call, name)
    if usual_role(call.kind, name) == "weight" and call.kind != "embedding":
        return _kernel(call, name)
    return usual_slot(call, name)


def _kernel(call: Call, name: str) -> Slot:
    shape, roles = call.weights[name].shape, ("weight",)
    if call.kind == "prelu":
        shared = len(shape) > 1 and all(size == 1 for size in shape[:-1])
        return Slot(name, roles, f"c -> {'1 ' * (len(shape) - 1)}c" if shared else "")
    if len(shape) <= 2:
        return Slot(name, roles, "o i -> i o")
    window = " ".join("dhw"[5 - len(shape) :])
    if call.config.get("depthwise"):
        return Slot(name, roles, f"(c m) 1 {window} -> {window} c m", {"m": shape[-1]})
    if call.kind == "conv_transpose":
        return Slot(name, roles, f"i o {window} -> {window} o i")
    return Slot(name, roles, f"o i {window} -> {window} i o")


def _separable(call: Call, name: str) -> Slot | None:
    shape = call.weights[name].shape
    window = " ".join("dhw"[5 - len(shape) :])
    return {
        "depthwise_kernel": Slot(name, ("depthwise_weight",), f"(c m) 1 {window} -> {window} c m", {"m": shape[-1]}),
        "pointwise_kernel": Slot(name, ("pointwise_weight",), f"o i {window} -> {window} i o"),
        "bias": Slot(name, ("pointwise_bias",)),
    }.get(short_name(name))


def _recurrent(call: Call, name: str) -> Slot:
    gates, short = _GATES[call.kind], short_name(name)
    backward = name in call.config.get("backward", ())
    stack, merged = ("g ", "(g o)") if len(gates) > 1 else ("", "o")
    if short != "bias":
        part = "weight_ih" if short == "kernel" else "weight_hh"
        return Slot(name, gate_roles((part,), gates, backward=backward), f"{stack}o i -> i {merged}")
    if call.weights[name].ndim == 2:
        roles = gate_roles(("bias_ih", "bias_hh"), gates, backward=backward)
        return Slot(name, roles, "(s g) o -> s (g o)", {"s": 2, "g": len(gates)})
    return Slot(name, gate_roles(("bias_ih",), gates, backward=backward), f"{stack}o -> {merged}")


def _attention(call: Call, name: str) -> Slot | None:
    shape = call.weights[name].shape
    part = _PROJECTIONS.get(name.split("/")[-2])
    is_bias = "bias" in short_name(name)
    if part is None:
        return None
    if part == "out":
        return (
            Slot(name, ("out_bias",)) if is_bias else Slot(name, ("out_weight",), "o (h d) -> h d o", {"h": shape[0]})
        )
    if is_bias:
        return Slot(name, (f"{part}_bias",), "(h d) -> h d", {"h": shape[-2]})
    return Slot(name, (f"{part}_weight",), "(h d) i -> i h d", {"h": shape[-2]})
