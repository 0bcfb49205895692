"""Read a traced layer's weights by their roles, such as gamma or bias, and write them back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from porter.declare.folds import fold_sum
from porter.running.slots import is_only_summed
from porter.running.trace import Call
from porter.support.arrays import Array


def neutral(role: str) -> float | None:
    """The value at which a layer without this role behaves the same."""
    if role == "gamma":
        return 1.0
    return 0.0 if role == "beta" or "bias" in role else None


def canonical(call: Call) -> dict[str, Array] | None:
    """The layer's weights by role, or None for a kind of layer that porter does not know."""
    roles: dict[str, Array] = {}
    try:
        for slot in call.slots:
            roles |= slot.read(call.weights[slot.name])
    except ValueError:  # a subclass with other shapes under the usual names
        return None
    return roles or None


@dataclass(frozen=True)
class Filled:
    weights: dict[str, Array]
    #: The given roles that the layer has no place for, and that are not neutral.
    leftover: dict[str, Array]


def fill(call: Call, given: Mapping[str, Array]) -> Filled | None:
    """The layer's stored tensors for these canonical ones. None if they do not fit it."""
    own = canonical(call)
    if own is None:
        return None
    roles = dict(given)
    for role in [role for role in roles if role not in own and is_only_summed(call.kind, role)]:
        roles |= fold_sum(role, role.replace("_hh", "_ih")).apply(roles, {}, {})
        del roles[role]
    for role, values in own.items():
        if role not in roles and neutral(role) is not None:
            roles[role] = np.full_like(values, neutral(role))
        if role not in roles or roles[role].shape != values.shape:
            return None
    leftover = {
        role: values for role, values in roles.items() if role not in own and not np.all(values == neutral(role))
    }
    return Filled({slot.name: slot.write(roles) for slot in call.slots}, leftover)
