"""Find what a stored Keras model does before its backbone (preprocessing) and after it (a head)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from porter.declare.listing import Listing
from porter.frameworks.keras.stored_config import ConfigNode, main_path
from porter.support.arrays import Array

_SCALING = ("Rescaling", "Normalization")
_WITH_WEIGHTS = ("Conv2D", "Dense", "BatchNormalization", "LayerNormalization")
_AFTER_A_TOP = {"Activation", "Softmax", "Flatten", "Reshape"}
_AFTER_A_MAP = {"Activation", "ReLU", "Add", "Concatenate", "Multiply", "TFOpLambda", "MaxPooling2D"}
_MAKES_NEW = ("Conv2D", "Dense", "Flatten", "SeparableConv2D", "Conv2DTranspose")
RESIZING = ("Resizing", "CenterCrop")
_FIRST_OF_A_NETWORK = ("ZeroPadding2D", "Conv2D")
#: The smallest number that Keras's Normalization divides by.
_LEAST_STD = 1e-7


def stated_preprocessing(listing: Listing) -> dict[str, Any] | None:
    try:
        return preprocessing(listing) if "class_name" in listing.config else None
    except (LookupError, TypeError, AttributeError, ValueError):
        return None  # running the file's own model still shows whether preprocess() is right


def preprocessing(listing: Listing) -> dict[str, Any] | None:
    """Express the model's first layers as a `preprocess` setting, if they only scale and shift pixels of 0..255."""
    mean, std = np.zeros(3), np.ones(3)
    for node in main_path(listing.config)[1:]:
        if node.kind in _FIRST_OF_A_NETWORK:
            break
        if node.kind in RESIZING:
            continue
        step = _mean_and_std(node, listing)
        if step is None:
            return None
        mean, std = mean + step[0] * std, std * step[1]
    is_idle = not mean.any() and (std == 1).all()
    # Layers that scale their input up cannot have been meant for pixels of 0..255.
    if is_idle or not np.isfinite([mean, std]).all() or std.min() < 1:
        return None
    return {"channels": "rgb", "mean": (mean.round(9) + 0.0).tolist(), "std": std.round(9).tolist()}


def _mean_and_std(node: ConfigNode, listing: Listing) -> tuple[Array, Array] | None:
    config = node.config
    if node.kind == "Rescaling":
        scale = _per_channel(config["scale"])
        return (-_per_channel(config["offset"]) / scale, 1 / scale) if scale.all() else None
    if node.kind != "Normalization" or config.get("invert"):
        return None
    if config.get("mean") is not None:
        mean, variance = config["mean"], config["variance"]
    else:
        # After `adapt` they are weights, which Keras 2 names and Keras 3 numbers.
        assert listing.read
        own = {name.rpartition("/")[2]: name for name in listing.shapes if name.split("/")[-2:-1] == [node.name]}
        mean, variance = (listing.read(own[role]) for role in (("mean", "variance") if "mean" in own else ("0", "1")))
    return _per_channel(mean), np.maximum(np.sqrt(_per_channel(variance)), _LEAST_STD)


def _per_channel(value: Any) -> Array:
    if isinstance(value, dict):  # an array or a tuple, as Keras stores them
        value = value["items"] if "items" in value else value["config"]["value"]
    return np.broadcast_to(np.asarray(value, np.float64).reshape(-1), 3)


def final_activation(stored: Mapping[str, Any]) -> str:
    last = main_path(stored)[-1]
    activation = "softmax" if last.kind == "Softmax" else last.settings.get("activation", "linear")
    return "" if activation == "linear" or not isinstance(activation, str) else activation


def tails(
    stored: Mapping[str, Any], built: Mapping[str, Any], layers: Mapping[str, str]
) -> tuple[list[ConfigNode], ...]:
    """Return each model's remaining layers, from where the two diverge after their last shared weights."""
    theirs, ours = (
        _after_last_weights(main_path(stored), set(layers.values())),
        _after_last_weights(main_path(built), layers),
    )
    while theirs and ours and theirs[0].kind == ours[0].kind:
        theirs, ours = theirs[1:], ours[1:]
    return theirs, ours


def _after_last_weights(path: Sequence[ConfigNode], weighted: Collection[str]) -> list[ConfigNode]:
    last = max(position for position, node in enumerate(path) if node.name in weighted)
    return list(path[last + 1 :])


def kinds_after_last(stored: Mapping[str, Any], is_own: Callable[[str], bool]) -> list[str] | None:
    """List the classes of the layers that follow the backbone's last, up to the next that may have weights."""
    try:
        path = main_path(stored)
    except (LookupError, TypeError, AttributeError, ValueError):
        return None
    places = [place for place, node in enumerate(path) if is_own(node.name)]
    if not places:
        return None
    return [node.kind for node in takewhile(lambda node: node.kind not in _MAKES_NEW, path[places[-1] + 1 :])]


def has_other_steps(stored: Mapping[str, Any], *, has_top: bool, may_pool_otherwise: bool) -> bool:
    """Whether the model has weightless layers before or after its backbone that a plugin's port would lack."""
    try:
        kinds = [node.kind for node in main_path(stored)[1:]]
    except (LookupError, TypeError, AttributeError, ValueError):
        return False
    if any(kind not in _SCALING for kind in takewhile(lambda kind: kind not in _FIRST_OF_A_NETWORK, kinds)):
        return True
    after = list(takewhile(lambda kind: kind not in _WITH_WEIGHTS, reversed(kinds)))
    if has_top:
        return not set(after) <= _AFTER_A_TOP
    if not may_pool_otherwise and after[:1] != ["GlobalAveragePooling2D"]:
        return True
    return not set(after[1:] if after and after[0].startswith("Global") else after) <= _AFTER_A_MAP
