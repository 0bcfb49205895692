"""A small CNN with two branches and a flatten, from Keras to torch and back."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as F

from . import Case
from .common import batch, change, loaded, randomised, swap


def network(x, part):
    x = part["relu"](part["bn1"](part["stem"](x)))
    x = part["dw"](part["pool"](part["conv2"](x)))
    x = part["avg"](part["join"]([part["left"](x), part["right"](x)]))
    return part["fc2"](part["drop"](part["fc1"](part["flat"](x))))


def keras_parts(activation="relu", epsilon=1e-3, pool="valid"):
    return {
        "stem": layers.Conv2D(8, 3, strides=2, padding="same", name="stem"),
        "bn1": layers.BatchNormalization(epsilon=epsilon, name="bn1"),
        "relu": layers.Activation(activation, name="relu"),
        "conv2": layers.Conv2D(8, 3, padding="same", activation="relu", name="conv2"),
        "pool": layers.MaxPooling2D(2, padding=pool, name="pool"),
        "dw": layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="dw"),
        "left": layers.Conv2D(6, 1, name="left"),
        "right": layers.Conv2D(6, 1, name="right"),
        "join": layers.Concatenate(),
        "avg": layers.AveragePooling2D(3, 1, padding="same", name="avg"),
        "flat": layers.Flatten(),
        "fc1": layers.Dense(10, activation="gelu", name="fc1"),
        "drop": layers.Dropout(0.3),
        "fc2": layers.Dense(10, name="fc2"),
    }


class Subclassed(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        return network(x, {**self.parts, "relu": keras.ops.relu})


def in_keras(seed, subclassed=False, **options):
    parts = keras_parts(**options)
    image = keras.Input((18, 18, 3))
    model = randomised(keras.Model(image, network(image, parts)), seed)
    return (Subclassed(parts) if subclassed else model), parts


class Net(nn.Module):
    def __init__(self, **own):
        super().__init__()
        parts = {
            "pad": nn.ZeroPad2d((0, 1, 0, 1)), "stem": nn.Conv2d(3, 8, 3, 2), "bn1": nn.BatchNorm2d(8, eps=1e-3),
            "relu": nn.ReLU(inplace=True), "conv2": nn.Conv2d(8, 8, 3, padding=1), "pool": nn.MaxPool2d(2),
            "dw": nn.Conv2d(8, 16, 3, padding=1, groups=8), "left": nn.Conv2d(16, 6, 1), "right": nn.Conv2d(16, 6, 1),
            "avg": nn.AvgPool2d(3, 1, 1, count_include_pad=False), "fc1": nn.Linear(192, 10), "gelu": nn.GELU(),
            "drop": nn.Dropout(0.3), "fc2": nn.Linear(10, 10), "prepare": lambda x: x, "act2": F.relu,
            "flatten": lambda x: x.flatten(1), "finish": lambda x: x,
        }  # fmt: skip
        for name, part in (parts | own).items():
            setattr(self, name, part)

    def forward(self, x):
        x = self.relu(self.bn1(self.stem(self.pad(self.prepare(x)))))
        x = self.dw(self.pool(self.act2(self.conv2(x))))
        x = F.adaptive_avg_pool2d(self.avg(torch.cat([self.left(x), self.right(x)], 1)), 4)
        return self.finish(self.fc2(self.drop(self.gelu(self.fc1(self.flatten(x))))))


def state_of(parts):
    state = dict(
        zip(("bn1.weight", "bn1.bias", "bn1.running_mean", "bn1.running_var"), parts["bn1"].get_weights(), strict=True)
    )
    for name in ("stem", "conv2", "left", "right", "dw", "fc1", "fc2"):
        kernel, state[f"{name}.bias"] = parts[name].get_weights()
        state[f"{name}.weight"] = kernel.T if kernel.ndim == 2 else kernel.transpose(3, 2, 0, 1)
    state["dw.weight"] = parts["dw"].get_weights()[0].reshape(3, 3, 1, 16).transpose(3, 2, 0, 1)
    state["fc1.weight"] = state["fc1.weight"].reshape(10, 4, 4, 12).transpose(0, 3, 1, 2).reshape(10, -1)
    return state


def pair(edit=None, after=None, subclassed=False, **own):
    def build(seed):
        source, parts = in_keras(seed, subclassed)
        state = state_of(parts)
        if edit:
            edit(state)
        torch.manual_seed(seed)
        target = loaded(Net(**{name: make() for name, make in own.items()}), state)
        if after:
            after(target)
        return source, target, batch(seed, 3, 18, 18, 3)

    return build


def reverse(edit=None, **options):
    def build(seed):
        source = loaded(Net(), state_of(in_keras(seed)[1]))
        target, parts = in_keras(seed, **options)
        if edit:
            edit(parts)
        return source, target, batch(seed, 3, 3, 18, 18)

    return build


def torch_pair(edit=None, **own):
    return lambda seed: (pair()(seed)[1], pair(edit, **own)(seed)[1], batch(seed, 3, 3, 18, 18))


def keras_order(state):
    state["fc1.weight"] = state["fc1.weight"].reshape(10, 12, 4, 4).transpose(0, 2, 3, 1).reshape(10, -1)


def fold_bias(state):
    state["bn1.running_mean"] = state["bn1.running_mean"] - state.pop("stem.bias")


def fold_norm(state):
    scale = state.pop("bn1.weight") / np.sqrt(state.pop("bn1.running_var") + 1e-3)
    state["stem.weight"] = state["stem.weight"] * scale[:, None, None, None]
    state["stem.bias"] = (state["stem.bias"] - state.pop("bn1.running_mean")) * scale + state.pop("bn1.bias")


def reorder_units(state):
    for name in ("fc1.weight", "fc1.bias"):
        state[name] = state[name][::-1]
    state["fc2.weight"] = state["fc2.weight"][:, ::-1]


def swap_branches(state):
    swap(state, "left.weight", "right.weight")
    swap(state, "left.bias", "right.bias")


def transpose_kernel(parts):
    parts["conv2"].kernel.assign(parts["conv2"].kernel.numpy().swapaxes(0, 1))


def unbiased():
    return nn.Conv2d(3, 8, 3, 2, bias=False)


def function(value):
    return lambda: value


CASES = [
    Case("cnn", pair()),
    Case("cnn, subclassed", pair(subclassed=True)),
    Case("cnn, torch to Keras", reverse()),
    Case("cnn, torch to torch", torch_pair()),
    Case("cnn, Keras to Keras", lambda seed: (in_keras(seed)[0], in_keras(seed, True)[0], batch(seed, 3, 18, 18, 3))),
    Case("cnn, bias folded", pair(fold_bias, stem=unbiased)),
    Case("cnn, norm folded", pair(fold_norm, bn1=nn.Identity)),
    Case(
        "cnn, flattened as Keras does", pair(keras_order, flatten=function(lambda x: x.permute(0, 2, 3, 1).flatten(1)))
    ),
    Case("cnn, hidden units reordered", pair(reorder_units)),
    Case(
        "cnn, functional pad and pool",
        pair(pad=function(lambda x: F.pad(x, (0, 1, 0, 1))), pool=function(lambda x: F.max_pool2d(x, 2))),
    ),
    Case(
        "height and width swapped",
        pair(change("conv2.weight", lambda w: w.swapaxes(2, 3))),
        "weights-permuted",
        "conv2",
    ),
    Case(
        "channels in and out swapped",
        pair(change("conv2.weight", lambda w: w.swapaxes(0, 1))),
        "weights-permuted",
        "conv2",
    ),
    Case(
        "kernel reshaped",
        pair(change("stem.weight", lambda w: w.transpose(2, 3, 1, 0).reshape(w.shape))),
        "weights-permuted",
        "stem",
    ),
    Case("kernel flipped", pair(change("conv2.weight", lambda w: w[:, :, ::-1, ::-1])), "weights-permuted", "conv2"),
    Case("square matrix untransposed", pair(change("fc2.weight", np.transpose)), "weights-permuted", "fc2"),
    Case("flatten order", pair(keras_order), "weights-permuted", "fc1"),
    Case("flatten order, subclassed", pair(keras_order, subclassed=True), "weights-permuted", "fc1"),
    Case(
        "depthwise order",
        pair(change("dw.weight", lambda w: w.reshape(8, 2, 3, 3).swapaxes(0, 1).reshape(w.shape))),
        "weights-permuted",
        "dw",
    ),
    Case("kernel transposed in Keras", reverse(transpose_kernel), "weights-permuted", "conv2"),
    Case("gamma and beta swapped", pair(lambda state: swap(state, "bn1.weight", "bn1.bias")), "weights-swapped", "bn1"),
    Case("two biases swapped", pair(lambda state: swap(state, "fc1.bias", "fc2.bias")), "weights-swapped", "fc1"),
    Case("two branches swapped", pair(swap_branches), "weights-swapped", "left"),
    Case("never loaded", pair(lambda state: state.pop("conv2.weight")), "weights-differ", "conv2"),
    Case("branch never loaded", pair(lambda state: state.pop("right.weight")), "weights-differ", "right"),
    Case("statistics never loaded", pair(lambda state: state.pop("bn1.running_var")), "weights-differ", "bn1"),
    Case("bias zeroed", pair(change("fc1.bias", np.zeros_like)), "weights-differ", "fc1"),
    Case("bias left out", pair(stem=unbiased), "weights-differ", "stem"),
    Case("weights through float16", pair(change("conv2.weight", np.float16)), "precision", "conv2"),
    Case("model in bfloat16", pair(after=lambda model: model.bfloat16()), "precision", "stem"),
    Case("SAME at stride 2", pair(pad=nn.Identity, stem=lambda: nn.Conv2d(3, 8, 3, 2, 1)), "padding", "stem"),
    Case("padded at the start", pair(pad=lambda: nn.ZeroPad2d((1, 0, 1, 0))), "padding", "stem"),
    Case(
        "reflected padding",
        pair(conv2=lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")),
        "padding",
        "conv2",
    ),
    Case("no padding", pair(dw=lambda: nn.Conv2d(8, 16, 3, groups=8), avg=nn.Identity), "padding", "dw"),
    Case("average counts padding", pair(avg=lambda: nn.AvgPool2d(3, 1, 1)), "pool-padding", "avg"),
    Case("pool rounds up", pair(pool=lambda: nn.MaxPool2d(2, ceil_mode=True)), "pool-padding", "pool"),
    Case("pool's stride", pair(pool=lambda: nn.MaxPool2d(2, 1)), "stride", "pool"),
    Case("convolution's stride", pair(stem=lambda: nn.Conv2d(3, 8, 3, 1)), "stride", "stem"),
    Case("batch norm's epsilon", pair(bn1=lambda: nn.BatchNorm2d(8)), "norm-epsilon", "bn1"),
    Case("epsilon, bias folded", pair(fold_bias, stem=unbiased, bn1=lambda: nn.BatchNorm2d(8)), "norm-epsilon", "bn1"),
    Case("epsilon in Keras", reverse(epsilon=1e-5), "norm-epsilon", "bn1"),
    Case("leaky relu", pair(relu=nn.LeakyReLU), "activation", "relu"),
    Case("silu for relu, subclassed", pair(relu=nn.SiLU, subclassed=True), "activation", "relu"),
    Case("elu in Keras", reverse(activation="elu"), "activation", "relu"),
    Case("functional tanh for relu", pair(act2=function(torch.tanh)), "activation", "pool"),
    Case("activation left out", pair(gelu=function(lambda x: x)), "activation", "fc1"),
    Case("softmax on one side", pair(finish=lambda: nn.Softmax(1)), "activation", "finish"),
    Case("BGR", pair(prepare=function(lambda x: x.flip(1))), "input-convention", "stem"),
    Case("input scaled", pair(prepare=function(lambda x: x / 255)), "input-convention", "stem"),
    Case(
        "mean subtracted",
        torch_pair(prepare=function(lambda x: x - torch.tensor([0.4, 0.5, 0.6])[:, None, None])),
        "input-convention",
        "stem",
    ),
    Case("dropout on", pair(after=lambda model: model.drop.train()), "training-mode", "drop"),
    Case("left in training mode", pair(after=lambda model: model.train()), "training-mode", "bn1"),
    Case("negative variance", pair(change("bn1.running_var", np.negative)), "non-finite", "bn1"),
    Case("NaN in a weight", pair(change("fc1.bias", lambda b: np.where(b == b.max(), np.nan, b))), "non-finite", "fc1"),
]
