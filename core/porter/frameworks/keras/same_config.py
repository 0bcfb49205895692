"""Decide whether a stored config equals the built model's, in which case loading the file would prove no more.

In doubt the answer is no, which costs only the time to load it.
"""

import re
from collections.abc import Mapping
from typing import Any

#: Arguments that inference does not read.
_IDLE = re.compile(r"name|trainable|momentum|.*_(initializer|regularizer|constraint)")
_STOCK_MODULES = (None, "keras.layers")
#: Final activations that a stored model may apply where the port returns logits.
VIEWS = ("softmax", "sigmoid")


def identical(stored: Mapping[str, Any], built: Mapping[str, Any], layers: Mapping[str, str]) -> bool:
    """Whether the configs are equal except for names, the input size and a final activation in `VIEWS`.

    `layers` maps each built layer with weights to its stored name.
    """
    if stored["class_name"] != built["class_name"] or "output_layers" not in built["config"]:
        return False
    theirs, ours = stored["config"]["layers"], built["config"]["layers"]
    if len(theirs) != len(ours):
        return False
    names = {our["name"]: their["name"] for their, our in zip(theirs, ours, strict=True)}
    if any(names.get(name) != stored_name for name, stored_name in layers.items()):
        return False
    for end in ("input_layers", "output_layers"):
        if _flat(stored["config"][end]) != _flat(_wiring(built["config"][end], names)):
            return False
    last = _flat(stored["config"]["output_layers"])[::3]
    for their, our in zip(theirs, ours, strict=True):
        if their["class_name"] != our["class_name"] or not _is_stock(their):
            return False
        if _wiring(their["inbound_nodes"], {}) != _wiring(our["inbound_nodes"], names):
            return False
        expected, actual = _arguments(our), _arguments(their)
        ends_in_view = last == [their["name"]] and their is theirs[-1] and actual.get("activation") in VIEWS
        if ends_in_view and expected.get("activation") == "linear":
            actual["activation"] = "linear"
        if actual != expected:
            return False
    return True


def _is_stock(layer: Mapping[str, Any]) -> bool:
    return layer.get("module") in _STOCK_MODULES and layer.get("registered_name") is None


def _flat(value: object) -> list[object]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _wiring(value: Any, names: Mapping[str, str]) -> Any:
    """Normalise a call's arguments, replacing each tensor with the layer that produces it."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        return _wiring(value["config"]["keras_history"], names)
    if isinstance(value, dict):
        return {key: _wiring(item, names) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_wiring(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def _arguments(layer: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in layer["config"].items() if value is not None and not _IDLE.fullmatch(key)}
    if isinstance(found.get("dtype"), dict):
        found["dtype"] = found["dtype"]["config"]["name"]
    if "batch_shape" in found:
        found["batch_shape"] = (len(found["batch_shape"]), found["batch_shape"][-1])
    return found
