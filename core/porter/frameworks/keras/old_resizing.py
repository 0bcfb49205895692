"""Before TensorFlow 2, Keras's bilinear upsampling put each pixel at its top left corner, and not at its centre."""

from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow as tf

from porter.frameworks.keras.config_guard import entries
from porter.frameworks.opening import NeedsLayers

_NAME = "UpSamplingFromCorner"
_FROM_CORNER = ("2.0.", "2.1.", "2.2.", "2.3.")
#: The tf.keras of TensorFlow 1.13 to 2.1 all gave this version.
_EITHER = "2.2.4-tf"


def affected(config: dict[str, Any], version: str) -> Iterator[dict[str, Any]]:
    """Yield the layers that today's Keras may run otherwise than the one that wrote them."""
    if version.startswith(_FROM_CORNER) and version != "2.3.0-tf":
        for entry in entries(config):
            if entry["class_name"] == "UpSampling2D" and entry["config"].get("interpolation") == "bilinear":
                yield entry


def substitute(
    config: dict[str, Any], version: str, library: ModuleType, path: Path, given: Collection[str]
) -> dict[str, object]:
    """Edit the config in place, and return the custom objects that it then needs."""
    old = [entry for entry in affected(config, version) if entry["config"]["name"] not in given]
    if not old or (version == _EITHER and _is_from_tensorflow_2(config)):
        return {}
    if version == _EITHER:
        names = [entry["config"]["name"] for entry in old]
        raise NeedsLayers(
            f"{path} does not say whether its bilinear upsampling is tf.compat.v1.image.resize_bilinear or "
            f"tf.image.resize, which differ. It was written by Keras {version}, which has had both.",
            dict(zip(names, names, strict=True)),
        )
    for entry in old:
        entry["class_name"] = _NAME
    return {_NAME: _layer_class(library)}


def _is_from_tensorflow_2(config: dict[str, Any]) -> bool:
    """The initialisers of TensorFlow 1 store a dtype."""
    initialisers = [
        entry["config"]["kernel_initializer"]
        for entry in entries(config)
        if isinstance(entry.get("config"), dict) and isinstance(entry["config"].get("kernel_initializer"), dict)
    ]
    return bool(initialisers) and not any("dtype" in initialiser["config"] for initialiser in initialisers)


def _layer_class(library: ModuleType) -> type:
    def call(layer: Any, images: Any) -> Any:
        is_first = layer.data_format == "channels_first"
        x = tf.transpose(images, (0, 2, 3, 1)) if is_first else images
        sizes = [(x.shape[axis] or tf.shape(x)[axis]) * factor for axis, factor in enumerate(layer.size, 1)]
        x = tf.compat.v1.image.resize_bilinear(x, sizes)
        return tf.transpose(x, (0, 3, 1, 2)) if is_first else x

    return type(_NAME, (library.layers.UpSampling2D,), {"call": call})
