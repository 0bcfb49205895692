"""Checks, without porter, that each case is what it claims to be."""

import copy
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import torch
from torch import nn

# The largest gap that counts as rounding, as a share of an output's largest value.
ROUNDING = {"float64": 1e-6, "float32": 1e-5, "float16": 4 * 2.0**-10, "bfloat16": 4 * 2.0**-7}
# How many times a mistake's gap must exceed the repaired port's.
MARGIN = 30
DRAWS = 2000


def run(model, inputs, in_float64=False):
    """The model's outputs as a list of float64 arrays."""
    if isinstance(model, Path):
        session = onnxruntime.InferenceSession(model)
        names = [entry.name for entry in session.get_inputs()]
        feed = inputs if isinstance(inputs, dict) else dict(zip(names, keras.tree.flatten(inputs), strict=True))
        outputs = session.run(None, feed)
    elif isinstance(model, nn.Module):
        outputs = run_torch(copy.deepcopy(model).double() if in_float64 else model, inputs, in_float64)
    else:
        outputs = keras.tree.flatten(model(inputs))
    return [np.asarray(output, np.float64) for output in outputs]


@torch.no_grad()
def run_torch(model, inputs, in_float64):
    def as_tensor(array):
        tensor = torch.tensor(array)
        return tensor.double() if in_float64 and tensor.is_floating_point() else tensor

    tensors = keras.tree.map_structure(as_tensor, inputs)
    outputs = model(**tensors) if isinstance(tensors, dict) else model(*keras.tree.flatten(tensors))
    if hasattr(outputs, "to_tuple"):
        outputs = outputs.to_tuple()
    return [output.double().numpy() for output in keras.tree.flatten(outputs)]


def output_gap(expected, actual):
    finite = np.isfinite(expected)
    assert expected.shape == actual.shape and finite.any() and not np.isnan(expected).any()
    if not np.array_equal(expected[~finite], actual[~finite]) or not np.isfinite(actual[finite]).all():
        return np.inf
    return np.abs(expected[finite] - actual[finite]).max() / np.abs(expected[finite]).max()


def gap(pair, inputs, in_float64=False):
    expected = run(pair.source, inputs, in_float64)
    if isinstance(pair.source, keras.Model) and inputs.ndim == 4:
        actual = run(pair.target, inputs.transpose(0, 3, 1, 2))
        actual = [output.transpose(0, 2, 3, 1) if output.ndim == 4 else output for output in actual]
    else:
        actual = run(pair.target, inputs, in_float64)
    if specified := getattr(pair, "specified", None):
        expected, actual = specified(expected, inputs), specified(actual, inputs)
    return max(output_gap(*outputs) for outputs in zip(expected, actual, strict=True))


def check_wrong(case):
    pair, repaired = case.build(), case.build(repaired=True)
    dormant = pair.revealing_inputs is not None
    inputs = pair.revealing_inputs if dormant else pair.inputs
    mistake, rounding = gap(pair, inputs), gap(repaired, inputs)
    limit = ROUNDING[pair.precision]
    sound = rounding <= limit < mistake and mistake > MARGIN * rounding
    detail = f"differs by {mistake:.1e}, repaired by {rounding:.1e}"
    if dormant:
        on_given = gap(pair, pair.inputs)
        return sound and on_given <= limit, f"{detail}, on the given input by {on_given:.1e}"
    return sound, detail


def check_same_distribution(pair):
    session = onnxruntime.InferenceSession(pair.target)
    feed = {session.get_inputs()[0].name: pair.inputs}
    expected = np.stack([run(pair.source, pair.inputs)[0] for _ in range(DRAWS)])
    actual = np.stack([session.run(None, feed)[0] for _ in range(DRAWS)])
    mean_errors = np.abs(expected.mean(0) - actual.mean(0)) / (expected.std(0) * np.sqrt(2 / DRAWS))
    spread_errors = np.abs(np.log(expected.std(0) / actual.std(0))) * np.sqrt(DRAWS)
    worst = max(mean_errors.max(), spread_errors.max())
    return worst < 5, f"means and spreads agree within {worst:.1f} standard errors"


def check_right(case):
    pair = case.build()
    if pair.sampled:
        return check_same_distribution(pair)
    as_given = gap(pair, pair.inputs)
    detail = f"agrees to {as_given:.1e} in {pair.precision}"
    if not (isinstance(pair.source, nn.Module) and isinstance(pair.target, nn.Module)):
        return as_given <= ROUNDING[pair.precision], detail
    in_float64 = gap(pair, pair.inputs, in_float64=True)
    # Weights that the port folded in float32 or cast to float16 keep that rounding in float64.
    limit = ROUNDING["float16" if pair.precision == "float16" else "float64"]
    close_as_given = as_given <= ROUNDING[pair.precision] or getattr(pair, "ill_conditioned", False)
    return close_as_given and in_float64 <= limit, f"{detail}, {in_float64:.1e} in float64"


def check(case):
    """Whether the case is sound, and the figures that say so."""
    return check_wrong(case) if case.is_wrong else check_right(case)
