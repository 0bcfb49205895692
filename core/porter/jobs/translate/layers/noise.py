"""Dropout and noise, which act only in training."""

import math

from porter.jobs.translate.code import Code
from porter.jobs.translate.identifiers import call
from porter.jobs.translate.layers.windows import channel_axis
from porter.jobs.translate.values import Value
from porter.network.steps import Step
from porter.network.translator import Translator


def _applied(code: Code, constructor: str, x: Value) -> Value:
    return code.like(x, f"{code.module(constructor)}({code.tensor(x)})")


def _dropout(code: Code, step: Step, x: Value) -> Value:
    rate, noise_shape = step.settings["rate"], step.settings.get("noise_shape")
    if not rate:
        return x
    if not noise_shape:
        return _applied(code, call("nn.Dropout", rate), x)
    x = code.whole(x)
    sizes = (1,) * (x.rank - len(noise_shape)) + tuple(noise_shape)
    shared = sorted(x.dim(axis) for axis in range(x.rank) if sizes[axis] == 1)
    return _applied(code, call("SharedDropout", rate, shared=shared), x)


def _spatial_dropout(code: Code, step: Step, x: Value) -> Value:
    x, channels = code.whole(x), x.axis(channel_axis(step.settings))
    if x.order[:2] == (0, channels):
        return _applied(code, call(f"nn.Dropout{x.rank - 2}d", step.settings["rate"]), x)
    shared = [dim for dim, axis in enumerate(x.order) if axis not in (0, channels)]
    return _applied(code, call("SharedDropout", step.settings["rate"], shared=shared), x)


def _alpha_dropout(code: Code, step: Step, x: Value) -> Value:
    return _applied(code, call("nn.AlphaDropout", step.settings["rate"]), x)


def _gaussian_noise(code: Code, step: Step, x: Value) -> Value:
    return _applied(code, call("GaussianNoise", step.settings["stddev"]), x)


def _gaussian_dropout(code: Code, step: Step, x: Value) -> Value:
    rate = step.settings["rate"]
    return _applied(code, call("GaussianNoise", math.sqrt(rate / (1 - rate)), relative=True), x) if rate < 1 else x


TRANSLATORS = [
    Translator("Dropout", _dropout, any_layout=True),
    Translator("AlphaDropout", _alpha_dropout, any_layout=True),
    Translator("GaussianNoise", _gaussian_noise, any_layout=True),
    Translator("GaussianDropout", _gaussian_dropout, any_layout=True),
    *(Translator(f"SpatialDropout{rank}D", _spatial_dropout, any_layout=True) for rank in (1, 2, 3)),
]
