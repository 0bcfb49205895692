"""The case registry and the helpers that seed, fill and export models.

The cases are model-written. Each one rebuilds, on a tiny untrained model, what a public thread describes.
"""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import onnx
import torch
from torch import nn

CASES = {}
EXPORT_FOLDER = tempfile.TemporaryDirectory(prefix="reported-")


@dataclass
class Pair:
    source: object
    target: object
    inputs: object
    # Set where the mistake is dormant on `inputs`. Only the truth check sees it.
    revealing_inputs: object = None
    # The remaining fields tell the truth check how to run the pair.
    precision: str = "float32"
    sampled: bool = False


@dataclass
class Case:
    name: str
    is_wrong: bool
    report: str
    explanation: str
    builder: Callable

    def build(self, repaired=False):
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)
        with torch.no_grad():
            pair = self.builder(repaired) if self.is_wrong else self.builder()
        for model in (pair.source, pair.target):
            if isinstance(model, nn.Module):
                model.eval()
        return pair


def register(report, is_wrong):
    def add(builder):
        CASES[builder.__name__] = Case(builder.__name__, is_wrong, report, builder.__doc__, builder)
        return builder

    return add


def wrong(report):
    """Register a wrong port. Its builder takes `repaired`, which removes the mistake and nothing else."""
    return register(report, is_wrong=True)


def right(report):
    return register(report, is_wrong=False)


def normal(*shape, scale=1.0):
    return (torch.randn(shape) * scale).numpy()


def uniform(*shape, low=0.0, high=1.0):
    return torch.empty(shape).uniform_(low, high).numpy()


def tokens(*shape, vocabulary=50):
    """Token ids without 0, which stands for padding."""
    return torch.randint(1, vocabulary, shape).numpy()


def tones(amplitudes, samples=2048):
    """One noisy sine for each amplitude."""
    amplitudes = torch.tensor(amplitudes)[:, None]
    radians_per_sample = 0.2 + torch.rand(len(amplitudes), 1)
    waves = torch.sin(radians_per_sample * torch.arange(samples)) + 0.1 * torch.randn(len(amplitudes), samples)
    return (amplitudes * waves).numpy()


def unsettle(model):
    """Move the constants of norms and biases away from 0 and 1, where they would hide mistakes."""
    if isinstance(model, keras.Model):
        for weight in model.weights:
            if weight.name in ("gamma", "moving_variance"):
                weight.assign(uniform(*weight.shape, low=0.6, high=1.5))
            elif weight.name in ("bias", "beta", "moving_mean"):
                weight.assign(normal(*weight.shape, scale=0.2))
        return model
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
            layer.weight.uniform_(0.6, 1.5)
            layer.bias.normal_(0, 0.2)
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.uniform_(0.6, 1.5)
            layer.running_mean.normal_(0, 0.2)
    return model.eval()


def with_weights_of(source, target):
    target.load_state_dict(source.state_dict())
    return target


def keras_chain(input_shape, *layers, dtype="float32"):
    features = inputs = keras.Input(input_shape, dtype=dtype)
    for layer in layers:
        features = layer(features)
    return unsettle(keras.Model(inputs, features))


def filled(layer, **arrays):
    for name, array in arrays.items():
        getattr(layer, name).copy_(torch.tensor(np.ascontiguousarray(array)))
    return layer


def conv_from(keras_conv, padding=0):
    kernel, bias = keras_conv.get_weights()
    size, _, inputs, outputs = kernel.shape
    conv = nn.Conv2d(inputs, outputs, size, keras_conv.strides, padding)
    return filled(conv, weight=kernel.transpose(3, 2, 0, 1), bias=bias)


def linear_from(keras_dense):
    kernel, bias = keras_dense.get_weights()
    return filled(nn.Linear(*kernel.shape), weight=kernel.T, bias=bias)


def batch_norm_from(keras_norm):
    gamma, beta, mean, variance = keras_norm.get_weights()
    norm = nn.BatchNorm2d(len(gamma), eps=keras_norm.epsilon)
    return filled(norm, weight=gamma, bias=beta, running_mean=mean, running_var=variance)


def swap_first_gates(weights):
    """Keras stores a GRU's gates as update, reset, new; torch as reset, update, new."""
    first, second, new = np.split(weights, 3, axis=-1)
    return np.concatenate([second, first, new], axis=-1)


def gru_from(keras_gru):
    kernel, recurrent, biases = map(swap_first_gates, keras_gru.get_weights())
    gru = nn.GRU(len(kernel), len(recurrent), batch_first=True)
    return filled(gru, weight_ih_l0=kernel.T, weight_hh_l0=recurrent.T, bias_ih_l0=biases[0], bias_hh_l0=biases[1])


def scale_and_shift(batch_norm):
    scale = batch_norm.weight / (batch_norm.running_var + batch_norm.eps).sqrt()
    return scale, batch_norm.bias - batch_norm.running_mean * scale


def export(model, *inputs, edit=None, **options):
    """Trace `model` to an ONNX file. `edit` is called on each node, to replay a converter's mistake."""
    path = Path(tempfile.mkdtemp(dir=EXPORT_FOLDER.name)) / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), tuple(map(torch.tensor, inputs)), path, dynamo=False, **options)
    if edit:
        exported = onnx.load(path)
        for node in exported.graph.node:
            edit(node)
        onnx.save(exported, path)
    return path


def drop_attribute(op_type, name):
    """An edit for `export` that leaves an operator with ONNX's default for one attribute."""

    def edit(node):
        if node.op_type == op_type:
            node.attribute.remove(next(attribute for attribute in node.attribute if attribute.name == name))

    return edit
