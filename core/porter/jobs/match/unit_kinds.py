"""Split a call's weights into units. A layer of an unknown class is recognised by what it computes."""

import itertools
from collections.abc import Iterator

import numpy as np

from porter.jobs.match.unit import WeightUnit
from porter.proof import weight_roles
from porter.running.recorder import usual_slot
from porter.running.slots import Slot
from porter.running.trace import Call
from porter.support.arrays import Array
from porter.verdict.measure import relative_error

PROJECTIONS = ("q_", "k_", "v_")
#: The prefixes of units that read the other units of their own call.
SECOND_STAGES = ("out_", "pointwise_")
# A tolerance that is wide enough for 16-bit rounding and for a norm's epsilon.
_ROUGHLY = 0.1
# A few rows tell what a layer computes.
_ROWS = 8


def _tensor_slot(call: Call, name: str) -> Slot:
    """Make a slot for a loose tensor, without its axes of size 1 and with a feature map's channels first."""
    axes = [f"a{axis}" if size > 1 else "1" for axis, size in enumerate(call.weights[name].shape)]
    real = [axis for axis in axes if axis != "1"]
    if call.conventions.channels_last and len(real) > 2:
        real = [real[-1], *real[:-1]]
    return Slot(name, ("weight",), f"{' '.join(real) or '1'} -> {' '.join(axes)}")


def tensors(call: Call) -> list[WeightUnit]:
    return [WeightUnit(name, "tensor", call, [_tensor_slot(call, name)]) for name in call.weights]


def _stages(call: Call, kind: str, prefixes: tuple[str, ...]) -> Iterator[WeightUnit]:
    for prefix in prefixes:
        own = [slot for slot in call.slots if any(role.startswith(prefix) for role in slot.roles)]
        yield WeightUnit(f"{call.name} ({prefix.removesuffix('_')})", kind, call, own, prefix)


def _weight_normed(call: Call) -> list[WeightUnit]:
    roles = call.config.get("weight_norm", {})
    found = [Slot(name, (roles[name],)) if name in roles else usual_slot(call, name) for name in call.weights]
    slots = [slot for slot in found if slot]
    return [WeightUnit(call.name, call.kind, call, slots)] if roles and len(slots) == len(found) else []


def declared(call: Call, *, split_attention: bool) -> list[WeightUnit]:
    """Return the call's units, going by the kind of layer that the framework reports."""
    roles = weight_roles.canonical(call)
    if not roles:
        return _weight_normed(call) or tensors(call)
    if "depthwise_weight" in roles:
        return list(_stages(call, "conv", ("depthwise_", "pointwise_")))
    if call.kind == "attention" and split_attention:
        return list(_stages(call, "dense", (*PROJECTIONS, "out_")))
    level = call.config.get("level")
    return [WeightUnit(f"{call.name} (level {level})" if level else call.name, call.kind, call, call.slots)]


def _rows(values: Array, axis: int = -1) -> Array:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])[:_ROWS].astype(np.float64)


def as_dense(call: Call) -> WeightUnit | None:
    """Return a dense unit if the call multiplies by a matrix, stored either way round, and perhaps adds a bias."""
    names = sorted(call.weights, key=lambda name: -call.weights[name].ndim)
    if [call.weights[name].ndim for name in names] not in ([2], [2, 1]) or not _has_rows(call):
        return None
    given, result = _rows(call.inputs[0]), _rows(call.outputs[0])
    matrix, *biases = (call.weights[name] for name in names)
    errors = {}
    for layout, values in (("", matrix.T), ("o i -> i o", matrix)):
        if values.shape == (given.shape[1], result.shape[1]) and all(len(bias) == result.shape[1] for bias in biases):
            errors[layout] = relative_error(result, given.astype(values.dtype) @ values + sum(biases))
    if min(errors.values(), default=np.inf) > _ROUGHLY:
        return None
    slots = [Slot(names[0], ("weight",), min(errors, key=errors.__getitem__))]
    return WeightUnit(call.name, "dense", call, slots + [Slot(name, ("bias",)) for name in names[1:]])


def as_norm(call: Call) -> WeightUnit | None:
    """Return a norm unit if the call is a layer or RMS norm over the channels, with `weight` or `1 + weight`."""
    if len(call.weights) > 2 or not _has_rows(call) or call.inputs[0].shape != call.outputs[0].shape:
        return None
    fits = []
    axes = (-1, 1) if call.inputs[0].ndim > 2 else (-1,)
    orders = itertools.permutations(call.weights)
    for axis, centred, offset, names in itertools.product(axes, (False, True), (0, 1), orders):
        given, result = _rows(call.inputs[0], axis), _rows(call.outputs[0], axis)
        gamma, *betas = (call.weights[name].ravel() for name in names)
        if all(len(vector) == given.shape[1] for vector in (gamma, *betas)):
            given = given - centred * given.mean(1, keepdims=True)
            normalised = given / np.sqrt(np.square(given).mean(1, keepdims=True) + 1e-12)
            fits.append((relative_error(result, normalised * (gamma + offset) + sum(betas)), offset, names))
    error, offset, names = min(fits, default=(np.inf, 0, ()))
    if error > _ROUGHLY:
        return None
    roles = zip(names, ("gamma", "beta"), strict=False)
    slots = [Slot(name, (role,), _tensor_slot(call, name).layout) for name, role in roles]
    return WeightUnit(call.name, "layer_norm", call, slots, offset=offset)


def _has_rows(call: Call) -> bool:
    return bool(call.inputs) and all(values.ndim and values.size for values in (call.inputs[0], call.outputs[0]))
