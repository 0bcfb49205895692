"""Adapt models that were trained with Theano, which flipped its kernels and padded "same" differently."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porter.frameworks.keras.layers import Layer, walk
from porter.support.errors import PorterError


def evidence(weights: Path, config: Mapping[str, Any], *, is_keras_1: bool) -> str | None:
    """Return why the weights seem to be Theano's: "" if the file says so, or None if they are not."""
    import h5py

    if not h5py.is_hdf5(weights):
        return None
    with h5py.File(weights) as file:
        group = file.get("model_weights", file)
        backend = group.attrs.get("backend", file.attrs.get("backend", config.get("backend")))
        names = [
            np.asarray(name).astype(str).item()
            for layer in group.values()
            for name in layer.attrs.get("weight_names", ())
        ]
    if backend is not None:
        return "" if np.asarray(backend).astype(str) == "theano" else None
    if is_keras_1 and names and not any(":" in name for name in names):
        return "Theano trained it, since its weights lack TensorFlow's names. Its kernels were flipped."
    return None


def flip_kernels(model: Layer) -> bool:
    """Flip every convolution kernel in place. Return whether there were any."""
    windowed = (layer for _, layer in walk(model) if getattr(layer, "padding", None) in ("valid", "same", "causal"))
    # A locally connected layer was a plain product with each patch.
    layers = {id(layer): layer for layer in windowed if not type(layer).__name__.startswith("LocallyConnected")}
    kernels: dict[int, Any] = {}
    for layer in layers.values():
        sizes = np.ravel(getattr(layer, "kernel_size", None) or layer.pool_size)
        is_even = (sizes % 2 == 0) | ((np.ravel(layer.strides) > 1) & (sizes > 1))
        if layer.padding == "same" and (is_even.any() or (not layer.weights and sizes.max() > 3)):
            raise PorterError(
                f"Theano padded {layer.name} differently from today's Keras, and porter cannot reproduce that."
            )
        kernels |= {id(variable): variable for variable in layer.weights if "kernel" in variable.name}
    for variable in kernels.values():
        variable.assign(np.flip(variable.numpy(), tuple(range(len(variable.shape) - 2))))
    return bool(kernels)
