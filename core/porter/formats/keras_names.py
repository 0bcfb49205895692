"""The names that a Keras model uses for the tensors in its file: `LAYER/ROLE`."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from porter.formats import dtypes
from porter.formats.checkpoint import Tensor
from porter.formats.keras_configs import CONTAINERS, layers_by_group, nested_models

_WITH_KERNEL = re.compile(r"(depthwise_)?conv\dd(_transpose)?|(einsum_)?dense")
_SEPARABLE = re.compile(r"separable_conv\dd")
_ALONE = {"p_re_lu": "alpha", "embedding": "embeddings"}


def roles_of_variables(
    kind: str, variables: Sequence[Tensor], config: Mapping[str, Any], *, by_keras_3: bool
) -> list[str]:
    """Name a layer's leading variables in order, as kernel and bias. A name is empty if the file is ambiguous."""
    count, shapes = len(variables), [variable.shape for variable in variables]
    if _WITH_KERNEL.fullmatch(kind) and count <= 2 and len(shapes[0]) >= 2:
        kernel = "depthwise_kernel" if kind.startswith("depthwise") and not by_keras_3 else "kernel"
        # What follows a quantized kernel may be its scale.
        return [kernel, "bias"] if dtypes.is_float(variables[0].dtype) else [kernel]
    if _SEPARABLE.fullmatch(kind) and count in (2, 3) and len(shapes[0]) == len(shapes[1]) >= 3:
        return ["depthwise_kernel", "pointwise_kernel", "bias"]
    if kind == "batch_normalization" and 2 <= count <= 4 and len(set(shapes)) == 1:
        return [*_scale_and_shift(count - 2, config), "moving_mean", "moving_variance"]
    if kind in ("layer_normalization", "group_normalization") and count == 2 and len(set(shapes)) == 1:
        return ["gamma", "beta"]
    if kind == "cell" and count in (2, 3) and len(shapes[1]) >= 2 and shapes[0][-1:] == shapes[1][-1:]:
        return ["kernel", "recurrent_kernel", "bias"]
    return [_ALONE[kind]] if kind in _ALONE and count == 1 else []


def _scale_and_shift(count: int, config: Mapping[str, Any]) -> list[str]:
    if count != 1:
        return ["gamma", "beta"][:count]
    if config.get("center") is False:
        return ["gamma"]
    return ["beta" if config.get("scale") is False else ""]


Attributes = Mapping[str, Mapping[str, Any]]

_RECURRENT = re.compile(r"lstm|gru|simple_rnn|conv_lstm\dd")
_CELL_NAME = re.compile(r"(lstm|gru|simple_rnn|conv_lstm)_cell(_\d+)?")


def real_names(tensors: Mapping[str, Tensor], attributes: Attributes, config: Any, version: str) -> dict[str, str]:
    """Map each stored name to `LAYER/ROLE`. `version` is that of the Keras that wrote the file, or empty."""
    found = dict(_by_weight_names(attributes, config))
    found = found or dict(_by_variables(tensors, _Groups(attributes, config, version)))
    return {name: found[name] for name in tensors if name in found}


def _list_attribute(attributes: Mapping[str, Any], name: str) -> list[str]:
    """Read a list attribute. Keras splits a long one into numbered pieces."""
    pieces = [attributes.get(name) or []]
    while f"{name}{len(pieces) - 1}" in attributes:
        pieces.append(attributes[f"{name}{len(pieces) - 1}"])
    return [str(item) for piece in pieces for item in piece]


def _by_weight_names(attributes: Attributes, config: Any) -> Iterator[tuple[str, str]]:
    """Name the tensors of a Keras 1 or 2 file. If a variable's scope is not its layer's name, use the layer's."""
    root = "model_weights/" if "model_weights" in attributes else ""
    models = nested_models(config)
    for layer in _list_attribute(attributes.get(root.rstrip("/"), {}), "layer_names"):
        weights = _list_attribute(attributes.get(root + layer, {}), "weight_names")
        nested = layer in models or len({weight.rpartition("/")[0] for weight in weights}) > 1
        for weight in weights:
            if f"/{layer}/" in f"/{weight}":
                own = f"/{weight}".partition(f"/{layer}/")[2]
            else:
                own = weight if nested else weight.rpartition("/")[2]
            yield f"{root}{layer}/{weight}", f"{layer}/{own.removesuffix(':0')}"


class _Groups:
    """Looks up the layer behind each HDF5 group, in a file whose variables have only numbers."""

    def __init__(self, attributes: Attributes, config: Any, version: str) -> None:
        # Every layer has a `vars` group, even an empty one. A list or a dict of layers has none.
        self._saved = {
            _slashed(group).removesuffix("vars").rstrip("/"): found
            for group, found in attributes.items()
            if _slashed(group).rpartition("/")[2] == "vars"
        }
        self._layers = layers_by_group(config, self._saved)
        # Only Keras 3 stores names beside the variables.
        self.by_keras_3 = version.startswith("3.") or any("name" in found for found in self._saved.values())

    def config(self, group: str) -> Mapping[str, Any]:
        return dict(self._layers.get(group, {}).get("config", {}))

    def name(self, group: str) -> str:
        return str(self._saved.get(group, {}).get("name") or self.config(group).get("name") or "")

    def kind(self, group: str) -> str:
        """Return the layer's Keras class in snake case, or "" if the file does not show it."""
        parent, _, segment = group.rpartition("/")
        module = self._layers.get(group, {}).get("module", "keras")
        if str(module).partition(".")[0] not in ("keras", "tf_keras"):
            return ""
        if parent not in self._saved and ("" in self._saved or parent.rpartition("/")[2] in CONTAINERS):
            return re.sub(r"_\d+$", "", segment)
        # Outside a list, a group is named after the attribute that holds the layer, which can be anything.
        if segment == "cell" and (_RECURRENT.fullmatch(self.kind(parent)) or _CELL_NAME.fullmatch(self.name(group))):
            return "cell"
        return ""

    def path(self, group: str) -> list[str]:
        segments, path = group.split("/"), []
        for depth, segment in enumerate(segments, 1):
            if own := self.name("/".join(segments[:depth])):
                path.append(own)
            elif segment not in CONTAINERS:
                # With no name anywhere, only the position in `model.layers` is known.
                path.append(f"#{segment}")
        return path


def _by_variables(tensors: Mapping[str, Tensor], groups: _Groups) -> Iterator[tuple[str, str]]:
    """Name the tensors of a file in Keras 3's layout, where groups are named by class and position."""
    variables: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in tensors:
        group, _, number = _slashed(name).rpartition("/vars/")
        if group and number.isdigit() and not group.startswith(("optimizer", "metrics")):
            variables[group][number] = name
    for group, names in variables.items():
        numbers, known = [str(number) for number in range(len(names))], dict[str, str]()
        if names.keys() == set(numbers):
            own = [tensors[names[number]] for number in numbers]
            found = roles_of_variables(groups.kind(group), own, groups.config(group), by_keras_3=groups.by_keras_3)
            known = dict(zip(numbers, found, strict=False))
        path = groups.path(group)
        for number, name in names.items():
            yield name, "/".join([*path, known.get(number) or number])


def _slashed(name: str) -> str:
    return name.replace("\\", "/")
