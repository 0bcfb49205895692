"""What the config in a Keras file says about the weights beside it."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Layer = Mapping[str, Any]

#: The attributes under which the versions of Keras save a model's list of layers.
CONTAINERS = ("layers", "_layer_checkpoint_dependencies", "_operations", "operations")
_MODELS = ("Sequential", "Functional", "Model")
# An array of up to this many values is a setting, such as an image's channel means, and not a weight.
_FEW = 4


def _layers_of(model: Any) -> list[Layer]:
    """List each layer of a model's config once. A custom class has none, since its `layers` can mean anything."""
    config = model.get("config") if isinstance(model, dict) else None
    if not isinstance(config, dict) or not (model.get("class_name") in _MODELS or "input_layers" in config):
        return []
    listed = [layer for layer in config.get("layers") or [] if isinstance(layer, dict) and "config" in layer]
    return list({layer["config"].get("name", position): layer for position, layer in enumerate(listed)}.values())


def nested_models(model: Any) -> set[str]:
    return {layer["config"].get("name") for layer in _layers_of(model) if _layers_of(layer)}


def _snake_case(class_name: str) -> str:
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", class_name.rpartition(">")[2])
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()


def layers_by_group(model: Any, groups: Iterable[str]) -> dict[str, Layer]:
    """Map each HDF5 group to its layer's entry in the config, where that is certain.

    Groups are numbered within their class, but versions differ in whether a layer that they meet again takes a number.
    So groups are paired with layers in order, and only if there are as many of each.
    """
    numbered: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for group in groups:
        segments = group.split("/")
        for depth, segment in enumerate(segments):
            if found := re.fullmatch(r"(.+?)(?:_(\d{1,9}))?", segment):
                scope = "".join(f"{above}/" for above in segments[:depth])
                numbered[scope, found[1]][int(found[2] or 0)] = scope + segment

    def paired(model: Any, scope: str) -> Iterator[tuple[str, Layer]]:
        by_class = collections.defaultdict(list)
        for layer in _layers_of(model):
            by_class[_snake_case(layer["class_name"])].append(layer)
        for kind, layers in by_class.items():
            saved = [group for name in CONTAINERS for _, group in sorted(numbered[f"{scope}{name}/", kind].items())]
            if len(saved) == len(layers):
                for group, layer in zip(saved, layers, strict=True):
                    yield group, layer
                    yield from paired(layer, f"{group}/")

    return dict(paired(model, ""))


def layers_with_arrays(model: Any) -> list[str]:
    """Name the layers that use a constant array, as in `x * table`. Keras stores such arrays in the config."""
    names = []
    for layer in _layers_of(model):
        if _layers_of(layer):
            names += layers_with_arrays(layer)
        elif _holds_array(layer):
            names.append(str(layer["config"].get("name")))
    return names


def _holds_array(layer: Layer) -> bool:
    pending: list[Any] = [layer]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            # An initial value is saved again as the variable.
            pending += [inner for key, inner in value.items() if not key.endswith("initializer")]
        elif isinstance(value, list):
            if _count_floats(value) > _FEW:
                return True
            pending += value
    return False


def _count_floats(value: Any) -> int:
    return sum(map(_count_floats, value)) if isinstance(value, list) else int(isinstance(value, float))
