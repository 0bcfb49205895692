"""The layers that `keras.applications` defines for itself. They are Keras's own code, but it does not export them."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

#: Each layer's module and argument names, which tell it from a user's class of the same name.
_LAYERS = {
    "LayerScale": ("convnext", {"init_values", "projection_dim"}),
    "StochasticDepth": ("convnext", {"drop_path_rate"}),
    "CustomScaleLayer": ("inception_resnet_v2", {"scale"}),
}
_OF_ANY_LAYER = {"name", "trainable", "dtype"}


def includes(entry: Mapping[str, Any]) -> bool:
    kind, config = str(entry["class_name"]).removeprefix("Custom>"), entry.get("config")
    if kind not in _LAYERS or not isinstance(config, dict):
        return False
    home, arguments = _LAYERS[kind]
    modules = (
        None,
        *(f"{library}{part}.applications.{home}" for library in ("keras", "tf_keras") for part in ("", ".src")),
    )
    is_at_home = entry.get("module") in modules and entry.get("registered_name") in (None, kind, f"Custom>{kind}")
    return is_at_home and config.keys() - _OF_ANY_LAYER == arguments


def objects(library: ModuleType) -> dict[str, object]:
    found: dict[str, object] = {}
    for kind, (home, _) in _LAYERS.items():
        layer = getattr(importlib.import_module(f"{library.__name__}.src.applications.{home}"), kind)
        found |= {kind: layer, f"Custom>{kind}": layer}
    return found
