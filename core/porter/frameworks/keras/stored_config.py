"""Compare the config in a Keras file with that of the flavour's model.

A changed stride or activation is not in the weights, and would be missing on both sides of a proof.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_SETTINGS = (
    "strides", "padding", "dilation_rate", "groups", "activation", "epsilon", "pool_size", "axis", "data_format",
    "scale", "center", "use_bias",
)  # fmt: skip
_IDLE_IN_INFERENCE = ("Dropout", "SpatialDropout2D", "GaussianNoise", "GaussianDropout", "Identity")


@dataclass(frozen=True, eq=False)
class ConfigNode:
    name: str
    kind: str
    settings: Mapping[str, object]
    parents: tuple["ConfigNode", ...]
    #: All the layer's arguments. `settings` has only those that are compared.
    config: Mapping[str, Any] = field(default_factory=dict)


def is_idle(kind: str) -> bool:
    return kind in _IDLE_IN_INFERENCE or kind.startswith("Random")


def _names_in(value: object) -> Iterator[str]:
    """Yield the names of the layers that a call reads, from a config of Keras 2 or 3."""
    if isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int):
        yield value[0]
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names_in(item)


def _settings(config: Mapping[str, Any]) -> dict[str, object]:
    found = {key: config[key] for key in _SETTINGS if key in config}
    if found.get("axis") in (3, [3], [-1]):
        found["axis"] = -1
    if config.get("kernel_size") == [1, 1]:
        found.pop("padding", None)
    return found


def _node(layer: Mapping[str, Any], parents: tuple[ConfigNode, ...]) -> ConfigNode:
    kind, config = layer["class_name"], layer["config"]
    name = config.get("name") or layer.get("name", kind)
    settings = _settings(config)
    if kind == "ReLU" and not any(config.get(key) for key in ("max_value", "negative_slope", "threshold")):
        kind = "Activation"
        settings = {"activation": "relu"}
    unpadded = kind == "ZeroPadding2D" and not any(map(any, config["padding"]))
    if parents and (is_idle(kind) or unpadded):
        return parents[0]
    return ConfigNode(name, kind, settings, parents, config)


def _add_layers(
    model: Mapping[str, Any], fed: tuple[ConfigNode, ...], everything: dict[str, list[ConfigNode]]
) -> ConfigNode:
    """Add each layer to `everything`, including those of nested models, and return the last."""
    config = model["config"]
    own: dict[str, ConfigNode] = {}
    last = fed
    for layer in config["layers"] if isinstance(config, dict) else config:
        calls = layer.get("inbound_nodes")
        parents = last if calls is None else tuple(own[name] for name in _names_in(calls[:1]) if name in own)
        if layer["class_name"] == "InputLayer":
            node = fed[0] if fed else ConfigNode("input", "InputLayer", {}, ())
        elif isinstance(layer["config"], list) or "layers" in layer["config"]:
            node = _add_layers(layer, parents, everything)
        else:
            node = _node(layer, parents)
            everything.setdefault(node.name, []).append(node)
        own[layer.get("name") or node.name] = node
        last = (node,)
    return last[0]


def main_path(model: Mapping[str, Any]) -> list[ConfigNode]:
    """List the layers from the input to the output, following each layer's first argument."""
    path = [_add_layers(model, (ConfigNode("input", "InputLayer", {}, ()),), {})]
    while path[-1].parents:
        path.append(path[-1].parents[0])
    return path[::-1]


def compare(
    stored: Mapping[str, Any], built: Mapping[str, Any], layers: Mapping[str, str]
) -> tuple[str | None, list[str]]:
    """Return the first difference, and the kinds of layer that the stored model runs before the network.

    `layers` gives the stored name for each layer of the built model that has weights.
    """
    stored_nodes: dict[str, list[ConfigNode]] = {}
    built_nodes: dict[str, list[ConfigNode]] = {}
    _add_layers(stored, (), stored_nodes)
    output = _add_layers(built, (), built_nodes)
    compared: set[tuple[ConfigNode, ConfigNode]] = set()
    preprocessing: list[ConfigNode] = []

    def alike(theirs: ConfigNode, ours: ConfigNode) -> bool:
        return theirs.kind == ours.kind and layers.get(ours.name, theirs.name) == theirs.name

    def difference(theirs: ConfigNode, ours: ConfigNode) -> str | None:
        if ours.kind == "InputLayer":
            while theirs.kind != "InputLayer" and theirs not in preprocessing:
                preprocessing.insert(0, theirs)
                theirs = theirs.parents[0] if theirs.parents else ours
            return None
        if (theirs, ours) in compared:
            return None
        compared.add((theirs, ours))
        if not alike(theirs, ours) or len(theirs.parents) != len(ours.parents):
            return f"it has {theirs.name} ({theirs.kind}) where the flavour has {ours.name} ({ours.kind})"
        for key in theirs.settings.keys() & ours.settings.keys():
            # The port gives logits, whatever the classifier's own activation is.
            if theirs.settings[key] != ours.settings[key] and not (ours is output and key == "activation"):
                return f"{theirs.name} has {key}={theirs.settings[key]}, where the flavour has {ours.settings[key]}"
        parents = theirs.parents
        if theirs.kind == "Add" and len(parents) == 2 and not alike(parents[0], ours.parents[0]):
            parents = parents[::-1]
        return next(filter(None, map(difference, parents, ours.parents)), None)

    def first_difference() -> str | None:
        # In the order of execution, so that each walk ends at the layers before it.
        for name, nodes in built_nodes.items():
            if name in layers:
                for candidate in stored_nodes.get(layers[name], []):
                    if found := difference(candidate, nodes[0]):
                        return found
        return None

    found = first_difference()
    return found, [node.kind for node in preprocessing]


def weighted_difference(stored: Mapping[str, Any], built: Mapping[str, Any], paths: Mapping[str, str]) -> str | None:
    """Describe the first differing argument of a layer with weights. `paths` maps built names to stored paths."""
    stored_nodes: dict[str, list[ConfigNode]] = {}
    built_nodes: dict[str, list[ConfigNode]] = {}
    _add_layers(stored, (), stored_nodes)
    _add_layers(built, (), built_nodes)
    last = [name for name in built_nodes if name in paths][-1]
    for name, path in paths.items():
        # Keras 2 has slashes in some layers' own names.
        parts = path.split("/")
        spellings = ("/".join(parts[start:]) for start in range(len(parts)))
        found = next((stored_nodes[spelling] for spelling in spellings if spelling in stored_nodes), [])
        for theirs, ours in zip(found, built_nodes.get(name, []), strict=False):
            unseen = {"padding", "activation"} if name == last else {"padding"}
            for key in sorted((theirs.settings.keys() & ours.settings.keys()) - unseen):
                if _normalised(theirs.settings[key]) != _normalised(ours.settings[key]):
                    return f"{theirs.name} has {key}={theirs.settings[key]}, where the flavour has {ours.settings[key]}"
    return None


def _normalised(value: object) -> object:
    """Normalise a setting, since versions of Keras differ in how they write numbers and in what they call SiLU."""
    if isinstance(value, dict) and value.get("class_name") == "function":
        value = value["config"]
    return f"{value:.6g}" if isinstance(value, float) else "silu" if value == "swish" else value
