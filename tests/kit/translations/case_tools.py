"""What a case holds, and the seeded inputs and weights that the cases share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

VOCABULARY = 20


@dataclass
class Case:
    """A model, how to translate it, and what its own library computes."""

    source: Any  # A path, or a live Keras model.
    options: dict[str, Any]  # Keyword arguments for porter.translate.
    inputs: list[np.ndarray]  # In the source's layout and order.
    outputs: list[np.ndarray]  # In the source's order; a signature's keys are sorted.


def floats(*shape, seed=0):
    """Return a batch of two samples of this shape."""
    return np.random.default_rng([seed, *shape]).normal(size=(2, *shape)).astype("float32")


def pixels(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 256, (2, *shape)).astype(dtype)


def tokens(length, seed=0, pad="end"):
    """Return two rows of ids, the second padded with three zeros at its start or end."""
    ids = np.random.default_rng(seed).integers(1, VOCABULARY, (2, length)).astype("int32")
    ids[1, slice(-3, None) if pad == "end" else slice(3)] = 0
    return ids


def draw(rng, name, shape):
    """Return values for a weight, scaled so that activations neither vanish nor saturate."""
    leaf = name.rsplit("/", 1)[-1]
    if "variance" in leaf or "gamma" in leaf:
        return rng.uniform(0.5, 1.5, shape).astype("float32")
    if "embeddings" in leaf:
        scale = 1.0
    elif len(shape) < 2:
        scale = 0.2
    else:
        scale = np.prod(shape[:-1]) ** -0.5
    return rng.normal(0, scale, shape).astype("float32")


def randomise(variables):
    rng = np.random.default_rng(1)
    for variable in variables:
        if tf.as_dtype(variable.dtype).is_floating:
            variable.assign(draw(rng, variable.name, tuple(variable.shape)))


def arrays(outputs):
    """Flatten outputs into a list, a dictionary in the order of its sorted keys."""
    return [np.asarray(output) for output in tf.nest.flatten(outputs)]


def predict(model, inputs):
    tensors = [tf.constant(array) for array in inputs]
    return arrays(model(tensors if len(tensors) > 1 else tensors[0], training=False))


def saved(model, path, *inputs, **options):
    """Randomise a Keras model and save it in the format that the path's suffix names."""
    randomise(model.weights)
    model.save(str(path))
    return Case(path, options, list(inputs), predict(model, inputs))


def live(model, *inputs):
    """Build and randomise a subclassed model, which declares no input shape."""
    predict(model, inputs)
    randomise(model.weights)
    options = {"inputs": inputs if len(inputs) > 1 else inputs[0]}
    return Case(model, options, list(inputs), predict(model, inputs))


def collect(cases):
    """Return a decorator that adds a function to this list."""

    def add(function):
        cases.append(function)
        return function

    return add
