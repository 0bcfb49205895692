"""Compare the config in a Keras file with that of the flavour's model.

A changed stride or activation is not in the weights, and would be missing on both sides of a proof.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_SETTINGS = (
    "strides", "padding", "dilation_rate", "groups", "activation", "epsilon", "pool_size", "axis", "data_format",
    "scale", "center", "use_bias",
)  # fmt: skip
_IDLE_IN_INFERENCE = ("Dropout", "SpatialDropout2D", "GaussianNoise", "GaussianDropout", "Identity")


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    kind: str
    settings: Mapping[str, Any]
    parents: tuple["Node", ...]


def _names_in(value: Any) -> Iterator[str]:
    """The layers that a call reads, in the spelling of Keras 2 or 3."""
    if isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int):
        yield value[0]
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names_in(item)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: config[key] for key in _SETTINGS if key in config}
    if found.get("axis") in (3, [3], [-1]):
        found["axis"] = -1
    if config.get("kernel_size") == [1, 1]:
        found.pop("padding", None)
    return found


def _node(layer: Mapping[str, Any], parents: tuple[Node, ...]) -> Node:
    kind, config = layer["class_name"], layer["config"]
    name, settings = config.get("name") or layer.get("name", kind), _settings(config)
    if kind == "ReLU" and not any(config.get(key) for key in ("max_value", "negative_slope", "threshold")):
        kind, settings = "Activation", {"activation": "relu"}
    unpadded = kind == "ZeroPadding2D" and not any(map(any, config["padding"]))
    if parents and (kind in _IDLE_IN_INFERENCE or kind.startswith("Random") or unpadded):
        return parents[0]
    return Node(name, kind, settings, parents)


def _graph(model: Mapping[str, Any], fed: tuple[Node, ...], everything: dict[str, list[Node]]) -> Node:
    """Adds each layer to `everything`, nested models' too, and gives the last."""
    config = model["config"]
    own: dict[str, Node] = {}
    last = fed
    for layer in config["layers"] if isinstance(config, dict) else config:
        calls = layer.get("inbound_nodes")
        parents = last if calls is None else tuple(own[name] for name in _names_in(calls[:1]) if name in own)
        if layer["class_name"] == "InputLayer":
            node = fed[0] if fed else Node("input", "InputLayer", {}, ())
        elif isinstance(layer["config"], list) or "layers" in layer["config"]:
            node = _graph(layer, parents, everything)
        else:
            node = _node(layer, parents)
            everything.setdefault(node.name, []).append(node)
        own[layer.get("name") or node.name], last = node, (node,)
    return last[0]


def compare(
    stored: Mapping[str, Any], built: Mapping[str, Any], layers: Mapping[str, str]
) -> tuple[str | None, list[str]]:
    """The first difference, and the kinds of layer that the stored model runs before the network.

    `layers` gives the stored name for each layer of the built model that has weights.
    """
    theirs, ours = dict[str, list[Node]](), dict[str, list[Node]]()
    _graph(stored, (), theirs)
    output = _graph(built, (), ours)
    seen, before = set[tuple[int, int]](), list[str]()

    def difference(one: Node, other: Node) -> str | None:
        if other.kind == "InputLayer":
            while one.kind != "InputLayer" and (id(one), 0) not in seen:
                seen.add((id(one), 0))
                before.insert(0, one.kind)
                one = one.parents[0] if one.parents else other
            return None
        if (id(one), id(other)) in seen:
            return None
        seen.add((id(one), id(other)))
        if (
            one.kind != other.kind
            or len(one.parents) != len(other.parents)
            or layers.get(other.name, one.name) != one.name
        ):
            return f"it has {one.name} ({one.kind}) where the flavour has {other.name} ({other.kind})"
        for key in one.settings.keys() & other.settings.keys():
            # The port gives logits, whatever the classifier's own activation is.
            if one.settings[key] != other.settings[key] and not (other is output and key == "activation"):
                return f"{one.name} has {key}={one.settings[key]}, where the flavour has {other.settings[key]}"
        parents = one.parents
        if one.kind == "Add" and len(parents) == 2 and not alike(parents[0], other.parents[0]):
            parents = parents[::-1]
        return next(filter(None, map(difference, parents, other.parents)), None)

    def alike(one: Node, other: Node) -> bool:
        return one.kind == other.kind and layers.get(other.name, one.name) == one.name

    # In the order of execution, so that each walk ends at the layers before it.
    for name, (node, *_) in ours.items():
        for candidate in theirs.get(layers[name], []) if name in layers else []:
            if found := difference(candidate, node):
                return found, before
    return None, before
