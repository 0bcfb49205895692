"""Single layers on tiny inputs, where the right values can be worked out by hand."""

import keras
import numpy as np
from keras import layers
from torch import nn

from . import Case
from .common import loaded


def pair(layer, module, x, weights=(), state=None):
    def build(_):
        values = np.array(x, np.float32)
        source = keras.Sequential([keras.Input(values.shape[1:]), layer()])
        if weights:
            source.set_weights([np.array(one, np.float32) for one in weights])
        target = nn.Sequential()
        target.layer = module()
        loaded(target.layer, state or {})
        return source, target, values

    return build


SQUARE = np.arange(1, 17).reshape(1, 4, 4, 1)
KERNEL = np.arange(1, 5).reshape(1, 1, 2, 2)


def depthwise(order):
    return pair(
        lambda: layers.DepthwiseConv2D(1, depth_multiplier=2, use_bias=False),
        lambda: nn.Conv2d(2, 4, 1, groups=2, bias=False),
        [[[[1, 10]]]], [KERNEL], {"weight": np.reshape(order, (4, 1, 1, 1))},
    )  # fmt: skip


def gelu(approximate):
    return pair(lambda: layers.Activation("gelu"), lambda: nn.GELU(approximate), [np.linspace(-4, 4, 81)])


def layer_norm(epsilon):
    return pair(
        lambda: layers.LayerNormalization(epsilon=1e-12), lambda: nn.LayerNorm(2, epsilon), [[0, 1e-3], [1e-3, 0]]
    )


def average(counts):
    return pair(
        lambda: layers.AveragePooling2D(3, 1, "same"),
        lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=counts),
        np.ones((1, 3, 3, 1)),
    )


CASES = [
    Case("depthwise multiplier", depthwise([1, 2, 3, 4])),
    Case("exact GELU", gelu("none")),
    Case("layer norm", layer_norm(1e-12)),
    Case("average without padding", average(False)),
    Case(
        "54 45 72 54 against 14 30 57 99",
        pair(
            lambda: layers.Conv2D(1, 3, 2, "same", use_bias=False),
            lambda: nn.Conv2d(1, 1, 3, 2, 1, bias=False),
            SQUARE,
            [np.ones((3, 3, 1, 1))],
            {"weight": np.ones((1, 1, 3, 3))},
        ),
        "padding",
        "layer",
    ),
    Case(
        "30.15 against 95.35",
        pair(
            layers.BatchNormalization,
            lambda: nn.BatchNorm1d(1),
            [[1]],
            [[1], [0], [0], [1e-4]],
            {"running_var": [1e-4]},
        ),
        "norm-epsilon",
        "layer",
    ),
    Case("1 against 0.444", average(True), "pool-padding", "layer"),
    Case(
        "2×2 against 3×3",
        pair(
            lambda: layers.MaxPooling2D(2), lambda: nn.MaxPool2d(2, ceil_mode=True), np.arange(25).reshape(1, 5, 5, 1)
        ),
        "pool-padding",
        "layer",
    ),
    Case("1 2 30 40 against 1 3 20 40", depthwise([1, 3, 2, 4]), "weights-permuted", "layer"),
    Case(
        "1 2 13 20 against 2 13 20 30",
        pair(
            lambda: layers.Conv1DTranspose(1, 3, 2, "same", use_bias=False),
            lambda: nn.ConvTranspose1d(1, 1, 3, 2, 1, 1, bias=False),
            [[[1], [10]]],
            [np.reshape([1, 2, 3], (3, 1, 1))],
            {"weight": [[[1, 2, 3]]]},
        ),
        "padding",
        "layer",
    ),
    Case("tanh GELU", gelu("tanh"), "activation", "layer"),
    Case("1 against 0.156", layer_norm(1e-5), "norm-epsilon", "layer"),
]
