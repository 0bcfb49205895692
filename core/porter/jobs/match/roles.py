"""Tell look-alike layers apart by what their outputs are used for. That holds even in a model with a mistake."""

import re
from collections.abc import Mapping

from porter.running.trace import Call

_FUSED_ATTENTION = re.compile(r"(?i).*dot_product_attention")
_PRODUCT = re.compile(r"(?i)(batch)?matmul(v\d)?|b?mm|baddbmm|einsum")
_ACTIVATION = re.compile(r"(?i).*(silu|gelu|relu|swish|sigmoid|tanh|activation).*")
_MULTIPLICATION = re.compile(r"(?i)[ri]?mul(tiply)?")
# The most calls between a projection and the product that it enters.
_REACH = 60


def role_of(layer: Call, consumers: Mapping[Call, list[Call]]) -> str | None:
    """One of query, key, value, gate and up, or None for a layer with another use."""
    first = consumers[layer][0] if len(consumers[layer]) == 1 else None
    if first and _ACTIVATION.fullmatch(first.label):
        return "gate"
    if first and _MULTIPLICATION.fullmatch(first.label) and any(_ACTIVATION.fullmatch(p.label) for p in first.parents):
        return "up"
    reached = [layer]
    for call in reached:
        for reader in consumers[call]:
            if role := _role_in(reader, call):
                return role
            if reader not in reached and reader.kind != "dense" and len(reached) < _REACH:
                reached.append(reader)
    return None


def _role_in(reader: Call, operand: Call) -> str | None:
    position = reader.parents.index(operand)
    if _FUSED_ATTENTION.fullmatch(reader.label) and len(reader.parents) >= 3 and position < 3:
        return ("query", "key", "value")[position]
    if not _PRODUCT.fullmatch(reader.label) or len(reader.parents) != 2:
        return None
    other = reader.parents[1 - position]
    before = [other, *other.ancestors(lambda call: not call.weights and not _PRODUCT.fullmatch(call.label))]
    return "value" if any("softmax" in call.label.lower() for call in before) else ("query", "key")[position]
