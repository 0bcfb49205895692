"""An architecture's untrained sample: seeded weights, the same on every machine."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.layers import Layer, Settings
from porter.declare.model import Model
from porter.mapping.table import expand, whole


def released_settings(flavour: Flavour) -> dict[str, Any]:
    """The traits and preprocessing of the weights that a flavour's library releases."""
    preprocess = flavour.preprocess.setting() if flavour.preprocess else None
    return {**flavour.traits, **flavour.released, "preprocess": preprocess}


def sample_model(architecture: Architecture, flavour: Flavour, size: Settings | None = None) -> Model:
    size = next(filter(flavour.offers, architecture.sizes)) if size is None else size
    return whole(Model(architecture, flavour, {**size, **architecture.dimensions, **released_settings(flavour)}))


def sample_tensors(model: Model, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Under the flavour's own names and layouts."""
    random = np.random.RandomState(seed)  # its stream is frozen, unlike that of default_rng
    draw, canonical = model.architecture.sample or _draw, {}
    for layer in model.layers():
        sized = replace(layer, tensors={role: model.shape(sizes) for role, sizes in layer.tensors.items()})
        for role, values in draw(sized, model.settings, random).items():
            canonical[f"{layer.name}.{role}"] = np.asarray(values, np.float32)
    rows = expand(model).rows
    return {name: row.write([canonical[one] for one in row.canonical], model) for name, row in rows.items()}


def _draw(layer: Layer, _: Settings, random: np.random.RandomState) -> Mapping[str, NDArray[Any]]:
    """Keeps activations near 1, and leaves nothing at 0 or 1, where it could hide a mistake."""

    def values(role: str, shape: Any) -> Any:
        if len(shape) > 1:
            return random.uniform(-1, 1, shape) * math.sqrt(4.5 / math.prod(shape[1:]))
        scales = any(word in role for word in ("weight", "gamma", "scale", "var"))
        return random.uniform(0.5, 1.5, shape) if scales else random.uniform(-0.2, 0.2, shape)

    return {role: values(role, shape) for role, shape in layer.tensors.items()}
