"""Translate a model, and judge the result by the source's own library, on inputs that porter has not seen."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import torch

import porter
from porter.support.modules import execute


def normal(*shape, seed=7):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def shaken(model, seed=0):
    """With no weight left at a value that hides a mistake."""
    generator = np.random.default_rng(seed)
    for variable in model.weights:
        values, name = np.asarray(variable.numpy()), variable.name
        if values.dtype.kind == "f":
            is_scale = any(word in name for word in ("gamma", "variance", "scale"))
            size = np.sqrt(np.prod(values.shape[:-1])) if values.ndim > 1 else 4
            drawn = (
                generator.uniform(0.5, 1.5, values.shape)
                if is_scale
                else generator.standard_normal(values.shape) / size
            )
            variable.assign(np.asarray(drawn, values.dtype))
    return model


class Translated:
    def __init__(self, source, **options):
        self.result = porter.translate(source, "net.pt", force=True, **options)
        assert self.result.passed, str(self.result)
        self.text = Path("net_pt.py").read_text(encoding="utf-8")
        self.module = execute(Path("net_pt.py"))
        self.model = self.module.load()

    def __call__(self, *arrays):
        with torch.no_grad():
            outputs = self.model(*(torch.tensor(np.asarray(values, order="C")) for values in arrays))
        return [tensor.numpy() for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]

    @property
    def kinds(self):
        return [type(module).__name__ for module in self.model.modules()][1:]


def first(values):
    return np.moveaxis(values, -1, 1) if values.ndim > 3 else values


def assert_close(actual, expected):
    expected = [np.asarray(tensor) for tensor in tf.nest.flatten(expected)]
    assert [values.shape for values in actual] == [values.shape for values in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


def sample_for(model):
    return [
        normal(*(size or (2, 7, 6, 5, 5)[axis] for axis, size in enumerate(tensor.shape))) for tensor in model.inputs
    ]


def check(model, *inputs, source=None, layout=first, **options):
    """`layout` is what becomes of the source's arrays."""
    inputs = inputs or sample_for(model)
    translated = Translated(model if source is None else source, **options)
    expected = model(tf.constant(inputs[0]) if len(inputs) == 1 else list(map(tf.constant, inputs)), training=False)
    assert_close(translated(*map(layout, inputs)), [layout(np.asarray(tensor)) for tensor in tf.nest.flatten(expected)])
    return translated


def chain(library, shape, *layers, dtype="float32", **options):
    x = start = library.Input(shape, dtype=dtype, **options)
    for layer in layers:
        x = layer(x)
    return shaken(library.Model(start, x))
