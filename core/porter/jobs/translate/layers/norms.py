"""Batch, layer, group and RMS norms."""

import numpy as np

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call, unless
from porter.jobs.translate.values import Value, second
from porter.network.steps import Step
from porter.network.translator import Translator
from porter.support.arrays import Array

_MOST_AXES = 5


def _axes(step: Step) -> list[int]:
    return sorted(int(axis) % len(step.inputs[0].shape) for axis in np.ravel(step.settings["axis"]))


def _affine(weights: dict[str, Array], shape: tuple[int, ...]) -> tuple[dict[str, Array], list[str]]:
    """Return a norm's weight and bias, and the names of those filled in because torch needs both or neither."""
    roles = {"weight": ("gamma", 1), "bias": ("beta", 0)}
    missing = [name for name, (role, _) in roles.items() if role not in weights]
    if len(missing) == len(roles):
        return {}, []
    tensors = {name: weights.get(role, np.full(shape, idle, np.float32)) for name, (role, idle) in roles.items()}
    return {name: values.reshape(shape) for name, values in tensors.items()}, missing


def _with_channels_second(code: Code, x: Value, axis: int) -> Value:
    is_there = len(x.order) == x.rank and x.order[:2] == (0, axis)
    return code.tensor(x) if is_there else code.arranged(x, second(x.rank, axis))


def _for_batch_norm(code: Code, x: Value, axis: int) -> Value:
    """Over an axis other than the channels, leave axes of length 1 out. With them, torch's CPU gradient is wrong."""
    if axis in ((1, x.rank - 1) if x.channels is None else (x.channels,)):
        return _with_channels_second(code, x, axis)
    return code.arranged(x, tuple(at for at in second(x.rank, axis) if at in (0, axis) or x.shape[at] != 1))


def _batch_norm(code: Code, step: Step, x: Value) -> Value:
    weights, settings = code.weights(), step.settings
    x = _for_batch_norm(code, x, _axes(step)[0])
    count = weights["moving_mean"].size
    tensors, fixed = _affine(weights, (count,))
    constructor = call(
        f"nn.BatchNorm{max(len(x.order) - 2, 1)}d",
        count,
        eps=unless(settings["epsilon"], 1e-5),
        momentum=unless(round(1 - settings.get("momentum", 0.9), 12), 0.1),
        affine=unless(bool(tensors), True),
    )
    tensors |= {"running_mean": weights["moving_mean"], "running_var": weights["moving_variance"]}
    tensors = {name: values.reshape(-1)[x.shuffle.places if x.shuffle else ...] for name, values in tensors.items()}
    tensors["num_batches_tracked"] = np.zeros((), np.int64)
    if "mask" in code.extras and not step.never_trains:
        code.leave_behind("leaving masked steps out of a batch's statistics")
    if "momentum" not in settings:
        code.leave_behind("the momentum of norms, which a graph does not store")
    return code.like(x, f"{code.module(constructor, tensors, fixed=fixed)}({x})")


def _is_over_one_axis(step: Step) -> bool:
    axes = _axes(step)
    return len(axes) == 1 and axes[0] > 0 and len(step.inputs[0].shape) <= _MOST_AXES


def _with_axes_last(code: Code, step: Step, x: Value) -> tuple[Value, tuple[int, ...]]:
    axes = _axes(step)
    x = code.arranged(x, (*sorted(axis for axis in x.order if axis not in axes), *axes))
    return x, tuple(x.shape[axis] or 0 for axis in axes)


def _layer_norm(code: Code, step: Step, x: Value) -> Value:
    x, shape = _with_axes_last(code, step, x)
    tensors, fixed = _affine(code.weights(), shape)
    constructor = call(
        "nn.LayerNorm",
        shape if len(shape) > 1 else shape[0],
        eps=unless(step.settings["epsilon"], 1e-5),
        elementwise_affine=unless(bool(tensors), True),
    )
    return code.like(x, f"{code.module(constructor, tensors, fixed=fixed)}({x})")


def _rms_norm(code: Code, step: Step, x: Value) -> Value:
    x, shape = _with_axes_last(code, step, x)
    constructor = call("nn.RMSNorm", shape if len(shape) > 1 else shape[0], eps=step.settings["epsilon"])
    return code.like(x, f"{code.module(constructor, {'weight': code.weights()['scale'].reshape(shape)})}({x})")


def _has_known_sizes(step: Step) -> bool:
    return all(step.inputs[0].shape[axis] for axis in _axes(step)) and not step.settings.get("rms_scaling")


def _group_norm(code: Code, step: Step, x: Value) -> Value:
    axis = _axes(step)[0]
    x = _with_channels_second(code, code.unshuffled(x), axis)
    count, groups = x.shape[axis] or 0, step.settings["groups"]
    tensors, fixed = _affine(code.weights(), (count,))
    constructor = call(
        "nn.GroupNorm",
        count if groups == -1 else groups,
        count,
        eps=unless(step.settings["epsilon"], 1e-5),
        affine=unless(bool(tensors), True),
    )
    return code.like(x, f"{code.module(constructor, tensors, fixed=fixed)}({x})")


def _is_torch_group_norm(step: Step) -> bool:
    return _has_known_sizes(step) and "mask" not in step.extras and _axes(step)[0] in (1, len(step.inputs[0].shape) - 1)


TRANSLATORS = [
    Translator("BatchNormalization", _batch_norm, _is_over_one_axis, any_layout=True),
    Translator("LayerNormalization", _layer_norm, _has_known_sizes, any_layout=True),
    Translator("RMSNormalization", _rms_norm, _has_known_sizes, any_layout=True),
    Translator("GroupNormalization", _group_norm, _is_torch_group_norm, any_layout=True),
]
