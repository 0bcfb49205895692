"""Code for batch, layer, group, RMS and response norms."""

import numpy as np

from porter.jobs.translate.code import Code, Writers
from porter.jobs.translate.identifiers import Expression, call, unless
from porter.jobs.translate.values import Value, second
from porter.network.operators.layers import BatchNorm, GroupNorm, LayerNorm, ResponseNorm
from porter.support.arrays import Array

_IDLE = {"weight": 1, "bias": 0}


def _affine(code: Code, shape: tuple[int, ...]) -> tuple[dict[str, Array], list[str]]:
    """Return a norm's weight and bias, and the names of those filled in because torch needs both or neither."""
    weights = code.weights()
    missing = [name for name in _IDLE if name not in weights]
    if len(missing) == len(_IDLE):
        return {}, []
    return {name: weights.get(name, np.full(shape, idle, np.float32)) for name, idle in _IDLE.items()}, missing


def _computed(code: Code, *roles: str) -> list[Expression | None]:
    """Give the operands of a norm whose weights are computed, or are shared with other steps."""
    return [Expression(code.arranged(code.extras[role])) if role in code.extras else None for role in roles]


def _with_channels_second(code: Code, x: Value, axis: int) -> Value:
    is_there = len(x.order) == x.rank and x.order[:2] == (0, axis)
    return code.tensor(x) if is_there else code.arranged(x, second(x.rank, axis))


def _for_batch_norm(code: Code, x: Value, axis: int) -> Value:
    """Over an axis other than the channels, leave axes of length 1 out. With them, torch's CPU gradient is wrong."""
    if axis in ((1, x.rank - 1) if x.channels is None else (x.channels,)):
        return _with_channels_second(code, x, axis)
    return code.arranged(x, tuple(at for at in second(x.rank, axis) if at in (0, axis) or x.shape[at] != 1))


def _batch_norm(code: Code, norm: BatchNorm, x: Value) -> Value:
    if not code.step.weights.keys() >= {"running_mean", "running_var"}:
        x = code.channels_first(x, norm.axis)
        operands = _computed(code, "running_mean", "running_var", *_IDLE)
        return code.like(
            x, call("F.batch_norm", Expression(x), *operands, training=operands[0] is None, eps=norm.epsilon)
        )
    weights, x = code.weights(), _for_batch_norm(code, x, norm.axis)
    count = weights["running_mean"].size
    tensors, fixed = _affine(code, (count,))
    constructor = call(
        f"nn.BatchNorm{max(len(x.order) - 2, 1)}d",
        count,
        eps=code.epsilon(norm.epsilon),
        momentum=unless(norm.momentum, 0.1),
        affine=unless(bool(tensors), True),
    )
    tensors = {name: values[x.shuffle.places if x.shuffle else ...] for name, values in (tensors | weights).items()}
    tensors["num_batches_tracked"] = np.zeros((), np.int64)
    if norm.momentum is None:
        code.leave_behind("the momentum of norms, which a graph does not store")
    return code.like(x, f"{code.module(constructor, tensors, fixed=fixed)}({x})")


def _layer_norm(code: Code, norm: LayerNorm, x: Value) -> Value:
    x = code.arranged(x, (*sorted(axis for axis in x.order if axis not in norm.axes), *norm.axes))
    shape = tuple(x.shape[axis] or 0 for axis in norm.axes)
    if code.extras or not all(shape):
        function, roles = ("F.layer_norm", list(_IDLE)) if norm.is_centred else ("F.rms_norm", ["weight"])
        lengths = list(map(x.length, norm.axes))
        return code.like(x, call(function, Expression(x), lengths, *_computed(code, *roles), eps=norm.epsilon))
    weights = code.weights()
    tensors, fixed = _affine(code, shape) if "bias" in weights else (weights, [])
    constructor = call(
        "nn.LayerNorm" if norm.is_centred else "nn.RMSNorm",
        shape if len(shape) > 1 else shape[0],
        eps=code.epsilon(norm.epsilon) if norm.is_centred else norm.epsilon,
        elementwise_affine=unless(bool(tensors), True),
        bias=False if norm.is_centred and list(tensors) == ["weight"] else None,
    )
    return code.like(x, f"{code.module(constructor, tensors, fixed=fixed)}({x})")


def _group_norm(code: Code, norm: GroupNorm, x: Value) -> Value:
    x, count = _with_channels_second(code, code.unshuffled(x), norm.axis), x.shape[norm.axis] or 0
    if code.extras:
        return code.like(
            x, call("F.group_norm", Expression(x), norm.groups, *_computed(code, *_IDLE), eps=norm.epsilon)
        )
    tensors, fixed = _affine(code, (count,))
    options = {"eps": code.epsilon(norm.epsilon), "affine": unless(bool(tensors), True)}
    return code.like(
        x, f"{code.module(call('nn.GroupNorm', norm.groups, count, **options), tensors, fixed=fixed)}({x})"
    )


def _response_norm(code: Code, norm: ResponseNorm, x: Value) -> Value:
    x = code.channels_first(x, norm.channels)
    options = {"alpha": norm.alpha, "beta": norm.beta, "k": norm.offset}
    return code.like(x, call("F.local_response_norm", Expression(x), norm.size, **options))


WRITERS: Writers = {
    BatchNorm: _batch_norm,
    LayerNorm: _layer_norm,
    GroupNorm: _group_norm,
    ResponseNorm: _response_norm,
}
