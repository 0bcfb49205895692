"""Checks, without porter, that each case is wrong, that its twin is right, and that its places exist."""

from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
import torch
import transformers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from torch import nn

from reported.truth import output_gap, run

# Both are shares of an output's largest value.
VISIBLE, ROUNDING = 1e-3, 1e-5


def is_saved_model(model):
    return isinstance(model, Path) and model.is_dir()


def outputs_of(model, inputs):
    if is_saved_model(model):
        loaded = tf.saved_model.load(str(model))
        return [loaded.serve(inputs).numpy()]
    if isinstance(model, transformers.PreTrainedModel):
        with torch.no_grad():
            return [output.numpy() for output in model(torch.tensor(inputs)).to_tuple()]
    return run(model, inputs)


def channel_axis(model):
    return 3 if isinstance(model, keras.Model) or is_saved_model(model) else 1


def moved(array, start, end):
    return np.moveaxis(array, start, end) if isinstance(array, np.ndarray) and array.ndim == 4 else array


def gap(pair):
    source_axis, target_axis = channel_axis(pair.source), channel_axis(pair.target)
    expected = outputs_of(pair.source, pair.inputs)
    actual = outputs_of(pair.target, moved(pair.inputs, source_axis, target_axis))
    actual = [moved(output, target_axis, source_axis) for output in actual]
    return max(output_gap(*outputs) for outputs in zip(expected, actual, strict=True))


def places_in(model):
    if isinstance(model, keras.Model):
        return {layer.name for layer in model.layers}
    if isinstance(model, nn.Module):
        return {name for name, _ in model.named_modules()}
    if is_saved_model(model):
        graph = SavedModel.FromString((model / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
        return {node.name for function in graph.library.function for node in function.node_def}
    return {node.name for node in onnx.load(model).graph.node}


def check(case):
    """Whether the case is sound, and the figures that say so."""
    pair = case.build()
    mistake, rounding = gap(pair), gap(case.build(repaired=True))
    absent = set(case.places) - places_in(pair.target) - {"output"}
    detail = f"differs by {mistake:.1e}, repaired by {rounding:.1e}"
    if absent:
        detail += f"; the target has no {', '.join(sorted(absent))}"
    declared = bool(case.places and case.kinds and case.builder.__doc__) and not absent
    return declared and VISIBLE < mistake < np.inf and rounding <= ROUNDING, detail
