"""An architecture's untrained sample: seeded weights, the same on every machine."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from porter.declare.architecture import Architecture
from porter.declare.flavour import Flavour
from porter.declare.layers import Layer, Settings
from porter.declare.model import Model
from porter.declare.rules import Tied
from porter.mapping.counts import check_counts
from porter.mapping.table import Canonical, expand, holds, whole
from porter.support.arrays import Array


def released_settings(flavour: Flavour) -> dict[str, Any]:
    """Return the traits and preprocessing of the pretrained weights that the flavour's library publishes."""
    preprocess = flavour.preprocess.setting() if flavour.preprocess else None
    return {**flavour.traits, **flavour.released, "preprocess": preprocess}


def sample_model(architecture: Architecture, flavour: Flavour, size: Settings | None = None) -> Model:
    return fullest_model(architecture, flavour, size).without_omitted_parts()


def fullest_model(architecture: Architecture, flavour: Flavour, size: Settings | None = None) -> Model:
    """Make the model with every optional part, even parts that no single class has together."""
    check_counts(architecture)
    size = next(filter(flavour.offers, architecture.sizes)) if size is None else size
    return whole(Model(architecture, flavour, {**size, **architecture.dimensions, **released_settings(flavour)}))


def sample_tensors(model: Model, seed: int = 0) -> dict[str, Array]:
    """Draw seeded weights in the flavour's names and layouts. A tied tensor appears under its first name only."""
    random = np.random.RandomState(seed)  # its stream is frozen, unlike that of default_rng
    draw = model.architecture.sample or usual_draw
    canonical = {}
    for layer in model.layers():
        sized = replace(layer, tensors={role: model.shape(sizes) for role, sizes in layer.tensors.items()})
        for role, values in draw(sized, model.settings, random).items():
            canonical[f"{layer.name}.{role}"] = np.asarray(values, np.float32)
    for name, to in _tied_anywhere(model):
        canonical[name] = canonical[to].copy()
    rows = expand(model).rows.values()
    return {row.stored: row.write([canonical[name] for name in row.canonical], model) for row in rows}


def _tied_anywhere(model: Model) -> Iterator[tuple[str, ...]]:
    """Yield the pairs that any flavour ties. They must be equal in the sample, or it could not be ported there."""
    canonical = Canonical(model)
    for flavour in model.architecture.flavours:
        for rule in flavour.rules:
            if isinstance(rule, Tied) and holds(rule, model.settings) and flavour.offers(model.settings):
                yield from canonical.matches(rule.canonical, rule.to)


def usual_draw(layer: Layer, _: Settings, random: np.random.RandomState) -> Mapping[str, Array]:
    """Draw weights that keep activations near 1. None is exactly 0 or 1, which could hide a mistake."""
    drawn = {}
    for role, sizes in layer.tensors.items():
        shape = tuple(map(int, sizes))
        if len(shape) > 1:
            drawn[role] = random.uniform(-1, 1, shape) * math.sqrt(4.5 / math.prod(shape[1:]))
        elif any(word in role for word in ("weight", "gamma", "scale", "var")):
            drawn[role] = random.uniform(0.5, 1.5, shape)
        else:
            drawn[role] = random.uniform(-0.2, 0.2, shape)
    return drawn
