"""Cut a model after the layers that turn its strings into numbers, since torch has no tensors of strings."""

import importlib
from typing import Any

import tensorflow as tf

from porter.frameworks.keras.layers import Layer, children, walk

# The settings that say how a text becomes ids.
_SETTINGS = (
    "standardize", "split", "ngrams", "output_mode", "output_sequence_length", "pad_to_max_tokens", "max_tokens",
    "num_oov_indices", "mask_token", "oov_token", "num_bins", "salt",
)  # fmt: skip


def _is_text(tensor: Any) -> bool:
    return bool(getattr(tensor.dtype, "name", tensor.dtype) == "string")


def _described(layer: Layer) -> dict[str, Any]:
    config = layer.get_config()
    found: dict[str, Any] = {"class": type(layer).__name__}
    found |= {name: config[name] for name in _SETTINGS if name in config}
    if hasattr(layer, "get_vocabulary"):
        found["vocabulary"] = [str(word) for word in layer.get_vocabulary()]
    return found


def from_ids_on(model: Layer) -> tuple[Layer, dict[str, dict[str, Any]]]:
    """Give the part of the model that computes with numbers, and a description of each layer that was cut off."""
    given = getattr(model, "inputs", None) or []
    if not any(map(_is_text, given)):
        return model, {}
    ids: dict[object, Any] = {}
    vocabularies: dict[str, dict[str, Any]] = {}
    for layer in children(model):
        nodes = [node for node in layer._inbound_nodes if any(map(_is_text, tf.nest.flatten(node.input_tensors)))]
        if not nodes or type(layer).__name__ == "InputLayer":
            continue
        # A Sequential model connects its layers again for each one that is added.
        for number, node in enumerate(nodes[-1:] if type(model).__name__ == "Sequential" else nodes):
            results = [tensor for tensor in tf.nest.flatten(node.output_tensors) if not _is_text(tensor)]
            ids |= {(layer.name, number, place): tensor for place, tensor in enumerate(results)}
        if layer.trainable_weights:
            return model, {}
        inner = [(layer.name, layer), *((f"{layer.name}/{path}", other) for path, other in walk(layer))]
        vocabularies |= {name: _described(other) for name, other in inner}
    base = next(kind for kind in type(model).__mro__ if kind.__name__ == "Model")
    library = importlib.import_module(base.__module__.partition(".")[0])
    inputs = [*ids.values(), *(tensor for tensor in given if not _is_text(tensor))]
    outputs = model.outputs if len(model.outputs) > 1 else model.outputs[0]
    return library.Model(inputs if len(inputs) > 1 else inputs[0], outputs, name=model.name), vocabularies
