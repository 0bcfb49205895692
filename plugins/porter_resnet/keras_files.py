"""The ways in which Keras has named ResNet's layers, and what its stored config says."""

import re

from porter.plugin import KERAS, Listing, Settings

from . import canonical
from .structure import blocks

_OLD_ROLES = {"W": "kernel", "b": "bias", "running_mean": "moving_mean", "running_std": "moving_variance"}
_OLD_LAYERS = {"conv1": "conv1_conv", "bn_conv1": "conv1_bn", "fc1000": "predictions", "probs": "predictions"}
_OLD_BRANCHES = {"1": 0, "2a": 1, "2b": 2, "2c": 3}
_OLD_UNIT = re.compile(r"(res|bn)([2-5])([a-f])_branch(1|2[abc])")
_TENSOR = re.compile(r"(.*/)?(.*)/(.*)")


def stem(name: str) -> str:
    """Return the prefix of Keras's layer names for a unit or a block."""
    at = canonical.place(name)
    if at is None:
        return name
    return f"conv{at.stage + 1}_block{at.position + 1}" + ("" if at.unit is None else f"_{at.unit}")


def _layer_order(depth: int) -> dict[str, list[str]]:
    """List the layers in the order of `model.layers`. Keras 2's .weights.h5 records only that order."""
    units = ["conv1"]
    for stage, position in blocks(depth):
        numbers = (1, 2, 3) if position else (1, 2, 0, 3)
        units += [f"conv{stage + 1}_block{position + 1}_{number}" for number in numbers]
    return {"conv2d": [f"{unit}_conv" for unit in units], "batch_normalization": [f"{unit}_bn" for unit in units]}


def _current(layer: str) -> str:
    if old := _OLD_UNIT.fullmatch(layer):
        kind = "conv" if old[1] == "res" else "bn"
        return f"conv{old[2]}_block{ord(old[3]) - ord('a') + 1}_{_OLD_BRANCHES[old[4]]}_{kind}"
    return _OLD_LAYERS.get(layer, layer)


def standardise(listing: Listing) -> dict[str, str]:
    renamed = KERAS.standardise(listing, orders=map(_layer_order, (50, 101, 152)))
    for name in listing.shapes:
        if found := _TENSOR.fullmatch(name):
            scope, layer, role = found.groups("")
            if (current := _current(layer)) != layer:
                # The oldest files repeat the layer in the role, and call the variance `running_std`.
                role = role.removeprefix(f"{layer}_")
                renamed[name] = f"{scope}{current}/{_OLD_ROLES.get(role, role)}"
    return renamed


def _stride(layers: Settings) -> str:
    for unit, placement in ((1, "1x1"), (2, "3x3")):
        if max(layers[f"conv3_block1_{unit}_conv"].get("strides", [1])) > 1:
            return placement
    return "last"


def stated(listing: Listing, _: Settings) -> Settings | None:
    layers = {_current(name): config for name, config in listing.keras_layers().items()}
    if not all(name in layers for name in ("conv1_bn", "conv3_block1_1_conv", "conv3_block1_2_conv")):
        return {"epsilon": 1e-3} if any("res2a_branch2a" in name for name in listing.shapes) else None
    pool = next((config for config in layers.values() if list(config.get("pool_size", ())) == [3, 3]), {})
    padded = any(map(any, layers.get("pool1_pad", {}).get("padding", ())))
    return {
        "stride": _stride(layers),
        "pool": "symmetric" if padded else pool.get("padding", "valid"),
        "epsilon": float(layers["conv1_bn"]["epsilon"]),
    }
