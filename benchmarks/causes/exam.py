"""The registry of cases, and the helpers that the families share.

The cases are model-written, by an author who had not read porter's code. All weights are untrained.
"""

import copy
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import tensorflow as tf
import torch
from torch import nn

from reported.kit import EXPORT_FOLDER

CASES = {}


@dataclass
class Case:
    name: str
    kinds: tuple[str, ...]
    places: tuple[str, ...]
    builder: Callable

    def build(self, repaired=False):
        keras.utils.set_random_seed(0)
        torch.manual_seed(0)
        with torch.no_grad():
            pair = self.builder(repaired)
        for model in (pair.source, pair.target):
            if isinstance(model, nn.Module):
                model.eval()
        return pair


def fault(*kinds, at):
    """Register a wrong port with its true kinds and the places in the target at which it may be reported."""

    def add(builder):
        CASES[builder.__name__] = Case(builder.__name__, kinds, tuple(at), builder)
        return builder

    return add


def stirred(model):
    """Redraw every weight, since the usual small matrices, zero biases and unit norms hide faults."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif "bias" in name:
            parameter.normal_(0, 0.2)
        else:
            parameter.uniform_(0.6, 1.5)
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer.uniform_(0.6, 1.5)
        elif name.endswith("running_mean"):
            buffer.normal_(0, 0.2)
    return model.eval()


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def replaced(model, path, module):
    """A copy of `model` with `module` at `path`, holding the weights of the module that was there."""
    module.load_state_dict(model.get_submodule(path).state_dict())
    model = copy.deepcopy(model)
    model.set_submodule(path, module)
    return model


def pretrained_style(model_class, attention="sdpa", **settings):
    """A tiny transformers model."""
    config = model_class.config_class(vocab_size=50, use_cache=False, attn_implementation=attention, **settings)
    return stirred(model_class(config))


class FirstOutput(nn.Module):
    """A transformers model that returns a bare tensor, as its port does."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids)[0]


def variables_of(model):
    """A torch model's weights as TensorFlow variables, in TensorFlow's layouts."""
    axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return {
        name: tf.Variable(tensor.permute(axes[tensor.ndim]).numpy(), name=name.replace(".", "_"))
        for name, tensor in model.state_dict().items()
    }


def tf_dense(features, variables, name):
    with tf.name_scope(name):
        return tf.nn.bias_add(tf.matmul(features, variables[f"{name}.weight"]), variables[f"{name}.bias"])


def tf_conv(features, variables, name):
    with tf.name_scope(name):
        return tf.nn.bias_add(tf.nn.conv2d(features, variables[f"{name}.weight"], 1, "SAME"), variables[f"{name}.bias"])


def saved_model(forward, variables, sample_shape):
    module = tf.Module()
    module.weights = list(variables.values())
    signature = [tf.TensorSpec((None, *sample_shape), name="features")]
    module.serve = tf.function(forward, input_signature=signature, autograph=False)
    path = Path(tempfile.mkdtemp(dir=EXPORT_FOLDER.name))
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path
