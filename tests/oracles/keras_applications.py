"""Untrained `keras.applications`, seeded, calibrated and saved by Keras itself. Nothing here imports porter."""

import importlib
import importlib.util
from pathlib import Path

import numpy as np


def pictures(count, size, seed=0):
    """RGB pixels of 0..255, channels last, with patches and noise, so that they differ after pooling too."""
    random = np.random.default_rng(seed)
    height, width = size
    patches = random.uniform(0, 255, (count, height // 16 + 1, width // 16 + 1, 3))
    patches = patches.repeat(16, 1).repeat(16, 2)[:, :height, :width]
    tint = random.uniform(0, 255, (count, 1, 1, 3))
    return np.float32(0.5 * patches + 0.3 * tint + 0.2 * random.uniform(0, 255, patches.shape))


def preprocessed(keras, application, images):
    module = importlib.import_module(getattr(keras.applications, application).__module__)
    return np.asarray(module.preprocess_input(images.copy()))


def every_layer(model):
    for layer in model.layers:
        yield from every_layer(layer) if hasattr(layer, "layers") else [layer]


def shaken(model, seed=0):
    """With no weight left at a value that hides a mistake."""
    random = np.random.default_rng(seed)
    for layer in every_layer(model):
        kind, drawn = type(layer).__name__, []
        if kind == "Normalization" and layer.weights:
            layer.set_weights([np.float32([0.48, 0.45, 0.41]), np.float32([0.052, 0.05, 0.051]), np.int64(0)])
            layer.finalize_state()
            continue
        for weight in layer.weights:
            shape = tuple(weight.shape)
            if len(shape) > 1:
                fan_in = np.prod(shape[:2] if "depthwise" in f"{kind}{weight.name}".lower() else shape[:-1])
                drawn.append(random.standard_normal(shape, np.float32) * np.float32(np.sqrt(1.5 / fan_in)))
            elif kind == "LayerScale" or "gamma" in weight.name or "variance" in weight.name:
                drawn.append(random.uniform(0.4, 1.1, shape))
            else:
                drawn.append(random.normal(0.1, 0.2, shape))
        if drawn:
            layer.set_weights(drawn)
    return model


def calibrated(model, inputs):
    """Each norm gets its input's statistics. Otherwise an untrained model's output hardly depends on the image."""
    norms = [layer for layer in every_layer(model) if type(layer).__name__ == "BatchNormalization"]
    momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = 0.0
    model(inputs, training=True)
    for layer, momentum in zip(norms, momenta, strict=True):
        layer.momentum = momentum
        layer.moving_variance.assign(layer.moving_variance + 0.1 * np.mean(layer.moving_variance.numpy()))
    return model


def application(keras, name, size=(96, 96), seed=0, **arguments):
    """It gives logits, since a softmax of untrained ones hides most of a difference."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    usual = {"weights": None, "input_shape": (*size, 3), "classes": 10, "classifier_activation": None}
    model = shaken(getattr(keras.applications, name)(**usual | arguments), seed)
    return calibrated(model, preprocessed(keras, name, pictures(6, size, seed)))


def loader_of(weights):
    """The module that porter wrote beside these weights."""
    path = Path(weights).with_name(f"{Path(weights).name.replace('.', '_')}.py")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    module.__spec__.loader.exec_module(module)
    return module
