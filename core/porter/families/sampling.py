"""Untrained weights that neither die out nor explode through a hundred layers."""

import math
from collections.abc import Mapping
from typing import Any

from porter.declare.layers import Layer, Settings
from porter.families.sizes import Sizes
from porter.support.arrays import Array

_RANGES = {"gamma": (0.7, 1.2), "variance": (0.7, 1.3)}
_SHIFTS = (-0.1, 0.1)
_OPEN_GATE = 2


def sample(sizes: Sizes, layer: Layer, settings: Settings, random: Any) -> Mapping[str, Array]:
    drawn = {}
    for role, lengths in layer.tensors.items():
        shape = tuple(map(int, lengths))
        if len(shape) == 1:
            drawn[role] = random.uniform(*_RANGES.get(role, _SHIFTS), shape)
            continue
        # A ReLU halves what a window gathers. The 1×1 layers that end branches must not add to their sums' growth.
        gain = 2 if shape[2:] not in ((), (1, 1)) or shape[0] > shape[1] else 1
        is_first = shape[1] == 3 and len(shape) == 4
        pixels = settings["preprocess"]["std"][0] / 60 if is_first else 1
        drawn[role] = random.uniform(-1, 1, shape) * math.sqrt(3 * gain / math.prod(shape[1:])) * pixels
    is_pointwise = "weight" in drawn and drawn["weight"].shape[2:] == (1, 1)
    if is_pointwise and any(unit.form == "depthwise" for unit in sizes.units(settings).values()):
        _balance_inverted_block(drawn)
    return drawn


def _balance_inverted_block(drawn: dict[str, Array]) -> None:
    """A swish and a gate shrink small values and keep large ones, so the sums of many blocks tip either way."""
    out, given = drawn["weight"].shape[:2]
    if "gamma" in drawn and given > out:
        is_added_to_its_input = given in (4 * out, 6 * out)
        drawn["weight"] *= math.sqrt(0.1 if is_added_to_its_input else 3)
    elif "bias" in drawn and out >= 8 * given:
        drawn["bias"] += _OPEN_GATE
