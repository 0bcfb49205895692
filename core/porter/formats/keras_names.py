"""The names that a Keras model uses for the tensors in its file: `LAYER/ROLE`."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Attributes = Mapping[str, Mapping[str, Any]]

# Keras 3 numbers a layer's variables. Their roles follow from its class and from how many there are.
_ROLES = {
    r"(depthwise_)?conv\dd(_transpose)?|(einsum_)?dense": [["kernel"], ["kernel", "bias"]],
    r"batch_normalization": [
        ["moving_mean", "moving_variance"],
        ["beta", "moving_mean", "moving_variance"],
        ["gamma", "beta", "moving_mean", "moving_variance"],
    ],
    r"(layer|group)_normalization": [["gamma", "beta"]],
    r"p_re_lu": [["alpha"]],
    r"embedding": [["embeddings"]],
    r"cell": [["kernel", "recurrent_kernel"], ["kernel", "recurrent_kernel", "bias"]],
}
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies", "_operations", "operations")


def real_names(tensors: Iterable[str], attributes: Attributes, config: Any) -> dict[str, str]:
    found = dict(_by_weight_names(attributes, config)) or dict(_by_variables(list(tensors), attributes, config))
    return {name: found[name] for name in tensors if name in found}


def _listed(attributes: Mapping[str, Any], name: str) -> list[str]:
    """A long list is stored in numbered pieces."""
    pieces = [attributes.get(name) or []]
    while f"{name}{len(pieces) - 1}" in attributes:
        pieces.append(attributes[f"{name}{len(pieces) - 1}"])
    return [str(item) for piece in pieces for item in piece]


def _by_weight_names(attributes: Attributes, config: Any) -> Iterator[tuple[str, str]]:
    """Keras 1 and 2. A variable's own scope may differ from its layer's name, and then the layer's wins."""
    root = "model_weights/" if "model_weights" in attributes else ""
    models = {own.get("name") for _, own in _configured(config, "") if "layers" in own}
    for layer in _listed(attributes.get(root.rstrip("/"), {}), "layer_names"):
        weights = _listed(attributes.get(root + layer, {}), "weight_names")
        nested = layer in models or len({weight.rpartition("/")[0] for weight in weights}) > 1
        for weight in weights:
            own = f"/{weight}".split(f"/{layer}/", 1)[-1].lstrip("/") if nested else weight.rpartition("/")[2]
            yield f"{root}{layer}/{weight}", f"{layer}/{own.removesuffix(':0')}"


def _by_variables(tensors: list[str], attributes: Attributes, config: Any) -> Iterator[tuple[str, str]]:
    """Keras 3, and Keras 2 in the same format. Groups are named by class and position, not by layer."""
    layers = dict(_configured(config, ""))
    named = {
        _slashed(group).removesuffix("/vars"): str(found["name"])
        for group, found in attributes.items()
        if "name" in found and _slashed(group).endswith("/vars")
    }
    counts = collections.Counter(name.rpartition("/")[0] for name in tensors)
    for name in tensors:
        group, _, number = _slashed(name).rpartition("/vars/")
        if not group or not number.isdigit() or group.startswith(("optimizer", "metrics")):
            continue
        segments, path = group.split("/"), []
        for depth, segment in enumerate(segments, 1):
            inside = "/".join(segments[:depth])
            if own := named.get(inside) or layers.get(_uncontained(inside), {}).get("name"):
                path.append(own)
            elif segment not in _CONTAINERS:
                # With no name anywhere, only the position in `model.layers` is known.
                path.append(f"#{segment}")
        roles = _roles(segments[-1], counts[name.rpartition("/")[0]], layers.get(_uncontained(group), {}))
        yield name, "/".join([*path, roles[int(number)] if int(number) < len(roles) else number])


def _slashed(name: str) -> str:
    return name.replace("\\", "/")


def _uncontained(group: str) -> str:
    segments = group.split("/")
    return "" if segments[-1] in _CONTAINERS else "/".join(one for one in segments if one not in _CONTAINERS)


def _roles(group: str, count: int, config: Mapping[str, Any]) -> list[str]:
    for pattern, choices in _ROLES.items():
        for roles in choices:
            if len(roles) == count and re.fullmatch(rf"({pattern})(_\d+)?", group):
                return ["gamma", *roles[1:]] if config.get("center") is False and count == 3 else roles
    return []


def _configured(model: Any, scope: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each layer's config, under the name of the group that Keras gives it."""
    config = model.get("config") if isinstance(model, dict) else None
    seen: collections.Counter[str] = collections.Counter()
    for layer in config.get("layers", []) if isinstance(config, dict) else []:
        words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", layer["class_name"].rpartition(">")[2])
        kind = re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()
        group = scope + kind + (f"_{seen[kind]}" if seen[kind] else "")
        seen[kind] += 1
        yield group, layer["config"]
        yield from _configured(layer, f"{group}/")
