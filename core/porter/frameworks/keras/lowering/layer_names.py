"""Choose the name of each layer call in the generated code, and find the nested models that contain it."""

import re
from functools import cache

from porter.frameworks.keras.layers import Layer, children, class_names
from porter.frameworks.keras.lowering.call_trace import WatchedCall, is_stock
from porter.network.steps import Owner

_GENERIC = re.compile(r"(model|sequential|functional)(_\d+)?")


def _is_named_by_keras(layer: Layer) -> bool:
    return re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower().replace("_", "")


def class_name(layer: Layer) -> str:
    """Return the name for a layer's generated class, or "" if the author gave it none."""
    if not is_stock(type(layer)) or "Model" not in class_names(layer):
        return type(layer).__name__
    return "" if _GENERIC.fullmatch(layer.name) else str(layer.name)


def _becomes_class(call: WatchedCall) -> bool:
    layer, kinds = call.layer, class_names(call.layer)
    if call.function or {"Wrapper", "Bidirectional", "RNN"}.intersection(kinds):
        return False
    return "Model" in kinds or bool(layer.weights and (children(layer) or not is_stock(type(layer))))


def _own_name(call: WatchedCall) -> str:
    """Name a call after its layer or, if Keras named the layer, after the attribute that holds it."""
    layer, parent = call.layer, call.parent.layer if call.parent else None
    if parent is None or parent is layer or (is_stock(type(parent)) and "Model" in class_names(parent)):
        return str(layer.name)
    if "TimeDistributed" in class_names(parent):
        return str(parent.name if _is_named_by_keras(layer) else layer.name)
    attribute = next((name for name, value in vars(parent).items() if value is layer), None)
    if "Bidirectional" in class_names(parent):
        return f"{parent.name}_{'forward' if layer is parent.forward_layer else 'backward'}"
    return attribute if attribute and _is_named_by_keras(layer) else str(layer.name)


class Naming:
    def __init__(self) -> None:
        self.owners = cache(self._owners)

    def _owners(self, call: WatchedCall) -> tuple[Owner, ...]:
        """Return the nested models that contain the operations that this call runs directly."""
        if call.parent is None:
            return ()
        outer = self.owners(call.parent)
        name = _own_name(call)
        return (*outer, Owner(name, class_name(call.layer) or name, id(call.layer))) if _becomes_class(call) else outer

    def of_step(self, call: WatchedCall) -> tuple[str, tuple[Owner, ...]]:
        return _own_name(call), self.owners(call.parent) if call.parent else ()

    def of_operation(self, call: WatchedCall) -> tuple[str, tuple[Owner, ...]]:
        return "value" if _becomes_class(call) else _own_name(call), self.owners(call)


def weight_label(layer: Layer, variable: object, role: str) -> str:
    """Name a weight that is used by plain operations, not by a translated layer."""
    attribute = next((name for name, value in vars(layer).items() if value is variable), role)
    if is_stock(type(layer)):
        return f"{layer.name}_{role}"
    return attribute if re.fullmatch(r"[Vv]ariable(_\d+)?", role) else role
