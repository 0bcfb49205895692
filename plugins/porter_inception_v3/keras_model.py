"""Keras's InceptionV3, for images of any size. Without the top, it gives the pooled features."""

import re
from typing import Any

import keras


def build(settings: Any) -> Any:
    model = keras.applications.InceptionV3(
        weights=None,
        input_tensor=keras.Input((None, None, 3)),
        include_top=settings["top"],
        pooling="avg",
        classes=settings["classes"],
        classifier_activation=None,
    )
    _renumber(model)
    if settings["pool_padding"] == "ignored":
        return model
    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=_counting_padding)


def _renumber(model: Any) -> None:
    """Keras numbers layers across the whole process. Start each kind at 0, as in a fresh one."""
    for kind in ("conv2d", "batch_normalization", "activation", "max_pooling2d", "average_pooling2d"):
        found = [(re.fullmatch(rf"{kind}(?:_(\d+))?", layer.name), layer) for layer in model.layers]
        numbered = {int(match[1] or 0): layer for match, layer in found if match}
        for number, old in enumerate(sorted(numbered)):
            numbered[old].name = f"{kind}_{number}" if number else kind


def _counting_padding(layer: Any, x: Any, **options: Any) -> Any:
    if not isinstance(layer, keras.layers.AveragePooling2D):
        return layer(x, **options)
    padded = keras.layers.ZeroPadding2D(1, name=f"{layer.name}_pad")(x)
    return keras.layers.AveragePooling2D(3, 1, name=layer.name)(padded)
