"""The ways in which Keras has named ResNet's layers, and what its stored config says."""

import collections
import re
from collections.abc import Mapping
from typing import Any

from porter.plugin import Listing, Settings

from . import canonical
from .structure import blocks

_OLD_ROLES = {"W": "kernel", "b": "bias", "running_mean": "moving_mean", "running_std": "moving_variance"}
_OLD_LAYERS = {"conv1": "conv1_conv", "bn_conv1": "conv1_bn", "fc1000": "predictions", "probs": "predictions"}
_OLD_BRANCHES = {"1": 0, "2a": 1, "2b": 2, "2c": 3}
_OLD_UNIT = re.compile(r"(res|bn)([2-5])([a-f])_branch(1|2[abc])")
_POSITION = re.compile(r"#(conv2d|batch_normalization|dense)(?:_(\d+))?")


def stem(name: str) -> str:
    """What Keras's names for a unit or a block begin with."""
    at = canonical.place(name)
    if at is None:
        return name
    return f"conv{at.stage + 1}_block{at.position + 1}" + ("" if at.unit is None else f"_{at.unit}")


def _in_layer_order(depth: int) -> list[str]:
    """The units as `model.layers` has them, which is all that Keras 2's .weights.h5 says."""
    return ["conv1"] + [
        f"conv{stage + 1}_block{position + 1}_{unit}"
        for stage, position in blocks(depth)
        for unit in ((1, 2, 3) if position else (1, 2, 0, 3))
    ]


def _current(layer: str) -> str:
    if old := _OLD_UNIT.fullmatch(layer):
        kind = "conv" if old[1] == "res" else "bn"
        return f"conv{old[2]}_block{ord(old[3]) - ord('a') + 1}_{_OLD_BRANCHES[old[4]]}_{kind}"
    return _OLD_LAYERS.get(layer, layer)


def standardise(listing: Listing) -> dict[str, str]:
    parts = {name: found.groups("") for name in listing.shapes if (found := re.fullmatch(r"(.*/)?(.*)/(.*)", name))}
    kernels = collections.Counter(
        (scope, found[1])
        for scope, layer, role in parts.values()
        if role == "kernel" and (found := _POSITION.fullmatch(layer))
    )
    orders, renamed = [_in_layer_order(depth) for depth in (152, 101, 50)] if kernels else [], {}
    for name, (scope, layer, role) in parts.items():
        if position := _POSITION.fullmatch(layer):
            order = next((one for one in orders if len(one) <= kernels[scope, "conv2d"]), [])
            kind, number = position[1], int(position[2] or 0)
            if kind == "dense" and order and kernels[scope, kind] == 1:
                renamed[name] = f"{scope}predictions/{role}"
            elif kind != "dense" and number < len(order):
                renamed[name] = f"{scope}{order[number]}_{'conv' if kind == 'conv2d' else 'bn'}/{role}"
        elif (current := _current(layer)) != layer:
            # The oldest files repeat the layer in the role, and call the variance `running_std`.
            role = role.removeprefix(f"{layer}_")
            renamed[name] = f"{scope}{current}/{_OLD_ROLES.get(role, role)}"
    return renamed


def stated(listing: Listing, _: Settings) -> Mapping[str, Any] | None:
    layers = {_current(name): config for name, config in listing.keras_layers().items()}
    if not all(name in layers for name in ("conv1_bn", "conv3_block1_1_conv", "conv3_block1_2_conv")):
        return {"epsilon": 1e-3} if any("res2a_branch2a" in name for name in listing.shapes) else None
    first, second = (max(layers[f"conv3_block1_{unit}_conv"].get("strides", [1])) for unit in (1, 2))
    pool = next((config for config in layers.values() if list(config.get("pool_size", ())) == [3, 3]), {})
    padded = any(map(any, layers.get("pool1_pad", {}).get("padding", ())))
    return {
        "stride": "1x1" if first > 1 else "3x3" if second > 1 else "last",
        "pool": "symmetric" if padded else pool.get("padding", "valid"),
        "epsilon": float(layers["conv1_bn"]["epsilon"]),
    }
