"""Untrained weights that neither die out nor explode through a hundred layers."""

import math
from collections.abc import Mapping
from typing import Any

from porter.declare.layers import Layer, Settings
from porter.support.arrays import Array

_RANGES = {"gamma": (0.7, 1.2), "variance": (0.7, 1.3)}
_SHIFTS = (-0.1, 0.1)


def sample(layer: Layer, settings: Settings, random: Any) -> Mapping[str, Array]:
    drawn = {}
    for role, sizes in layer.tensors.items():
        shape = tuple(map(int, sizes))
        if len(shape) == 1:
            drawn[role] = random.uniform(*_RANGES.get(role, _SHIFTS), shape)
            continue
        # A ReLU halves what a window gathers. The 1×1 layers that end branches must not add to their sums' growth.
        gain = 2 if shape[2:] not in ((), (1, 1)) or shape[0] > shape[1] else 1
        is_first = shape[1] == 3 and len(shape) == 4
        pixels = settings["preprocess"]["std"][0] / 60 if is_first else 1
        drawn[role] = random.uniform(-1, 1, shape) * math.sqrt(3 * gain / math.prod(shape[1:])) * pixels
    return drawn
