"""Summarise a Keras model's input shape and layers."""

from porter.frameworks.framework import Sketch
from porter.frameworks.keras.ends import RESIZING
from porter.frameworks.keras.layers import Layer, children, walk
from porter.frameworks.keras.stored_config import is_idle


def sketch(model: Layer) -> Sketch:
    leaves = [layer for _, layer in walk(model) if not children(layer)]
    inputs = getattr(model, "inputs", None) or []
    shape = tuple(inputs[0].shape) if len(inputs) == 1 else ()
    resizing = next((layer for layer in leaves if type(layer).__name__ in RESIZING), None)
    if resizing is not None and len(shape) == 4 and None in shape[1:3]:
        shape = (shape[0], resizing.height, resizing.width, shape[3])
    kinds = {layer.name: _in_words(layer) for layer in leaves}
    layers = {name: kind for name, kind in kinds.items() if kind != "InputLayer" and not is_idle(kind)}
    return Sketch(shape, layers, resizes=resizing is not None)


def _in_words(layer: Layer) -> str:
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    return type(layer).__name__ + ("" if activation == "linear" else f" with {activation}")
